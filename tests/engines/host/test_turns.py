import asyncio
import gc
import os
import signal
import weakref

import pytest

from engines import Host, TurnStalled
from engines.context.plan import Plan
from engines.testing import ScriptedModel, tool_call
from tests.support.agents import chat, run, shown
from tests.support.children import child
from tests.support.messages import calls, exchange, reply, result, user
from tests.support.stores import fill, stored
from transcript import (
    DraftBusy,
    InvalidInput,
    KeyConflict,
    LeaseLost,
    NotFound,
    Store,
    StoreClosed,
    TurnConflict,
)


async def test_a_tool_loop_is_stored_as_one_turn_and_is_unseen_until_then(host, store):
    def peek(context):
        assert context.messages == [user("go"), calls("a", "b"), result("a"), result("b")]
        return "finished"

    model = ScriptedModel(calls("a", "b"), peek)
    async with host.turn("chat", "go", advancement_key="k", metadata={"n": 1}) as turn:
        while not turn.done:
            await asyncio.gather(*(turn.add_result(call, "done") for call in turn.pending_calls))
            await turn.call_model(model)
        assert await stored(store) == [] and turn.result is None

    assert turn.result.status == "committed"
    assert await stored(store) == turn.messages == [*model.contexts[1].messages, reply("finished")]
    assert (await store.turn("chat", "k")).metadata == {"n": 1}
    assert await store.drafts.get("chat") is None


async def test_a_key_that_was_committed_is_done_at_once_with_the_stored_reply(host, store):
    await chat(host, 0)

    again = await run(host, "turn-0", "question 0", ScriptedModel())

    assert (again.result.status, again.messages) == ("duplicate", exchange(0))
    with pytest.raises(KeyConflict):
        await run(host, "turn-0", "another question", ScriptedModel())
    assert await stored(store) == exchange(0)


async def die_between_two_tools(pipe, location):
    def tool(call):
        return "done" if call.id == "a" else os.kill(os.getpid(), signal.SIGKILL)

    async with Store.open(location) as store, Host(store, lease=0.3) as host:
        await run(host, "k", "go", ScriptedModel(calls("a", "b")), tool=tool)


async def test_a_turn_killed_between_two_tools_goes_on_with_the_unanswered_one(host, location):
    async with child(die_between_two_tools, location) as agent:
        assert await agent.exit_code() == -signal.SIGKILL
    ran = []

    turn = await run(
        host, "k", "go", ScriptedModel("end"), tool=lambda c: ran.append(c.id) or "done"
    )

    assert ran == ["b"]
    assert turn.messages == [user("go"), calls("a", "b"), result("a"), result("b"), reply("end")]


async def test_a_turn_left_for_an_approval_is_resumed_by_another_host(host, other):
    async with host.turn("chat", "go", advancement_key="k") as turn:
        await turn.call_model(ScriptedModel(tool_call("pay", {"amount": 5})))
    assert turn.result is None

    async with Host(other) as second, second.resume("chat", if_busy="raise") as resumed:
        [call] = resumed.pending_calls
        assert (call.name, call.arguments) == ("pay", {"amount": 5})
        await resumed.add_result(call, {"paid": True})
        await resumed.call_model(ScriptedModel("Paid."))

    assert resumed.messages[2] == result("call_0", '{"paid": true}')
    async with host.resume("chat", advancement_key="k") as late:
        assert late.done
    with pytest.raises(NotFound):
        async with host.resume("chat"):
            pass


async def test_a_failed_model_call_leaves_the_draft_for_a_retry(host, store):
    with pytest.raises(TimeoutError):
        await run(host, "k", "go", ScriptedModel(calls("a"), TimeoutError()))

    await run(host, "k", "go", ScriptedModel("end"), if_busy="raise")

    assert await stored(store) == [user("go"), calls("a"), result("a"), reply("end")]


