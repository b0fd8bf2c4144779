import asyncio
import signal
import threading
import time
from contextlib import aclosing
from types import SimpleNamespace

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import (
    HumanInTheLoopMiddleware,
    ModelCallLimitMiddleware,
    PIIDetectionError,
    PIIMiddleware,
    after_model,
    before_model,
    dynamic_prompt,
)
from langchain.agents.structured_output import ProviderStrategy, ToolStrategy
from langchain.tools import ToolRuntime, tool
from langchain_core.messages import (
    AIMessage,
    HumanMessage,
    RemoveMessage,
    SystemMessage,
    ToolMessage,
)
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command, interrupt
from pydantic import BaseModel

from engines import AssembleResult, Host, TurnAborted
from engines.adapters.blocking import Blocking
from engines.adapters.langchain import Transcripts
from tests.support.agents import engine, words
from tests.support.children import child
from tests.support.langchain import CHAT, Script, asking, calls, die_in_a_run
from tests.support.messages import exchange
from tests.support.stores import fill, stored, until
from transcript import InvalidInput, KeyConflict, Store
from transcript.messages import text_of

pytestmark = pytest.mark.slow
either_way = pytest.mark.parametrize("build", ["async", "sync"], indirect=True)
with_and_without_a_checkpointer = pytest.mark.parametrize(
    "saver", [InMemorySaver, lambda: None], ids=["checkpointer", "bare"]
)


@pytest.fixture(autouse=True)
def no_tracing(monkeypatch):
    monkeypatch.setenv("LANGSMITH_TRACING_V2", "false")


@pytest.fixture
async def build(request, host, location):
    """Makes an agent, whose `run` gives the texts of its result, and `stream` its tokens."""
    is_sync, blocking = getattr(request, "param", None) == "sync", Blocking(location)

    def build(model, *tools, before=(), after=(), grace=5, on=host, **options):
        ours = Transcripts(blocking if is_sync else on, grace=grace)
        agent = create_agent(model, tools, middleware=[*before, ours, *after], **options)

        async def invoke(given, key="r"):
            given = asking(given, key) if isinstance(given, str) else given
            if is_sync:
                return await asyncio.to_thread(agent.invoke, given, CHAT)
            return await agent.ainvoke(given, CHAT)

        async def run(given, key="r"):
            return [message.text for message in (await invoke(given, key))["messages"]]

        async def stream(text):
            events = (agent.stream if is_sync else agent.astream)(
                asking(text), CHAT, stream_mode="messages"
            )
            found = await asyncio.to_thread(list, events) if is_sync else [e async for e in events]
            return [message.text for message, _ in found if message.text]

        return SimpleNamespace(graph=agent, ours=ours, invoke=invoke, run=run, stream=stream)

    yield build
    await asyncio.to_thread(blocking.close)


def scripted(name, *results, **options):
    """A tool whose `metadata["runs"]` lists its arguments. A result may be raised, or called."""
    results, runs = list(results), []

    def use(what: str = ""):
        runs.append(what)
        result = results.pop(0)
        if isinstance(result, Exception):
            raise result
        return result() if callable(result) else result

    made = tool(name, description="A tool.", **options)(use)
    made.metadata = {"runs": runs}
    return made


async def texts(store):
    return [*map(text_of, await stored(store))]


async def is_free(store):
    return not (await store.drafts.get("chat")).running


def decide(kind, **more):
    return Command(resume={"decisions": [{"type": kind, **more}]})


@either_way
@with_and_without_a_checkpointer
async def test_a_retried_request_is_stored_and_answered_once(store, build, saver):
    model, look = Script(calls("look"), "a1", "a2"), scripted("look", "seen")
    agent = build(model, look, checkpointer=saver())
    first, second = ["q1", "", "seen", "a1"], ["q2", "a2"]

    answers = [await agent.run(q, key=q) for q in ("q1", "q1", "q2", "q2", "q1")]

    assert answers == [first, first, second, second, first]
    assert (await texts(store), model.said()) == (first + second, [*first, "q2"])
    assert (len(model.requests), await store.drafts.get("chat")) == (3, None)


@either_way
async def test_a_retry_that_overlaps_its_request_runs_nothing_twice(store, build):
    model = Script(calls("look"), "done")
    agent = build(model, scripted("look", lambda: time.sleep(0.05) or "seen"))

    answers = await asyncio.gather(*(agent.run("go") for _ in range(3)))

    assert answers == [await texts(store)] * 3 == [["go", "", "seen", "done"]] * 3


