"""Importing files and folders: finding the files, recognising each, and writing what it holds."""

import asyncio
import os
import sqlite3
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from pathlib import Path
from types import ModuleType

from transcript.errors import Conflict, InvalidInput, NotFound
from transcript.exchange import writer
from transcript.exchange.files import File
from transcript.exchange.readers import pi
from transcript.exchange.report import Imported
from transcript.store import Store

# Each has `claims(file)` and `read(file)`. The first to claim a file reads it.
_FORMATS: dict[str, ModuleType] = {
    "pi": pi,
}
_SUFFIXES = {".jsonl", ".ndjson", ".json", ".traj", ".sqlite", ".sqlite3", ".db"}
_UNREADABLE = (InvalidInput, OSError, sqlite3.Error)


async def import_paths(
    store: Store,
    paths: Iterable[str | os.PathLike[str]],
    *,
    key: str | None = None,
    prefix: str = "",
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> AsyncIterator[Imported]:
    """Import each conversation found, and yield what it added. Repeat it to add what is new.

    `key` names the conversation of a single file, and `prefix` goes before every key. `progress`
    hears the bytes done and their total. A file that fails is reported, and the others go on.
    """
    given = [Path(path) for path in paths]
    if key is not None and (len(given) != 1 or given[0].is_dir()):
        raise InvalidInput("A key names the conversation of one file. For more, give a prefix.")
    files = await asyncio.to_thread(list, _find(given, key, prefix, Path(store.backend.location)))
    done, total = 0, sum(file.size for file in files)
    for index in range(len(files)):
        file = files[index]

        def tick(file: File = file, done: int = done) -> None:
            progress(done + min(file.position, file.size), total)

        async for result in _import(store, file, file.path in given, tick):
            yield result
        done += file.size
        progress(done, total)
        vars(file).pop("opening", None)  # or a folder's first lines would all stay in memory


async def _import(
    store: Store, file: File, named: bool, tick: Callable[[], None]
) -> AsyncIterator[Imported]:
    result = Imported(str(file.path))
    try:
        result.format = await asyncio.to_thread(_recognise, file)
        if result.format is None:
            result.status = "refused" if named else "skipped"
            result.reason = _why_not(file)
            yield result
            return
        sources = _FORMATS[result.format].read(file)
        while source := await asyncio.to_thread(next, sources, None):
            one = Imported(result.path, result.format, source.session_key)
            try:
                await writer.write(store, source, one, tick)
            except (Conflict, *_UNREADABLE) as error:
                one.status = "conflict" if isinstance(error, Conflict) else "refused"
                one.reason = str(error)
            yield one
    except _UNREADABLE as error:
        result.status, result.reason = "refused", str(error)
        yield result


def _recognise(file: File) -> str | None:
    return next((name for name, reader in _FORMATS.items() if reader.claims(file)), None)


def _why_not(file: File) -> str:
    if not file.size:
        return "The file is empty."
    if "transcript_entries" in file.tables:
        return "It is a transcript store. Run `transcript export` on it, and import the result."
    return "No transcript was recognised in it. `transcript import --help` lists the formats."


def _find(paths: list[Path], key: str | None, prefix: str, store: Path) -> Iterator[File]:
    """The store's own file is never opened: closing it would drop SQLite's locks."""

    def is_store(path: Path) -> bool:
        return os.path.isfile(store.expanduser()) and path.samefile(store.expanduser())  # noqa: PTH113

    for path in paths:
        if path.is_dir():
            for found in sorted(path.rglob("*"), key=str):
                suffixes = {suffix.lower() for suffix in found.suffixes}
                wanted = found.suffix.lower() in _SUFFIXES or ".jsonl" in suffixes
                if wanted and found.is_file() and not is_store(found):
                    yield File(
                        found, found.relative_to(path).with_suffix("").as_posix(), key, prefix
                    )
        elif not path.exists():
            raise NotFound(f"There is no file or folder {path}. Check the path.")
        elif not path.is_file():
            raise InvalidInput(f"{path} is a pipe or a device. Save it as a file first.")
        elif is_store(path):
            raise InvalidInput(f"{path} is the store itself. Name the transcript to import.")
        else:
            yield File(path, path.stem, key, prefix)