@pytest.mark.parametrize("steps", range(0, 60, 4))
async def test_a_cancelled_request_leaves_a_consistent_draft_and_frees_its_lease(
    host, store, steps
):
    whole = [user("go"), calls("a"), result("a"), reply("end")]

    async def model(context):
        return whole[len(context.messages)]

    request = asyncio.create_task(run(host, "k", "go", model))
    for _ in range(steps):
        await asyncio.sleep(0.0003)
    request.cancel()
    await asyncio.wait([request])

    async with Host(store, busy_timeout=5, lease=60) as second:  # well within the lease
        await run(second, "k", "go", model)
    assert await stored(store) == whole


async def test_a_second_turn_waits_for_a_live_one_and_then_sees_it(host, store):
    async with host.turn("chat", "question 0", advancement_key="turn-0") as first:
        second = asyncio.create_task(chat(host, 1))
        await asyncio.sleep(0.05)
        await first.add(reply("answer 0"))

    assert (await second).messages == [*exchange(0), user("question 1")]
    assert await stored(store) == exchange(0) + exchange(1)


async def test_a_busy_conversation_raises_at_once_or_after_a_bounded_wait(host, store):
    async with (
        host.turn("chat", "go", advancement_key="k"),
        Host(store, busy_timeout=0.05) as hasty,
    ):
        with pytest.raises(DraftBusy):
            await chat(host, 1, if_busy="raise")
        with pytest.raises(DraftBusy):
            await chat(hasty, 1)


async def test_an_interrupted_turn_is_aborted_into_the_log_and_can_write_no_more(host, store):
    async with host.turn("chat", "go", advancement_key="k") as first:
        await first.add(calls("a", "b", "c"))
        await first.add_result(first.pending_calls[0], "done")
        context = await chat(host, 1, if_busy="interrupt")
        with pytest.raises(LeaseLost):
            await first.add_result(first.pending_calls[0], "late")

    aborted = (await store.turn("chat", "k")).entries
    assert [entry.message for entry in aborted] == [user("go"), calls("a", "b", "c"), result("a")]
    assert all(entry.aborted for entry in aborted)
    answers = [message for message in context.messages if message["role"] == "tool"]
    assert [answer["tool_call_id"] for answer in answers] == ["a", "b", "c"]
    assert "No result was recorded" in answers[1]["content"]
    assert (await host.assemble("chat")).messages[:5] == context.messages[:5]


async def test_finish_abort_and_discard_end_a_turn_that_has_no_final_reply(host, store):
    async with host.turn("chat", "one", advancement_key="finished") as turn:
        turn.finish()
    async with host.turn("chat", "two", advancement_key="aborted") as turn:
        await turn.abort()
        assert turn.done
    async with host.turn("chat", "three", advancement_key="discarded") as turn:
        await turn.add(reply("never mind"))
        await turn.discard()

    entries = (await store.read("chat")).entries
    assert [(e.message["content"], e.aborted) for e in entries] == [("one", False), ("two", True)]
    assert await store.drafts.get("chat") is None


async def test_a_replacing_turn_sees_the_history_before_it_and_retracts_only_on_commit(host, store):
    entries = await fill(store, 3)
    await store.create_successor("chat", summary="answer 1 etc.", first_kept_entry_id=entries[4].id)

    async with host.turn("chat", "edited", advancement_key="k", replaces="turn-1") as turn:
        assert (await turn.assemble()).messages == [*exchange(0), user("edited")]
        await turn.add(reply("anew"))
        assert len(await stored(store)) == 6

    assert (await host.assemble("chat")).messages == [*exchange(0), user("edited"), reply("anew")]


async def test_a_turn_that_names_an_outdated_last_turn_does_not_start(host, store):
    await fill(store, 2)
    with pytest.raises(TurnConflict):
        await chat(host, 2, after_key="turn-0")
    assert "answer 1" in shown(await chat(host, 2, after_key="turn-1"))


