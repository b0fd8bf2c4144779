"""Imported by the server that children fork from, so that a new one is at work in milliseconds."""

import asyncio
import gc
import tempfile

from engines import Host
from engines.testing import ScriptedModel
from tests.faults import actors, script
from transcript import Store


async def _rehearse(folder):
    async with (
        Store.open(f"{folder}/store.db") as store,
        Host(store, script.Ledger, context_window=actors.CONTEXT_WINDOW) as host,
    ):
        async with host.turn("chat", "Hello", advancement_key="turn") as turn:
            await turn.call_model(ScriptedModel("Hi"))
        await host.idle()


with tempfile.TemporaryDirectory() as _folder:
    asyncio.run(_rehearse(_folder))
gc.freeze()  # or each child's collector would touch, and so copy, every page
