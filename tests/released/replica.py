"""A process of 0.1.0 that is running when its store is upgraded: `replica.py PART LOCATION`.

It runs on the released code, so it imports nothing of the tests. It speaks in lines of JSON.
"""

import asyncio
import itertools
import json
import sys
from datetime import timedelta

from engines import Host
from engines.builtin.retrieval import Retrieval
from engines.testing import ScriptedModel
from transcript import Replacement, Store, TranscriptError

TURN = [{"role": "user", "content": "A quokka?"}, {"role": "assistant", "content": "No."}]


def say(value):
    print(json.dumps(value), flush=True)


async def outcome(work):
    try:
        await work
    except TranscriptError as error:
        return f"{type(error).__name__}: {error}"


async def answer(host, key, name):
    async with host.turn(key, "A quokka?", advancement_key=name) as turn:
        await turn.call_model(ScriptedModel("No."))


async def job(turn, lease):
    lease.state.put("seen", turn.advancement_key)


async def busy(store):
    """Whole turns and bare commits, until each fails. It names those that were acknowledged."""

    async def lane(key, write):
        for name in map(str, itertools.count()):
            if error := await outcome(write(key, name)):
                break
            say({"stored": [key, name]})
        say({"error": error})

    async with Host(store, lease=1) as host:
        writes = {
            "host": lambda key, name: answer(host, key, name),
            "bare": lambda key, name: store.commit_turn(key, TURN, advancement_key=name),
        }
        await asyncio.gather(*(lane(f"{k}/{n}", w) for k, w in writes.items() for n in range(4)))


async def idle(store):
    """With warm caches and a turn under way, it waits for a line and then tries everything."""
    [first, _] = (await store.commit_turn("chat", TURN, advancement_key="first")).entries
    await store.commit_turn("chat", TURN, advancement_key="edit", replaces="first")
    await store.window("chat")
    attempt = await store.drafts.admit("open", TURN[:1], advancement_key="k", lease=600)
    async with Host(store) as host:
        await answer(host, "hosted", "first")
        await store.index()
        say("ready")
        await asyncio.to_thread(sys.stdin.readline)
        calls = {
            "window": lambda: store.window("chat"),
            "read": lambda: store.read("chat"),
            "commit": lambda: store.commit_turn("chat", TURN, advancement_key="late"),
            "begin": lambda: store.commit_turn("new", TURN, advancement_key="late"),
            "turn": lambda: answer(host, "hosted", "late"),
            "add": lambda: attempt.add(TURN[1:]),
            "finish": attempt.commit,
            "resume": lambda: store.drafts.resume("open"),
            "note": lambda: store.add_note("chat", {"a": 1}),
            "metadata": lambda: store.update_metadata("chat", {"a": 1}),
            "rewrite": lambda: store.rewrite_transcript_entries(
                "chat", [Replacement(first.id, TURN[0] | {"content": "An emu?"})]
            ),
            "pin": lambda: store.pin("chat", first.id),
            "compact": lambda: store.create_successor("chat", summary="Animals."),
            "pop": lambda: store.pop("chat"),
            "reset": lambda: store.reset("chat"),
            "fork": lambda: store.fork("chat", "copy"),
            "job": lambda: store.consumers.catch_up("chat", "job", job),
            "due": lambda: store.work.due(["job"]),
            "index": lambda: store.index(["chat"]),
            "rebuild": store.rebuild,
            "notice": lambda: store.notices.post("kind", "name", {"a": 1}, live_for=1),
            "erase": lambda: store.erase(text="quokka", everywhere=True),
            "prune": lambda: store.prune(older_than=timedelta(microseconds=1)),
            "delete": lambda: store.delete("chat"),
        }
        say({name: await outcome(call()) for name, call in calls.items()})


async def recalling(store):
    """Calls whose records copy passages of other conversations. It gives what each one sent."""
    for n, text in enumerate(["The locker code is 4711.", "The locker is " + "very " * 400]):
        await store.commit_turn(f"user/{n}", [TURN[0] | {"content": text}], advancement_key="k")
    await store.index()
    async with Host(store, lambda: Retrieval(prefix="*/")) as host:
        for key in "ab":
            async with host.turn("user/chat", f"Locker {key}?", advancement_key=key) as turn:
                await turn.call_model(ScriptedModel("No."))
    say([(await store.calls.request("user/chat", n)).messages for n in (1, 2)])


async def main(part, location):
    async with Store.open(location) as store:
        await {"busy": busy, "idle": idle, "recalling": recalling}[part](store)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
