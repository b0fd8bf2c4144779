import asyncio
import json
from contextlib import suppress
from functools import partial

import pytest
from pydantic import BaseModel
from pydantic_ai import (
    Agent,
    DeferredToolRequests,
    DeferredToolResults,
    ModelResponse,
    ModelRetry,
    PartDeltaEvent,
    PartStartEvent,
    RunContext,
    TextPart,
    ToolCallPart,
)
from pydantic_ai.exceptions import ModelHTTPError, OutputRetriesExceeded
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.models.test import TestModel

from engines import AssembleResult, Host, TurnAborted
from engines.adapters.pydantic_ai import Transcripts
from tests.support.agents import engine, words
from tests.support.messages import tool_turn
from tests.support.stores import stored
from transcript import InvalidInput, KeyConflict
from transcript.messages import role_of, text_of


@pytest.fixture(autouse=True)
def no_banner(monkeypatch):
    monkeypatch.setenv("PYDANTIC_AI_NO_BANNER", "1")


class Script(FunctionModel):
    def __init__(self, *replies):
        def answer(messages, info):
            self.requests.append((messages, info))
            if isinstance(reply := self.replies.pop(0), Exception):
                raise reply
            return ModelResponse([TextPart(reply) if isinstance(reply, str) else reply])

        super().__init__(answer)
        self.replies, self.requests = list(replies), []

    def said(self):
        return [part.content for message in self.requests[-1][0] for part in message.parts]


def run(agent, prompt, run_id="r", **options):
    return agent.run(prompt, conversation_id="chat", run_id=run_id, **options)


async def test_the_engine_assembles_each_request_and_the_system_prompt_is_sent_once(store):
    async def assemble(_, params):
        return AssembleResult(messages=params.messages[-2:], system_prompt_addition="Engine.")

    model = Script("a0", "a1", "a2")
    async with Host(store, engine(assemble=assemble), strict=True) as host:
        agent = Agent(
            model, system_prompt="System.", instructions="Rules.", capabilities=[Transcripts(host)]
        )
        for n in range(3):
            await run(agent, f"q{n}", f"r{n}")

    assert model.said() == ["q1", "a1", "q2"]
    assert model.requests[-1][1].instructions == "Engine.\n\nSystem.\n\nRules."
    assert list(map(text_of, (await store.turn("chat", "r1")).messages)) == ["q1", "a1"]


async def test_a_repeated_run_goes_on_from_its_last_step_and_then_gives_the_stored_answer(host):
    def pay() -> str:
        attempts.append(True)
        if len(attempts) == 1:
            raise OSError("the bank is down")
        return "paid"

    attempts, model = [], Script(ToolCallPart("pay", {}, "c1"), OSError(), "done")
    agent = Agent(model, tools=[pay], capabilities=[Transcripts(host)])
    for _ in range(2):
        with pytest.raises(OSError):
            await run(agent, "pay it")

    assert [(await run(agent, "pay it")).output for _ in range(2)] == ["done", "done"]
    assert len(attempts) == 2 and len(model.requests) == 3
    assert list(map(role_of, await stored(host.store))) == [
        "user",
        "assistant",
        "tool",
        "assistant",
    ]
    with pytest.raises(KeyConflict):
        await run(agent, "something else")


async def test_a_refused_answer_is_not_committed_and_a_retry_asks_again(host):
    model = Script("bad", "bad", "good")
    agent = Agent(model, capabilities=[Transcripts(host)])

    @agent.output_validator
    def check(output: str) -> str:
        if output == "bad":
            raise ModelRetry("Be good.")
        return output

    with pytest.raises(OutputRetriesExceeded):
        await run(agent, "go")
    assert await stored(host.store) == []
    assert [(await run(agent, "go")).output for _ in range(2)] == ["good", "good"]
    assert "Be good." in model.said()[-1]


async def test_an_approval_is_a_run_of_its_own_and_its_history_is_not_stored_again(host):
    model = Script(ToolCallPart("pay", {}, "c1"), "done")
    agent = Agent(model, output_type=[str, DeferredToolRequests], capabilities=[Transcripts(host)])

    @agent.tool_plain(requires_approval=True)
    def pay() -> str:
        return "paid"

    history = (await run(agent, "pay it")).all_messages()
    approved = DeferredToolResults(approvals={"c1": True})
    await run(agent, None, "r2", message_history=history, deferred_tool_results=approved)
    assert list(map(text_of, await stored(host.store))) == ["pay it", "", "paid", "done"]


