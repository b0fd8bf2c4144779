"""Stopping a turn, what an aborted one answers, and what is known of the calls that it left."""

import asyncio
import pickle
from contextlib import nullcontext, suppress

import pytest

from engines import Host, TurnAborted
from engines.testing import ScriptedModel
from tests.support.agents import chat, run, shown
from tests.support.children import child
from tests.support.messages import calls, exchange, reply, result, user
from tests.support.people import Paused, begun, queued, said, shows, stream_for_ever
from tests.support.stores import fill, run_sql, stored
from transcript import LeaseLost, TranscriptError
from transcript.drafts import steering
from transcript.messages import NOT_RUN

IN_DOUBT = "may or may not have run"


async def aborted(store, key="k"):
    return {entry.aborted for entry in (await store.turn("chat", key)).entries} == {True}


async def test_a_stop_cancels_the_model_and_the_emitted_text_is_the_last_reply(host, replica):
    task = await begun(host, "A", model := Paused(emits=["Once ", "upon"]))
    waiter = await queued(replica, "B")

    assert await replica.stop("chat")

    with pytest.raises(TurnAborted) as stopped:
        await task
    assert model.cancelled and stopped.value.messages == [user("A"), reply("Once upon")]
    assert (await waiter).reply == "ok" and await aborted(host.store, "A")
    assert await stored(host.store) == [*stopped.value.messages, user("B"), reply("ok")]
    assert all(call.ended_at for call in await host.store.calls.list("chat"))


async def test_with_no_turn_or_another_key_there_is_nothing_to_stop(host):
    assert not await host.stop("chat")
    task = await begun(host, "A", model := Paused("ok"))
    assert not await host.stop("chat", advancement_key="earlier")
    model.go.set()
    assert (await task).reply == "ok" and not await host.stop("chat")


async def test_in_a_tool_the_result_is_stored_and_no_other_tool_starts(store, replica):
    ran = []
    with pytest.raises(TurnAborted) as stopped:
        async with (
            Host(store, lease=1) as host,
            host.turn("chat", "go", advancement_key="k") as turn,
        ):
            await turn.call_model(ScriptedModel(calls("a", "b")))
            for call in turn.pending_calls:
                assert await replica.stop("chat")
                await asyncio.sleep(1.2)  # a tool may take longer than the lease
                ran.append(call.id)
                await turn.add_result(call, "done")

    assert ran == ["a"] and turn.pending_calls == [] and turn.reply is None
    assert (
        stopped.value.messages == await stored(store) == [user("go"), calls("a", "b"), result("a")]
    )
    assert await aborted(store)


async def test_tools_that_run_together_each_store_their_result(host, store):
    async with host.turn("chat", "go", advancement_key="k") as turn:
        await turn.call_model(ScriptedModel(calls("a", "b")))
        adding = [turn.add_result(call, "done") for call in turn.pending_calls]
        await host.stop("chat")
        outcomes = await asyncio.gather(*adding, return_exceptions=True)

    assert [type(each) for each in outcomes] == [TurnAborted] * 2
    assert (await stored(store))[2:] == [result("a"), result("b")]


async def test_a_stop_that_was_heard_holds_even_if_a_failover_loses_it(host, store):
    with pytest.raises(TurnAborted):
        async with host.turn("chat", "go", advancement_key="k") as turn:
            await turn.call_model(ScriptedModel(calls("a", "b")))
            first, _ = turn.pending_calls
            await host.stop("chat")
            await run_sql(store, "UPDATE transcript_drafts SET stopped = false")
            await turn.add_result(first, "done")

    assert await aborted(store)


async def test_an_abort_that_was_read_and_then_lost_is_not_reported(host, store):
    with pytest.raises(LeaseLost) as lost:
        async with host.turn("chat", "go", advancement_key="k"):
            await run(host, "k", "go", ScriptedModel("ok"), if_busy="interrupt")
            raise TurnAborted("chat", "k", [user("go")])  # as the old primary had it

    assert not isinstance(lost.value, TurnAborted) and not await aborted(store)


async def test_a_loop_of_your_own_learns_of_the_stop_when_it_emits(host, replica, store):
    with pytest.raises(TurnAborted) as stopped:
        async with host.turn("chat", "go", advancement_key="k") as turn:
            context = await turn.assemble()
            context.emit("So far")
            await replica.stop("chat")
            async with asyncio.timeout(30):
                while True:
                    context.emit("")
                    await asyncio.sleep(0.01)

    assert stopped.value.messages == await stored(store) == [user("go"), reply("So far")]


