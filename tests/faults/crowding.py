"""A cluster in which steps go many to a statement, and others often get between."""

import asyncio
import logging
import time

from tests.faults import actors
from tests.faults.history import record
from tests.faults.patching import after_steps, patch
from transcript.db.postgres import backend as postgres
from transcript.db.postgres.batch import Batcher
from transcript.db.sqlite.thread import Thread

CROWD = {"chats": 24, "lanes": 6, "workers": 1}


def crowd(_):
    """A cluster's `setup`."""
    terms, send_all, take = postgres._terms_of_a_write, Batcher._send_all, Thread._take

    async def gathering(*arguments):
        await asyncio.sleep(0.03)
        await send_all(*arguments)

    def resting(thread):
        """So that jobs gather for SQLite's writer too."""
        time.sleep(0.02 if thread.lock else 0)
        return take(thread)

    def dawdling(timeout, synced):
        """A statement waits between its snapshot and its locks, unless it holds one already."""
        unlocked = "(pg_current_xact_id_if_assigned() IS NULL)::int"
        alone = "(current_query() LIKE 'WITH terms%')::int"
        return f"{terms(timeout, synced)}, pg_sleep({unlocked} * {alone} * random() * 0.05)"

    def stepped(step, requests, found, _):
        if len(requests) > 1 and any(found):
            record("batch", type(step).__name__, sum(map(bool, found)), len(found))

    patch(postgres, "_terms_of_a_write", dawdling)
    patch(Batcher, "_send_all", gathering)
    patch(Thread, "_take", resting)
    patch(actors.Operating, "CHORES", ("erase",) * 6 + ("reset", "summarise", "rewrite"))
    # A turn that others wait for is committed alone, so rivals mostly go away for a while.
    patch(actors.Hosting, "IF_BUSY", ("wait", "interrupt") + ("raise",) * 4)
    patch(actors.Hosting, "REST", 1)
    patch(actors, "use_tool", lambda *_: asyncio.sleep(-time.monotonic() % 0.25))  # end together
    after_steps(stepped)
    logging.getLogger("transcript").addHandler(_Fallbacks(logging.WARNING))


class _Fallbacks(logging.Handler):
    """A statement that fails is made up for one step at a time, which would hide a bad guard."""

    def emit(self, entry):
        text = entry.getMessage()
        if "each is tried alone" in text and "(55P03)" not in text:  # but for a lock's timeout
            record("error", text)