@pytest.mark.parametrize("outcome", ["paid", {"receipt": 1}])
async def test_an_approved_run_that_is_repeated_repeats_no_tool(host, outcome):
    model, paid = Script(ToolCallPart("pay", {}, "c1"), OSError(), "done"), []
    agent = Agent(model, output_type=[str, DeferredToolRequests], capabilities=[Transcripts(host)])

    @agent.tool_plain(requires_approval=True)
    def pay():
        paid.append(True)
        return outcome

    history = (await run(agent, "pay it")).all_messages()
    approved = DeferredToolResults(approvals={"c1": True})
    again = partial(run, agent, None, "r2", message_history=history, deferred_tool_results=approved)
    with pytest.raises(OSError):
        await again()
    assert [(await again()).output for _ in range(2)] == ["done", "done"] and paid == [True]


@pytest.mark.parametrize("end", ["breaks", "cancelled", "left", "consumer fails"])
async def test_a_stream_that_ends_early_is_not_taken_for_the_answer(host, end):
    async def stream(messages, _):
        requests.append(messages)
        yield "half"
        if len(requests) == 1 and end == "breaks":
            raise ConnectionError
        if len(requests) == 1:
            await asyncio.Event().wait()
        yield " and half"

    requests = []
    agent = Agent(FunctionModel(stream_function=stream), capabilities=[Transcripts(host)])
    with suppress(ConnectionError):
        async with agent.run_stream("go", conversation_id="chat", run_id="r") as result:
            if end == "breaks":
                await result.get_output()
            elif end == "cancelled":
                await result.cancel()
            elif end == "consumer fails":
                raise ConnectionError
    assert await stored(host.store) == []

    async with agent.run_stream("go", conversation_id="chat", run_id="r") as result:
        assert await result.get_output() == "half and half"
    assert list(map(text_of, await stored(host.store))) == ["go", "half and half"]


async def test_a_history_that_the_store_lacks_is_refused_instead_of_ignored(host):
    earlier = await Agent(Script("noted")).run("earlier")
    history, dumped = earlier.all_messages(), json.loads(earlier.all_messages_json())
    agent = Agent(Script("done"), capabilities=[Transcripts(host)])
    with pytest.raises(InvalidInput, match="message_history"):
        await run(agent, "go", message_history=history)
    await host.store.commit_turn("chat", dumped, advancement_key="history")
    await run(agent, "go", message_history=history)
    assert agent.model.said() == ["earlier", "noted", "go"]


async def test_half_a_surrogate_pair_is_stored_and_stops_no_run(host):
    model = Script("one", "two")
    agent = Agent(model, capabilities=[Transcripts(host)])
    await run(agent, "cut \ud83d")
    await run(agent, "next", "r2")
    assert model.said()[1:] == ["one", "next"]
    assert text_of((await stored(host.store))[0]) == "cut \ud83d"


class City(BaseModel):
    name: str


@pytest.mark.parametrize("output_type", [str, City])
async def test_streamed_and_structured_runs_are_stored_once_and_can_be_repeated(host, output_type):
    def look() -> str:
        return "seen"

    agent = Agent(
        TestModel(), tools=[look], output_type=output_type, capabilities=[Transcripts(host)]
    )
    outputs = []
    for _ in range(2):
        async with agent.run_stream("go", conversation_id="chat", run_id="r") as result:
            outputs.append(await result.get_output())
    outputs.append((await run(agent, "go")).output)

    assert outputs[0] == outputs[1] == outputs[2]
    roles = ["user", "assistant", "tool", "assistant", *["tool"] * (output_type is City)]
    assert list(map(role_of, await stored(host.store))) == roles


