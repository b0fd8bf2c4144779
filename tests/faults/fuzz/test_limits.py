"""Outsize input, in a process that dies if it takes much memory or CPU time.

The caps are many times what each case needs, and a small part of what it would take unchecked.
"""

import asyncio
import io
import resource
from itertools import count, repeat

import pytest
import zstandard

from engines import Host
from engines.errors import ConfigError
from engines.plugins import documents
from engines.plugins.config import load_config
from tests.exchange import files
from tests.faults.fuzz.sources import OPENCLAW, as_database
from tests.support.children import child
from tests.support.messages import calls, exchange, result, user
from tests.support.stores import dump, fill
from transcript import InvalidInput, Replacement, Store, limits
from transcript.exchange.documents import VALUE_SIZE
from transcript.exchange.files import LINE_BYTES
from transcript.limits import MIB

MEMORY, CPU_SECONDS = 3072 * MIB, 90


def nested(levels, wrap, value=0):
    for _ in range(levels):
        value = wrap(value)
    return value


def cycle():
    value = []
    value += [value, value]
    return value


VALUES = {
    "long text": lambda: "x" * limits.MESSAGE_BYTES,
    "deep": lambda: nested(100_000, lambda inner: {"a": inner}),
    "one level too deep": lambda: nested(limits.NESTING, lambda inner: [inner]),
    "a cycle": cycle,
    "shared lists": lambda: nested(100, lambda inner: [inner, inner]),
    "shared tuples": lambda: nested(100, lambda inner: (inner, inner)),
    "shared text": lambda: ["x" * MIB] * 100_000,
    "a shared key": lambda: [{"x" * MIB: 0}] * 100_000,
    "shared numbers": lambda: [[10**299] * 1000] * 100_000,
    "a huge integer": lambda: 1 << 10**8,
    "a huge integer as a key": lambda: {1 << 10**8: 0},
    "endless": count,
}


async def values_are_refused(store, _):
    [entry, *_] = (await store.read("chat")).entries
    for make in VALUES.values():
        message = user(make())
        for call in (
            store.commit_turn("chat", [message], advancement_key="k"),
            store.commit_turn("chat", exchange(1), advancement_key="k", metadata=message),
            store.drafts.admit("chat", [message], advancement_key="k"),
            store.add_note("chat", message),
            store.update_metadata("chat", message),
            store.rewrite_transcript_entries("chat", [Replacement(entry.id, message)]),
        ):
            with pytest.raises(InvalidInput):
                await call


async def arguments_are_refused(store, _):
    huge, long = 1 << 10**8, "x" * limits.MESSAGE_BYTES
    for call in (
        store.commit_turn("chat", repeat(user("hi")), advancement_key="k"),
        store.commit_turn("chat", [user("x" * MIB)] * 100_000, advancement_key="k"),
        store.commit_turn("chat", exchange(1), advancement_key="k", pinned=range(10**18)),
        store.commit_turn("chat", exchange(1), advancement_key=long),
        store.commit_turn(huge, exchange(1), advancement_key="k"),
        store.update_metadata("chat", {"a": "x" * limits.METADATA_BYTES}),
        store.rewrite_transcript_entries("chat", (Replacement(str(n), {}) for n in count())),
        store.create_successor("chat", summary=long),
        store.read("chat", limit=huge),
        store.read("chat", long),
        store.conversations(cursor=long),
        store.window("chat", token_budget=huge),
        store.search("x", conversation="chat", limit=huge),
        store.search.entries(repeat(("chat", 1))),
        store.erase(text=long, conversation="chat"),
    ):
        with pytest.raises(InvalidInput) as refusal:
            await call
        assert len(str(refusal.value)) < 500
    with pytest.raises(InvalidInput):
        Host(store, tools=repeat({"name": "tool"}))


