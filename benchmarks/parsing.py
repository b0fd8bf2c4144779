"""Jobs that feed a parser `n` of whatever it finds hardest. A path's name is their session key."""

import json
import sqlite3
from collections.abc import Awaitable, Callable, Iterable
from contextlib import closing, suppress
from pathlib import Path

import zstandard

from engines import Host
from engines.context.overflow import overflow_of
from engines.errors import ConfigError
from engines.plugins.config import load_config
from transcript import InvalidInput, Store
from transcript.exchange import export, import_paths
from transcript.models import Json

Job = Callable[[Store, Path, int], Awaitable[None]]

# Runs on which a careless pattern, tokenizer or normaliser is quadratic.
_UNITS = ("a", " ", "\n", "1", "a.", "aB", "\\", "[", "<a>", '"', "\u0316\u0301", "哈")


def _said(role: str, content: object) -> Json:
    return {"role": role, "content": content}


async def _serve(store: Store, key: str, turn: list[Json]) -> None:
    await store.commit_turn(key, turn, advancement_key="first")
    await store.commit_turn(
        key, [_said("user", "On."), _said("assistant", "Yes.")], advancement_key="next"
    )
    assert await store.search("yes", conversation=key)
    async with Host(store, context_window=10**8) as host:
        await host.assemble(key, dialect="openai-responses")
        assert (await host.compact(key, force=True)).ok


async def _texts(store: Store, path: Path, n: int) -> None:
    roles = ("user", "assistant")
    await _serve(
        store, path.name, [_said(role, f"a{unit * n}") for unit in _UNITS for role in roles]
    )


async def _calls(store: Store, path: Path, n: int) -> None:
    calls = [{"type": "tool_use", "id": f"c{i}", "name": "f", "input": {"a": i}} for i in range(n)]
    results = [{"type": "tool_result", "tool_use_id": f"c{i}", "content": "x"} for i in range(n)]
    turn = [_said("user", "Go."), _said("assistant", calls), _said("user", results)]
    await _serve(store, path.name, turn)


async def _queries(store: Store, path: Path, n: int) -> None:
    names = " ".join(f"file{i}.py" for i in range(n // 4))
    turn = [_said("user", "b c " + "a " * n), _said("user", names)]
    await store.commit_turn(path.name, turn, advancement_key="first")
    assert not await store.search(f'"b {"a " * (n // 2)}"', conversation=path.name)
    assert await store.search(names, conversation=path.name)


async def _import(store: Store, path: Path, key: str | None = None) -> None:
    results = [each async for each in import_paths(store, [path], key=key or path.name)]
    assert all(each.status == "imported" for each in results) and results[0].messages


def _lines(records: Callable[[int], Iterable[Json]]) -> Job:
    async def job(store: Store, path: Path, n: int) -> None:
        with path.open("w") as file:
            file.writelines(f"{json.dumps(record)}\n" for record in records(n))
        await _import(store, path)

    return job


def _pi(n: int) -> Iterable[Json]:
    """Edits of the newest prompt, then a reset, then a branch from before it."""
    yield {"type": "session", "id": "s", "version": 3}
    for i in range(n):
        if i == n // 2:
            yield {"type": "reset", "id": "reset"}
        parent = i - 3 if i % 10 == 9 else i - 1
        message = _said(("user", "assistant")[i % 2], "text")
        yield {"type": "message", "id": str(i), "parentId": str(parent), "message": message}


def _claude_code(n: int) -> Iterable[Json]:
    """Turns of ten records, each of whose prompts is edited four times."""
    for i in range(n):
        role = "assistant" if i % 10 else "user"
        parent = str(i // 50 * 50 - 1 if role == "user" else i - 1)
        yield {"type": role, "uuid": str(i), "parentUuid": parent, "message": _said(role, "text")}


def _codex(n: int) -> Iterable[Json]:
    for i in range(n // 2):
        yield {"type": "response_item", "payload": _said(("user", "assistant")[i % 2], "text")}
        event = "thread_rolled_back" if i % 10 == 9 else ("user_message", "other")[i % 2]
        yield {"type": "event_msg", "payload": {"type": event, "num_turns": 1}}
        if i % 50 == 49:
            yield {"type": "compacted", "payload": {"message": f"Up to {i}."}}


async def _document(store: Store, path: Path, n: int) -> None:
    messages = [_said(("user", "assistant")[i % 2], "text") for i in range(n)]
    path.write_text(json.dumps({"messages": messages}, indent=1))
    await _import(store, path)


async def _openclaw(store: Store, path: Path, n: int) -> None:
    pack = zstandard.ZstdCompressor().compress
    with closing(sqlite3.connect(path)) as database, database:
        database.executescript("""
            CREATE TABLE session_nodes
                (session_key, current_session_id, spawned_by, parent_session_key);
            CREATE TABLE session_windows AS SELECT 's' session_id, 'k' session_key, 1 created_at;
            CREATE TABLE transcript_events
                (session_id, seq, event_json, event_zstd, PRIMARY KEY (session_id, seq));
        """)
        rows = ((seq, pack(json.dumps(each).encode())) for seq, each in enumerate(_pi(n)))
        database.executemany("INSERT INTO transcript_events VALUES ('s', ?, NULL, ?)", rows)
    await _import(store, path)


async def _restore(store: Store, path: Path, n: int) -> None:
    await _lines(_codex)(store, path, n)
    with path.open("wb") as out:
        await export(store, [path.name], out)
    await _import(store, path, f"{path.name}/again")


async def _settings(store: Store, path: Path, n: int) -> None:
    entries = "".join(f"[plugins.entries.p{i}]\nenabled = true\n" for i in range(n // 4))
    for text in (entries, f"{entries}mistake = 1", "mistake = [\n" + "1,\n" * n + "]"):
        path.write_text(text)
        with suppress(ConfigError):
            load_config(path)


async def _arguments(store: Store, path: Path, n: int) -> None:
    for text in ("1" * n, "c1.f.0123456789ab." + "1" * n, "prompt length " * (n // 14)):
        overflow_of(RuntimeError(text))
        for call in (store.read("chat", text), store.conversations(cursor=text), store.read(text)):
            with suppress(InvalidInput):
                await call


JOBS: dict[str, tuple[Job, int]] = {  # with the usual `n`
    "awkward text": (_texts, 5_000),
    "calls in one message": (_calls, 300),
    "search queries": (_queries, 2_000),
    "pi": (_lines(_pi), 3_000),
    "Claude Code": (_lines(_claude_code), 3_000),
    "Codex": (_lines(_codex), 3_000),
    "JSON document": (_document, 5_000),
    "OpenClaw database": (_openclaw, 2_000),
    "export and restore": (_restore, 2_000),
    "configuration": (_settings, 2_000),
    "cursors, keys and errors": (_arguments, 1_000_000),
}
