"""What an operation is set against: the fastest peer, or else bare SQL and parsing."""

import asyncio
import json
import sqlite3
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, closing
from importlib import import_module
from subprocess import DEVNULL
from typing import Any

from benchmarks.contenders import Contender, openai_agents
from benchmarks.survey.inputs import KEY, NEEDLE, PREFIX
from benchmarks.survey.site import Job, Site, Step, fresh
from benchmarks.workload import WINDOW, flatten
from transcript.messages import count_tokens

Sql = Callable[..., Awaitable[list[Any]]]

_CHAT = f"conversation_id = (SELECT id FROM transcript_conversations WHERE session_key = '{KEY}')"
_BODIES = f"SELECT body FROM transcript_entries WHERE {_CHAT}"
_GROUP = f"session_key >= '{PREFIX}' AND session_key < '{PREFIX[:-1]}0'"


@asynccontextmanager
async def _driver(site: Site) -> AsyncIterator[Sql]:
    """Each statement is a transaction. SQLite's run in a thread, as they must beside a loop."""
    if site.bench.server:
        server = await import_module("asyncpg").connect(site.location)
        try:
            await server.execute("CREATE TABLE IF NOT EXISTS floor (body TEXT)")
            yield server.fetch
        finally:
            await server.close()
        return
    file = sqlite3.connect(site.location, isolation_level=None, check_same_thread=False)
    with closing(file):
        file.executescript("PRAGMA synchronous=FULL; CREATE TABLE IF NOT EXISTS floor (body TEXT)")
        yield lambda sql, *values: asyncio.to_thread(
            lambda: file.execute(sql.replace("$1", "?"), values).fetchall()
        )


@asynccontextmanager
async def _peer(site: Site) -> AsyncIterator[Contender]:
    """The peer that `make bench` finds fastest, holding the input's turns but not its past."""
    kind = openai_agents.SQLAlchemy if site.bench.server else openai_agents.SQLite
    async with site.bench.location() as location, kind(location) as peer:
        await peer.seed(KEY, site.turns[-WINDOW:])
        yield peer


def _bare(name: str, run: Step) -> Job:
    return Job(name, run, through=_driver)


def _sql(name: str, sql: str) -> Job:
    return _bare(name, lambda site: site.via(sql))


def _parsed(name: str, sql: str, then: Callable[[Any], object] = id) -> Job:
    async def run(site: Site) -> None:
        for (body,) in await site.via(sql.replace("$SEQ", str(site.entry.seq))):
            then(json.loads(body))

    return _bare(name, run)


def newest(count: int) -> Job:
    return _parsed(f"SQL and parse: {count} messages", f"{_BODIES} ORDER BY seq DESC LIMIT {count}")


async def _sync_turn(site: Site) -> None:
    await site.via("INSERT INTO floor VALUES ($1)", json.dumps(site.turn))


async def _sync_steps(site: Site) -> None:
    """A durable turn counts and stores each step, and each model call needs a window."""
    for message in site.turn:
        count_tokens(message)
        await site.via("INSERT INTO floor VALUES ($1)", json.dumps(message))
    if not site.input.bulky:
        await newest(WINDOW).run(site)


async def _parse_and_sync(site: Site) -> None:
    text = site.source.read_text(encoding="utf-8")
    for line in text.split("\n")[:-1]:
        json.loads(line)
    await site.via("INSERT INTO floor VALUES ($1)", text)


async def _full_text(site: Site) -> None:
    with closing(sqlite3.connect(":memory:")) as memory:
        memory.execute("CREATE VIRTUAL TABLE words USING fts5(body, content='')")
        memory.executemany("INSERT INTO words VALUES (?)", map(tuple, await site.via(_BODIES)))


async def python(*arguments: str) -> None:
    process = await asyncio.create_subprocess_exec(
        sys.executable, *arguments, stdout=DEVNULL, stderr=DEVNULL
    )
    if await process.wait():
        raise RuntimeError(f"python {' '.join(arguments)} failed.")


async def _connect(site: Site) -> None:
    async with _driver(site) as sql:
        await sql(f"{_BODIES} LIMIT 1")


ROW = _sql("SQL: one row", f"SELECT * FROM transcript_conversations WHERE session_key = '{KEY}'")
LISTING = _sql(
    "SQL: 100 rows", "SELECT * FROM transcript_conversations ORDER BY updated_at DESC LIMIT 100"
)
CONNECT = Job("connect, and read one row", _connect)
MESSAGE = _parsed("SQL and parse: the message", f"{_BODIES} AND seq = $SEQ")
EVENTS = _parsed("SQL and parse: every event", f"{_BODIES} AND kind <> 'message'")
EVERYTHING = _parsed("SQL and parse: every message", _BODIES)
GROUP = _parsed(
    "SQL and parse: 1% of conversations",
    "SELECT body FROM transcript_entries WHERE conversation_id IN "
    f"(SELECT id FROM transcript_conversations WHERE {_GROUP})",
)
COUNTED = _parsed(
    f"SQL, parse and tiktoken: {WINDOW} messages",
    f"{_BODIES} ORDER BY seq DESC LIMIT {WINDOW}",
    count_tokens,
)
ALL_COUNTED = _parsed("SQL, parse and tiktoken: every message", _BODIES, count_tokens)
SCAN = _sql(
    "SQL: scan every body", f"SELECT count(*) FROM transcript_entries WHERE body LIKE '%{NEEDLE}%'"
)
COPY = _sql("SQL: copy every body", f"INSERT INTO floor {_BODIES}")
SYNC = _sql("sync one row", "INSERT INTO floor VALUES ('')")
SYNC_TURN = _bare("dump and sync the turn", _sync_turn)
SYNC_STEPS = _bare("count and sync each step", _sync_steps)
IMPORT = _bare("parse the file, and sync it", _parse_and_sync)
FULL_TEXT = _bare("FTS5 in memory: every message", _full_text)
INTERPRETER = Job("start the interpreter", lambda _: python("-c", "pass"))

PEER_COMMIT = Job("peer: add_items", lambda s: s.via.commit(fresh(), s.turn), through=_peer)
PEER_WINDOW = Job("peer: get_items", lambda s: s.via.load(KEY, WINDOW), through=_peer)
PEER_POP = Job("peer: pop_item", lambda s: s.via.session(KEY).pop_item(), through=_peer)
PEER_CLEAR = Job(
    "peer: clear_session",
    lambda s: s.via.session(KEY).clear_session(),
    before=lambda s: s.via.commit(KEY, flatten(s.turns[-1:])),
    through=_peer,
)