async def test_a_request_that_comes_in_mid_turn_waits_for_the_whole_turn(store, build):
    agent = build(Script(calls("look"), "a1", "a2"), scripted("look", "seen"))

    async with aclosing(agent.graph.astream(asking("q1"), CHAT)) as steps:
        async for step in steps:
            if "tools" in step:
                second = asyncio.create_task(agent.run("q2", "r2"))
                await asyncio.sleep(0.1)
    await second

    assert await texts(store) == ["q1", "", "seen", "a1", "q2", "a2"]


@with_and_without_a_checkpointer
async def test_an_id_that_comes_again_with_other_text_is_refused(build, saver):
    agent = build(Script("a"), checkpointer=saver())
    await agent.run("one")

    with pytest.raises(KeyConflict):
        await agent.run("another")


@either_way
async def test_each_call_is_recorded_as_it_was_sent_with_its_usage(store, build):
    usage = {"input_tokens": 30, "output_tokens": 4, "total_tokens": 34}
    model = Script(AIMessage("a", usage_metadata=usage))
    await fill(store, 3)
    await build(model, scripted("look"), system_prompt="Rules.").run("q")
    [call] = await store.calls.list("chat")
    request = await store.calls.request("chat", call.number)

    assert (call.model, call.input_tokens, call.output_tokens) == ("scripted", 30, 4)
    assert model.said() == [request.system_prompt, *map(text_of, request.messages)]
    assert (len(request.messages), request.tools[0]["function"]["name"]) == (7, "look")


async def test_the_engine_chooses_the_history_and_adds_to_the_prompt(store, build):
    async def assemble(_, params):
        return AssembleResult(messages=params.messages[-2:], system_prompt_addition="Engine.")

    model = Script("a0", "a1", "a2")
    async with Host(store, engine(assemble=assemble), strict=True) as host:
        agent = build(model, before=[dynamic_prompt(lambda _: "Rules.")], on=host)
        for n in range(3):
            await agent.run({"messages": [SystemMessage("More."), HumanMessage(f"q{n}")]})

    assert model.said() == ["Engine.\n\nRules.\n\nMore.", "q1", "a1", "q2"]
    assert await texts(store) == ["q0", "a0", "q1", "a1", "q2", "a2"]


async def test_a_cache_mark_in_the_system_prompt_is_kept(build):
    blocks = [{"type": "text", "text": "Rules.", "cache_control": {"type": "ephemeral"}}]
    await build(model := Script("a"), system_prompt=SystemMessage(blocks)).run("q")

    assert model.requests[0][0].content == blocks


async def test_the_engines_tools_are_offered_and_answered(store, build):
    await store.commit_turn("chat", exchange("walrus"), advancement_key="old")
    async with Host(store, "lossless") as host:
        [search] = [each.name for each in await host.tools() if "search" in each.name]
        model = Script(calls(search, "look", query="walrus"), "found")
        await build(model, scripted("look", "seen"), on=host).run("q")

        assert model.offered == ["look", *(each.name for each in await host.tools())]
    assert "walrus" in model.said()[-2] and model.said()[-1] == "seen"


@either_way
async def test_an_overflow_is_compacted_and_asked_again(store, build):
    await fill(store, 20, make=lambda n: exchange(words(200, n)))
    model = Script(RuntimeError("prompt is too long: 9000 tokens > 4000 maximum"), "fits")

    assert await build(model).run("q") == ["q", "fits"]
    assert len(model.requests[1]) < len(model.requests[0])


@either_way
@pytest.mark.parametrize("way", ["resent", "resent with a checkpointer", "resumed"])
async def test_a_run_that_raises_frees_its_lease_and_goes_on_from_its_last_step(store, build, way):
    model = Script(OSError("down"), calls("look", "pay"), OSError("down"), "done")
    look, doubts = scripted("look", "seen"), []

    def pay(runtime: ToolRuntime):
        """Pay."""
        doubts.append(agent.ours.may_have_run(runtime))
        time.sleep(0.2 * (len(doubts) == 1))  # so that the other's result is stored
        return "paid" if doubts[1:] else int("failed")

    agent = build(model, look, pay, checkpointer=None if way == "resent" else InMemorySaver())
    given = "go"
    for error in (OSError, ValueError, OSError):
        with pytest.raises(error):
            await agent.run(given)
        assert await is_free(store)
        given = None if way == "resumed" else given

    assert await agent.run(given) == await texts(store) == ["go", "", "seen", "paid", "done"]
    assert (look.metadata["runs"], doubts) == ([""], [False, True])


