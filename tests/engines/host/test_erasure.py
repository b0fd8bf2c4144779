import asyncio
import io

import pytest

from engines import ContextEngine, Host
from engines.builtin.lossless import Lossless
from engines.plugins import notices
from engines.testing import ScriptedModel, tool_call
from tests.support.agents import engine, run, shown, words
from tests.support.messages import calls, reply, user
from tests.support.secrets import SECRET, holders
from tests.support.stores import dump, fill
from transcript import LeaseLost
from transcript.exchange import export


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


async def test_steering_that_waits_is_erased_exported_and_deleted_with_its_conversation(store):
    async with Host(store) as host:
        async with host.turn("u/chat", "Deploy.", advancement_key="k"):
            assert await host.steer("u/chat", f"Use {SECRET}.", advancement_key="m")

        outcome = await store.erase(text=SECRET, prefix="u/")

        assert outcome.records == {"queued input": 1} and await holders(store) == []
        assert await host.steer("u/chat", f"Use {SECRET}.", advancement_key="m")  # a retry
        await export(store, (await store.selection(prefix="u/")).keys, out := io.BytesIO())
        assert b"Use [erased]." in out.getvalue()
        await store.delete(prefix="u/")
    assert (await dump(store))["transcript_queue"] == []


async def test_a_secret_that_spans_the_pieces_of_partial_text_ends_the_call(store, other):
    async def model(context):
        drafts = aiter(other.drafts.watch("chat"))
        for piece in (SECRET[:8], SECRET[8:]):
            context.emit(piece)
            while not (await anext(drafts)).partial.endswith(piece):
                pass
        erasures.append(asyncio.create_task(other.erase(text=SECRET, everywhere=True)))
        await asyncio.Event().wait()

    erasures = []
    async with Host(store) as host:
        with pytest.raises(LeaseLost):
            await run(host, "k", "What is the key?", model)

    outcome = await erasures[0]
    assert (outcome.records, outcome.interrupted) == ({"partial text": 1}, ["chat"])
    assert (await store.drafts.get("chat")).partial == "" and await holders(store, SECRET[8:]) == []


@pytest.mark.parametrize("during", ["assemble", "compact", "call_tool", "summariser"])
async def test_an_erasure_at_any_moment_of_an_assembly_raises_lease_lost(local, during):
    erasures = []

    async def erase(moment):
        """In a task of its own, since the turn that it interrupts may be cancelled meanwhile."""
        if moment == during:
            erasures.append(asyncio.create_task(local.erase(text=SECRET, conversation="chat")))
            await asyncio.wait(erasures)

    async def summariser(_):
        await erase("summariser")
        return "The gist."

    def erasing(method):
        async def call(self, params):
            await erase(method)
            params.state.put("seen", method)
            return await getattr(Lossless, method)(self, params)

        return call

    methods = {name: erasing(name) for name in ("assemble", "compact", "call_tool")}
    choice = type("Erasing", (Lossless,), methods | {"maintain": ContextEngine.maintain})
    await fill(local, 20, make=lambda n: [user(f"{SECRET} {words(200, n)}"), reply("Yes.")])
    model = ScriptedModel(tool_call("history_search", {"query": "word1"}), "done")
    async with Host(local, choice, context_window=8000, summariser=summariser, strict=True) as host:
        with pytest.raises(LeaseLost):
            await run(host, "k", "go on", model)
    await asyncio.gather(*erasures)
    assert await holders(local) == []
