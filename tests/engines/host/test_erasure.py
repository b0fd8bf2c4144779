import asyncio

import pytest

from engines import Host
from engines.plugins import notices
from engines.testing import ScriptedModel
from tests.support.agents import engine, run, shown, words
from tests.support.messages import calls, reply, user
from tests.support.secrets import SECRET, holders
from tests.support.stores import fill
from transcript import LeaseLost


async def test_text_erased_while_lossless_summarises_it_does_not_come_back(store, other):
    reading, erased, prompts = asyncio.Event(), asyncio.Event(), []

    async def summariser(request):
        prompts.append(request.prompt)
        if SECRET not in request.prompt:
            return "They talked about words at some length."
        reading.set()
        await erased.wait()
        return f"The user's key is {SECRET}, and they talked about words."

    await fill(store, 14, make=lambda n: [user(f"{SECRET} {words(60, n)}"), reply(words(60, n))])
    async with Host(store, "lossless", context_window=8_000, summariser=summariser) as host:
        await run(host, "first", "go on", ScriptedModel("ok"))
        await asyncio.wait_for(reading.wait(), 30)
        await other.erase(text=SECRET, conversation="chat")
        prompts.clear()
        erased.set()
        await host.idle()
        assert await holders(store) == []

        model = ScriptedModel("ok")
        await run(host, "second", "go on", model)
        await host.idle()
        assert (await host.compact("chat", force=True)).compacted
        assert (await host.status()).active == "lossless"
    assert prompts
    assert SECRET not in shown(model.contexts[0]) + "".join(prompts)
    assert await holders(store) == []
    assert (await store.verify()).problems == []


async def test_a_running_turn_is_ended_and_its_retry_goes_on_without_the_text(store, other):
    async def assemble(self, params):
        params.state.put("asked", params.prompt)
        return {"messages": params.messages}

    model = ScriptedModel(calls("c"), "done")
    async with Host(store, engine(assemble=assemble)) as host:
        with pytest.raises(LeaseLost):
            async with host.turn("chat", user(SECRET), advancement_key="k") as turn:
                await turn.call_model(model)
                await turn.add_result(turn.pending_calls[0], f"KEY={SECRET}")
                await other.erase(text=SECRET, conversation="chat")
                await turn.call_model(model)
        assert len(model.contexts) == 1
        assert await holders(store) == []

        turn = await run(host, "k", user(SECRET), model)

    assert len(turn.result.entries) == 4
    assert SECRET not in shown(model.contexts[-1])
    assert await holders(store) == []


async def test_renewing_a_quarantine_does_not_post_its_reason_again(store, monkeypatch):
    async def assemble(self, params):
        raise ValueError(params.prompt)

    monkeypatch.setattr(notices, "_QUARANTINE_LIFE", 0.03)
    async with Host(store, engine(assemble=assemble)) as host:
        await run(host, "k", SECRET, ScriptedModel("ok"))
        assert "transcript_notices" in await holders(store)
        await store.erase(text=SECRET, conversation="chat")
    assert await holders(store) == []