@pytest.mark.parametrize(("moment", "runs"), [("tool", 1), ("model", 0)])
async def test_a_run_that_was_killed_is_finished_by_its_retry(store, location, build, moment, runs):
    async with child(die_in_a_run, location, moment) as first:
        assert await first.exit_code() == -signal.SIGKILL
    look = scripted("look", "seen")

    answer = await build(Script("done"), look).run("go")

    assert answer == await texts(store) == ["go", "", "seen", "done"]
    assert len(look.metadata["runs"]) == runs


@with_and_without_a_checkpointer
async def test_a_new_request_after_a_failed_one_is_a_turn_of_its_own(store, build, saver):
    agent = build(Script(OSError(), "a2"), checkpointer=saver())
    with pytest.raises(OSError):
        await agent.run("q1", "r1")

    assert await agent.run("q2", "r2") == ["q2", "a2"]
    assert await texts(store) == ["q1", "q2", "a2"]
    with pytest.raises(TurnAborted):
        await agent.run("q1", "r1")


@pytest.mark.parametrize("build", ["sync"], indirect=True)
async def test_a_model_that_raises_stop_iteration_does_not_hang_its_run(store, build):
    with pytest.raises(RuntimeError, match="StopIteration"):
        await build(Script(StopIteration())).run("go")

    assert await is_free(store)


async def test_a_cancelled_run_frees_its_lease(store, build):
    begun = asyncio.Event()

    async def hang():
        """Hang."""
        begun.set()
        await asyncio.Future()

    running = asyncio.create_task(build(Script(calls("hang")), hang).run("go"))
    await begun.wait()
    running.cancel()
    await asyncio.wait([running])

    assert await is_free(store)


@either_way
async def test_the_lease_is_freed_when_another_middleware_raises(store, build):
    refuse = after_model(lambda state, runtime: int("refused"), name="Refuse")
    with pytest.raises(ValueError, match="refused"):
        await build(Script(calls("look")), after=[refuse], grace=0.05).run("go")

    await until(lambda: is_free(store))


async def test_closing_the_store_frees_the_lease_of_a_paused_run(store, location, build):
    review = HumanInTheLoopMiddleware({"pay": True})
    async with Store.open(location) as closing, Host(closing) as host:
        options = {"after": [review], "checkpointer": InMemorySaver(), "grace": 0.3, "on": host}
        await build(Script(calls("pay")), scripted("pay"), **options).run("go")

    assert await is_free(store)


@either_way
@pytest.mark.parametrize("mode", ["batched", "per_call"])
@pytest.mark.parametrize("decision", ["approve", "edit", "reject"])
async def test_a_review_is_part_of_the_turn_in_any_process(store, build, mode, decision):
    model, pay = Script(calls("pay", what="9"), "done"), scripted("pay", "paid")
    review = HumanInTheLoopMiddleware({"pay": True}, interrupt_mode=mode)
    options = {"after": [review], "checkpointer": InMemorySaver()}
    paused = await build(model, pay, grace=0.05, **options).invoke("go")
    assert "__interrupt__" in paused and await texts(store) == []

    edit = {"edited_action": {"name": "pay", "args": {"what": "1"}}} if decision == "edit" else {}
    one = Command(resume={"type": decision, **edit})
    agent = build(model, pay, **options)
    answer = await agent.run(decide(decision, **edit) if mode == "batched" else one)

    assert answer == await texts(store) == [*model.said(), "done"] == await agent.run("go")
    assert pay.metadata["runs"] == {"approve": ["9"], "edit": ["1"], "reject": []}[decision]


async def test_a_retry_does_not_get_past_a_review(build):
    pay, review = scripted("pay", "paid"), HumanInTheLoopMiddleware({"pay": True})
    agent = build(Script(calls("pay"), "done"), pay, after=[review], checkpointer=InMemorySaver())

    for _ in range(2):
        assert "__interrupt__" in await agent.invoke("go")
    assert pay.metadata["runs"] == []
    assert await agent.run(decide("approve")) == ["go", "", "paid", "done"]


@either_way
async def test_a_tool_may_interrupt(store, build):
    ask = scripted("ask", *[lambda: interrupt("Which?")] * 2)
    agent = build(Script(calls("ask"), "done"), ask, checkpointer=InMemorySaver())
    await agent.run("go")

    assert await is_free(store)
    assert await agent.run(Command(resume="this")) == ["go", "", "this", "done"]


@either_way
async def test_tokens_stream_once_and_a_broken_stream_is_not_stored(store, build):
    def breaks():
        yield "It ra"
        raise OSError

    model = Script(calls("look"), breaks(), iter(["It ", "snows."]))
    agent = build(model, scripted("look", "seen"))
    with pytest.raises(OSError):
        await agent.stream("go")

    assert await agent.stream("go") == ["It ", "snows.", "seen"]
    assert await agent.stream("go") == ["seen", "It snows."]
    assert await texts(store) == ["go", "", "seen", "It snows."]


