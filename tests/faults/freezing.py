"""Stopping a cluster's process just as it holds a lease or a lock."""

import signal
from contextlib import asynccontextmanager
from multiprocessing.sharedctypes import RawValue

from tests.faults import actors, script
from tests.faults.history import record
from tests.faults.patching import after_steps
from transcript.log.append import Append

HELD = ("draft", "consumer", "lock")


class Freezer:
    """Pass it to a cluster as `setup`."""

    def __init__(self):
        self._wanted = RawValue("b", -1)

    def __call__(self, name):
        async def use_tool(*facts):
            self._reach("draft", *facts)

        async def think(*facts):
            self._reach("consumer", *facts)

        def stepped(step, requests, found, locked):
            if locked and isinstance(step, Append) and found[0]:  # written, and not committed
                self._reach("lock", requests[0].session_key)

        actors.use_tool, script.think = use_tool, think
        after_steps(stepped)

    def _reach(self, held, *facts):
        if self._wanted.value == HELD.index(held):
            self._wanted.value = -1
            record("frozen", *facts)
            signal.raise_signal(signal.SIGSTOP)
            record("thawed")

    @asynccontextmanager
    async def holder_of(self, held, cluster):
        """Freeze the next process to hold it, for the length of a block. Yields what it holds."""
        frozen, thawed = cluster.history.records["frozen"], cluster.history.records["thawed"]
        before = len(frozen)

        def thaw():  # again and again, since a process says that it is frozen before it is
            for name, *_ in frozen[before:]:
                cluster.signal(name, signal.SIGCONT)
            return len(thawed) == len(frozen)

        self._wanted.value = HELD.index(held)
        await cluster.until(lambda: len(frozen) > before, f"holder of a {held}")
        yield frozen[before][1:]
        await cluster.until(thaw, "thaw")
