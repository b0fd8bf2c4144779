from contextlib import closing
from dataclasses import replace

import pytest
from agents import (
    Agent,
    ModelSettings,
    ModelTracing,
    RunConfig,
    RunInputQueue,
    Runner,
    RunState,
    SessionSettings,
    SQLiteSession,
    function_tool,
    handoff,
)
from agents.extensions.handoff_filters import remove_all_tools
from agents.memory import Session
from agents.testing import ModelStep, ScriptedModel, assistant_message, function_call
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from engines import AssembleResult, Host, TurnAborted
from engines.adapters.openai_agents import TranscriptSession
from tests.support.agents import engine, words
from tests.support.messages import tool_turn
from tests.support.people import shows
from tests.support.stores import stored
from transcript import InvalidInput
from transcript.messages import role_of, text_of

QUIET = RunConfig(tracing_disabled=True)
streamed_or_not = pytest.mark.parametrize("streamed", [False, True])


def call(name, call_id="c1", **arguments):
    return [function_call(name, arguments, call_id=call_id)]


def says(text):
    return [assistant_message(text)]


async def run(agent, input, session, config=QUIET, streamed=False):
    if not streamed:
        return await Runner.run(agent, input, session=session, run_config=config)
    result = Runner.run_streamed(agent, input, session=session, run_config=config)
    async for _ in result.stream_events():
        pass
    return result


async def keyed(host, agent, question, key="k", streamed=False):
    session = TranscriptSession("chat", host)
    async with session.turn(question, advancement_key=key) as turn:
        if not turn.done:
            await run(agent, question, session, session.run_config(QUIET), streamed)
    return turn


ITEMS = st.sampled_from(
    [
        {"role": "user", "content": "hi"},
        {"type": "reasoning", "id": "rs_1", "summary": []},
        {"type": "function_call", "call_id": "a", "name": "t", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "a", "output": "x"},
    ]
)
STEPS = st.one_of(
    st.tuples(st.just("add_items"), st.lists(ITEMS, max_size=5)),
    st.tuples(st.just("get_items"), st.none() | st.integers(-1, 6)),
    st.tuples(st.sampled_from(["pop_item", "pop_item", "clear_session"])),
)


@settings(derandomize=True, max_examples=30, deadline=None, suppress_health_check=list(HealthCheck))
@given(steps=st.lists(STEPS, min_size=5, max_size=25))
async def test_it_answers_every_sequence_of_calls_as_the_sdks_own_session_does(store, steps):
    await store.delete("chat")
    ours = TranscriptSession("chat", store)
    with closing(SQLiteSession("chat")) as theirs:
        for method, *arguments in [*steps, ("get_items",)]:
            assert await getattr(ours, method)(*arguments) == await getattr(theirs, method)(
                *arguments
            )


@streamed_or_not
async def test_as_a_drop_in_it_remembers_and_hides_what_is_popped_or_cleared(store, streamed):
    model = ScriptedModel([says("one"), says("two")])
    session = TranscriptSession("chat", store, session_settings=SessionSettings(limit=10))
    for question in ("first", "second"):
        await run(Agent(name="a", model=model), question, session, streamed=streamed)

    assert isinstance(session, Session)
    assert list(map(text_of, model.last_call.input)) == ["first", "one", "second"]
    assert text_of(await session.pop_item()) == "two"
    await session.clear_session()
    assert await session.get_items() == [] and await session.pop_item() is None
    assert (await store.conversation("chat")).messages == 4


@streamed_or_not
async def test_a_run_that_fails_and_is_retried_stores_its_input_once_and_repeats_no_tool(
    host, streamed
):
    @function_tool
    def pay() -> str:
        paid.append(True)
        return "paid"

    paid, model = [], ScriptedModel([OSError(), call("pay"), OSError(), says("done")])
    agent = Agent(name="a", model=model, tools=[pay])
    for _ in range(2):
        with pytest.raises(OSError):
            await keyed(host, agent, "pay it", streamed=streamed)
    turns = [await keyed(host, agent, "pay it", streamed=streamed) for _ in range(2)]

    assert [turn.result.status for turn in turns] == ["committed", "duplicate"] and paid == [True]
    assert list(map(role_of, await stored(host.store))) == [
        "user",
        "assistant",
        "tool",
        "assistant",
    ]
    assert list(map(role_of, model.last_call.input)) == ["user", "assistant", "tool"]


