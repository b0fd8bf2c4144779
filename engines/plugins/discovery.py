"""Finding plugins in every place that they come from, without importing any."""

import pkgutil
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from functools import partial
from importlib.metadata import entry_points
from typing import Any, Literal

from engines.errors import ConfigError
from engines.plugins import documents, folders, registry
from engines.plugins.config import Config
from engines.plugins.registry import Kind

GROUP: dict[Kind, str] = {"engine": "transcript.engines", "memory": "transcript.memory"}


@dataclass(frozen=True, slots=True)
class Found:
    """`load` imports the plugin and returns its factory. With a `problem`, it cannot be used."""

    id: str
    origin: Literal["built-in", "call", "folder", "package"]
    location: str
    load: Callable[[], Any]
    problem: str | None = None


def candidates(config: Config, kind: Kind) -> Iterator[Found]:
    """In order of precedence, and lazily: a built-in is found without touching the disk."""
    for id, target in registry.BUILT_IN[kind].items():
        yield Found(id, "built-in", target, partial(pkgutil.resolve_name, target))
    for id, held in registry.registered(kind).items():
        yield Found(id, "call", held.owner, partial(getattr, held, "factory"))
    yield from _in_folders(config, kind)
    yield from _in_packages(kind)


def available(config: Config, kind: Kind) -> dict[str, Found]:
    found: dict[str, Found] = {}
    for each in candidates(config, kind):
        found.setdefault(each.id, each)
    return found


def missing(noun: str, id: str, known: Collection[str]) -> str:
    meant = documents.closest(id, known)
    hint = f" (did you mean {meant!r}?)" if meant else ""
    others = f"there are: {', '.join(sorted(known))}" if known else "none is installed"
    return f"there is no {noun} {id!r}{hint}; {others}"


def _in_folders(config: Config, kind: Kind) -> Iterator[Found]:
    for id, entry in config.plugins.entries.items():
        if entry.path is None:
            continue
        found = Found(id, "folder", str(entry.path), lambda: None)
        try:
            manifest = folders.manifest(entry.path)
        except ConfigError as error:
            yield replace(found, problem=str(error))  # of either kind, for all that can be told
            continue
        if target := manifest.targets.get(kind):
            yield replace(found, load=partial(folders.load, entry.path, target))


def _in_packages(kind: Kind) -> Iterator[Found]:
    points = entry_points(group=GROUP[kind])
    for id in sorted(points.names):
        claims = list(points.select(name=id))
        packages = ", ".join(sorted(point.dist.name for point in claims if point.dist))
        clash = f"several packages offer it ({packages}), so uninstall all but one"
        yield Found(id, "package", packages, claims[0].load, clash if len(claims) > 1 else None)
