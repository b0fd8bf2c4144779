"""What runs under strace: writes that each carry a mark, which is printed once acknowledged."""

import asyncio
import os
import pickle
import signal
import sqlite3
import sys
from pathlib import Path

from engines import Host
from engines.testing import ScriptedModel
from tests.faults.patching import after_steps, patch
from tests.support.agents import run
from tests.support.messages import calls, reply, user
from transcript import CallOutcome, Store
from transcript.consumers import positions
from transcript.db.postgres import backend as postgres
from transcript.db.sqlite import file as sqlite_file
from transcript.db.sqlite import wal as sqlite_wal
from transcript.drafts import admission, steering


def mark(number):
    return f"<mark {number}>"


def text(number):
    return mark(number) * 2  # a page's end can cut only one


async def commit(store, number, acknowledge):
    chat, key = f"chat/{number % 8}", str(number)
    result = await store.commit_turn(chat, [user(text(number))], advancement_key=key)
    acknowledge(result.status, number)


async def start_call(attempt, window):
    await attempt.start_call(window, [], [], engine="test", model=None, tokens=0, budget=0)


async def draft(store, number, acknowledge):
    attempt = await store.drafts.admit(f"d/{number}", [user(text(number))], advancement_key="k")
    acknowledge("admitted", number)
    window = await store.window(attempt.session_key)
    await attempt.add([reply(text(number + 1))])
    acknowledge("added", number + 1)
    await start_call(attempt, window)
    await attempt.end_call(CallOutcome(error=OSError(text(number + 2))))
    acknowledge("failed", number + 2)
    await start_call(attempt, window)
    await attempt.add([reply(text(number + 3))], ends_call=CallOutcome())
    acknowledge("replied", number + 3)
    await start_call(attempt, window)
    await attempt.commit([reply(text(number + 4))])
    acknowledge("ended", number + 4)


async def beside_a_start(store, number):
    """Commits that share the writer's batch with a call's start, ahead of it and behind it."""
    attempt = await store.drafts.admit(f"s/{number}", [user("go")], advancement_key="k")
    window = await store.window(attempt.session_key)
    for place in range(3):
        writes = [commit(store, number + 2 * place + n, say) for n in range(2)]
        writes.insert(place, start_call(attempt, window))
        await asyncio.gather(*writes)


def say(what, number):
    os.write(1, f"{what} {mark(number)}\n".encode())


def lap(name):
    """For writes that can carry no mark. The trace counts the syncs since the lap before."""
    os.write(1, f"<lap {name}>\n".encode())


def name_of(step):
    return f"{type(step).__module__}.{type(step).__name__}"


async def work(store, rounds):
    """Alone, then many at once, each of them racing a retry of itself."""
    for start in range(0, rounds * 100, 100):
        for number in (start, start + 1, start + 1):
            await commit(store, number, say)
        await draft(store, start + 2, say)
        together = [commit(store, start + 10 + n // 2, say) for n in range(32)]
        await asyncio.gather(*together, *(draft(store, start + n, say) for n in (50, 60, 70)))
        await beside_a_start(store, start + 80)


async def every_step(store, _):
    """One at a time, each after a call's start. A lap has the name of its last step."""
    ran = []
    after_steps(lambda step, *_: ran.append(step))

    async def between():
        lap(name_of(ran[-1]))
        await start_call(calling, window)
        lap("start")

    async def job(_):
        await between()

    async def streamed_reply():
        calling.emitter()("tw")
        await calling.add([reply("two")], ends_call=CallOutcome())

    calling = await store.drafts.admit("calling", [user("go")], advancement_key="k")
    window, hold = await store.window("calling"), positions.Hold("chat", "job:b", 1, 10**9)
    lap("ready")
    await start_call(calling, window)
    lap("start")
    await store.commit_turn("chat", [user("go")], advancement_key="a")
    await between()
    attempt = await store.drafts.admit("chat", [user("go")], advancement_key="b")
    await between()
    for write in (
        lambda: attempt.add([reply("one")]),
        attempt.renew,
        attempt.commit,
        lambda: store.add_note("chat", {}),
        lambda: store.consumers.run("chat", "job:a", job),
        lambda: store.backend.step(positions.CLAIM, positions.Claiming(*hold, False, False)),
        lambda: store.backend.step(positions.RENEW, hold),
        lambda: store.backend.step(positions.RELEASE, hold),
        lambda: calling.add([reply("one")], ends_call=CallOutcome()),
        lambda: calling.end_call(CallOutcome()),
        streamed_reply,
    ):
        await write()
        await between()
    await store.drafts.steer("calling", user("also"), advancement_key="also")
    lap(name_of(steering.STEER))
    await calling.take_steering()
    lap(name_of(steering.TAKE))
    await calling.release()
    lap(name_of(ran[-1]))
    waiting = await store.drafts.resume("calling")
    lap(name_of(admission.ADMIT))
    await store.backend.step(admission.WITHDRAW, waiting._hold)
    lap(name_of(admission.WITHDRAW))


async def whole_turns(store, _):
    """Each has two model calls and a tool. The first also makes the WAL."""
    async with Host(store, background=False) as host:
        for number in range(3):
            lap("ready")
            await run(host, str(number), "go", ScriptedModel(calls("a"), "done"))
            lap("turn")
            await host.idle()


async def die_unanswered(store, _):
    await commit(store, 0, lambda *_: os.kill(os.getpid(), signal.SIGKILL))


async def retry(store, _):
    await commit(store, 0, say)


def never_syncs(at_first="NORMAL"):
    """Its connections ignore the writer's wish for synchronous=FULL."""
    connect = sqlite_file.connect

    def deaf(action, name, value, *_):
        ignored = (action, name, value) == (sqlite3.SQLITE_PRAGMA, "synchronous", "FULL")
        return sqlite3.SQLITE_IGNORE if ignored else sqlite3.SQLITE_OK

    def careless(*arguments, **options):
        driver = connect(*arguments, **options)
        driver.execute(f"PRAGMA synchronous={at_first}")
        driver.set_authorizer(deaf)
        return driver

    patch(sqlite_file, "connect", careless)


def never_syncs_after_a_start():
    never_syncs(at_first="FULL")


def trusts_what_it_recovers():
    patch(sqlite_wal.Wal, "sync", lambda _: None)


def takes_the_servers_default():
    patch(postgres, "_terms_of_a_write", lambda timeout, synced: "SELECT 1")


async def main(location, part, rounds):
    async with Store.open(location) as store:
        await part(store, rounds)


if __name__ == "__main__":
    location, part, rounds, flaw, server = pickle.loads(Path(sys.argv[1]).read_bytes())
    if flaw:
        flaw()
    if server:
        server.start()
    try:
        asyncio.run(main(location, part, rounds))
    finally:
        if server:
            server.stop()
