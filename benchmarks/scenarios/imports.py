"""Importing one large pi session, and a large file of each other kind, against only parsing it."""

import json
import resource
import sys
import tempfile
import zipfile
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from itertools import cycle, islice
from pathlib import Path
from time import perf_counter

import zstandard

from benchmarks.bench import Bench
from benchmarks.lines import Line
from benchmarks.measure import in_fresh_process
from benchmarks.workload import flatten, make_turns
from transcript import Store
from transcript.exchange import import_paths
from transcript.messages import said
from transcript.models import Json

_COMPACT_EVERY = 4000  # messages
_CHAT = 20  # messages in each conversation of a file that has many


async def large_file(bench: Bench) -> list[Line]:
    megabytes = bench.size(1000, quick=10)
    with tempfile.TemporaryDirectory(prefix=".bench-", dir=bench.folder) as folder:
        path = Path(folder, "session.jsonl").resolve()
        count = _write_session(path, megabytes * 10**6)
        before = await in_fresh_process(_parse, path)
        async with bench.location() as location:
            took, peak = await in_fresh_process(_import, location, path, count)
        parsing = (before + await in_fresh_process(_parse, path)) / 2
    name, target = f"import of {megabytes:,} MB", 6
    notes = (f"{count:,} messages. Indexing for search comes later, and is not included.",)
    return [
        Line(name, "ms", took, target, False, "json", took / parsing, {"json": parsing}, notes),
        Line(f"{name}, peak memory", "MB", peak, 300),
    ]


async def formats(bench: Bench) -> list[Line]:
    megabytes, lines = bench.size(100, quick=2), []
    for name in _KINDS:
        with tempfile.TemporaryDirectory(prefix=".bench-", dir=bench.folder) as folder:
            plain, path, count = _write(name, Path(folder).resolve(), megabytes * 10**6)
            parsing = await in_fresh_process(_parse, plain)
            async with bench.location() as location:
                took, peak = await in_fresh_process(_import, location, path, count)
        notes = (f"{count:,} messages, with {peak:.0f} MB of memory at the peak.",)
        title, others = f"import of {megabytes:,} MB: {name}", {"json": parsing}
        lines.append(Line(title, "ms", took, None, False, "json", took / parsing, others, notes))
    return lines


def _chatgpt(number: int, texts: list[str]) -> list[Json]:
    """Its last reply was generated twice."""
    nodes: Json = {}
    for n, text in enumerate(texts):
        is_reply = n % 2 or n == _CHAT - 2
        message = {
            "author": {"role": "assistant" if is_reply else "user"},
            "create_time": 1.7e9 + n,
            "content": {"content_type": "text", "parts": [text]},
        }
        nodes[f"m{n}"] = {"parent": f"m{min(n, _CHAT - 2) - 1}", "message": message}
    return [{"id": number, "title": "A chat", "mapping": nodes, "current_node": f"m{_CHAT - 1}"}]


def _claude_ai(number: int, texts: list[str]) -> list[Json]:
    messages = [
        {"uuid": n + 1, "sender": ("human", "assistant")[n % 2], "text": text}
        | {"content": [{"type": "text", "text": text}]}
        for n, text in enumerate(texts)
    ]
    return [{"uuid": number, "name": "A chat", "chat_messages": messages}]


def _sharegpt(_: int, texts: list[str]) -> list[Json]:
    turns = [{"from": ("human", "gpt")[n % 2], "value": text} for n, text in enumerate(texts)]
    return [{"conversations": turns}]


def _langchain(_: int, texts: list[str]) -> list[Json]:
    return [{"type": ("human", "ai")[n % 2], "data": {"content": t}} for n, t in enumerate(texts)]


def _gemini_cli(number: int, texts: list[str]) -> list[Json]:
    header: list[Json] = [{"sessionId": "s", "projectHash": "p"}] * (number == 1)
    return header + [
        {"id": f"{number}-{n}", "type": ("user", "gemini")[n % 2], "content": text}
        for n, text in enumerate(texts)
    ]


def _codex(_: int, texts: list[str]) -> list[Json]:
    items = [{"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(texts)]
    return [{"type": "response_item", "payload": {"type": "message"} | item} for item in items]


_KINDS: dict[str, tuple[str, Callable[[int, list[str]], list[Json]]]] = {
    "ChatGPT": (".zip", _chatgpt),
    "Claude.ai": (".zip", _claude_ai),
    "ShareGPT": (".json", _sharegpt),
    "LangChain": (".json", _langchain),
    "Gemini CLI": (".jsonl", _gemini_cli),
    "Codex": (".zst", _codex),
}


def _write(name: str, folder: Path, size: int) -> tuple[Path, Path, int]:
    """The records as JSONL, the file as users have it, and how many messages it holds."""
    suffix, make = _KINDS[name]
    texts = cycle(map(said, flatten(make_turns(1000))))
    lines, chats = list[str](), 0
    while size > 0:
        chats += 1
        added = list(map(json.dumps, make(chats, list(islice(texts, _CHAT)))))
        lines += added
        size -= sum(map(len, added))
    plain, path = folder / "plain.jsonl", folder / f"large{suffix}"
    plain.write_text("\n".join(lines))
    if suffix == ".zip":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            archive.writestr("conversations.json", f"[{','.join(lines)}]")
    elif suffix == ".json":
        path.write_text(f"[{','.join(lines)}]")
    else:
        path.write_bytes((zstandard.compress if suffix == ".zst" else bytes)(plain.read_bytes()))
    return plain, path, chats * _CHAT


def _write_session(path: Path, size: int) -> int:
    start, number, parent = datetime(2025, 1, 1, tzinfo=UTC), 0, None
    with path.open("w") as file:
        written = file.write(json.dumps({"type": "session", "version": 3, "id": "large"}) + "\n")
        for number, message in enumerate(cycle(flatten(make_turns(1000))), 1):
            at = (start + timedelta(seconds=number)).isoformat(timespec="milliseconds")
            entries = [{"type": "message", "id": _id(number), "message": message}]
            if number % _COMPACT_EVERY == 0:
                cut = {"summary": f"Up to {number}.", "firstKeptEntryId": _id(number - 99)}
                entries.append({"type": "compaction", "id": f"c{number}", **cut})
            for entry in entries:
                record = entry | {"parentId": parent, "timestamp": at}
                written += file.write(json.dumps(record, separators=(",", ":")) + "\n")
                parent = entry["id"]
            if written >= size:
                break
    return number


def _id(number: int) -> str:
    """Scattered like pi's own, which are random."""
    return f"{number * 2654435761 % 2**32:08x}"


async def _parse(path: Path) -> float:
    start = perf_counter()
    with path.open(encoding="utf-8") as file:
        for line in file:
            json.loads(line)
    return (perf_counter() - start) * 1000


async def _import(location: str, path: Path, count: int) -> tuple[float, float]:
    async with Store.open(location) as store:
        start = perf_counter()
        results = [each async for each in import_paths(store, [path])]
        took = (perf_counter() - start) * 1000
    if sum(each.messages for each in results) != count or any(each.problems for each in results):
        raise AssertionError(f"Expected {count:,} messages and no problem: {results[0]}")
    unit = 1 if sys.platform == "darwin" else 1024
    return took, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6