async def test_a_loop_of_your_own_can_have_its_call_cancelled(host, replica, store):
    with pytest.raises(TurnAborted):
        async with host.turn("chat", "go", advancement_key="k") as turn:
            await turn.assemble()
            stopping = asyncio.create_task(replica.stop("chat"))
            async with turn.interruptible():
                await asyncio.Event().wait()

    assert await stopping and await aborted(store)


async def test_a_stop_cancels_every_interruptible_block_that_is_open(host, store):
    async def block(ended):
        async with turn.interruptible():
            await ended.wait()

    with pytest.raises(TurnAborted):
        async with host.turn("chat", "go", advancement_key="k") as turn:
            ends = [asyncio.Event() for _ in range(3)]
            first, *rest = [asyncio.create_task(block(each)) for each in ends]
            await asyncio.sleep(0)
            ends[0].set()
            await first
            await host.stop("chat")
            outcomes = await asyncio.wait_for(asyncio.gather(*rest, return_exceptions=True), 30)

    assert [type(each) for each in outcomes] == [TurnAborted] * 2 and await aborted(store)


@pytest.mark.parametrize("then", ["final reply", "finish", "leave", "bare commit"])
async def test_a_stop_that_was_answered_true_always_ends_in_an_abort(host, store, then):
    with pytest.raises(TurnAborted):
        async with host.turn("chat", "go", advancement_key="k") as turn:
            await turn.assemble()
            assert await host.stop("chat")
            if then == "final reply":
                await turn.add(reply("whole"))
            elif then == "finish":
                turn.finish()
            elif then == "bare commit":
                await store.commit_turn("chat", [user("go")], advancement_key="k")
                await turn.add(reply("late"))

    assert await aborted(store) and turn.reply is None
    assert await said(store, "assistant") == ["whole"] * (then == "final reply")


async def test_the_stopper_ends_the_turn_of_a_dead_holder_with_its_text(host, store, location):
    async with child(stream_for_ever, location, 1) as holder:
        await holder.hear()
        await shows(store, "Half a ")

    assert await host.stop("chat")

    assert await stored(store) == [user("A"), reply("Half a ")] and await aborted(store, "A")


async def test_a_holder_that_did_not_answer_learns_that_its_turn_was_aborted(host, store):
    silent = await store.drafts.admit("chat", [user("go")], advancement_key="k", lease=0.2)
    assert await host.stop("chat")

    with pytest.raises(TurnAborted):
        await silent.add([reply("late")])


async def test_the_key_of_an_aborted_turn_raises_and_never_passes_for_an_answer(host, store):
    with suppress(ConnectionError):
        await run(host, "k", "go", ScriptedModel(ConnectionError()))
    await chat(host, 0)

    for again in (
        host.turn("chat", "go", advancement_key="k"),
        host.resume("chat", advancement_key="k"),
    ):
        with pytest.raises(TurnAborted) as refused:
            await again.__aenter__()
        copy = pickle.loads(pickle.dumps(refused.value))
        assert (copy.messages, copy.retryable, str(copy)) == (
            [user("go")],
            False,
            str(refused.value),
        )
        assert isinstance(copy, TranscriptError) and "go" not in repr(copy)
    assert (
        await store.commit_turn("chat", [user("go")], advancement_key="k")
    ).status == "duplicate"


async def test_aborting_your_own_turn_raises_nothing(host):
    async with host.turn("chat", "go", advancement_key="k") as turn:
        (await turn.assemble()).emit("Well")
        await turn.abort()

    assert (turn.messages, turn.reply) == ([user("go"), reply("Well")], None)


@pytest.mark.parametrize("ending", ["abort", "stop", "failure", "discard"])
async def test_an_edit_replaces_its_target_however_it_ends_unless_discarded(host, store, ending):
    await fill(store, 2)
    with suppress(ConnectionError, TurnAborted):
        async with host.turn("chat", "edited", advancement_key="k", replaces="turn-1") as turn:
            if ending == "stop":
                await host.stop("chat")
            elif ending == "failure":
                await turn.call_model(ScriptedModel(ConnectionError()))
            else:
                await getattr(turn, ending)()

    await chat(host, 2)

    kept = "question 1" if ending == "discard" else "edited"
    assert await said(store) == ["question 0", kept, "question 2"]


