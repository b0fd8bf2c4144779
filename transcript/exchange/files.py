"""A file being imported, read as JSON lines or as a SQLite database and never changed."""

import json
import sqlite3
from codecs import BOM_UTF8
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec

from transcript import limits
from transcript.errors import InvalidInput
from transcript.exchange.steps import Problem
from transcript.models import Json

LINE_BYTES = 4 * limits.MESSAGE_BYTES
_OPENING = 50  # lines by which a format is recognised

Line = tuple[int, int, Any]  # its number, where to read it again, and its value or a `Problem`

_decode = msgspec.json.Decoder().decode


def parse(data: bytes | str) -> Any:
    try:
        return _decode(data)
    except msgspec.DecodeError:  # only `json` reads a lone surrogate or NaN, and names the line
        return json.loads(data, parse_constant=str)


def parse_line(number: int, data: bytes | str) -> Any:
    try:
        return parse(data)
    except UnicodeError:
        return Problem(number, "not UTF-8 text; skipped")
    except (ValueError, RecursionError):
        return Problem(number, "not valid JSON; skipped")


def not_a_record(number: int, value: object) -> Problem:
    return value if isinstance(value, Problem) else Problem(number, "not a JSON object; skipped")


@dataclass
class File:
    path: Path
    size: int
    name: str  # its path from the folder that was asked for, less the suffix
    key: str | None = None
    prefix: str = ""
    parent: str | None = None  # the key, less the prefix, of the log that it was found beside
    position: int = 0  # how far reading has come, in bytes

    def key_or(self, default: str) -> str:
        """The session key of the file's one conversation."""
        return self.prefix + (default if self.key is None else self.key)

    def key_for(self, own: str) -> str:
        """The session key of one of the file's conversations, which had a key of its own."""
        return self.prefix + (own if self.key is None else f"{self.key}/{own}")

    def lines(self, offset: int = 0, number: int = 1) -> Iterator[Line]:
        """The lines that are not blank."""
        with self.path.open("rb", buffering=1 << 16) as file:
            if not offset and file.read(3) == BOM_UTF8:
                offset = 3
            file.seek(offset)
            while data := file.readline(LINE_BYTES):
                if len(data) == LINE_BYTES:
                    raise InvalidInput(
                        f"Line {number} is over {LINE_BYTES // limits.MIB} MiB. Split or remove it."
                    )
                if not data.isspace():
                    yield number, offset, parse_line(number, data)
                number += 1
                self.position = offset = offset + len(data)

    def again(self, offset: int) -> Json:
        with self.path.open("rb") as file:
            file.seek(offset)
            record: Json = parse(file.readline())
        return record

    @cached_property
    def opening(self) -> list[Json]:
        """The objects on the first lines."""
        if self.is_database:
            return []
        return [value for *_, value in islice(self.lines(), _OPENING) if isinstance(value, dict)]

    @cached_property
    def is_database(self) -> bool:
        with self.path.open("rb") as file:
            return file.read(16) == b"SQLite format 3\0"

    @cached_property
    def tables(self) -> set[str]:
        if not self.is_database:
            return set()
        with self.database() as database:
            query = "SELECT name FROM sqlite_master WHERE type = 'table'"  # a view may be endless
            return {name for (name,) in database.execute(query)}

    @contextmanager
    def database(self) -> Iterator[sqlite3.Connection]:
        """One snapshot. A file that nobody has open is read without making side files for it."""
        path = self.path.resolve()
        in_use = any(Path(f"{path}-{side}").exists() for side in ("wal", "journal"))
        uri = f"{path.as_uri()}?{'mode=ro' if in_use else 'immutable=1'}"
        with closing(sqlite3.connect(uri, uri=True, check_same_thread=False)) as database:
            database.execute("BEGIN")
            yield database
