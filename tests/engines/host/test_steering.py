"""Messages that join a turn while it runs."""

import asyncio
import io
from functools import partial

import pytest

from engines import Host, TurnAborted
from engines.testing import ScriptedModel
from tests.support.agents import chat, run, shown
from tests.support.messages import calls, exchange, reply, result, user
from tests.support.people import Paused, begun, queued, said
from tests.support.stores import stored
from transcript import DraftBusy, InvalidInput, KeyConflict, Store
from transcript.exchange import export, import_paths


def steer(host, text):
    return host.steer("chat", text, advancement_key=text)


async def test_a_message_in_a_tool_reaches_the_next_model_call_after_the_result(host, replica):
    model = ScriptedModel(calls("a"), "done")
    async with host.turn("chat", "go", advancement_key="k") as turn:
        await turn.call_model(model)
        assert await steer(replica, "one") and await steer(host, "two")
        assert (await host.store.drafts.get("chat")).steering == [user("one"), user("two")]
        await turn.add_result(turn.pending_calls[0], "done")
        await turn.call_model(model)

    steps = [user("go"), calls("a"), result("a"), user("one"), user("two"), reply("done")]
    assert await stored(host.store) == turn.messages == steps
    assert model.contexts[1].messages[-1] == user("one\n\ntwo")
    assert (await host.store.verify()).problems == []


async def test_a_message_just_before_a_call_is_in_that_call(host, replica):
    async with host.turn("chat", "go", advancement_key="k") as turn:
        assert await steer(replica, "now")
        await turn.call_model(model := ScriptedModel("done"))

    assert "now" in shown(model.contexts[0]) and len(await host.store.calls.list("chat")) == 1


async def test_a_reply_does_not_end_the_turn_while_a_message_waits(host, replica):
    task = await begun(host, "A", model := Paused("first", "second"))
    assert await steer(replica, "also")

    model.go.set()

    assert (turn := await task).reply == "second"
    assert turn.messages == [user("A"), reply("first"), user("also"), reply("second")]


async def test_it_is_refused_with_no_live_holder_and_after_a_final_reply(host, store):
    assert not await steer(host, "early") and await store.conversation("chat") is None
    async with host.turn("chat", "go", advancement_key="k") as turn:
        await turn.call_model(ScriptedModel(calls("a")))
    assert not await steer(host, "while it waits")
    async with host.resume("chat") as turn:
        await turn.add_result(turn.pending_calls[0], "done")
        await turn.call_model(ScriptedModel("done"))
        assert not await steer(host, "late")

    assert not await steer(host, "after") and await said(store) == ["go"]


async def test_a_final_reply_that_comes_with_calls_and_their_results_closes_it_too(host):
    async with host.turn("chat", "go", advancement_key="k") as turn:
        await turn.add([calls("a"), result("a"), reply("done")])
        assert turn.done and not await steer(host, "late")


async def test_a_key_that_was_taken_answers_true_for_ever_and_is_stored_once(host, store):
    async with host.turn("chat", "go", advancement_key="k") as turn:
        assert await steer(host, "once") and await steer(host, "once")
        await turn.assemble()
        assert await steer(host, "once")
        await turn.add(reply("done"))
    assert await steer(host, "once")
    async with host.turn("chat", "more", advancement_key="next") as turn:
        assert await steer(host, "once")
        await turn.call_model(ScriptedModel("done"))

    as_turn = await run(host, "once", "once", ScriptedModel())
    as_commit = await store.commit_turn("chat", [user("once"), reply("?")], advancement_key="once")

    assert (as_turn.reply, as_turn.result.status, as_commit.status) == ("done", *["duplicate"] * 2)
    assert await said(store) == ["go", "once", "more"]