@either_way
async def test_a_stream_can_be_watched_and_stopped(store, replica, build):
    def endless():
        yield "So far"
        while True:
            time.sleep(0.01)
            yield ""

    async def is_shown():
        return (draft := await store.drafts.get("chat")) and draft.partial == "So far"

    running = asyncio.create_task(build(Script(endless())).stream("go"))
    await until(is_shown)
    await replica.stop("chat")

    with pytest.raises(TurnAborted):
        await running
    assert await texts(store) == ["go", "So far"]


async def test_a_stream_that_other_middleware_hides_is_not_shown_to_watchers(store, host, build):
    def slow():
        yield "a@example.com"
        begun.set()
        stopped.wait(30)

    begun, stopped = threading.Event(), threading.Event()
    model, hide = Script(slow()), PIIMiddleware("email", apply_to_output=True)
    running = asyncio.create_task(build(model, after=[hide]).stream("go"))
    await asyncio.to_thread(begun.wait, 30)
    await host.stop("chat")
    stopped.set()

    with pytest.raises(TurnAborted):
        await running
    assert await texts(store) == ["go"]


async def test_no_tool_starts_after_a_stop(store, host, build):
    pay, review = scripted("pay", "paid"), HumanInTheLoopMiddleware({"pay": True})
    agent = build(Script(calls("pay")), pay, after=[review], checkpointer=InMemorySaver())
    await agent.run("go")
    await host.stop("chat")

    with pytest.raises(TurnAborted):
        await agent.run(decide("approve"))
    assert pay.metadata["runs"] == []


async def test_steering_in_the_last_call_is_answered(store, host, build):
    loop = asyncio.get_running_loop()

    def steered():
        steer = host.steer("chat", "In French", advancement_key="s")
        return asyncio.run_coroutine_threadsafe(steer, loop).result() and "Hello"

    agent = build(Script(steered, "Bonjour"))

    assert await agent.run("Greet") == await agent.run("Greet") == ["Greet", "Hello", "Bonjour"]
    assert await texts(store) == ["Greet", "Hello", "In French", "Bonjour"]


async def test_the_call_of_a_reply_that_was_cut_off_is_not_run(build):
    cut, pay = calls("pay", what="10"), scripted("pay", "paid")
    cut.response_metadata["finish_reason"] = "length"

    assert (await build(Script(cut, "Sorry."), pay).run("go"))[-1] == "Sorry."
    assert pay.metadata["runs"] == []


class City(BaseModel):
    name: str


@pytest.mark.parametrize(
    ("strategy", "replies"),
    [
        (City, [calls("City", name="Oslo")]),
        (ToolStrategy(City), [calls("City", wrong=1), calls("City", name="Oslo")]),
        (ProviderStrategy(City), ['{"name": "Oslo"}']),
    ],
)
async def test_a_retry_gets_the_structured_response(build, strategy, replies):
    agent = build(Script(*replies), response_format=strategy)

    for _ in range(2):
        assert (await agent.invoke("go"))["structured_response"] == City(name="Oslo")


async def test_a_run_may_end_on_a_tools_result(store, build):
    agent = build(Script(calls("look")), scripted("look", "seen", return_direct=True))

    assert (
        await agent.run("go") == await agent.run("go") == ["go", "", "seen"] == await texts(store)
    )


async def test_the_result_in_a_tools_command_is_stored_before_the_next_step(store, build):
    command = Command(update={"messages": [ToolMessage("noted", tool_call_id="note")]})
    agent = build(Script(calls("note"), "done"), scripted("note", command))

    async for step in agent.graph.astream(asking("go"), CHAT):
        if "tools" in step:
            assert text_of((await store.drafts.get("chat")).messages[-1]) == "noted"
    assert await texts(store) == ["go", "", "noted", "done"]


async def test_what_other_middleware_adds_is_stored_and_sent(store, build):
    remind = before_model(lambda *_: {"messages": [HumanMessage("Be brief.")]}, name="Remind")
    model, limit = Script(calls("look")), ModelCallLimitMiddleware(run_limit=1)

    answer = await build(model, scripted("look", "seen"), after=[limit, remind]).run("go")

    assert answer == await texts(store) and "limit" in answer[-1]
    assert model.said() == ["go\n\nBe brief."]