@streamed_or_not
async def test_the_engine_assembles_each_call_of_each_agent_across_a_handoff(store, streamed):
    async def assemble(_, params):
        return AssembleResult(messages=params.messages[-1:], system_prompt_addition="Engine.")

    model = ScriptedModel([says("old"), call("transfer_to_billing"), says("billed")])
    billing = Agent(name="billing", instructions="Bill.", model=model)
    triage = Agent(name="triage", instructions="Sort.", model=model, handoffs=[billing])
    async with Host(store, engine(assemble=assemble), strict=True) as host:
        await keyed(host, triage, "earlier", "k0", streamed)
        turn = await keyed(host, triage, "bill me", "k1", streamed)

    prompts = [each.system_instructions for each in model.calls[1:]]
    assert prompts == ["Engine.\n\nSort.", "Engine.\n\nBill."]
    assert [text_of(item) for item in model.last_call.input[1:3]] == ["old", "bill me"]
    assert list(map(role_of, turn.messages)) == ["user", "assistant", "tool", "assistant"]
    assert (await store.calls.request("chat", 3)).messages == model.last_call.input


@streamed_or_not
async def test_a_run_paused_for_approval_is_resumed_elsewhere_as_the_same_turn(
    host, other, streamed
):
    @function_tool(needs_approval=True)
    def pay() -> str:
        return "paid"

    agent = Agent(name="a", model=ScriptedModel([call("pay"), says("done")]), tools=[pay])
    session = TranscriptSession("chat", host)
    async with session.turn("pay it", advancement_key="k"):
        paused = await run(agent, "pay it", session, session.run_config(QUIET), streamed)
    saved = paused.to_state().to_string()
    assert await stored(other) == []

    async with Host(other) as elsewhere:
        state, session = (
            await RunState.from_string(agent, saved),
            TranscriptSession("chat", elsewhere),
        )
        state.approve(state.get_interruptions()[0])
        async with session.resume(state, advancement_key="k"):
            await run(agent, state, session, session.run_config(QUIET), streamed)

    assert list(map(text_of, await stored(other))) == ["pay it", "", "paid", "done"]


@streamed_or_not
@pytest.mark.parametrize("paused", [False, True])
async def test_an_agent_that_runs_as_a_tool_sees_its_own_input_alone(host, streamed, paused):
    @function_tool
    def look() -> str:
        return "seen"

    inner = ScriptedModel([call("look", "c2"), says("bonjour")])
    helper = Agent(name="helper", model=inner, tools=[look])
    model = ScriptedModel([call("ask", input="hello"), says("done")])
    agent = Agent(name="a", model=model, tools=[helper.as_tool("ask", "", needs_approval=paused)])
    session = TranscriptSession("chat", host)
    config = session.run_config(QUIET)
    async with session.turn("private", advancement_key="k"):
        result = await run(agent, "private", session, config, streamed)
    if paused:
        state = result.to_state()
        state.approve(state.get_interruptions()[0])
        async with session.resume(state):
            await run(agent, state, session, config, streamed)

    assert list(map(text_of, inner.last_call.input)) == ["hello", "", "seen"]
    assert list(map(text_of, await stored(host.store))) == ["private", "", "bonjour", "done"]
    assert len(await host.store.calls.list("chat")) == 2


@streamed_or_not
async def test_a_run_that_is_retried_inside_its_block_stores_its_input_once(host, streamed):
    agent = Agent(name="a", model=ScriptedModel([OSError(), says("hi")]))
    session = TranscriptSession("chat", host)
    async with session.turn("hi", advancement_key="k"):
        with pytest.raises(OSError):
            await run(agent, "hi", session, session.run_config(QUIET), streamed)
        await run(agent, "hi", session, session.run_config(QUIET), streamed)

    assert list(map(role_of, await stored(host.store))) == ["user", "assistant"]
    assert len(await host.store.calls.list("chat")) == 2


@streamed_or_not
@pytest.mark.parametrize("nested", [False, True])
async def test_an_approved_run_that_fails_and_is_resumed_again_repeats_no_tool(
    host, streamed, nested
):
    @function_tool(needs_approval=True)
    def pay() -> str:
        paid.append(True)
        return "paid"

    async def resume():
        state = await RunState.from_string(agent, saved)
        state.approve(state.get_interruptions()[0])
        async with session.resume(state):
            await run(agent, state, session, config, streamed)

    inner = ScriptedModel([call("pay", "c2"), says("paid"), says("refused")])
    tool = Agent(name="clerk", model=inner, tools=[pay]).as_tool("pay", "") if nested else pay
    paid, first = [], call("pay", input="now") if nested else call("pay")
    model = ScriptedModel([first, OSError(), says("done")])
    agent, session = Agent(name="a", model=model, tools=[tool]), TranscriptSession("chat", host)
    config = session.run_config(QUIET)
    async with session.turn("pay it", advancement_key="k"):
        saved = (await run(agent, "pay it", session, config, streamed)).to_state().to_string()
    with pytest.raises(OSError):
        await resume()
    await resume()

    assert list(map(text_of, await stored(host.store))) == ["pay it", "", "paid", "done"]
    assert len(await host.store.calls.list("chat")) == 3
    assert paid == [True] and text_of(model.last_call.input[-1]) == "paid"


