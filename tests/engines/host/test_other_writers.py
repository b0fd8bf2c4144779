"""A warm turn reads nothing before a model call, and must still notice another process's change."""

import asyncio

import pytest

from engines import Host
from engines.testing import ScriptedModel
from tests.support.agents import chat, run, shown
from tests.support.messages import calls, reply
from tests.support.secrets import SECRET, holders
from transcript import LeaseLost, Replacement

pytestmark = [
    pytest.mark.parametrize("moment", ["after the input", "during the tool", "after its result"]),
    pytest.mark.parametrize("engine", ["legacy", "lossless"]),
]


@pytest.fixture
async def warm(store, engine):
    async with Host(store, engine, strict=True, background=False) as host:
        await run(host, "first", "Which key?", ScriptedModel(SECRET))
        assert SECRET in shown(await chat(host, 0))
        await host.idle()
        yield host


async def call_after(change, moment, host, model):
    async with host.turn("chat", "go", advancement_key="k") as turn:
        if moment != "after the input":
            await turn.call_model(ScriptedModel(calls("a")))
            if moment == "during the tool":
                await change()
            await turn.add_result(turn.pending_calls[0], "done")
        if moment != "during the tool":
            await change()
        await turn.call_model(model)


@pytest.mark.parametrize("kind", ["rewrite", "compaction"])
async def test_the_model_sees_the_history_as_it_now_is(warm, other, moment, kind):
    async def change():
        if kind == "compaction":
            await other.create_successor("chat", summary="Changed elsewhere.")
        else:
            entry = (await other.turn("chat", "first")).entries[1]
            edit = Replacement(entry.id, reply("Changed elsewhere."))
            await other.rewrite_transcript_entries("chat", [edit])

    await call_after(change, moment, warm, model := ScriptedModel("end"))

    [context] = model.contexts
    assert "Changed elsewhere." in shown(context) and SECRET not in shown(context)
    records = await other.calls.list("chat")
    assert len(records) == (3 if moment == "after the input" else 4)  # none for the stale assembly
    assert (await other.calls.request("chat", records[0].number)).messages == context.messages


@pytest.mark.parametrize("kind", ["erasure", "takeover"])
async def test_the_model_is_not_called_once_the_turn_is_lost(warm, other, moment, kind):
    erasures = []

    async def change():
        if kind == "erasure":  # in a task of its own, which is not cancelled with the turn
            erasures.append(asyncio.create_task(other.erase(text=SECRET, conversation="chat")))
            await asyncio.wait(erasures)
        else:
            await other.drafts.resume("chat", interrupt=True)

    with pytest.raises(LeaseLost):
        await call_after(change, moment, warm, model := ScriptedModel("end"))

    assert model.contexts == []
    if kind == "erasure":
        await asyncio.gather(*erasures)
        await run(warm, "k", "go", model)
        assert SECRET not in shown(model.contexts[0]) and await holders(other) == []