async def test_what_later_middleware_hides_is_neither_stored_nor_sent(store, build):
    mail, hide = (
        "a@example.com",
        PIIMiddleware("email", apply_to_output=True, apply_to_tool_results=True),
    )
    model = Script(calls("look"), mail)
    earlier = [HumanMessage(mail), AIMessage("Noted."), HumanMessage(mail)]

    await build(model, scripted("look", mail), after=[hide]).run({"messages": earlier})

    assert len(await stored(store)) == 6 and mail not in str([await stored(store), model.requests])


async def test_hiding_a_result_that_is_already_stored_is_refused(store, build):
    hide = PIIMiddleware("email", apply_to_tool_results=True)
    agent = build(Script(calls("look")), scripted("look", "a@example.com"), before=[hide])

    with pytest.raises(InvalidInput, match="List Transcripts before"):
        await agent.run("go")
    assert (await store.drafts.get("chat"), await stored(store)) == (None, [])


async def test_a_store_that_redacts_gives_tools_and_the_model_what_it_stored(location, build):
    model, look = Script(calls("look", what="hunter2"), "done"), scripted("look", "is hunter2")
    async with (
        Store.open(location, redact=lambda text: text.replace("hunter2", "***")) as store,
        Host(store) as host,
    ):
        await build(model, look, on=host).run("go")

    assert (look.metadata["runs"], model.said()[-1]) == (["***"], "is ***")


async def test_a_thread_from_before_the_middleware_keeps_its_history(store, build):
    saver, model = InMemorySaver(), Script("a0", "a1", "a2")
    await create_agent(model, checkpointer=saver).ainvoke(asking("q0", "r0"), CHAT)
    agent = build(model, after=[PIIMiddleware("email", strategy="block")], checkpointer=saver)
    with pytest.raises(PIIDetectionError):  # before anything is stored
        await agent.run("a@example.com")

    await agent.run("q1", "r1")
    assert await agent.run("q2", "r2") == ["q2", "a2"]

    assert await texts(store) == [*model.said(), "a2"] == ["q0", "a0", "q1", "a1", "q2", "a2"]


async def test_any_checkpoint_of_a_finished_run_leads_to_its_stored_answer(build):
    model = Script(calls("look"), "done")
    agent = build(model, scripted("look", "seen"), checkpointer=InMemorySaver())
    answer = await agent.run("go")

    for old in list(agent.graph.get_state_history(CHAT)):
        assert [m.text for m in (await agent.graph.ainvoke(None, old.config))["messages"]] == answer


async def test_an_agent_in_a_tool_has_a_conversation_of_its_own(store, build):
    inner = build(Script("inner"))

    async def delegate():
        """Delegate."""
        state = await inner.graph.ainvoke(asking("help"), {"configurable": {"thread_id": "helper"}})
        return state["messages"][-1].text

    assert await build(Script(calls("delegate"), "ok"), delegate).run("go") == await texts(store)
    assert [*map(text_of, await stored(store, "helper"))] == ["help", "inner"]


async def test_a_client_that_sends_all_its_history_has_it_stored_once(store, build):
    agent, messages = build(Script("a0", "a1", "a2")), []
    for n in range(3):
        messages = (await agent.invoke({"messages": [*messages, ("user", f"q{n}")]}))["messages"]

    assert await texts(store) == ["q0", "a0", "q1", "a1", "q2", "a2"]


async def test_a_synchronous_model_runs_in_the_callers_thread_and_ainvoke_works_too(location):
    model = Script(lambda: threading.current_thread().name, "a2")
    with Blocking(location) as blocking:
        agent = create_agent(model, middleware=[Transcripts(blocking)])
        first = agent.invoke(asking("q1", "r1"), CHAT)
        await agent.ainvoke(asking("q2", "r2"), CHAT)

    assert model.said() == ["q1", threading.current_thread().name, "q2"]
    assert first["messages"][-1].text == model.said()[1]


async def test_a_mistake_is_named_and_stores_nothing(store, build):
    trim = before_model(lambda *_: {"messages": [RemoveMessage("r")]}, name="Trim")
    agent = build(Script())

    with pytest.raises(InvalidInput, match="thread_id"):
        await agent.graph.ainvoke(asking("q"))
    with pytest.raises(InvalidInput, match="Blocking"):
        agent.graph.invoke(asking("q"), CHAT)
    with pytest.raises(InvalidInput, match="user's message"):
        await agent.run({"messages": [AIMessage("a")]})
    with pytest.raises(InvalidInput, match="trims or summarises"):
        await build(Script(), after=[trim]).run("q")
    with pytest.raises(InvalidInput, match="Pass a Host"):
        Transcripts(store)
    assert await store.conversation("chat") is None
