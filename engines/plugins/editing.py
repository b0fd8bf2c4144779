"""Changing one setting in TOML that a person wrote, and nothing else in it."""

import tomllib
from collections.abc import MutableMapping
from contextlib import suppress
from typing import Any

import tomlkit
from tomlkit.exceptions import TOMLKitError

from engines.errors import ConfigError

Value = str | bool | None


def edited(text: str, place: tuple[str, ...], value: Value) -> str:
    """The text with `value` at `place`. None removes the setting.

    Among dotted keys tomlkit can put a new table where it captures its neighbours, so a result
    counts only if it reads back as intended. A new table is safe at the end of the file.
    """
    intended = tomllib.loads(text, parse_float=str)  # as text, because NaN equals nothing
    _set(intended, place, value)
    for attempt in (_in_place, _at_the_end):
        with suppress(TOMLKitError, ValueError):
            result = attempt(text, place, value)
            if _said(tomllib.loads(result, parse_float=str)) == _said(intended):
                return result
    change = "remove it" if value is None else f"set it to {tomlkit.item(value).as_string()}"
    raise ConfigError(f"{'.'.join(place)} cannot be changed safely. Edit the file and {change}.")


def _in_place(text: str, place: tuple[str, ...], value: Value) -> str:
    document = tomlkit.parse(text)
    _set(document, place, value)
    return tomlkit.dumps(document)


def _at_the_end(text: str, place: tuple[str, ...], value: Value) -> str:
    return f"{text.rstrip()}\n\n{tomlkit.dumps(_nested(place, value))}"


def _set(table: MutableMapping[str, Any], place: tuple[str, ...], value: Value) -> None:
    name, rest = place[0], place[1:]
    if rest and name in table:
        _set(table[name], rest, value)
    elif value is None:
        table.pop(name, None)
    else:
        table[name] = _nested(rest, value)


def _nested(place: tuple[str, ...], value: Value) -> Any:
    return {place[0]: _nested(place[1:], value)} if place else value


def _said(table: dict[str, Any]) -> dict[str, Any]:
    """Without its empty tables, which come and go with the way that keys are written."""
    values = {name: _said(it) if isinstance(it, dict) else it for name, it in table.items()}
    return {name: value for name, value in values.items() if value != {}}
