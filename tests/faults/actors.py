"""The parts that a cluster's processes play. They use only the public API, and never stop."""

import asyncio
import logging
import os
import random
import time
import traceback
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any

from engines import Host, Worker
from tests.faults import history, script
from tests.faults.history import digest, record, sights
from tests.faults.script import CHATS, Ledger
from transcript import (
    DraftBusy,
    InvalidInput,
    LeaseLost,
    Replacement,
    StaleRewrite,
    StaleTarget,
    Store,
    TranscriptError,
)
from transcript.messages.eraser import MARKER

CONTEXT_WINDOW = 4_000  # small, so that turns compact


@dataclass
class Part:
    name: str  # a role and a number, such as host-0
    seed: str
    location: str
    setup: Any
    lease: float
    timeout: float
    pause: float
    tolerate: tuple
    chats: list
    lanes: Any  # the number of each lane's next turn, in shared memory
    width: int  # lanes to a host
    cursors: dict


async def play(pipe, part):
    history.record_to(pipe.fileno())
    asyncio.get_running_loop().add_reader(pipe, os._exit, 1)  # the test is gone
    logging.getLogger().addHandler(_Complaints(logging.ERROR))
    CHATS[:] = part.chats
    if part.setup:
        part.setup(part.name)
    await ROLES[part.name.partition("-")[0]](part).run()


class _Complaints(logging.Handler):
    """Errors that reach no caller: a quarantine, failed background work, a forgotten task."""

    def emit(self, entry):
        record("error", self.format(entry))


class Actor:
    races = ()  # the errors that say another process came first

    def __init__(self, part):
        self.part, self.rng = part, random.Random(part.seed)
        self.number = int(part.name.partition("-")[2])

    async def run(self):
        while True:
            async with (
                self.surviving(),
                Store.open(self.part.location, timeout=self.part.timeout) as self.store,
            ):
                record("opened")
                await self.work()

    @asynccontextmanager
    async def surviving(self):
        try:
            yield
        except Exception as error:
            retryable = isinstance(error, TranscriptError) and error.retryable
            if retryable or isinstance(error, self.races + self.part.tolerate):
                record("retry", type(error).__name__)
            else:
                record("error", "".join(traceback.format_exception(error)))
            await asyncio.sleep(self.rng.uniform(0.01, 0.1))

    def host(self, kind=Host, **options):
        lease = self.part.lease
        return kind(self.store, Ledger, lease=lease, context_window=CONTEXT_WINDOW, **options)

    def signature(self):
        return f"{self.part.name}/{self.rng.getrandbits(32):x}"


async def use_tool(chat, key):
    """Where a host spends its time, holding its draft's lease."""
    await asyncio.sleep(0.002)


class Hosting(Actor):
    races = (LeaseLost,)

    async def work(self):
        width = self.part.width
        lanes = [(self.number * width + n) % len(self.part.lanes) for n in range(2 * width)]
        async with self.host() as host:
            await asyncio.gather(*(self.drive(host, lane) for lane in lanes))

    async def drive(self, host, lane):
        lanes = self.part.lanes
        while True:
            number = lanes[lane]
            if self.rng.random() < 0.1:  # a retry that comes late
                number = max(0, number - self.rng.randint(1, 30))
            key = script.key_of(lane, number)
            async with self.surviving():
                # Rivals mostly agree on the way, or `commit_turn` would win before any draft grew.
                drafted = (number % 2 == 0) != (self.rng.random() < 0.1)
                result = await (self.converse(host, key) if drafted else self.commit(key))
                record("turn", script.chat_of(key), key, result.status, sights(result.entries))
                # Unlocked, since a holder could be killed. A lost update only brings more retries.
                lanes[lane] = max(lanes[lane], number + 1)
            await asyncio.sleep(self.rng.uniform(0, 2 * self.part.pause))

    async def commit(self, key):
        author = f"{script.DIRECT}/{self.signature()}"
        messages = [script.message(key, n, author) for n in range(script.length_of(key))]
        return await self.store.commit_turn(script.chat_of(key), messages, advancement_key=key)

    async def converse(self, host, key):
        chat, author = script.chat_of(key), self.signature()
        if_busy = self.rng.choices(["wait", "raise", "interrupt"], [2, 2, 1])[0]
        question = script.message(key, 0, author)
        # Only this attempt ever offers it, and the other checks do not look where it goes.
        secret = f"secret/{author}/"
        carrying = {"metadata": {"secret": secret}, "system_prompt": secret}
        async with host.turn(
            chat, question, advancement_key=key, if_busy=if_busy, **carrying
        ) as turn:
            if len(turn.messages) > 1 and turn.result is None:
                record("takeover")

            async def model(_):
                return script.message(key, len(turn.messages), author)

            while not turn.done:
                position = len(turn.messages)
                if pending := turn.pending_calls:
                    await use_tool(chat, key)
                    await turn.add_result(pending[0], await model(None))
                else:
                    await turn.call_model(model)
                record("step", chat, key, position, digest(turn.messages[position]))
        return turn.result


