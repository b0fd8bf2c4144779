"""The middleware with LangChain's real chat models, against servers that refuse as providers do."""

import asyncio
from base64 import b64encode

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_anthropic import ChatAnthropic
from langchain_core.messages import HumanMessage
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.types import Command

from engines import Host
from engines.adapters.blocking import Blocking
from engines.adapters.langchain import Transcripts
from tests.support.agents import words
from tests.support.langchain import CHAT, asking
from tests.support.messages import exchange
from tests.support.providers import Say
from tests.support.providers_base import rule
from tests.support.providers_media import png
from tests.support.providers_strict import StrictProviders
from tests.support.stores import fill, stored
from transcript import InvalidMessage
from transcript.messages import role_of

MODELS = ["claude-opus-5-6", "gpt-4o", "gpt-5"]
LOOK = Say(calls=[("look", {"city": "Oslo"}), ("look", {"city": "Rome"})], thinking="Both.")

each_model = pytest.mark.parametrize("name", MODELS)


@pytest.fixture(autouse=True)
def no_tracing(monkeypatch):
    monkeypatch.setenv("LANGSMITH_TRACING_V2", "false")


def look(city: str):
    """The weather in a city."""
    return f"Snow in {city}."


def model_of(server, name, **options):
    options |= {"model": name, "api_key": "mock", "max_retries": 0}
    if name.startswith("claude"):
        return ChatAnthropic(base_url=server.url, max_tokens=1024, **options)
    return ChatOpenAI(base_url=f"{server.url}/v1", use_responses_api=name == "gpt-5", **options)


def agent_of(server, name, host, *more, streaming=False, **options):
    model, middleware = model_of(server, name, streaming=streaming), [Transcripts(host), *more]
    return create_agent(model, [look], system_prompt="Be brief.", middleware=middleware, **options)


async def answer(agent, text, key):
    return (await agent.ainvoke(asking(text, key), CHAT))["messages"][-1].text


@each_model
@pytest.mark.parametrize("streaming", [False, True])
async def test_a_tool_loop_is_accepted_and_its_usage_recorded(store, name, streaming):
    async with StrictProviders(LOOK, "a1", LOOK, "a2") as server, Host(store, "lossless") as host:
        agent = agent_of(server, name, host, streaming=streaming)
        answers = [await answer(agent, key, key) for key in ("q1", "q2", "q1")]
        offered = [tool.name for tool in await host.tools()]

    assert (answers, server.refused) == (["a1", "a2", "a1"], [])
    assert all(tool in str(server.requests[-1].body["tools"]) for tool in ["look", *offered])
    assert [*map(role_of, await stored(store))] == [
        *("user", "assistant", "tool", "tool", "assistant")
    ] * 2
    recorded = [(call.model, call.input_tokens) for call in await store.calls.list("chat")]
    assert recorded[::-1] == [(name, request.tokens) for request in server.requests]


async def test_a_conversation_moves_between_providers(store):
    turns = [*MODELS, *MODELS[::-1], MODELS[2]]
    async with StrictProviders(*[LOOK, "ok"] * len(turns)) as server, Host(store) as host:
        for n, name in enumerate(turns):
            assert await answer(agent_of(server, name, host), "Weather?", f"r{n}") == "ok"

    assert [request.refusal for request in server.refused] == []


@each_model
async def test_an_overflow_is_recovered_from(store, name):
    await fill(store, 20, make=lambda n: exchange(words(200, n)))
    async with StrictProviders("fits", limit=4_000) as server, Host(store) as host:
        assert await answer(agent_of(server, name, host), "q", "r") == "fits"

    assert server.refused and server.requests[-1].tokens <= 4_000


@each_model
async def test_a_refused_picture_is_left_out_from_then_on(store, name):
    data = b64encode(png(8, 8)).decode()

    @rule(None)
    def blind(request):
        return ["This model does not support images."] * (data in str(request.messages))

    picture = {"type": "image", "base64": data, "mime_type": "image/png"}
    async with StrictProviders() as server, Host(store) as host:
        agent = agent_of(server, name, host)
        await agent.ainvoke({"messages": [HumanMessage(["What is it?", picture])]}, CHAT)
        rules = server._rules(server.requests[0])
        server._rules = lambda _: (*rules, blind)

        assert [await answer(agent, key, key) for key in ("q2", "q3")] == ["ok", "ok"]
    assert len(server.refused) == 1 and data in str(await stored(store))


@each_model
@pytest.mark.parametrize("streaming", [False, True])
async def test_a_call_that_was_cut_off_is_not_run(store, name, streaming):
    cut = Say(calls=[("look", {"city": "Llanfairpwllgwyngyll"})], cut_short=True)
    async with StrictProviders(cut, "Sorry.") as server, Host(store) as host:
        assert await answer(agent_of(server, name, host, streaming=streaming), "q", "r") == "Sorry."

    assert server.refused == [] and "Snow" not in str(await stored(store))


@each_model
async def test_a_stream_that_breaks_off_is_not_taken_for_an_answer(store, name):
    async with (
        StrictProviders(Say("It sn", breaks=True), "It snows.") as server,
        Host(store) as host,
    ):
        agent = agent_of(server, name, host, streaming=True)
        with pytest.raises(InvalidMessage, match="broke off"):
            await answer(agent, "q", "r")

        assert await answer(agent, "q", "r") == "It snows."


@each_model
async def test_a_review_outlasts_the_process_with_a_checkpointer_on_disk(
    store, location, tmp_path, name
):
    def run(given):
        saved = SqliteSaver.from_conn_string(str(tmp_path / "checkpoints.db"))
        with Blocking(location) as blocking, saved as saver:
            review = HumanInTheLoopMiddleware({"look": True})
            return agent_of(server, name, blocking, review, checkpointer=saver).invoke(given, CHAT)

    async with StrictProviders(LOOK, "Snow in one.") as server:
        assert "__interrupt__" in await asyncio.to_thread(run, asking("q"))
        assert not (await store.drafts.get("chat")).running
        decisions = {"decisions": [{"type": "reject"}, {"type": "approve"}]}
        state = await asyncio.to_thread(run, Command(resume=decisions))

    assert (state["messages"][-1].text, server.refused) == ("Snow in one.", [])
    assert [each.get("status") for each in await stored(store)][2:4] == ["error", "success"]