async def test_a_turn_under_a_key_that_is_steering_gets_the_turn_that_took_it(host, store):
    task = await begun(host, "A", model := Paused("first", "second"))
    await steer(host, "B")
    admit = partial(store.drafts.admit, "chat", [user("B")], advancement_key="B")
    for wait in (0, 0.05):
        with pytest.raises(DraftBusy, match="'A'"):
            await admit(wait=wait)
    attempt = asyncio.create_task(admit(wait=3600))
    following = await queued(host, "C", endless := Paused("ok"))
    model.go.set()

    assert (await asyncio.wait_for(attempt, 30)).result.messages == (await task).messages
    endless.go.set()
    await following


async def test_the_key_of_a_turn_is_never_stored_again_as_steering(host, store):
    await chat(host, 0)
    task = await begun(host, "A", model := Paused("ok"))
    waiter = await queued(host, "B")

    assert await host.steer("chat", "question 0", advancement_key="turn-0")
    assert not await steer(host, "A") and not await steer(host, "B")
    model.go.set()
    assert await task and await waiter and await said(store) == ["question 0", "A", "B"]


async def test_a_key_with_another_message_is_a_conflict_wherever_the_first_is(host):
    async def conflicts(key):
        with pytest.raises(KeyConflict):
            await host.steer("chat", "something else", advancement_key=key)
        with pytest.raises(KeyConflict):
            await host.store.commit_turn("chat", exchange(9), advancement_key=key)

    async with host.turn("chat", "go", advancement_key="k") as turn:
        await steer(host, "once")
        await conflicts("once")
        await turn.call_model(ScriptedModel("done"))
        await conflicts("once")
    await conflicts("once")
    await conflicts("k")


@pytest.mark.parametrize("ending", ["finish", "abort", "overtaken", "bare commit"])
async def test_what_waits_when_a_turn_ends_is_stored_with_it(host, store, ending):
    async with host.turn("chat", "go", advancement_key="k") as turn:
        await steer(host, "taken")
        await turn.assemble()
        await steer(host, "waiting")
        if ending in ("finish", "abort"):
            await getattr(turn, ending)()
    if ending == "overtaken":
        await chat(host, 0)
    elif ending == "bare commit":
        await store.commit_turn("chat", [user("go")], advancement_key="k")

    assert (await store.turn("chat", "k")).messages == [*map(user, ("go", "taken", "waiting"))]
    assert await steer(host, "taken") and await steer(host, "waiting")


async def test_at_a_discard_it_stays_for_the_next_turn_even_if_it_was_taken(host, store):
    async with host.turn("chat", "go", advancement_key="k") as turn:
        await steer(host, "taken")
        await turn.assemble()
        await steer(host, "waiting")
        await turn.discard()
    assert [each.session_key for each in (await store.conversations()).items] == ["chat"]

    context = await chat(host, 0)

    assert await said(store) == ["question 0", "taken", "waiting"] and "waiting" in shown(context)


async def test_it_outlives_a_failed_attempt_and_an_export(host, store, tmp_path):
    task = await begun(host, "A", model := Paused(ConnectionError()))
    await steer(host, "also")
    model.go.set()
    with pytest.raises(ConnectionError):
        await task
    await export(store, ["chat"], out := io.BytesIO())
    (path := tmp_path / "export.jsonl").write_bytes(out.getvalue())

    async with Store.open(tmp_path / "new.db") as new, Host(new) as moved:
        assert not [each.problems async for each in import_paths(new, [path]) if each.problems]
        turn = await run(moved, "A", "A", ScriptedModel("done"))
        assert turn.messages == [user("A"), user("also"), reply("done")]
        assert await steer(moved, "also")


async def test_a_stopped_turn_keeps_its_steering_and_takes_no_more(host, replica, store):
    async with host.turn("chat", "go", advancement_key="k") as turn:
        await steer(replica, "before")
        assert await replica.stop("chat") and not await steer(replica, "after")
        with pytest.raises(TurnAborted):
            await turn.call_model(ScriptedModel())

    assert await said(store) == ["go", "before"]


@pytest.mark.parametrize("message", [reply("no"), result("a"), [user("a"), user("b")], [], 7])
async def test_only_one_message_of_a_user_can_steer(host, message):
    with pytest.raises(InvalidInput):
        await host.steer("chat", message, advancement_key="k")