class Working(Actor):
    async def work(self):
        async with self.host(Worker, jobs=[script.tally], prefix=script.PREFIX) as worker:
            await worker.run()


class Reading(Actor):
    async def work(self):
        await asyncio.gather(*map(self.tail, CHATS))

    async def tail(self, chat):
        cursors = self.part.cursors
        while True:
            async with self.surviving():
                limit = self.rng.choice([3, 20, 200])
                pages = self.store.follow(chat, cursors.get(chat), kinds="all", limit=limit)
                async for page in pages:
                    record("page", chat, page.cursor, sights(page.entries))
                    cursors[chat] = page.cursor
                    if not page.has_more:
                        await self.look(chat)

    async def look(self, chat):
        last = self.rng.choice([6, 12])
        window = await self.store.window(chat, last=last)
        target = window.target
        record("window", chat, target.head, target.session_id, last, sights(window.entries))


class Operating(Actor):
    races = (StaleTarget, StaleRewrite)
    CHORES = ("compact", "summarise", "rewrite", "rewrite", "switch", "switch") * 2
    CHORES += ("edit", "edit", "reset", "fork", "verify")

    async def work(self):
        async with self.host(background=False) as self.own_host:
            while True:
                began = time.monotonic()
                async with self.surviving():
                    window = await self.store.window(self.rng.choice(CHATS), last=20)
                    if window.entries:
                        await getattr(self, self.rng.choice(self.CHORES))(window)
                        record("chore")
                # Verifying takes longer as the log grows, and must not crowd out the rest.
                await asyncio.sleep(min(1, time.monotonic() - began) + 0.02 + self.part.pause)

    async def compact(self, window):
        outcome = await self.own_host.compact(window.target.session_key, force=True)
        if outcome.compacted:
            record("session", window.target.session_key, outcome.session_target.session_id)

    async def summarise(self, window):
        await asyncio.sleep(self.rng.uniform(0, 0.05))  # others go on meanwhile
        session = await self.store.create_successor(
            window.target,
            summary=self.signature(),
            first_kept_entry_id=self.rng.choice(window.entries).id,
        )
        record("session", session.session_key, session.session_id)

    async def rewrite(self, window):
        chat, entry = window.target.session_key, self.rng.choice(window.entries)
        if entry.role == "user":
            return
        label = " ".join(map(str, script.label_of(entry.message)))
        new = {**entry.message, "content": f"{label} rewritten by {self.signature()}"}
        await self.store.rewrite_transcript_entries(
            chat, [Replacement(entry.id, new, entry.revision)]
        )
        record("rewrite", chat, (entry.id, entry.revision + 1, digest(new)))

    async def edit(self, window):
        """Each is in a lane of its own."""
        chat, key = window.target.session_key, script.key_of(self.rng.getrandbits(48), 1)
        author = f"{script.DIRECT}/{self.signature()}"
        messages = [script.message(key, n, author) for n in range(script.length_of(key))]
        replaces = self.rng.choice(window.entries[-8:]).advancement_key
        result = await self.store.commit_turn(
            chat, messages, advancement_key=key, replaces=replaces
        )
        record("turn", chat, key, result.status, sights(result.entries))

    async def switch(self, window):
        chat = window.target.session_key
        page = await self.store.read(chat, kinds="message", newest_first=True, limit=200)
        if not (hidden := [entry.advancement_key for entry in page.entries if entry.retracted]):
            await self.edit(window)
            return
        key = self.rng.choice(hidden)
        for _ in range(20):  # for a moment between two turns
            with suppress(DraftBusy):
                if await self.store.switch_branch(chat, key):
                    record("switch", chat, key)
                return
            await asyncio.sleep(0.005)

    async def reset(self, window):
        chat = window.target.session_key
        session = await self.store.reset(chat, advancement_key=self.signature())
        record("session", chat, session.session_id)

    async def fork(self, window):
        """Through an early turn, so that forks stay small. Most are deleted again."""
        chat, child = window.target.session_key, f"fork/{self.signature()}"
        through = self.rng.choice((await self.store.read(chat, limit=100)).entries).advancement_key
        try:
            await self.store.fork(chat, child, through_key=through)
        except InvalidInput as error:
            assert "retracted" in str(error)  # by another operator
            return
        if self.rng.random() < 0.3:
            record("fork", chat, child, through)
        else:
            await self.store.delete(child)
            record("deletion", child)

    async def erase(self, _):
        """From a turn under way. It holds up all of SQLite's writers, so is no usual chore."""
        if drafts := [each for each in await self.store.drafts.list() if each.running]:
            draft = self.rng.choice(drafts)
            chat, secret = draft.session_key, draft.metadata["secret"]
            if secret != MARKER:
                erased = await self.store.erase(text=secret, conversation=chat)
                record("erasure", chat, secret)
                if erased.interrupted:
                    record("interruption")

    async def verify(self, window):
        for problem in (await self.store.verify(window.target.session_key)).problems:
            record("problem", str(problem))


ROLES = {"host": Hosting, "worker": Working, "reader": Reading, "operator": Operating}
