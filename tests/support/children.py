"""Real processes, and the parts that they play. Each part takes a pipe to the test first."""

import asyncio
import multiprocessing
import os
import signal
from contextlib import asynccontextmanager
from multiprocessing.connection import wait

import transcript.store
from tests.support.messages import exchange, reply, tool_turn, user
from transcript import Store, TranscriptError
from transcript.log import lineage
from transcript.maintenance import deletion

# Children fork from a server that has done the slow imports, and has opened no store.
_context = multiprocessing.get_context("forkserver")
_preloaded = []

PATIENCE = 60


def preload(*modules):
    """Call it on import: the server starts with the first child."""
    _preloaded.extend(modules)
    _context.set_forkserver_preload(_preloaded)


preload(__name__, "pytest", "alembic.command", "transcript.db.postgres.backend")


class Child:
    def __init__(self, process, pipe):
        self.process, self.pipe = process, pipe

    async def hear(self):
        assert await asyncio.to_thread(self.pipe.poll, PATIENCE), "the child said nothing"
        return self.pipe.recv()

    async def exit_code(self):
        # The status can be read once, and every `start` tries to. So no other thread may read it.
        await asyncio.to_thread(wait, [self.process.sentinel], PATIENCE)
        return self.process.exitcode


@asynccontextmanager
async def child(part, *arguments):
    ours, theirs = _context.Pipe()
    process = _context.Process(target=_play, args=(part, theirs, *arguments))
    with ours:
        with theirs:
            process.start()
        try:
            yield Child(process, ours)
        finally:
            process.kill()
            process.join()


async def start_together(children):
    """Each of them has called `_ready`."""
    for each in children:
        assert await each.hear() == "ready"
    for each in children:
        each.pipe.send("go")


def _play(part, *arguments):
    asyncio.run(part(*arguments))


def _ready(pipe):
    pipe.send("ready")
    pipe.recv()


def _die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


async def open_and_commit(pipe, location, name, count):
    _ready(pipe)
    async with Store.open(location) as store:
        results = [
            await store.commit_turn("chat", tool_turn(f"{name}{n}"), advancement_key=f"{name}{n}")
            for n in range(count)
        ]
    pipe.send([result.status for result in results])


async def commit_until_killed(pipe, location):
    async with Store.open(location) as store:
        for n in range(100_000):
            await store.commit_turn("chat", tool_turn(n), advancement_key=f"turn-{n}")
            pipe.send(n)


async def die_before_the_acknowledgement(_, location):
    async with Store.open(location) as store:
        transcript.store.receipt = _die
        await store.commit_turn("chat", tool_turn(1), advancement_key="turn-1")


async def die_in_mid_compaction(_, location, target, kept):
    """The compaction is written, and not committed."""
    async with Store.open(location) as store:
        lineage.describe = _die
        await store.create_successor(target, summary="lost", first_kept_entry_id=kept)


async def die_in_mid_turn(_, location):
    async with Store.open(location) as store:
        attempt = await store.drafts.admit("chat", [user("go")], advancement_key="k", lease=0.01)
        await attempt.add([reply("working")])
        _die()


async def answer_the_head(pipe, location, name):
    async with Store.open(location) as store:
        seen = (await store.window("chat")).last_key
        _ready(pipe)
        try:
            pipe.send(
                await store.commit_turn(
                    "chat", exchange(name), advancement_key=name, after_key=seen
                )
            )
        except TranscriptError as error:
            pipe.send(error)


async def delete_and_die(pipe, location):
    deletion.STEP_ROWS = 10
    async with Store.open(location) as store:
        write = store.backend.write

        async def once(operation, *arguments):
            outcome = await write(operation, *arguments)
            return _die() if operation is deletion.purge_some else outcome

        store.backend.write = once
        await store.delete("chat")
