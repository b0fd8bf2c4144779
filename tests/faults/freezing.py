"""Stopping a cluster's process just as it holds a lease or a lock."""

import signal
from contextlib import asynccontextmanager
from multiprocessing.sharedctypes import RawValue

from tests.faults import actors, script
from tests.faults.history import record
from transcript.log import heads

HELD = ("draft", "consumer", "lock")


class Freezer:
    """Pass it to a cluster as `setup`."""

    def __init__(self):
        self._wanted = RawValue("b", -1)

    def __call__(self, name):
        save = heads.save

        async def use_tool(*facts):
            self._reach("draft", *facts)

        async def think(*facts):
            self._reach("consumer", *facts)

        def save_head(connection, head):  # its entries are written, and not committed
            self._reach("lock", head.session_key)
            save(connection, head)

        actors.use_tool, script.think, heads.save = use_tool, think, save_head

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
