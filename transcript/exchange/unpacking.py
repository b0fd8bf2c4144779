"""Getting at the text inside a file that is compressed, zipped, or not in UTF-8."""

import gzip
import io
import json
import os
import re
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from functools import partial
from typing import IO, Any

import zstandard

from transcript import limits
from transcript.errors import InvalidInput, LimitExceeded

UNPACKED_BYTES = 4096 * limits.MIB
ZIP = b"PK\3\4"

_GZIP, _ZSTD = b"\x1f\x8b", b"\x28\xb5\x2f\xfd"
_EXPORTED = re.compile(r"(?:^|/)conversations[^/]*\.(jsonl?|zip)$", re.I)
# `zipfile` raises the last for a password, or for a method of compression that it lacks.
DAMAGED = (EOFError, zlib.error, zstandard.ZstdError, zipfile.BadZipFile, RuntimeError)


def as_utf8(file: IO[bytes]) -> IO[bytes]:
    """The file itself, or its text in a temporary file that has no name and so leaves nothing."""
    start = file.read(4)
    if start.startswith((_GZIP, _ZSTD)):
        file.seek(0)
        kind = "zstd" if start == _ZSTD else "gzip"
        with file:
            try:
                file = _kept(_from_zstd(file) if start == _ZSTD else _from_gzip(file))
            except (gzip.BadGzipFile, *DAMAGED) as error:
                raise InvalidInput(
                    f"It is a damaged {kind} file ({error}). Copy it again."
                ) from None
        start = file.read(4)
    encoding = json.detect_encoding(start)
    if encoding.startswith("utf-8"):
        return file
    file.seek(0)
    with io.TextIOWrapper(file, encoding, newline="") as text:
        try:
            return _kept(map(str.encode, _pieces(text)))
        except UnicodeError:
            raise InvalidInput(
                f"It begins as {encoding.upper()} text, and goes on as something else. "
                "Save it as UTF-8."
            ) from None


def exported(file: IO[bytes], *, nested: bool = False) -> Iterator[IO[bytes]]:
    """The lists of conversations in a data export. A privacy portal puts one zip in another."""
    with zipfile.ZipFile(file) as archive:
        for member in archive.infolist():
            found = _EXPORTED.search(member.filename)
            if not found or (nested and found[1].lower() == "zip"):
                continue
            _check(member.file_size if found[1].lower() != "zip" else 0)
            with archive.open(member) as inner:
                yield from exported(inner, nested=True) if found[1].lower() == "zip" else [inner]


class Cursor(io.RawIOBase):
    """One of several places at which an open file is being read."""

    def __init__(self, file: IO[bytes], offset: int) -> None:
        self._file, self._offset = file, offset

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._offset

    def readinto(self, buffer: Any) -> int:
        count = os.preadv(self._file.fileno(), [buffer], self._offset)
        self._offset += count
        return count


def _pieces(stream: Any) -> Iterator[Any]:
    while piece := stream.read(limits.MIB):
        yield piece


def _from_gzip(file: IO[bytes]) -> Iterator[bytes]:
    with gzip.open(file) as stream:
        yield from _pieces(stream)


def _from_zstd(file: IO[bytes]) -> Iterator[bytes]:
    """The library's own stream ends in silence where a file is cut short."""
    frame = zstandard.ZstdDecompressor().decompressobj()
    for data in iter(partial(file.read, 1024), b""):  # which unpack to 32 MiB at most
        while data:
            if frame.eof:
                frame = zstandard.ZstdDecompressor().decompressobj()
            yield frame.decompress(data)
            data = frame.unused_data
    if not frame.eof:
        raise EOFError("it is cut short")


def _kept(pieces: Iterator[bytes]) -> IO[bytes]:
    copy = tempfile.TemporaryFile()  # noqa: SIM115
    try:
        for piece in pieces:
            _check(copy.tell() + len(piece))
            copy.write(piece)
        copy.seek(0)
    except BaseException:
        copy.close()
        raise
    return copy


def _check(size: int) -> None:
    if size > UNPACKED_BYTES:
        raise LimitExceeded(
            f"It holds over {UNPACKED_BYTES >> 30} GiB. Unpack it, and import it as UTF-8 text."
        )
