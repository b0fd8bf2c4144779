"""The plugins that this process knows without looking: built in, or registered by a call."""

import threading
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from engines.errors import ConfigError

Kind = Literal["engine", "memory"]
Factory = Callable[..., Any]

KINDS: tuple[Kind, ...] = ("engine", "memory")
NOUN: dict[Kind, str] = {"engine": "engine", "memory": "memory plugin"}

# What each slot holds when no plugin is selected. No plugin may take these ids.
UNSELECTED: dict[Kind, str] = {"engine": "legacy", "memory": "none"}

# Import paths, so that a built-in and its dependencies load only when it is selected.
BUILT_IN: dict[Kind, dict[str, str]] = {
    "engine": {
        "legacy": "engines.builtin.legacy:Legacy",
        "lossless": "engines.builtin.lossless:Lossless",
        "retrieval": "engines.builtin.retrieval:Retrieval",
    },
    "memory": {"recall": "engines.builtin.retrieval:Recall"},
}


class Registration(NamedTuple):
    factory: Factory
    owner: str


_registered: dict[tuple[Kind, str], Registration] = {}
_lock = threading.Lock()


def register_context_engine(id: str, factory: Factory, *, owner: str | None = None) -> None:
    """Make an engine selectable by `id` in this process.

    `owner` is the plugin that it belongs to, by default `id`. Only its owner may replace it.
    """
    _register("engine", id, factory, owner)


def register_memory_plugin(id: str, factory: Factory, *, owner: str | None = None) -> None:
    """Make a memory plugin selectable by `id` in this process, under the rules for engines."""
    _register("memory", id, factory, owner)


def registered(kind: Kind) -> dict[str, Registration]:
    with _lock:
        return {id: found for (its_kind, id), found in _registered.items() if its_kind == kind}


def check_free(kind: Kind, id: str) -> None:
    if id in BUILT_IN[kind] or id == UNSELECTED[kind]:
        raise ConfigError(f"The {NOUN[kind]} id {id!r} is reserved. Choose another.")


def _register(kind: Kind, id: str, factory: Factory, owner: str | None) -> None:
    owner = id if owner is None else owner
    for name, value in (("id", id), ("owner", owner)):
        if not isinstance(value, str) or not value.strip():
            raise ConfigError(f"The {NOUN[kind]}'s {name} is {value!r}. Pass text, not blank.")
    if not callable(factory):
        raise ConfigError(f"The factory of {id!r} cannot be called. Pass a class or a function.")
    check_free(kind, id)
    with _lock:
        held = _registered.get((kind, id))
        if held is not None and held.owner != owner:
            raise ConfigError(
                f"The {NOUN[kind]} id {id!r} belongs to {held.owner!r}, not {owner!r}. "
                "Choose another."
            )
        _registered[kind, id] = Registration(factory, owner)
