"""Reading TOML that people write into models, and telling them where a mistake is."""

import re
import tomllib
from bisect import bisect_left
from collections.abc import Iterable, Mapping
from contextlib import suppress
from difflib import get_close_matches
from pathlib import Path
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic_core import ErrorDetails

from engines.errors import ConfigError

LARGEST = 256 * 1024  # characters
DEEPEST = 128  # parts of a dotted key, in which `tomllib` takes quadratic time and memory

_SEARCHED = 8 * LARGEST  # characters parsed to find a mistake's line, after which it goes without
_PART = r"""(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')"""
_DEEP_KEY = re.compile(rf"(?:^|[\[{{,])(?:[ \t]*+{_PART}[ \t]*+\.){{{DEEPEST}}}", re.MULTILINE)

_EXPECTED = {
    "bool_type": "must be true or false",
    "string_type": "must be text in quotes",
    "path_type": "must be a path in quotes",
    "dict_type": "must be a table",
    "model_type": "must be a table",
    "missing": "is missing",
}


class Table(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)


T = TypeVar("T", bound=Table)
Place = tuple[int | str, ...]


def read(file: Path) -> str:
    try:
        with file.open(encoding="utf-8-sig") as stream:
            text = stream.read(LARGEST + 1)
    except UnicodeDecodeError:
        raise ConfigError(f"{file} is not UTF-8 text. Save it as UTF-8.") from None
    except OSError as error:
        raise ConfigError(f"{file} cannot be read: {error.strerror}. Check the path.") from error
    if len(text) > LARGEST:
        raise ConfigError(f"{file} is over {LARGEST:,} characters. Keep data in another file.")
    return text


def parse(model: type[T], text: str, file: Path) -> T:
    if deep := _DEEP_KEY.search(text):
        line = text.count("\n", 0, deep.end()) + 1
        raise ConfigError(f"{file}, line {line}: a key has over {DEEPEST} parts. Shorten it.")
    try:
        data = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        last = text.rstrip("\n").count("\n") + 1
        reason = str(error).replace("end of document", f"line {last}")
        raise ConfigError(f"{file} is not valid TOML: {reason}. Correct it.") from None
    return validate(model, data, file, text)


def validate(
    model: type[T], data: Mapping[str, Any], file: Path | None = None, text: str = ""
) -> T:
    """Errors give places and never values, since settings hold secrets."""
    try:
        return model.model_validate(data, context=file)
    except ValidationError as error:
        mistakes = []
        for found in error.errors()[:5]:
            line = _line(text, found["loc"])
            where = f"{file or 'Configuration'}" + (f", line {line}" if line else "")
            place = ".".join(map(str, found["loc"])) or "it"
            mistakes.append(f"{where}: {place} {_fault(model, found)}")
        raise ConfigError(" ".join(mistakes)) from None


def closest(word: str, known: Iterable[str]) -> str | None:
    return next(iter(get_close_matches(word, list(known), n=1)), None)


def _fault(model: type[Table], found: ErrorDetails) -> str:
    if found["type"] != "extra_forbidden":
        return f"{_EXPECTED.get(found['type']) or found['msg'].removeprefix('Value error, ')}."
    *parents, key = found["loc"]
    table: Any = model
    for name in parents:  # a `dict[str, Table]` takes any name
        table = get_args(table)[1] if get_args(table) else table.model_fields[name].annotation
    known = [field.alias or name for name, field in table.model_fields.items()]
    if meant := closest(str(key), known):
        return f"is not a setting. Did you mean {meant}?"
    return f"is not a setting. There are: {', '.join(known)}."


def _line(text: str, place: Place) -> int | None:
    """Where the statement that defines `place` begins.

    TOML parsers keep no positions, so this finds the shortest start of the file that has it.
    """
    lines, room = text.split("\n"), _SEARCHED

    def defined_by(index: int) -> bool:
        nonlocal room
        for end in range(index + 1, len(lines) + 1):  # on to the end of a value of many lines
            if (room := room - len(start := "\n".join(lines[:end]))) < 0:
                break
            with suppress(tomllib.TOMLDecodeError):
                return _has(tomllib.loads(start), place)
        return False

    index = bisect_left(range(len(lines)), True, key=defined_by)
    return index + 1 if text and place and room >= 0 and index < len(lines) else None


def _has(data: Any, place: Place) -> bool:
    return not place or (
        isinstance(data, dict) and place[0] in data and _has(data[place[0]], place[1:])
    )