async def test_an_overflow_is_compacted_and_a_compacted_fact_is_recalled_by_tool(local):
    too_long = ModelHTTPError(400, "m", {"message": "prompt is too long"})
    search = ToolCallPart("history_search", {"query": "locker"}, "c1")
    model = Script(*["noted"] * 8, too_long, search, "found")
    async with Host(local, "lossless", strict=True) as host:
        agent = Agent(model, capabilities=[Transcripts(host)])
        for n in range(8):
            await run(agent, f"{words(200)} {'locker 4471' * (n == 1)}", f"r{n}")
        assert (await run(agent, "Which one?")).output == "found"

    assert "<summary>" in model.requests[-1][0][0].parts[0].content
    assert "4471" in text_of((await local.turn("chat", "r")).messages[2])


async def test_a_refusal_is_repaired(local):
    def answer(messages, info):
        if any(isinstance(part, ToolCallPart) for each in messages for part in each.parts):
            raise ModelHTTPError(400, "m", {"message": "No."})
        return ModelResponse([TextPart("fine")])

    async with Host(local) as host:
        await local.commit_turn("chat", tool_turn(0), advancement_key="k")
        agent = Agent(FunctionModel(answer), capabilities=[Transcripts(host)])
        assert (await run(agent, "And?")).output == "fine"
        assert [each.kind for each in await host.repairs("chat")] == ["only-text"]


async def test_a_call_that_was_cut_off_does_not_run(local):
    cut = ModelResponse([ToolCallPart("delete_rows", {}, "c")], finish_reason="length")
    replies, ran = [cut, ModelResponse([TextPart("Sorry.")])], []
    async with Host(local) as host:
        agent = Agent(FunctionModel(lambda *_: replies.pop(0)), capabilities=[Transcripts(host)])

        @agent.tool_plain
        def delete_rows(where: str = "") -> None:
            ran.append(where)

        await run(agent, "Go")
    assert ran == [] and "cut off" in text_of((await stored(local))[2])


@pytest.mark.parametrize("streamed", [False, True])
async def test_a_stop_cancels_the_model_and_the_run_and_its_repeat_raise(host, streamed):
    transcripts, called = Transcripts(host), asyncio.Event()

    async def hang(*_):
        called.set()
        await asyncio.Event().wait()

    async def stream(*_):
        yield "So "
        yield "far"
        await hang()

    async def show(ctx, events):
        async for event in events:
            if isinstance(event, PartStartEvent):
                transcripts.emit(ctx, event.part.content)
            elif isinstance(event, PartDeltaEvent):
                transcripts.emit(ctx, event.delta.content_delta)

    agent = Agent(FunctionModel(hang, stream_function=stream), capabilities=[transcripts])
    running = asyncio.create_task(run(agent, "go", event_stream_handler=show if streamed else None))
    await called.wait()

    assert await host.stop("chat")

    for attempt in (running, run(agent, "go")):
        with pytest.raises(TurnAborted):
            await attempt
    assert [*map(text_of, await stored(host.store))] == ["go", *["So far"] * streamed]


async def test_steering_reaches_the_model_after_a_tool_and_after_a_final_reply(host):
    seen, replies = [], [ToolCallPart("look", {}, "c1"), TextPart("first"), TextPart("second")]

    async def answer(messages, _):
        seen.append(str(messages))
        if len(seen) < 3:
            assert await host.steer("chat", f"also {len(seen)}", advancement_key=str(len(seen)))
        return ModelResponse([replies[len(seen) - 1]])

    def look():
        return "seen"

    agent = Agent(FunctionModel(answer), tools=[look], capabilities=[Transcripts(host)])

    assert [(await run(agent, "go")).output for _ in range(2)] == ["second"] * 2
    assert [each.count("also") for each in seen] == [0, 1, 2]
    said = ["go", "", "seen", "also 1", "first", "also 2", "second"]
    assert [*map(text_of, await stored(host.store))] == said


async def test_a_tool_can_tell_that_it_may_have_run(host):
    transcripts, doubts = Transcripts(host), []
    agent = Agent(Script(ToolCallPart("pay", {}, "c1"), "paid"), capabilities=[transcripts])

    @agent.tool
    async def pay(ctx: RunContext):
        doubts.append(transcripts.may_have_run(ctx))
        if len(doubts) == 1:
            raise ConnectionError
        return "done"

    with pytest.raises(ConnectionError):
        await run(agent, "go")

    assert (await run(agent, "go")).output == "paid" and doubts == [False, True]
