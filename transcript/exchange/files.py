"""A file being imported, read as JSON lines, a JSON document or SQLite, and never changed."""

import io
import json
import re
import sqlite3
from codecs import BOM_UTF8
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import IO, Any

import msgspec

from transcript import limits
from transcript.errors import InvalidInput
from transcript.exchange import documents, unpacking
from transcript.exchange.steps import Problem
from transcript.messages.parts import mapping
from transcript.models import Json

LINE_BYTES = 4 * limits.MESSAGE_BYTES
_OPENING = 50  # lines by which a format is recognised
_PRETTY = re.compile(rb'\{\s*\n\s*"')

Line = tuple[int, int, Any]  # its number, where to read it again, and its value or a `Problem`

_decode = msgspec.json.Decoder().decode


def parse(data: bytes | str) -> Any:
    try:
        return _decode(data)
    except msgspec.DecodeError:  # only `json` reads a lone surrogate or NaN, and names the line
        text = data if isinstance(data, str) else data.decode("utf-8-sig", "surrogatepass")
        return json.loads(text, parse_constant=str)


def parse_line(number: int, data: bytes | str) -> Any:
    try:
        return parse(data)
    except UnicodeError:
        return Problem(number, "not UTF-8 text; skipped")
    except (ValueError, RecursionError):
        return Problem(number, "not valid JSON; skipped")


def bare(path: Path) -> Path:
    """A path without its suffix, which is the same once the file is compressed."""
    return (path.with_suffix("") if path.suffix in (".gz", ".zst") else path).with_suffix("")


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
    learnt: dict[Any, Any] = field(default_factory=dict)  # by readers, in the whole import
    _opened: IO[bytes] | None = None

    @property
    def stem(self) -> str:
        return bare(self.path).name

    def open(self, offset: int = 0) -> IO[bytes]:
        """Its content from an offset, unpacked and in UTF-8, to be read until `close`."""
        self._opened = self._opened or unpacking.as_utf8(self.path.open("rb"))
        return io.BufferedReader(unpacking.Cursor(self._opened, offset), 1 << 16)

    def close(self) -> None:
        if self._opened:
            self._opened.close()
            self._opened = None

    def key_or(self, default: str) -> str:
        """The session key of the file's one conversation."""
        return self.prefix + (default if self.key is None else self.key)

    def key_for(self, own: str) -> str:
        """The session key of one of the file's conversations, which had a key of its own."""
        return self.prefix + (own if self.key is None else f"{self.key}/{own}")

    def lines(self, offset: int = 0, number: int = 1) -> Iterator[Line]:
        """The lines that are not blank."""
        if not offset and self.open().read(3) == BOM_UTF8:
            offset = 3
        with self.open(offset) as file:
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
        record: Json = parse(self.open(offset).readline())
        return record

    def items(self) -> Iterator[Any]:
        """The members of its JSON list, or of the lists in a zipped data export."""
        with self.path.open("rb") if self.is_zip else self.open() as file:
            try:
                for stream in unpacking.exported(file) if self.is_zip else [file]:
                    for item in documents.items(stream):
                        self.position = file.tell()
                        yield item
            except unpacking.DAMAGED as error:
                reason = f"The zip file cannot be read ({error})"
                raise InvalidInput(f"{reason}. Download it again, or unpack it.") from None

    def begins_with(self, *fields: str) -> bool:
        """Whether the first of its `items` is an object that has these fields."""
        if not self.is_zip and f'"{fields[0]}"'.encode() not in self.start:
            return False
        with suppress(*() if self.is_zip else (InvalidInput,)):  # a later reader will say why
            return all(name in self._first_item for name in fields)
        return False

    @cached_property
    def _first_item(self) -> Json:
        return mapping(next(self.items(), None))

    @cached_property
    def start(self) -> bytes:
        return self.open().read(limits.MIB).removeprefix(BOM_UTF8).lstrip()

    @cached_property
    def is_document(self) -> bool:
        """Whether it is plainly no JSONL. A long list on one line must not be parsed to tell."""
        long = self.start.startswith(b"[") and b"\n" not in self.start
        return bool(_PRETTY.match(self.start)) or (long and not self.is_named_jsonl)

    @property
    def is_named_jsonl(self) -> bool:
        return self.path.name.removeprefix(self.stem).lower().startswith((".jsonl", ".ndjson"))

    @cached_property
    def opening(self) -> list[Json]:
        """The objects on the first lines."""
        if self.is_database or self.is_zip or self.is_document:
            return []
        return [value for *_, value in islice(self.lines(), _OPENING) if isinstance(value, dict)]

    @property
    def is_zip(self) -> bool:
        return self.start.startswith(unpacking.ZIP)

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
