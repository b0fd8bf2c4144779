"""The configuration: which plugins fill the slots, which are on, and their settings."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, Field, StrictBool, StrictStr, ValidationInfo

from engines.errors import ConfigError
from engines.plugins import documents
from engines.plugins.documents import Table
from engines.plugins.registry import Kind

VARIABLE = "TRANSCRIPT_CONFIG"
SLOT: dict[Kind, str] = {"engine": "contextEngine", "memory": "memory"}

File = str | os.PathLike[str]


def _not_blank(id: str) -> str:
    if not id.strip():
        raise ValueError("must not be blank")
    return id


def _anchored(path: Path, info: ValidationInfo) -> Path:
    """A file's paths start from its own folder, wherever the process runs."""
    return _absolute(path, info.context.parent if info.context else None)


def _absolute(path: File, start: Path | None = None) -> Path:
    return Path(os.path.realpath(Path(start or "", os.path.expanduser(path))))  # noqa: PTH111


Id = Annotated[StrictStr, AfterValidator(_not_blank)]


class SlotsConfig(Table):
    engine: Id | None = Field(
        default=None, alias="contextEngine", description="The engine's id. Unset, it is `legacy`."
    )
    memory: Id | None = Field(default=None, description="The memory plugin's id, or `none`.")


class PluginConfig(Table):
    enabled: StrictBool = Field(default=True, description="A plugin that is off keeps its slot.")
    path: Annotated[Path, AfterValidator(_anchored)] | None = Field(
        default=None, description="The plugin's folder, if it is one, relative to this file."
    )
    config: dict[str, Any] = Field(default={}, repr=False, description="A table for its factory.")


class PluginsConfig(Table):
    enabled: StrictBool = Field(default=True, description="With `false`, only `legacy` runs.")
    slots: SlotsConfig = Field(default_factory=SlotsConfig)
    entries: dict[str, PluginConfig] = Field(default={})


class Config(Table):
    plugins: PluginsConfig = Field(default_factory=PluginsConfig)

    def slot(self, kind: Kind) -> str | None:
        return self.plugins.slots.engine if kind == "engine" else self.plugins.slots.memory

    def entry(self, id: str) -> PluginConfig:
        return self.plugins.entries.get(id) or PluginConfig()


def config_file(given: File | None = None) -> Path:
    """The file that hosts and commands share. It may not exist yet."""
    if file := given or os.environ.get(VARIABLE) or _users_file():
        return _absolute(file)
    raise ConfigError(f"This user has no home folder. Name a configuration file in {VARIABLE}.")


def file_in_use(given: File | None = None) -> Path | None:
    """A file that someone named has to exist. The user's own need not."""
    own = _users_file()
    if given or os.environ.get(VARIABLE) or (own and os.access(own, os.F_OK)):
        return config_file(given)
    return None


def load_config(source: Config | Mapping[str, Any] | File | None = None) -> Config:
    """With None: the file in TRANSCRIPT_CONFIG, or else the user's own if it exists.

    A configuration names code to run, so the working directory is never searched for one.
    """
    if isinstance(source, Config):
        return source
    if isinstance(source, Mapping):
        return documents.validate(Config, source)
    if source is not None and not isinstance(source, str | os.PathLike):
        raise ConfigError(f"config is {type(source).__name__}. Pass a path or a mapping.")
    file = file_in_use(source)
    return documents.parse(Config, documents.read(file), file) if file else Config()


def _users_file() -> Path | None:
    # Without a home, "~" stays as it is, and would be a folder in the working directory.
    folders = os.environ.get("XDG_CONFIG_HOME", ""), os.path.expanduser("~/.config")  # noqa: PTH111
    return next((Path(f, "transcript/config.toml") for f in folders if f.startswith("/")), None)