async def test_a_call_cannot_be_answered_twice_nor_an_ended_turn_added_to(host):
    async with host.turn("chat", "go", advancement_key="k") as turn:
        await turn.add(calls("a"))
        [call] = turn.pending_calls
        outcomes = await asyncio.gather(
            turn.add_result(call, "one"), turn.add_result(call, "two"), return_exceptions=True
        )
        assert [type(outcome) for outcome in outcomes] == [type(None), InvalidInput]
        await turn.add(reply("end"))
    with pytest.raises(LeaseLost):
        await turn.add(reply("more"))


@pytest.mark.parametrize(
    "options",
    [
        {"if_busy": "queue"},
        {"dialect": "klingon"},
        {"context_window": 0},
        {"contxt_window": 8000},
        {"system_prompt": [{"type": "image"}]},
        {"tools": [b"bytes"]},
        {"context_window": 8000, "max_output_tokens": 8000},
    ],
)
async def test_a_bad_setting_is_refused_before_anything_is_stored(local, options):
    async with Host(local) as host:
        with pytest.raises(InvalidInput):
            await chat(host, 0, **options)
    assert await local.drafts.list() == []


async def test_a_closed_host_says_so(local):
    async with Host(local) as host:
        pass
    with pytest.raises(StoreClosed):
        await chat(host, 0)


def pi_error(text):
    marks = {"api": "a", "provider": "p", "model": "m", "timestamp": 1}
    return {
        "role": "assistant",
        "content": [],
        "stopReason": "error",
        "errorMessage": text,
        **marks,
    }


@pytest.mark.parametrize(
    "answer",
    [pi_error("401"), {**reply(""), "reasoning_content": "hm"}],
)
async def test_replies_that_lead_nowhere_end_in_an_error_and_not_in_an_endless_loop(local, answer):
    model = ScriptedModel(*[answer] * 6)
    async with Host(local) as host:
        with pytest.raises(TurnStalled):
            await run(host, "k", "go", model)
    assert len(model.contexts) == 5 and all(
        call.ended_at for call in await local.calls.list("chat")
    )


async def test_an_overflow_that_is_reported_as_a_reply_is_recovered_from_and_not_stored(local):
    async with Host(local) as host:
        turn = await run(host, "k", "go", ScriptedModel(pi_error("prompt is too long"), "end"))
    assert turn.messages == [user("go"), reply("end")]


async def test_a_model_call_that_is_cut_off_is_recorded_as_such(host, store):
    async def cut_off(_):
        asyncio.current_task().cancel()
        await asyncio.Event().wait()

    async with host.turn("chat", "go", advancement_key="k") as turn:
        await asyncio.wait([asyncio.create_task(turn.call_model(cut_off))])
        await turn.call_model(ScriptedModel("end"))
    assert [call.error for call in await store.calls.list("chat")] == [None, "CancelledError"]


async def test_a_model_function_that_is_not_async_is_told_how_to_be(host):
    async with host.turn("chat", "Hello", advancement_key="turn-1") as turn:
        with pytest.raises(InvalidInput, match="async def"):
            await turn.call_model(lambda context: reply("Hi"))
        await turn.call_model(ScriptedModel("Hi"))
    assert turn.result.status == "committed"


async def test_a_turn_is_freed_without_the_cycle_collector(host):
    """That runs by the count of objects, so turns that hold large histories would pile up."""

    def plans():
        return sum(type(each) is Plan for each in gc.get_objects())

    gc.disable()
    before = plans()
    try:
        async with host.turn("chat", "go", advancement_key="k") as turn:
            await turn.call_model(ScriptedModel("done"))
        await host.idle()
        gone, turn = weakref.ref(turn), None
        assert gone() is None and plans() <= before
    finally:
        gc.enable()


async def test_the_cache_of_a_closed_store_is_freed_with_what_was_derived_in_it(sqlite_path):
    async def use():
        async with Store.open(sqlite_path) as store, Host(store) as host:
            for key in "ab":
                async with host.turn("chat", "go", advancement_key=key) as turn:
                    await turn.call_model(ScriptedModel(reply("done") | {"annotations": []}))
            return weakref.ref(store.cache)

    cache = await asyncio.to_thread(asyncio.run, use())  # a loop's timers would hold the store
    gc.collect()

    assert cache() is None
