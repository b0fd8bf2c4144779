"""Opening a large store of 0.1.0, which migrates it.

Each user has ten conversations of 25 turns, with two recorded model calls to a turn. One user's
rows are written in that release's schema, and SQL copies them for the others.
"""

import asyncio
import json
import random
from collections import defaultdict
from time import perf_counter
from typing import Any

from alembic import command
from alembic.config import Config
from sqlalchemy import Connection, MetaData, func, insert, select

from benchmarks.bench import Bench
from benchmarks.lines import Line
from benchmarks.measure import in_fresh_process, peak
from benchmarks.workload import flatten, make_turns
from transcript import Store
from transcript.db.location import backend_for
from transcript.db.migrate import migrations_folder
from transcript.messages import role_of, text_of

_CHATS, _TURNS, _PASSAGES = 10, 25, 12  # of a user, of a conversation, and recalled for a turn
_ENTRIES = _CHATS * _TURNS * 4
_AT, _DAY = 1_700_000_000_000_000, "2023-11-14"
_FIRST = "user-0/"

Rows = dict[str, list[dict[str, Any]]]


async def first_opening(bench: Bench) -> list[Line]:
    lines = []
    for entries, recalling in ((1_000_000, False), (100_000, True)):
        users = bench.size(entries // _ENTRIES, quick=2)
        rows, sent = _one_user(recalling)
        async with bench.location() as location:
            await _write(location, rows, users)
            took, most = await in_fresh_process(_migrate, location)
            async with Store.open(location) as store:
                last = f"user-{users - 1}/"
                request = await store.calls.request(f"{last}{_CHATS}", 2 * _TURNS - 1)
                if recalling and text_of(request.messages[-1]) != sent.replace(_FIRST, last):
                    raise AssertionError("A recorded request does not read back as it was sent.")
        name = f"migration of {users * _ENTRIES:,} entries" + ", recalling across chats" * recalling
        lines += [Line(name, "ms", took), Line(f"{name}, peak memory", "MB", most, 300)]
    return lines


async def _migrate(location: str) -> tuple[float, float]:
    start = perf_counter()
    async with Store.open(location):
        return (perf_counter() - start) * 1000, peak()


def _one_user(recalling: bool) -> tuple[Rows, str]:
    """Its rows by table, and the passages that were recalled last."""
    chats = {n: flatten(make_turns(_TURNS, n)) for n in range(1, _CHATS + 1)}
    rows: Rows = defaultdict(list)
    rng, recalled = random.Random(0), ""

    def add(table: str, /, **values: Any) -> None:
        rows[table].append({"conversation_id": chat, **values})

    for chat, messages in chats.items():
        head = len(messages)
        rows["conversations"].append(
            {"id": chat, "session_key": f"{_FIRST}{chat}", "nonce": 1, "session_id": "0-1"}
            | {"head_seq": head, "head_nonce": 1, "reset_seq": 0, "last_key": str(_TURNS - 1)}
            | {"messages": head, "turns": _TURNS, "changed": False}
            | {"created_at": _AT, "updated_at": _AT}
        )
        for name in ("index", "engine:legacy"):
            idle = {"token": 0, "lease_until": 0, "failures": 0, "parked": False}
            add("consumers", name=name, position=head, reached=head, **idle)
        add("texts", digest="system", body=json.dumps({"value": "Be brief. " * 200}))
        for seq, message in enumerate(messages, 1):
            body, key = json.dumps(message), str((seq - 1) // 4)
            flags = dict.fromkeys(("aborted", "retracted", "pinned"), False)
            said = {"kind": "message", "role": role_of(message), "size": len(body), "body": body}
            where = {"seq": seq, "nonce": 1, "advancement_key": key, "created_at": _AT}
            add("entries", revision=1, **where, **said, **flags)
        for turn in range(_TURNS):
            key = str(turn)
            add("turns", advancement_key=key, first_seq=4 * turn + 1, last_seq=4 * turn + 4)
            passages = []
            if recalling:
                recalled = _recalled(rng, {n: each for n, each in chats.items() if n != chat})
                add("texts", digest=key, body=json.dumps({"role": "user", "content": recalled}))
                passages = [{"text": key}]
            for step in range(2):
                parts = [{"turn": key, "from": 0, "to": 2 * step}, *passages]
                request = json.dumps({"system_prompt": "system", "parts": parts})
                call = {"nonce": 1, "session_id": "0-1", "engine": "legacy", "request": request}
                call |= {"tokens": 1, "budget": 1, "started_at": _AT, "ended_at": _AT}
                add("calls", number=2 * turn + step + 1, advancement_key=key, **call)
    return rows, recalled


def _recalled(rng: random.Random, chats: dict[int, list[dict[str, Any]]]) -> str:
    """As `retrieval` wrote them: whole short messages, and a stretch of each long one."""
    lines = []
    for chat in rng.sample(sorted(chats), _PASSAGES // 3):
        lines.append(f"[{_DAY} in {_FIRST}{chat}]")
        for message in rng.sample([m for m in chats[chat] if "tool_calls" not in m], 3):
            text = text_of(message)
            lines.append(f"{role_of(message)}: {text[:600]}{'…' * (len(text) > 600)}")
    return "<recalled>\n" + "\n".join(lines) + "\n</recalled>"


async def _write(location: str, rows: Rows, users: int) -> None:
    config = Config(attributes={"location": location})
    config.set_main_option("script_location", str(migrations_folder()))
    await asyncio.to_thread(command.upgrade, config, "0001")
    backend, released = backend_for(location, timeout=30), MetaData()

    def begin(connection: Connection) -> None:
        released.reflect(connection, only=[f"transcript_{name}" for name in rows])
        for name, values in rows.items():
            connection.execute(insert(released.tables[f"transcript_{name}"]), values)

    def copy(connection: Connection, user: int) -> None:
        for name in rows:
            table = released.tables[f"transcript_{name}"]
            columns: dict[str, Any] = dict(table.c.items())
            owner = table.c["id" if name == "conversations" else "conversation_id"]
            columns[owner.name] = owner + user * _CHATS
            if named := {"conversations": "session_key", "texts": "body"}.get(name):
                columns[named] = func.replace(table.c[named], _FIRST, f"user-{user}/")
            theirs = select(*columns.values()).where(owner <= _CHATS)
            connection.execute(insert(table).from_select(list(columns), theirs))

    try:
        await backend.connect()
        await backend.write(begin)
        for user in range(1, users):
            await backend.write(copy, user)
    finally:
        await backend.close()
