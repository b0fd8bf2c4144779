"""Importing files and folders: finding the files, recognising each, and writing what it holds."""

import asyncio
import os
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from types import ModuleType

from transcript import validation
from transcript.errors import InvalidInput, NotFound
from transcript.exchange import report, restore, writer
from transcript.exchange.files import File, bare
from transcript.exchange.readers import (
    chatgpt,
    claude_ai,
    claude_code,
    codex,
    gemini_cli,
    message_lists,
    openai_agents,
    openclaw,
    pi,
)
from transcript.exchange.report import Imported
from transcript.exchange.steps import Source
from transcript.log import conversations
from transcript.store import Store

# The first that `claims` a file reads it.
_FORMATS: dict[str, ModuleType] = {
    "export": restore,
    "openclaw": openclaw,
    "openai-agents": openai_agents,
    "pi": pi,
    "claude-code": claude_code,
    "codex": codex,
    "gemini-cli": gemini_cli,
    "chatgpt": chatgpt,
    "claude-ai": claude_ai,
    "messages": message_lists,
}
_SUFFIXES = (
    *(".jsonl", ".ndjson", ".json", ".traj", ".sqlite", ".sqlite3", ".db"),
    *(".zip", ".json.gz", ".json.zst"),
)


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
    learnt: dict[object, object] = {}
    files.reverse()
    while files:
        file = files.pop()  # and so let go of its first lines afterwards
        file.learnt = learnt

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
    except report.UNREADABLE as error:
        report.fail(whole, error)
    finally:
        file.close()
    if whole.reason:
        yield whole


async def _write(
    store: Store, file: File, name: str, tick: Callable[[], None]
) -> AsyncIterator[Imported]:
    sources = _FORMATS[name].read(file)
    if first := await asyncio.to_thread(next, sources, None):
        if isinstance(first, Source) and first.apart and await _holds(store, first.apart):
            first = first.apart
        blank = partial(Imported, str(file.path), name)
        async for result in writer.write(store, chain([first], sources), blank, tick):
            yield result


async def _holds(store: Store, source: Source) -> bool:
    found = await store.backend.read(conversations.find, validation.session_key(source.session_key))
    return found is not None and found.metadata.get("imported_from") == source.origin


def _recognise(file: File) -> str | None:
    if file.start[257:262] == b"ustar":  # whose lines would pass for those of one file
        raise InvalidInput("It is a tar archive. Unpack it, and import the folder.")
    return next((name for name, reader in _FORMATS.items() if reader.claims(file)), None)


def _why_not(file: File) -> str:
    if not file.size:
        return "The file is empty."
    if "transcript_entries" in file.tables:
        return "It is a transcript store. Run `transcript export` on it, and import the result."
    if file.is_zip:
        return (
            "It is a zip file, but no data export of ChatGPT or Claude.ai with conversations in "
            "it. Unpack it, and import the folder."
        )
    if not (file.is_database or file.start.startswith((b"{", b"["))):
        return (
            "It holds no conversation, and does not begin as JSON or SQLite. If a comment or a "
            "Markdown fence stands before the JSON, remove that."
        )
    return "It holds no conversation in a format that `transcript import --help` lists."


def _find(paths: list[Path], key: str | None, prefix: str, store: Path | None) -> Iterator[File]:
    """The store's own file is never opened: closing it would drop SQLite's locks."""

    def is_store(path: Path) -> bool:
        return store is not None and path.samefile(store)

    def within(folder: Path, parent: str | None = None) -> Iterator[File]:
        for path in sorted(folder.rglob("*"), key=str):
            name = bare(path.relative_to(folder)).as_posix()
            wanted = path.name.lower().endswith(_SUFFIXES) or ".jsonl." in path.name
            if wanted and path.is_file() and not is_store(path):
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
            yield File(path, path.stat().st_size, bare(path).name, key, prefix)
            yield from within(bare(path) / "subagents", key or bare(path).name)