def bomb(unit, size):
    out = io.BytesIO()
    with zstandard.ZstdCompressor(level=1).stream_writer(out, closefd=False) as packer:
        for _ in range(size // MIB):
            packer.write(unit * (MIB // len(unit)))
    return out.getvalue()


def packed_in(table, column, data):
    """A store of OpenClaw whose first session is that data."""
    window = {"session_id": OPENCLAW[table][0]["session_id"], "session_key": "k"}
    row = OPENCLAW[table][0] | {column: data}
    empty = {name: [] for name in OPENCLAW}
    return as_database(empty | {"session_windows": [window], table: [row]})


async def files_are_refused(store, folder):
    for name, size in (("line.jsonl", LINE_BYTES + 1), ("document.json", VALUE_SIZE + 1)):
        with (folder / name).open("wb") as sparse:
            sparse.write(b'[\n{"role":\n' if name == "document.json" else b"{")
            sparse.truncate(size)
    long, many = bomb(b"x", 64 * MIB) * 1000, bomb(b"0\n", 64 * MIB) * 8
    written = {
        "deep.json": b"[" * 10 * MIB,
        "number.json": b'[{"role": "user", "content": ' + b"9" * 10 * MIB + b"}]",
        "event.sqlite": packed_in("transcript_events", "event_zstd", long),
        "cold.sqlite": packed_in("session_transcript_cold_archives", "archive_blob", long),
        "long.sqlite": packed_in("session_transcript_archives", "archive_blob", long),
        "many.sqlite": packed_in("session_transcript_archives", "archive_blob", many),
    }
    for name, data in written.items():
        (folder / name).write_bytes(data)
    for path in folder.iterdir():
        [outcome] = await files.run(store, path)
        assert outcome.status == "refused", path.name


async def settings_are_refused(_, folder):
    room = documents.LARGEST - 100
    for text in (
        "#" * (documents.LARGEST + 1),
        "a" + ".a" * (room // 2) + " = 1",
        "[a" + '."a"' * (room // 4) + "]",
        "a = " + "[" * room,
        "a = " + "9" * room,
        "mistake = [\n" + "1,\n" * (room // 3) + "]",
    ):
        (folder / "config.toml").write_text(text)
        with pytest.raises(ConfigError):
            load_config(folder / "config.toml")


async def awkward_texts_are_served(store, _):
    """Each is quadratic for some pattern, tokenizer or normaliser that is used without care."""
    for n, unit in enumerate(["a", " ", "\u0316\u0301", "\u094d\u093c", "a.", "\\", "[", "哈"]):
        text = "a" + unit * (50_000 // len(unit))
        turn = [user(text), calls("c", arguments=text), result("c", text), *exchange(0)]
        await store.commit_turn(f"chat-{n}", turn, advancement_key="k")
        assert (await store.window(f"chat-{n}")).tokens > 0
        assert await store.search("answer", conversation=f"chat-{n}")
    await store.commit_turn("marks", [user("a" + "\u0301\u0316" * 600_000)], advancement_key="k")
    assert await store.search("a", conversation="marks")


async def awkward_queries_are_served(store, _):
    await store.commit_turn("long", [user("b c " + "a " * 50_000)], advancement_key="k")
    assert not await store.search(f'"b {"a " * 10_000}"', conversation="long")
    assert not await store.search(" ".join(['"b a"'] * 3_000), conversation="long")
    assert await store.search("a b " * (limits.MESSAGE_BYTES // 4), conversation="long")


async def capped(pipe, case, location, folder):
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY, MEMORY))
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    async with Store.open(location) as store:
        await fill(store, 1)
        before = await dump(store)
        await case(store, folder)
        wrote = await dump(store) != before
    used = resource.getrusage(resource.RUSAGE_SELF)
    pipe.send((wrote, used.ru_utime + used.ru_stime, used.ru_maxrss // 1024))


@pytest.mark.parametrize(
    ("case", "writes"),
    [
        (values_are_refused, False),
        (arguments_are_refused, False),
        (files_are_refused, False),
        (settings_are_refused, False),
        (awkward_texts_are_served, True),
        (awkward_queries_are_served, True),
    ],
)
async def test_within_the_caps(case, writes, sqlite_path, tmp_path):
    (folder := tmp_path / "files").mkdir()
    async with child(capped, case, sqlite_path, folder) as process:
        await asyncio.to_thread(process.process.join)  # its cap on CPU time ends it
        assert await process.exit_code() == 0
        wrote, seconds, peak = await process.hear()
    assert wrote == writes
    print(f"{case.__name__}: {seconds:.1f} s of CPU, {peak} MiB at the peak")