async def test_a_retried_request_does_not_pass_over_a_call_that_awaits_approval(host):
    @function_tool(needs_approval=True)
    def pay() -> str:
        return "paid"

    agent = Agent(name="a", model=ScriptedModel([call("pay"), call("pay", "c2")]), tools=[pay])
    await keyed(host, agent, "pay it")
    with pytest.raises(InvalidInput, match="awaits an approval"):
        await keyed(host, agent, "pay it")
    assert len(agent.model.calls) == 1


async def test_a_stream_that_breaks_stores_no_part_of_its_reply(host):
    async def breaking(_):
        async for event in ScriptedModel([says("half")]).stream_response(**asked):
            yield event
            if event.type == "response.output_item.done":
                raise ConnectionError

    asked = dict.fromkeys(("system_instructions", "output_schema", "previous_response_id"))
    asked |= dict.fromkeys(("conversation_id", "prompt"))
    asked |= {"input": [], "tools": [], "handoffs": []}
    asked |= {"model_settings": ModelSettings(), "tracing": ModelTracing.DISABLED}
    model = ScriptedModel([ModelStep(stream_events=breaking), says("whole")])
    with pytest.raises(ConnectionError):
        await keyed(host, Agent(name="a", model=model), "hi", streamed=True)
    assert await stored(host.store) == []

    await keyed(host, Agent(name="a", model=model), "hi", streamed=True)
    assert list(map(text_of, await stored(host.store))) == ["hi", "whole"]
    assert list(map(text_of, model.last_call.input)) == ["hi"]


async def test_a_live_message_that_repeats_the_input_is_kept(host):
    @function_tool
    def work() -> str:
        queue.add_input("go on")
        return "worked"

    queue, session = RunInputQueue(), TranscriptSession("chat", host)
    agent = Agent(name="a", model=ScriptedModel([call("work"), says("done")]), tools=[work])
    async with session.turn("go on", advancement_key="k"):
        await run(agent, "go on", session, session.run_config(replace(QUIET, input_queue=queue)))
    assert list(map(text_of, await stored(host.store))) == ["go on", "", "worked", "go on", "done"]


@pytest.mark.parametrize("where", ["handoff", "handoff_input_filter", "session_input_callback"])
async def test_a_filter_that_the_engine_would_bypass_is_refused_before_any_call(host, where):
    model = ScriptedModel([call("transfer_to_b"), says("seen")])
    own = {"input_filter": remove_all_tools} if where == "handoff" else {}
    agent = Agent(name="a", model=model, handoffs=[handoff(Agent(name="b", model=model), **own)])
    filters = {"handoff_input_filter": remove_all_tools, "session_input_callback": lambda _, n: n}
    config = QUIET if own else replace(QUIET, **{where: filters[where]})
    session = TranscriptSession("chat", host)
    with pytest.raises(InvalidInput, match="call_model_input_filter"):
        async with session.turn("hi", advancement_key="k"):
            await run(agent, "hi", session, session.run_config(config))
    assert not model.calls


async def test_an_agent_recalls_a_compacted_fact_through_the_engines_tools(local):
    script = [says("noted")] * 8 + [call("history_search", query="locker"), says("found")]
    async with Host(local, "lossless", strict=True) as host:
        model = ScriptedModel(script)
        agent = Agent(name="a", model=model, tools=await TranscriptSession("chat", host).tools())
        for n in range(8):
            await keyed(host, agent, f"{words(200)} {'locker 4471' * (n == 1)}", f"k{n}")
        assert (await host.compact("chat", force=True)).compacted
        turn = await keyed(host, agent, "Which one?")

    assert "4471" in text_of(turn.messages[2]) and "<summary>" in text_of(model.last_call.input[0])
    assert "<summary>" in text_of((await TranscriptSession("chat", local).get_items())[0])


