"""For a long run: conversations that come, talk a little and never return."""

import asyncio
import itertools
import traceback
from functools import lru_cache

from engines import Host
from engines.host import scope
from engines.testing import ScriptedModel
from tests.faults import script
from tests.faults.history import record
from tests.faults.patching import patch
from tests.support.messages import tool_turn
from transcript import Store, TranscriptError
from transcript.calls import recorder
from transcript.messages import MessageCache
from transcript.search import ranking, terms
from transcript.windows import window

_running = set()


def arrive(location, pause, name):
    """A cluster's `setup`. Caches are made small, so that they are full early in the run."""
    patch(window, "CACHE_BYTES", 1 << 19)
    MessageCache.__init__.__defaults__ = (1 << 19,)
    for module, most in ((scope, 20), (recorder, 20), (ranking, 500)):
        patch(module, "_REMEMBERED", most)
    terms._analysed = lru_cache(500)(terms._analysed.__wrapped__)
    terms._remembered = lru_cache(500)(terms._remembered.__wrapped__)
    if name == "host-0":
        _running.add(asyncio.create_task(_visit(location, pause)))


async def _visit(location, pause):
    async with Store.open(location) as store, Host(store, "lossless", context_window=8000) as host:
        for number in itertools.count():
            chat = f"{script.PREFIX}visitor/{number}"
            try:
                await store.commit_turn(chat, tool_turn(number, "word " * 800), advancement_key="a")
                async with host.turn(chat, f"Thanks from {number}", advancement_key="b") as turn:
                    await turn.call_model(ScriptedModel("You are welcome"))
                assert await store.search("thanks", conversation=chat)
                record("visit")
            except Exception as error:
                if not (isinstance(error, TranscriptError) and error.retryable):
                    record("error", traceback.format_exc())
            await asyncio.sleep(pause)