async def test_an_edit_can_follow_a_failed_edit_of_the_same_turn(host, store):
    await fill(store, 2)
    with suppress(ConnectionError):
        await run(host, "a", "first edit", ScriptedModel(ConnectionError()), replaces="turn-1")

    await run(host, "b", "second edit", model := ScriptedModel("ok"), replaces="turn-1")

    assert model.contexts[0].messages == [*exchange(0), user("second edit")]
    assert [each.advancement_key for each in await store.branches("chat", "b")] == [
        "turn-1",
        "a",
        "b",
    ]


async def test_the_reply_is_the_text_of_a_final_answer_and_otherwise_none(host):
    async with host.turn("chat", "go", advancement_key="k") as turn:
        assert turn.reply is None
        await turn.add(calls("a") | {"content": "Let me look."})
        turn.finish()
    assert turn.reply is None

    def item(text):
        content = [{"type": "output_text", "text": text, "annotations": []}]
        return {"type": "message", "role": "assistant", "content": content}

    items = [item("One."), {"type": "web_search_call", "id": "ws_1"}, item("Two.")]
    assert (await run(host, "next", "go", ScriptedModel(items))).reply == "One.\nTwo."


async def leave(host, how, doubts):
    """Take up the draft, note what is in doubt, and leave it."""
    with pytest.raises(ConnectionError) if how == "fails" else nullcontext():
        async with host.turn("chat", "go", advancement_key="k") as turn:
            if not turn.pending_calls:
                await turn.call_model(ScriptedModel(calls("a", "b")))
            doubts.append({call.may_have_run for call in turn.pending_calls})
            if how == "fails":
                raise ConnectionError


@pytest.mark.parametrize(
    ("leavings", "expected"),
    [
        (["waits", "waits"], [False, False, False]),
        (["fails", "waits"], [False, True, True]),
        (["waits", "fails"], [False, False, True]),
    ],
)
async def test_doubt_begins_with_a_failure_and_lasts(host, leavings, expected):
    doubts = []
    for how in (*leavings, "waits"):
        await leave(host, how, doubts)

    told = shown(await chat(host, 0))

    assert doubts == [{each} for each in expected]
    assert (told.count(IN_DOUBT), told.count(NOT_RUN)) == ((2, 0) if expected[-1] else (0, 2))
    assert (await host.store.turn("chat", "k")).messages == [user("go"), calls("a", "b")]


async def test_resuming_puts_calls_in_doubt_before_a_tool_can_run(host, store):
    await leave(host, "waits", doubts := [])
    await store.drafts.resume("chat", lease=0.01)  # and its process dies
    await leave(host, "waits", doubts)

    assert doubts == [{False}, {True}]


async def test_doubt_ends_with_the_results_and_does_not_reach_later_calls(host):
    await leave(host, "fails", [])
    async with host.resume("chat") as turn:
        for call in turn.pending_calls:
            await turn.add_result(call, "done")
        await turn.call_model(ScriptedModel(calls("a")))
        assert [call.may_have_run for call in turn.pending_calls] == [False]

    assert await host.stop("chat") and NOT_RUN in shown(await chat(host, 0))


@pytest.mark.parametrize("handed_out", [False, True])
async def test_a_stop_beside_a_reply_clears_only_calls_that_nobody_has_seen(
    host, store, handed_out
):
    async def model(_):
        await store.backend.write(steering.stop, "chat", None)
        return calls("b")

    with pytest.raises(TurnAborted):
        async with host.turn("chat", "go", advancement_key="k") as turn:
            turn._attempt._drafts._holders.remove(turn._attempt._hear)  # the reply comes first
            if handed_out:
                await turn.call_model(ScriptedModel(calls("a")))
            await turn.call_model(model)

    assert await store.drafts.unrun("chat", ["k"]) == (set() if handed_out else {"k"})


@pytest.mark.parametrize("dialect", ["anthropic", "openai-responses", "openai-chat"])
async def test_another_host_tells_the_model_in_its_dialect_what_did_not_run(host, replica, dialect):
    async with host.turn("chat", "go", advancement_key="k") as turn:
        await turn.call_model(ScriptedModel(calls("a", "b")))
        await turn.add_result(turn.pending_calls[1], "ran")
    await chat(host, 0)

    told = shown(await chat(replica, 1, dialect=dialect))

    assert IN_DOUBT not in told and told.count(NOT_RUN) == 1
    assert told.index(NOT_RUN) < told.index('"ran"') < told.index("question 0")
