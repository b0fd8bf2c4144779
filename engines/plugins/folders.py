"""A plugin in a local folder. Its manifest says what it offers, so looking runs no code."""

import hashlib
import importlib
import os
import pkgutil
import re
import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, StrictStr, model_validator

from engines.plugins import documents
from engines.plugins.documents import Table
from engines.plugins.registry import Kind

MANIFEST = "plugin.toml"


def _like(pattern: str, fault: str) -> AfterValidator:
    def check(value: str) -> str:
        if not re.fullmatch(pattern, value):
            raise ValueError(fault)
        return value

    return AfterValidator(check)


# The id becomes the name of the installed copy's folder.
_Id = Annotated[
    StrictStr,
    _like(r"(?a)\w[\w.-]{0,63}", "must be 1 to 64 letters, digits, '_', and after that '-' or '.'"),
]
_Target = Annotated[StrictStr, _like(r"\w+(\.\w+)*:\w+(\.\w+)*", 'must be like "module:Factory"')]


class Manifest(Table):
    id: _Id = Field(description="The name by which the plugin is selected.")
    engine: _Target | None = Field(default=None, description="An engine, as `module:Factory`.")
    memory: _Target | None = Field(default=None, description="A memory plugin, likewise.")

    @model_validator(mode="after")
    def _offers_something(self) -> Self:
        if not self.targets:
            raise ValueError('needs engine = "module:Factory", or memory, or both')
        return self

    @property
    def targets(self) -> dict[Kind, str]:
        offered: dict[Kind, str | None] = {"engine": self.engine, "memory": self.memory}
        return {kind: target for kind, target in offered.items() if target}


def manifest(folder: Path) -> Manifest:
    file = folder / MANIFEST
    return documents.parse(Manifest, documents.read(file), file)


def load(folder: Path, target: str) -> Any:
    """Import the folder as a package of its own, so its modules can shadow nobody else's."""
    package = f"transcript_plugin_{hashlib.sha256(os.fsencode(folder)).hexdigest()[:12]}"
    spec = ModuleSpec(package, None, is_package=True)
    spec.submodule_search_locations = [str(folder)]
    sys.modules.setdefault(package, module_from_spec(spec))
    importlib.invalidate_caches()
    return pkgutil.resolve_name(f"{package}.{target}")
