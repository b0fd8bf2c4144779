"""Hosts, people, workers, readers and an operator on one store. Each returns if it is killed."""

import asyncio
import json
import os
import signal
import socket
from contextlib import suppress
from functools import partial
from multiprocessing.sharedctypes import RawArray

from tests.faults import actors, checks, script
from tests.faults.effort import SEED
from tests.faults.history import History
from tests.support import children
from tests.support.children import PATIENCE, child

children.preload("tests.faults.warm")

_WORK = {
    "host": "turn",
    "person": "act",
    "worker": "applied",
    "reader": "page",
    "operator": "chore",
}


def _work_of(name):
    return _WORK[name.partition("-")[0]]


class Cluster:
    """Inject faults inside its `async with` block, then `await check()`.

    `setup(name)` runs first in each process, and must pickle. `tolerate` names the errors that a
    fault may cause, besides retryable ones. `pause` is a host's mean rest between turns. These and
    `location` may be changed, and then hold for each process that starts later. `lanes` is how
    many there are to a host, which also races for those of the next.
    """

    def __init__(
        self,
        location,
        *,
        hosts=3,
        people=1,
        workers=2,
        readers=1,
        operators=1,
        chats=3,
        lanes=1,
        setup=None,
        tolerate=(),
        lease=0.5,
        timeout=5,
        pause=0.005,
    ):
        self.location, self.setup, self.tolerate = location, setup, tolerate
        self.lease, self.timeout, self.pause = lease, timeout, pause
        crew = {"host": hosts, "worker": workers, "reader": readers, "operator": operators}
        crew["person"] = people
        self.names = [f"{role}-{n}" for role, count in crew.items() for n in range(count)]
        self.history = History()
        self.pids = {}  # by name
        self.working = set()  # the names whose present process has done some of its work
        self._lanes = RawArray("q", hosts * lanes)
        self._chats, self._width = script.chats(chats), lanes
        self._keepers = []
        self._running = False

    async def __aenter__(self):
        self.start()
        await asyncio.sleep(0)  # the first child waits for the imports, which is no standstill
        return self

    async def __aexit__(self, *_):
        await self.stop()

    def start(self):
        """Start every process, or go on after `stop` or `check`."""
        assert not self._running
        self._running = True
        self._keepers = [asyncio.create_task(self._keep(name)) for name in self.names]

    async def stop(self):
        """Kill every process, and hear the last that each had to say."""
        self._running = False
        for name in self.names:
            self.kill(name)
        keepers, self._keepers = self._keepers, []
        await asyncio.gather(*keepers)

    def signal(self, name, number):
        if name in self.pids:
            with suppress(ProcessLookupError):
                os.kill(self.pids[name], number)

    def kill(self, name):
        """Another process takes its place, and goes on from what this one was told."""
        self.signal(name, signal.SIGKILL)
        self.pids.pop(name, None)
        self.working.discard(name)

    async def until(self, condition, what, patience=PATIENCE):
        deadline = asyncio.get_running_loop().time() + patience
        while not condition():
            for keeper in self._keepers:
                if keeper.done():
                    keeper.result()
            late = asyncio.get_running_loop().time() > deadline
            assert not late, f"No {what}. {self.history}\n{self.history.records['error'][:1]}"
            await asyncio.sleep(0.01)

    async def progress(self, turns=20, *, patience=PATIENCE):
        """Wait until that many more turns are acknowledged, and every role has done some work.

        `patience` is for each turn, so that only a standstill fails, and not a slow machine.
        """
        acknowledged, counts = self.history.acknowledged, self.history.counts
        start, before = len(acknowledged), counts.copy()
        for count in range(start, start + turns):
            await self.until(lambda count=count: len(acknowledged) > count, "progress", patience)
        for kind in set(map(_work_of, self.names)):
            await self.until(lambda kind=kind: counts[kind] > before[kind], kind, patience)

    def snapshot(self):
        """What has been told so far. A backup that begins now must bear it all out."""
        return self.history.copy()

    async def violations(self, location=None, history=None):
        """Stop, and return what is wrong by the name of its check."""
        await self.stop()
        location, history = location or self.location, history or self.history
        return await checks.violations(location, history, self._chats)

    async def check(self, location=None, history=None):
        found = await self.violations(location, history)
        lines = [f"{check}: {text}" for check, texts in found.items() for text in texts]
        assert not lines, "\n".join(lines)

    async def _keep(self, name):
        while self._running:
            self.history.lives[name] += 1
            part = actors.Part(
                name,
                f"{SEED}/{name}/{self.history.lives[name]}",
                self.location,
                self.setup,
                self.lease,
                self.timeout,
                self.pause,
                tuple(self.tolerate),
                self._chats,
                self._lanes,
                self._width,
                self.history.cursors[name],
            )
            async with child(actors.play, part) as actor:
                self.pids[name] = actor.process.pid
                try:
                    await self._listen(name, actor.pipe)
                finally:
                    self.pids.pop(name, None)
                    self.working.discard(name)
                if (code := await actor.exit_code()) != -signal.SIGKILL:
                    self.history.add(name, "error", f"It ended by itself, with status {code}.")
                    await asyncio.sleep(0.5)

    async def _listen(self, name, pipe):
        with socket.socket(fileno=os.dup(pipe.fileno())) as ours:
            ours.setblocking(False)
            receive, rest = partial(asyncio.get_running_loop().sock_recv, ours, 1 << 16), b""
            while data := await receive():
                *lines, rest = (rest + data).split(b"\n")
                for kind, *facts in map(json.loads, lines):
                    self.history.add(name, kind, *facts)
                    if kind == _work_of(name) and name in self.pids:
                        self.working.add(name)
