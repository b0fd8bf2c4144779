"""Changing the configuration file and the installed copies. No plugin's code runs here."""

import fcntl
import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from engines.errors import ConfigError
from engines.plugins import discovery, documents, folders, registry
from engines.plugins.config import SLOT, Config
from engines.plugins.discovery import Found
from engines.plugins.editing import edited
from engines.plugins.folders import Manifest
from engines.plugins.registry import KINDS, UNSELECTED, Kind

_NOT_COPIED = shutil.ignore_patterns(".git", ".venv", "__pycache__")


class Uninstalled(NamedTuple):
    reset: list[Kind]  # the slots that it filled
    deleted: Path | None  # the installed copy
    kept: Path | None  # the linked folder
    package: str | None  # still installed: only a package manager removes it


class Installation:
    """The plugins of one configuration file.

    Copies live in a folder beside it, and nothing outside that folder is ever deleted.
    """

    def __init__(self, file: Path) -> None:
        self.file = file
        self._copies = file.with_name(f"{file.stem}.plugins").resolve()

    def install(self, folder: Path, *, link: bool) -> Manifest:
        """Copy or link a folder, in place of any earlier one with its id."""
        folder = folder.resolve()
        manifest = folders.manifest(folder)
        for kind in manifest.targets:
            registry.check_free(kind, manifest.id)
        if folder.is_relative_to(self._copies):
            raise ConfigError(f"{folder} is among the installed copies. Move it elsewhere first.")
        if not link and self._copies.is_relative_to(folder):
            raise ConfigError(f"{folder} holds the configuration, so link it (-l) instead.")
        copy = self._copies / manifest.id
        with self._editing() as (config, text):
            path = folder if link else os.path.relpath(copy, self.file.parent)
            text = edited(text, ("plugins", "entries", manifest.id, "path"), str(path))
            if not link:
                self._copy(folder, copy)
            self._save(text)
            if link:
                self._delete_copy(config.entry(manifest.id).path)
        return manifest

    def uninstall(self, id: str) -> Uninstalled:
        """Its settings stay in the file, for the next time that it is installed."""
        with self._editing() as (config, text):
            found, path = _offers(config, id).values(), config.entry(id).path
            if any(each.origin == "built-in" for each in found):
                raise ConfigError(f"{id!r} is built in. Select another in its place.")
            reset = [kind for kind in KINDS if config.slot(kind) == id]
            if not (found or reset or path):
                raise _unknown(config, id, KINDS)
            for kind in reset:
                text = edited(text, ("plugins", "slots", SLOT[kind]), UNSELECTED[kind])
            if path is not None:
                entry, more = (
                    ("plugins", "entries", id),
                    config.entry(id).model_fields_set - {"path"},
                )
                text = edited(text, (*entry, "path") if more else entry, None)
            self._save(text)
            deleted = self._delete_copy(path)
        package = next((each.location for each in found if each.origin == "package"), None)
        return Uninstalled(reset, deleted, None if deleted else path, package)

    def set_enabled(self, id: str, enabled: bool, *, force: bool = False) -> None:
        if id == "legacy":
            raise ConfigError("'legacy' is always on: it steps in when another engine fails.")
        with self._editing() as (config, text):
            named = id in config.plugins.entries or id in map(config.slot, KINDS)
            if not (force or named or _offers(config, id)):
                raise _unknown(config, id, KINDS)
            self._save(edited(text, ("plugins", "entries", id, "enabled"), enabled))

    def select(self, id: str, kind: Kind | None = None, *, force: bool = False) -> Kind:
        """Fill a slot: by default the engine's, unless the plugin only offers memory."""
        with self._editing() as (config, text):
            offers = _offers(config, id)
            kinds = (kind,) if kind else KINDS
            fitting = [each for each in kinds if each in offers or id == UNSELECTED[each]]
            if not (fitting or force):
                raise _unknown(config, id, kinds)
            kind = (fitting or kinds)[0]
            if not force and kind in offers and (problem := offers[kind].problem):
                raise ConfigError(f"{id!r} cannot be used: {problem}")
            self._save(edited(text, ("plugins", "slots", SLOT[kind]), id))
        return kind

    def _delete_copy(self, path: Path | None) -> Path | None:
        if path is None or path.parent != self._copies or not path.is_dir():
            return None
        shutil.rmtree(path)
        return path

    def _copy(self, folder: Path, copy: Path) -> None:
        """The earlier copy stays until the new one is whole."""
        self._copies.mkdir(exist_ok=True)
        with TemporaryDirectory(dir=self._copies, prefix=".") as scratch:
            staged = shutil.copytree(folder, Path(scratch, "new"), ignore=_NOT_COPIED)
            for inner, _, _ in os.walk(staged):  # a read-only original must not make it permanent
                Path(inner).chmod(Path(inner).stat().st_mode | stat.S_IRWXU)
            if os.path.lexists(copy):
                copy.rename(Path(scratch, "old"))
            staged.rename(copy)

    @contextmanager
    def _editing(self) -> Iterator[tuple[Config, str]]:
        """One editor at a time. The lock is on the folder, because saving replaces the file."""
        self.file.parent.mkdir(parents=True, exist_ok=True)
        folder = os.open(self.file.parent, os.O_RDONLY)
        try:
            fcntl.flock(folder, fcntl.LOCK_EX)
            text = documents.read(self.file) if self.file.exists() else ""
            yield documents.parse(Config, text, self.file), text
        finally:
            os.close(folder)

    def _save(self, text: str) -> None:
        documents.parse(Config, text, self.file)  # never write what a host would refuse
        with TemporaryDirectory(dir=self.file.parent, prefix=".") as scratch:
            staged = Path(scratch, self.file.name)
            staged.touch(0o600)  # settings hold secrets
            with staged.open("w", encoding="utf-8") as stream:
                stream.write(text)
                stream.flush()
                os.fsync(stream.fileno())
            if self.file.exists():
                shutil.copymode(self.file, staged)
                if os.geteuid() == 0:  # under sudo, the file stays its owner's
                    before = self.file.stat()
                    os.chown(staged, before.st_uid, before.st_gid)
            staged.replace(self.file)


def _offers(config: Config, id: str) -> dict[Kind, Found]:
    return {kind: found for kind in KINDS if (found := discovery.available(config, kind).get(id))}


def _unknown(config: Config, id: str, kinds: tuple[Kind, ...]) -> ConfigError:
    known = {name for kind in kinds for name in discovery.available(config, kind)}
    noun = registry.NOUN[kinds[0]] if len(kinds) == 1 else "plugin"
    reason = discovery.missing(noun, id, known)
    return ConfigError(f"Nothing was changed: {reason}.")
