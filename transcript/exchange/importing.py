"""Importing files and folders: finding the files, recognising each, and writing what it holds."""

import asyncio
import os
import sqlite3
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from pathlib import Path
from types import ModuleType

from transcript import validation
from transcript.errors import Conflict, InvalidInput, NotFound
from transcript.exchange import report, restore, writer
from transcript.exchange.files import File
from transcript.exchange.readers import (
    claude_code,
    codex,
    message_lists,
    openai_agents,
    openclaw,
    pi,
)
from transcript.exchange.report import Imported
from transcript.exchange.steps import LeftOut
from transcript.store import Store

# The first that `claims` a file reads it.
_FORMATS: dict[str, ModuleType] = {
    "export": restore,
    "openclaw": openclaw,
    "openai-agents": openai_agents,
    "pi": pi,
    "claude-code": claude_code,
    "codex": codex,
    "messages": message_lists,
}
_SUFFIXES = {".jsonl", ".ndjson", ".json", ".traj", ".sqlite", ".sqlite3", ".db"}
_UNREADABLE = (InvalidInput, OSError, sqlite3.Error, RecursionError, UnicodeError)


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
    given = [Path(path) for path in validation.listed(paths, "paths")]
    if key is not None and (len(given) != 1 or given[0].is_dir()):
        raise InvalidInput("A key names the conversation of one file. For more, give a prefix.")
    validation.key(prefix + (key or ""), "session key", may_be_empty=key is None)
    files = await asyncio.to_thread(list, _find(given, key, prefix, store.backend.path))
    done, total = 0, sum(file.size for file in files)
    named = set(given)
    files.reverse()
    while files:
        file = files.pop()  # and so let go of its first lines afterwards

        def tick(file: File = file, done: int = done) -> None:
            progress(done + min(file.position, file.size), total)

        async for result in _import(store, file, file.path in named, tick):
            yield result
        done += file.size
        progress(done, total)


async def _import(
    store: Store, file: File, named: bool, tick: Callable[[], None]
) -> AsyncIterator[Imported]:
    whole, empty = Imported(str(file.path)), True
    try:
        whole.format = await asyncio.to_thread(_recognise, file)
        if whole.format is not None:
            results = (
                restore.restore(store, file, tick)
                if whole.format == "export"
                else _write(store, file, whole.format, tick)
            )
            async for result in results:
                empty = False
                yield result
        if empty:
            whole.status, whole.reason = "refused" if named else "skipped", _why_not(file)
    except _UNREADABLE as error:
        report.fail(whole, error)
    if whole.reason:
        yield whole


async def _write(
    store: Store, file: File, name: str, tick: Callable[[], None]
) -> AsyncIterator[Imported]:
    sources = _FORMATS[name].read(file)
    while source := await asyncio.to_thread(next, sources, None):
        result = Imported(str(file.path), name, source.session_key)
        try:
            if isinstance(source, LeftOut):
                result.status, result.reason = "skipped", source.reason
            else:
                await writer.write(store, source, result, tick)
        except (Conflict, *_UNREADABLE) as error:
            report.fail(result, error)
        yield result


def _recognise(file: File) -> str | None:
    return next((name for name, reader in _FORMATS.items() if reader.claims(file)), None)


def _why_not(file: File) -> str:
    if not file.size:
        return "The file is empty."
    if "transcript_entries" in file.tables:
        return "It is a transcript store. Run `transcript export` on it, and import the result."
    return (
        "It holds no conversation in UTF-8 JSON or SQLite, of a format that "
        "`transcript import --help` lists."
    )


def _find(paths: list[Path], key: str | None, prefix: str, store: Path | None) -> Iterator[File]:
    """The store's own file is never opened: closing it would drop SQLite's locks."""

    def is_store(path: Path) -> bool:
        return store is not None and path.samefile(store)

    def within(folder: Path, parent: str | None = None) -> Iterator[File]:
        for path in sorted(folder.rglob("*"), key=str):
            wanted = path.suffix.lower() in _SUFFIXES or ".jsonl." in path.name
            if wanted and path.is_file() and not is_store(path):
                name = path.relative_to(folder).with_suffix("").as_posix()
                yield File(path, path.stat().st_size, name, None, prefix, parent)

    for path in paths:
        if path.is_dir():
            yield from within(path)
        elif not path.exists():
            raise NotFound(f"There is no file or folder {path}. Check the path.")
        elif not path.is_file():
            raise InvalidInput(f"{path} is a pipe or a device. Save it as a file first.")
        elif is_store(path):
            raise InvalidInput(f"{path} is the store itself. Name the transcript to import.")
        else:
            yield File(path, path.stat().st_size, path.stem, key, prefix)
            yield from within(path.with_suffix("") / "subagents", key or path.stem)
