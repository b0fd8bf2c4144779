"""Anthropic's cache marks, and the system prompt's blocks."""

import json
from copy import deepcopy

import pytest

from engines import CACHE_BOUNDARY, AssembleResult, Host
from tests.support.agents import engine
from tests.support.messages import calls, exchange, reply, result, user
from transcript.messages import DIALECTS

MARK, HOUR = {"type": "ephemeral"}, {"type": "ephemeral", "ttl": "1h"}
TOOL = {"name": "read", "input_schema": {"type": "object"}}


def text(words, mark=None):
    return {"type": "text", "text": words} | ({"cache_control": mark} if mark else {})


def marks(request):
    return json.dumps(request).count("cache_control")


async def context_of(store, messages, plugin=None, **settings):
    await store.commit_turn("chat", messages, advancement_key="k")
    async with Host(store, plugin, **{"dialect": "anthropic"} | settings) as host:
        return await host.assemble("chat")


async def test_the_marks_cover_the_preamble_the_history_and_the_last_two_requests(local):
    steps = [user("Go"), calls("a"), result("a"), calls("b"), result("b")]
    context = await context_of(local, [*exchange(0), *steps], system_prompt="Be brief.")
    before, request = deepcopy(context), context.request()
    assert request["system"] == [text("Be brief.", MARK)]
    assert [n for n, each in enumerate(request["messages"]) if marks(each)] == [1, 4, 6]
    assert context == before
    assert context.request(cache=False) == {"messages": context.messages, "system": "Be brief."}


@pytest.mark.parametrize("cache", [True, False])
@pytest.mark.parametrize("given", [0, 2, 6])
async def test_there_are_never_more_than_four(local, cache, given):
    nested = {"type": "tool_result", "tool_use_id": "a", "content": [text("x", MARK)]}
    history = [each for n in range(6) for each in (user([text(f"Q{n}", MARK)]), reply("A"))]
    system = [text(f"Part {n}", MARK) for n in range(given)]
    context = await context_of(
        local,
        [*history, user("Go"), calls("a"), user([nested])],
        system_prompt=system,
        tools=[TOOL],
    )
    request = context.request(cache=cache)
    assert marks(request) == 4 and marks(request["messages"][-1]) == 1


async def test_a_callers_lifetime_is_kept_and_no_shorter_one_precedes_it(local):
    context = await context_of(local, [user("Go")], system_prompt=[text("Rules", HOUR), "Today"])
    assert context.request() == {
        "system": [text("Rules", HOUR), text("Today")],
        "messages": [user([text("Go", HOUR)])],
    }
    assert context.system_prompt == "Rules\n\nToday"


@pytest.mark.parametrize("dialect", DIALECTS)
async def test_the_boundary_reaches_no_model_as_text(local, dialect):
    async def assemble(self, params):
        return AssembleResult(messages=params.messages, system_prompt_addition="Extra.")

    stored = [{"role": "system", "content": f"Old{CACHE_BOUNDARY}"}, user("Go")]
    prompt, plugin = f"Base.\n{CACHE_BOUNDARY}\nToday.", engine(assemble=assemble)
    context = await context_of(local, stored, plugin, system_prompt=prompt, dialect=dialect)
    assert CACHE_BOUNDARY not in json.dumps([context.request(), context.to_json()])
    if dialect == "anthropic":
        assert context.request()["system"] == [text("Base.", MARK), text("Extra."), text("Today.")]


async def test_a_system_prompt_that_the_caller_changes_is_the_one_sent(local):
    context = await context_of(local, [user("Go")], system_prompt="Old.")
    context.system_prompt = "New."
    assert context.request()["system"] == [text("New.", MARK)]


@pytest.mark.parametrize("odd", [True, "ephemeral", [1], {"ttl": "1h"}])
async def test_a_stored_mark_of_the_wrong_shape_is_replaced(local, odd):
    context = await context_of(local, [user([text("Go", odd)])])
    assert context.request()["messages"] == [user([text("Go", MARK)])]


async def test_a_turns_first_request_marks_the_history_before_the_last_turn(local):
    loop = [each for n in range(12) for each in (calls(f"c{n}"), result(f"c{n}"))]
    history = [*exchange(0), user("Go"), *loop, reply("Done."), user("Next")]
    messages = (await context_of(local, history)).request()["messages"]
    assert [n for n, each in enumerate(messages) if marks(each)] == [1, 27, 28]
