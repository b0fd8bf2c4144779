"""On PostgreSQL, a rival commits between a statement's snapshot and its locks.

Each step must end just as it does when it is asked for after the rival's write.
"""

import asyncio
from contextlib import asynccontextmanager
from unittest.mock import AsyncMock

import asyncpg
import pytest

from tests.faults import broken
from tests.support.messages import reply, user
from tests.support.stores import until
from transcript import CallOutcome, Store, TranscriptError
from transcript.db.postgres import backend
from transcript.drafts import steering

SECRET, JOB = "hunter2", "job:a"
INPUT = [user(f"it is {SECRET}")]
GATE = 7  # an advisory lock


def start_call(attempt, window):
    about = {"engine": "test", "model": None, "tokens": 0, "budget": 0}
    return attempt.start_call(window, [], [], system_prompt=SECRET, if_current=True, **about)


def admit(store, chat, key="k", **options):
    return store.drafts.admit(chat, INPUT, advancement_key=key, lease=600, **options)


async def run_job(store, chat, job=None):
    """Returns how often it was called."""
    counted = AsyncMock(side_effect=job)
    await store.consumers.run(chat, JOB, counted, lease=600)
    return counted.await_count


async def begin_job(store, chat):
    """Returns what lets it finish."""
    began, go_on = asyncio.Event(), asyncio.Event()

    async def job(_):
        began.set()
        await go_on.wait()

    def finish():
        go_on.set()
        return running

    running = asyncio.create_task(run_job(store, chat, job))
    await began.wait()
    return finish


# These need a draft, and an attempt with a call under way.
OF_AN_ATTEMPT = {
    "add": lambda attempt, _: attempt.add([reply(SECRET)]),
    "reply": lambda attempt, _: attempt.add([reply(SECRET)], ends_call=CallOutcome()),
    "start_call": start_call,
    "end_call": lambda attempt, _: attempt.end_call(CallOutcome(error=OSError(SECRET))),
    "renew": lambda attempt, _: attempt.renew(),
    "release": lambda attempt, _: attempt.release(),
    "commit": lambda attempt, _: attempt.commit([reply(SECRET)]),
}
OF_A_STORE = {
    "admit": admit,
    "claim": run_job,
    "commit_turn": lambda store, chat: store.commit_turn(chat, INPUT, advancement_key="k"),
}
RIVALS = {
    "takeover": lambda store, chat: admit(store, chat, interrupt=True),
    "next turn": lambda store, chat: admit(store, chat, "next", interrupt=True),
    "same key": lambda store, chat: store.commit_turn(chat, INPUT, advancement_key="k"),
    "other key": lambda store, chat: store.commit_turn(chat, INPUT, advancement_key="next"),
    "steering": lambda store, chat: store.drafts.steer(chat, user("also"), advancement_key="also"),
    "stop": lambda store, chat: store.backend.write(steering.stop, chat, None),  # without its wait
    "job": run_job,
    "erasure": lambda store, chat: store.erase(text=SECRET, conversation=chat),
    "reset": lambda store, chat: store.reset(chat),
    "deletion": lambda store, chat: store.delete(chat),
}


@pytest.fixture
def location(postgres_url):
    return postgres_url


@pytest.fixture
async def gated(location, other):
    """A store whose statements wait, once they have their snapshot, while the gate is held."""
    async with Store.open(location) as store:
        waiting = f"SELECT pg_advisory_xact_lock_shared({GATE}),"
        for synced, terms in store.backend._terms.items():
            store.backend._terms[synced] = terms.replace("SELECT", waiting, 1)
        yield store


@pytest.fixture
async def keeper(postgres_database):
    connection = await asyncpg.connect(postgres_database)
    yield connection
    await connection.close()


@asynccontextmanager
async def held_up(keeper, *writes):
    """Yields the outcomes to come, when one statement has all the writes and waits at the gate."""
    waits = "SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND NOT granted"
    async with keeper.transaction():
        await keeper.execute(f"SELECT pg_advisory_xact_lock({GATE})")
        outcomes = asyncio.gather(*map(outcome_of, writes))
        await until(lambda: keeper.fetchval(f"{waits} AND objid = {GATE}"))
        yield outcomes


async def outcome_of(write):
    try:
        answer = await write()
    except TranscriptError as error:
        return type(error)
    answer = getattr(answer, "result", answer)
    return getattr(answer, "status", answer)


async def prepare(store, chat, step):
    await store.commit_turn(chat, INPUT, advancement_key="first")
    if step == "finish":
        return await begin_job(store, chat)
    if step in OF_A_STORE:
        return lambda: OF_A_STORE[step](store, chat)
    attempt, window = await admit(store, chat), await store.window(chat)
    await start_call(attempt, window)
    return lambda: OF_AN_ATTEMPT[step](attempt, window)


async def standing(store, chat):
    if not await store.conversation(chat):
        return None
    entries, draft = (await store.read(chat, kinds="all")).entries, await store.drafts.get(chat)
    job = await store.consumers.get(chat, JOB)
    return (
        (job.position, job.running),
        [(e.kind, e.advancement_key, e.aborted, e.role and e.message) for e in entries],
        draft and (draft.advancement_key, draft.messages, draft.running),
        draft and (draft.steering, draft.aborted),
        [(call.number, bool(call.ended_at), call.error) for call in await store.calls.list(chat)],
        (await store.erase(text=SECRET, conversation=chat, dry_run=True)).records,
        len((await store.verify(chat)).problems),
    )


async def race(store, other, keeper, step, rival):
    """How it went, then how it goes in turn, each with a bystander that has no rival."""
    chats = [f"{step}/{rival}/{n}" for n in range(4)]
    writes = [await prepare(store, chat, step) for chat in chats]

    async with held_up(keeper, *writes[:2]) as raced:
        await RIVALS[rival](other, chats[0])
    outcomes = await raced
    await RIVALS[rival](other, chats[2])
    outcomes += [await outcome_of(write) for write in writes[2:]]

    ends = [(each, await standing(other, chat)) for each, chat in zip(outcomes, chats, strict=True)]
    return ends[:2], ends[2:]


@pytest.mark.parametrize("step", [*OF_AN_ATTEMPT, *OF_A_STORE, "finish"])
async def test_a_step_with_an_old_snapshot_goes_as_if_it_came_later(
    gated, other, keeper, step, caplog
):
    for rival in RIVALS:
        raced, in_turn = await race(gated, other, keeper, step, rival)
        assert raced == in_turn, rival
    assert not caplog.records  # no statement failed


async def test_the_race_catches_a_guard_that_trusts_its_snapshot(gated, other, keeper, monkeypatch):
    monkeypatch.setattr(backend, "statement", broken.unfenced)

    for step, rival in [
        ("add", "takeover"),
        ("add", "erasure"),
        ("start_call", "takeover"),
        ("start_call", "steering"),
        ("commit", "stop"),
        ("commit", "takeover"),
        ("commit", "erasure"),
        ("claim", "job"),
        ("finish", "erasure"),
    ]:
        raced, in_turn = await race(gated, other, keeper, step, rival)
        assert raced[0] != in_turn[0], (step, rival)
