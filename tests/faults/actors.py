"""The parts that a cluster's processes play. They use only the public API, and never stop."""

import asyncio
import logging
import os
import random
import time
import traceback
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from itertools import count
from typing import Any

from engines import Host, TurnAborted, Worker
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
    REST = 0.1  # seconds at most, after an error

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
            await asyncio.sleep(self.rng.uniform(0.01, self.REST))

    def host(self, kind=Host, **options):
        options.setdefault("lease", self.part.lease)
        return kind(self.store, Ledger, context_window=CONTEXT_WINDOW, **options)

    def signature(self):
        return f"{self.part.name}/{self.rng.getrandbits(32):x}"


async def use_tool(chat, key):
    """Where a host spends its time, holding its draft's lease."""
    await asyncio.sleep(0.002)


class ToolFailed(Exception):
    """It ran, and its result is not stored."""


class Conversing(Actor):
    races = (LeaseLost, ToolFailed)

    async def commit(self, chat, key, **options):
        author = f"{script.DIRECT}/{self.signature()}"
        messages = [script.message(key, n, author) for n in range(script.length_of(key))]
        result = await self.store.commit_turn(chat, messages, advancement_key=key, **options)
        record("turn", chat, key, result.status, sights(result.entries))

    async def converse(self, host, chat, key, if_busy, admitted=None):
        """Returns whether the turn is in the log."""
        author, asked = self.signature(), time.monotonic()
        question = script.message(key, 0, author)
        # Only this attempt ever offers it, and the other checks do not look where it goes.
        secret = f"secret/{author}/"
        carrying = {"metadata": {"secret": secret}, "system_prompt": secret}
        try:
            async with host.turn(
                chat, question, advancement_key=key, if_busy=if_busy, **carrying
            ) as turn:
                if len(turn.messages) > 1 and turn.result is None:
                    record("takeover")
                if admitted:
                    await admitted()
                await self.answer(turn, author, asked)
        except TurnAborted:
            record("aborted", chat, key)
            await self.commit(chat, key)  # for its receipt
            return True
        if turn.result:
            record("answered", chat, key)
            record("turn", chat, key, turn.result.status, sights(turn.result.entries))
        return turn.result is not None

    async def answer(self, turn, author, asked):
        chat, key = turn.session_key, turn.advancement_key

        def next_message():
            return script.message(key, len(script.own(turn.messages)), author)

        async def model(context):
            message, sent = next_message(), str(context.messages)
            steering = [each["content"] for each in turn.messages if script.is_steering(each)]
            heard = [text for text in steering if text in sent]
            record("heard", chat, script.label_of(message), heard)
            if self.rng.random() < 0.3:
                context.emit(message["content"])
                await asyncio.sleep(0.005)
            return message

        while not turn.done:
            if not (pending := turn.pending_calls):
                await turn.call_model(model)
            elif self.rng.random() < 0.1:
                return  # as if for an approval
            else:
                [call] = pending
                record("run", chat, key, call.id, call.may_have_run, asked, time.monotonic())
                await use_tool(chat, key)
                if self.rng.random() < 0.2:
                    raise ToolFailed
                await turn.add_result(call, next_message())
            record("step", chat, key, len(turn.messages) - 1, digest(turn.messages[-1]))


class Hosting(Conversing):
    IF_BUSY = ("wait", "wait", "raise", "raise", "interrupt")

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
            chat = script.chat_of(key)
            async with self.surviving():
                # Rivals mostly agree on the way, or `commit_turn` would win before any draft grew.
                if (number % 2 == 0) == (self.rng.random() < 0.1):
                    await self.commit(chat, key)
                elif not await self.converse(host, chat, key, self.rng.choice(self.IF_BUSY)):
                    continue
                # Unlocked, since a holder could be killed. A lost update only brings more retries.
                lanes[lane] = max(lanes[lane], number + 1)
            await asyncio.sleep(self.rng.uniform(0, 2 * self.part.pause))


class Person(Conversing):
    """Steers and stops whatever turn is running, and asks faster than it is answered."""

    ACTS = ("steer",) * 5 + ("repeat", "stop", "hurry")

    async def work(self):
        self.speaker, self.numbers, self.taken = self.signature(), count(), []
        self.lease = 3 * self.part.lease  # so that most waits are shorter
        async with self.host(background=False, lease=self.lease) as self.own_host:
            while True:
                async with self.surviving():
                    running = [each for each in await self.store.drafts.list() if each.running]
                    chats = [each.session_key for each in running if each.session_key in CHATS]
                    await getattr(self, self.rng.choice(self.ACTS))(self.rng.choice(chats or CHATS))
                    record("act")
                await asyncio.sleep(self.rng.uniform(0, 0.02 + 4 * self.part.pause))

    async def steer(self, chat, text=None):
        """It asks until it has an answer, so that each message follows the last."""
        text = text or script.steering(next(self.numbers), self.speaker)
        while True:
            async with self.surviving():
                taken = await self.own_host.steer(chat, text, advancement_key=text)
                record("steered" if taken else "refused", chat, text)
                self.taken = [*self.taken[-20:], (chat, text)] if taken else self.taken
                return

    async def repeat(self, _):
        if self.taken:
            await self.steer(*self.rng.choice(self.taken))

    async def stop(self, chat):
        if draft := await self.store.drafts.get(chat):
            key = draft.advancement_key
            if await self.own_host.stop(chat, advancement_key=key):
                record("stop", chat, key)

    async def hurry(self, chat):
        """None is answered until all have arrived."""
        sent = asyncio.Event()
        async with asyncio.TaskGroup() as group:
            for _ in range(3):
                key = script.key_of(self.rng.getrandbits(48), 0)
                group.create_task(self.ask(chat, key, sent))
                await asyncio.sleep(0)
                await self.steer(chat)  # a store's steps keep their order, so the turn has arrived
                record("arrived", chat, key, time.monotonic())
            sent.set()

    async def ask(self, chat, key, sent):
        asked = time.monotonic()

        async def admitted():
            began = time.monotonic()
            record("began", chat, key, asked, began, began - asked < self.lease)
            await sent.wait()

        async with self.surviving():
            await self.converse(self.own_host, chat, key, "wait", admitted)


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


class Operating(Conversing):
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
        await self.commit(chat, key, replaces=self.rng.choice(window.entries[-8:]).advancement_key)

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


ROLES = {
    "host": Hosting,
    "person": Person,
    "worker": Working,
    "reader": Reading,
    "operator": Operating,
}
