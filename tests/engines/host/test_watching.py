"""Emitted text, and watching a turn from elsewhere."""

import asyncio
import copy
import json
import pickle
from contextlib import aclosing

import pytest

from engines import Host
from engines.testing import ScriptedModel
from tests.support.agents import run
from tests.support.children import child
from tests.support.messages import calls, reply, result, user
from tests.support.people import Paused, begun, shows, stream_for_ever
from tests.support.relay import Relay
from tests.support.stores import dump, stored
from transcript import InvalidInput, LimitExceeded, Store, StoreClosed, Unavailable, limits


async def seeing(watching, wanted):
    async with asyncio.timeout(30):
        async for draft in watching:
            if wanted(draft):
                return draft
    raise AssertionError("The watch ended first.")


async def test_a_late_watcher_gets_the_text_so_far_then_the_rest_then_the_turn(host, other):
    task = await begun(host, "A", model := Paused("Once upon \0\ud83d", emits=["On", "ce "]))
    await shows(other, "Once ")
    watching = other.drafts.watch("chat")

    first = await anext(watching)
    text = "Once "
    for piece in ("up", "on", " \0\ud83d"):
        model.context.emit(piece)
        assert (await anext(watching)).partial == (text := text + piece)
    model.go.set()
    *_, last = [draft async for draft in watching]

    assert (first.messages, first.partial, first.running) == ([user("A")], "Once ", True)
    assert (last.messages, last.partial, last.ended) == ((await task).messages, "", True)
    assert not last.aborted and (await dump(other))["transcript_partials"] == []


async def test_with_no_turn_under_way_a_watch_ends_at_once(store):
    assert [draft async for draft in store.drafts.watch("chat")] == []


async def test_a_watcher_follows_steps_steering_and_an_approval(host, other):
    async with host.turn("chat", "go", advancement_key="k") as turn:
        watching = other.drafts.watch("chat")
        (await turn.assemble()).emit("Let me look.")
        await seeing(watching, lambda draft: draft.partial)
        await turn.add(calls("a"))
        assert (await seeing(watching, lambda draft: len(draft.messages) == 2)).partial == ""
        await host.steer("chat", "also", advancement_key="also")
        await seeing(watching, lambda draft: draft.steering == [user("also")])
    assert not (await seeing(watching, lambda draft: not draft.running)).ended

    turn = await run(host, "k", "go", ScriptedModel("done"))
    async with host.turn("chat", "next", advancement_key="next"):
        *_, last = [draft async for draft in watching]

    assert last.messages == [user("go"), calls("a"), result("a"), user("also"), reply("done")]


@pytest.mark.parametrize("ending", ["abort", "discard"])
async def test_the_last_that_a_watcher_gets_says_how_the_turn_ended(host, other, ending):
    async with host.turn("chat", "go", advancement_key="k") as turn:
        await anext(watching := other.drafts.watch("chat"))
        await getattr(turn, ending)()

    *_, last = [draft async for draft in watching]

    kept = ending == "abort"
    assert (last.ended, last.aborted, last.messages) == (True, kept, [user("go")] * kept)


async def test_a_slow_watcher_skips_to_the_present_and_holds_nothing_up(host, store, other):
    task = await begun(host, "A", model := Paused("ok"))
    async with aclosing(other.drafts.watch("chat")) as slow:
        await anext(slow)
        for count in range(1, 7):
            model.context.emit("x")
            await shows(store, "x" * count)
        assert (await anext(slow)).partial == "x" * 6
        model.go.set()

        assert (await task).reply == "ok"


async def test_the_text_of_a_failed_call_is_withdrawn_and_never_stored(host, store):
    async with host.turn("chat", "go", advancement_key="k") as turn:
        failed = await turn.assemble()
        failed.emit("A wrong start")
        await shows(store, "A wrong start")
        await turn.recover(ConnectionError())
        assert (await store.drafts.get("chat")).partial == ""
        (await turn.assemble()).emit("Right")
        failed.emit(" and late")
        await shows(store, "Right")
        await turn.abort()

    assert await stored(store) == [user("go"), reply("Right")]


@pytest.mark.parametrize("key", ["A", "B"])
async def test_the_text_of_a_killed_process_does_not_become_a_reply(host, store, location, key):
    async with child(stream_for_ever, location, 0.5) as holder:
        await holder.hear()
        await shows(store, "Half a ")

    turn = await run(host, key, key, ScriptedModel("ok"))

    assert turn.reply == "ok" and "Half" not in str(await dump(store))


async def test_many_small_emits_from_a_thread_make_few_writes(host, store, batches):
    async with host.turn("chat", "go", advancement_key="k") as turn:
        context = await turn.assemble()
        await asyncio.to_thread(lambda: [context.emit(f"{n} ") for n in range(5000)])
        await shows(store, "".join(f"{n} " for n in range(5000)))

    assert 0 < [name for name, _ in batches].count("_Emit") < 50


async def test_a_context_can_still_be_copied_and_outside_a_turn_emits_nothing(host, store):
    (await host.assemble("chat", prompt="hi")).emit("nobody hears")
    async with host.turn("chat", "go", advancement_key="k") as turn:
        context = await turn.assemble()
        for each in (pickle.loads(pickle.dumps(context)), copy.deepcopy(context)):
            each.emit("nobody hears")
            assert json.dumps(each.to_json()) and each == context
        await turn.abort()

    assert await stored(store) == [user("go")]


async def test_emitting_what_is_not_text_or_too_much_is_refused(host, monkeypatch):
    monkeypatch.setattr(limits, "EMITTED", 10)
    async with host.turn("chat", "go", advancement_key="k") as turn:
        context = await turn.assemble()
        with pytest.raises(InvalidInput, match="NoneType"):
            context.emit(None)
        with pytest.raises(LimitExceeded):
            context.emit("x" * 11)


async def test_closing_a_store_ends_its_watchers(host, location):
    async with host.turn("chat", "go", advancement_key="k"):
        async with Store.open(location) as closing:
            await anext(watching := closing.drafts.watch("chat"))
            waiting = asyncio.ensure_future(anext(watching))
        with pytest.raises(StoreClosed):
            await waiting


async def test_a_reply_whose_acknowledgement_is_lost_in_a_stop_is_not_stored_again_from_its_text(
    postgres_url,
):
    async def model(context):
        context.emit("Hello.")
        return reply("Hello.")

    def lose(statements, _):
        if lost := any("INSERT INTO transcript_draft_messages" in each for each in statements):
            turn._attempt.stopped = True  # as if it heard of a stop just then
        return lost

    async with Relay(postgres_url) as relay, Store.open(relay.url) as store, Host(store) as host:
        with pytest.raises(Unavailable):
            async with host.turn("chat", "A", advancement_key="A") as turn:
                relay.lose = lose
                await turn.call_model(model)

        assert await stored(store) == [user("A"), reply("Hello.")]


async def test_text_goes_on_after_a_message_is_added_in_mid_call(host, store):
    async with host.turn("chat", "A", advancement_key="A") as turn:
        context = await turn.assemble()
        context.emit("On")
        await turn.add(user("B"))
        context.emit("ce")
        await shows(store, "Once")
        await turn.add(reply("Once"))

    assert await stored(store) == [user("A"), user("B"), reply("Once")]