@pytest.mark.parametrize("given", [False, True])
async def test_the_model_is_told_of_the_engines_tools_only_if_the_agent_has_them(local, given):
    async with Host(local, "lossless", strict=True) as host:
        model, tools = (
            ScriptedModel([says("ok")] * 9),
            await TranscriptSession("chat", host).tools(),
        )
        agent = Agent(name="a", model=model, tools=tools * given)
        for n in range(8):
            await keyed(host, agent, words(200), f"k{n}")
        assert (await host.compact("chat", force=True)).compacted
        await keyed(host, agent, "Which one?")

    assert ("history_" in (model.last_call.system_instructions or "")) == given


async def test_misuse_says_what_to_do(local):
    async with Host(local) as host:
        session, agent = TranscriptSession("chat", host), Agent(name="a", model=ScriptedModel())
        with pytest.raises(InvalidInput, match=r"session\.turn"):
            await run(agent, "hi", TranscriptSession("other", host), session.run_config(QUIET))
        with pytest.raises(InvalidInput, match="needs a host"):
            await keyed(local, agent, "hi")
        with pytest.raises(InvalidInput, match="ends with a final reply"):
            await keyed(host, agent, [{"role": "assistant", "content": "Hello."}])
        async with session.turn("hi", advancement_key="a"):
            with pytest.raises(InvalidInput, match="its own session"):
                async with session.turn("hi", advancement_key="b"):
                    pass


async def test_a_run_on_another_input_than_its_turns_is_refused_rather_than_dropped(host):
    session, agent = (
        TranscriptSession("chat", host),
        Agent(name="a", model=ScriptedModel([says("x")])),
    )
    with pytest.raises(InvalidInput, match="same input"):
        async with session.turn("one thing", advancement_key="k"):
            await run(agent, "another", session, session.run_config(QUIET))
    assert await stored(host.store) == []


async def test_a_refusal_is_repaired_by_running_again(local):
    class Picky(ScriptedModel):
        async def get_response(self, *args, **options):
            if "function_call" in str([args, options["input"]]):
                raise RuntimeError("Error code: 400 - No.")
            return await super().get_response(*args, **options)

    await local.commit_turn("chat", tool_turn(0), advancement_key="history")
    agent = Agent(name="A", model=Picky([says("fine")]))
    async with Host(local) as host:
        for _ in range(3):
            session = TranscriptSession("chat", host)
            async with session.turn("And?", advancement_key="k") as turn:
                try:
                    await run(agent, "And?", session, session.run_config(QUIET))
                except RuntimeError as error:
                    assert await turn.recover(error)
    assert [*map(text_of, turn.result.messages)] == ["And?", "fine"]


class Interrupted(ScriptedModel):
    """Something happens during its first call."""

    def __init__(self, steps, meanwhile):
        super().__init__(steps)
        self.meanwhile, self.inputs = meanwhile, []

    async def get_response(self, system_instructions, input, *arguments, **options):
        self.inputs.append(str(input))
        if len(self.inputs) == 1:
            assert await self.meanwhile()
        return await super().get_response(system_instructions, input, *arguments, **options)


@pytest.mark.parametrize("runs", [1, 2])
async def test_steering_in_the_last_call_is_answered_by_another_run_or_else_kept(host, runs):
    model = Interrupted(
        [says("first"), says("second")], lambda: host.steer("chat", "also", advancement_key="s")
    )
    agent, session = Agent(name="a", model=model), TranscriptSession("chat", host)

    async with session.turn("go", advancement_key="k") as turn:
        for _ in range(runs):
            assert not turn.done
            await run(agent, "go", session, session.run_config(QUIET))

    assert [*map(text_of, await stored(host.store))] == ["go", "first", "also", "second"][
        : 2 + runs
    ]
    assert turn.reply == ("first", "second")[runs - 1]
    assert ["also" in each for each in model.inputs] == [False, True][:runs]


async def test_a_stopped_run_keeps_the_step_under_way_and_it_and_its_retry_raise(host):
    @function_tool
    def look():
        return "seen"

    model = Interrupted([call("look"), says("never")], lambda: host.stop("chat"))
    agent = Agent(name="a", model=model, tools=[look])

    for _ in range(2):
        with pytest.raises(TurnAborted):
            await keyed(host, agent, "go")

    assert [*map(role_of, await stored(host.store))] == ["user", "assistant", "tool"]


async def test_a_streamed_run_can_show_its_text_to_watchers(host):
    session = TranscriptSession("chat", host)

    async def emit():
        session.emit("So far")
        await shows(host.store, "So far")
        return True

    async with session.turn("go", advancement_key="k") as turn:
        agent = Agent(name="a", model=Interrupted([says("whole")], emit))
        await run(agent, "go", session, session.run_config(QUIET))

    assert turn.reply == "whole"
