"""The official SDK, through the service, to a server that refuses as OpenAI does."""

import asyncio
import json
import re

import openai
import pytest
from agents import Agent, OpenAIResponsesModel, RunConfig, Runner, function_tool

from tests.support.providers import Say
from tests.support.service import once, serving
from transcript import Replacement, Store
from transcript.messages import NOT_RUN, text_of
from transcript_admin.api.openai import responses

WEATHER = {"type": "function", "name": "weather", "parameters": {"type": "object"}, "strict": False}
CALL = Say(calls=[("weather", {"city": "Oslo"})], thinking="Look it up.")

both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


async def ask(client, chat, input, *, stream=False, key=None, **options):
    """A streamed response is checked against its own events."""
    request = {"model": "mock-1", "conversation": chat, "input": input, **options}
    if not stream:
        return await client.openai.responses.create(**request, extra_headers=once(key))
    async with client.openai.responses.stream(**request, extra_headers=once(key)) as events:
        seen = [event async for event in events]
    first, *_, last = seen
    assert (first.type, first.response.id) == ("response.created", last.response.id)
    assert [event.sequence_number for event in seen] == [*range(len(seen))]
    done = [(e.output_index, e.item.id) for e in seen if e.type == "response.output_item.done"]
    assert done == [*enumerate(item.id for item in last.response.output)]
    deltas = [event.delta for event in seen if event.type == "response.output_text.delta"]
    assert "".join(deltas) == last.response.output_text
    return last.response


def results(response, output="sunny"):
    calls = [item for item in response.output if item.type == "function_call"]
    return [{"type": "function_call_output", "call_id": c.call_id, "output": output} for c in calls]


async def texts(store, chat):
    return [text_of(entry.message) for entry in (await store.read(f"user-7/{chat}")).entries]


async def listed(client, chat):
    return [item async for item in client.openai.conversations.items.list(chat, order="asc")]


@both_ways
async def test_the_client_sends_what_is_new_and_the_model_sees_it_all(
    client, chat, provider, store, stream
):
    provider.script += [Say("Hello."), Say("You are Ada.")]
    await ask(client, chat, "I am Ada.", stream=stream)
    reply = await ask(client, chat, "Who am I?", stream=stream, instructions="Be brief.", top_p=0.5)

    sent = provider.requests[-1]
    assert [*map(text_of, sent.messages)] == ["I am Ada.", "Hello.", "Who am I?"]
    assert (sent.body["instructions"], sent.body["top_p"]) == ("Be brief.", 0.5)
    assert sent.body["store"] is False and "conversation" not in sent.body
    assert (reply.output_text, reply.conversation.id) == ("You are Ada.", chat)
    assert await texts(store, chat) == ["I am Ada.", "Hello.", "Who am I?", "You are Ada."]
    [call, _] = await store.calls.list(f"user-7/{chat}")
    assert (call.model, call.input_tokens) == ("mock-1", reply.usage.input_tokens)


@both_ways
async def test_tool_results_continue_the_same_turn(client, chat, provider, store, stream):
    provider.script += [CALL, CALL, Say("Sunny.")]
    first = await ask(client, chat, "Weather?", tools=[WEATHER], stream=stream)
    waiting = await listed(client, chat)
    second = await ask(client, chat, results(first), tools=[WEATHER], stream=stream)
    last = await ask(client, chat, results(second), tools=[WEATHER], stream=stream)

    assert last.output_text == "Sunny."
    assert [request.refusal for request in provider.requests] == [None] * 3
    found = await store.conversation(f"user-7/{chat}")
    assert (found.turns, found.messages) == (1, 8)
    assert [item.type for item in waiting] == ["message", "reasoning", "function_call"]
    assert (await listed(client, chat))[:3] == waiting


async def test_a_message_in_place_of_results_never_says_that_the_tool_did_not_run(
    client, chat, provider
):
    provider.script += [CALL, Say("Fine.")]
    await ask(client, chat, "Weather?", tools=[WEATHER])
    assert (await ask(client, chat, "Never mind.", tools=[WEATHER])).output_text == "Fine."

    [result] = [
        m for m in provider.requests[-1].messages if m.get("type") == "function_call_output"
    ]
    assert NOT_RUN not in result["output"]


async def test_results_must_be_those_that_are_awaited(client, chat, provider, store):
    provider.script += [Say(calls=[("weather", {}), ("weather", {})]), Say("Both sunny.")]
    both = results(await ask(client, chat, "Weather?", tools=[WEATHER]))
    stray = [both[0] | {"call_id": "other"}]
    for given, fault in [(both[:1], "No tool output"), ([], "No tool output"), (stray, "other")]:
        with pytest.raises(openai.BadRequestError, match=fault):
            await ask(client, chat, given, tools=[WEATHER])

    assert (await ask(client, chat, both, tools=[WEATHER])).output_text == "Both sunny."
    with pytest.raises(openai.BadRequestError, match="answered already"):
        await ask(client, chat, both, tools=[WEATHER])
    assert len(await texts(store, chat)) == 6


async def test_with_no_input_the_model_answers_the_items(client, provider):
    provider.script += [CALL, Say("Sunny.")]
    items = [{"role": "user", "content": "Weather?"}]
    chat = (await client.openai.conversations.create(items=items)).id
    first = await ask(client, chat, [], tools=[WEATHER])
    await client.openai.conversations.items.create(chat, items=results(first))

    assert (await ask(client, chat, [], tools=[WEATHER])).output_text == "Sunny."
    assert [*map(text_of, provider.requests[0].messages)] == ["Weather?"]
    kinds = ["message", "reasoning", "function_call", "function_call_output", "message"]
    assert [item.type for item in await listed(client, chat)] == kinds


async def test_results_may_answer_a_call_that_was_added_as_an_item(client, chat, provider):
    call = {"type": "function_call", "call_id": "c", "name": "weather", "arguments": "{}"}
    items = [{"role": "user", "content": "Weather?"}, call]
    await client.openai.conversations.items.create(chat, items=items)
    result = {"type": "function_call_output", "call_id": "c", "output": "sunny"}
    for _ in range(2):
        await ask(client, chat, [result], tools=[WEATHER], key="k")

    [request] = provider.requests
    assert request.messages[-1] == result


@both_ways
async def test_each_request_under_a_key_is_stored_and_answered_once(
    client, chat, provider, store, stream
):
    provider.script += [CALL, CALL, Say("Sunny."), CALL]
    options = {"tools": [WEATHER], "stream": stream}
    inputs, replies = ["Weather?"], []
    for number in range(3):
        tries = [ask(client, chat, inputs[-1], key=f"k{number}", **options) for _ in range(3)]
        first, *others = await asyncio.gather(*tries)
        assert all((each.id, each.output) == (first.id, first.output) for each in others)
        inputs.append(results(first))
        replies.append(first)
    await ask(client, chat, "And tomorrow?", **options)

    for number, reply in enumerate(replies):  # late, while another turn waits
        again = await ask(client, chat, inputs[number], key=f"k{number}", **options)
        assert (again.id, again.output) == (reply.id, reply.output)
    assert len(provider.requests) == 4 and len(await texts(store, chat)) == 8
    assert len((await store.drafts.get(f"user-7/{chat}")).messages) == 3


async def test_a_key_with_another_message_is_refused_and_not_retried(client, chat, provider):
    await ask(client, chat, "One", key="k")
    with pytest.raises(openai.ConflictError) as refused:
        await ask(client, chat, "Two", key="k")
    assert refused.value.type == "KeyConflict"
    assert refused.value.response.headers["x-should-retry"] == "false"


async def test_another_output_for_a_call_is_refused_and_not_passed_over(client, chat, provider):
    provider.script += [CALL, Say("Half", breaks=True), Say("Sunny.")]
    first, options = await ask(client, chat, "Weather?", tools=[WEATHER]), {"tools": [WEATHER]}
    with pytest.raises(openai.APIError, match="ended its stream early"):
        await ask(client, chat, results(first), stream=True, **options)
    with pytest.raises(openai.ConflictError, match="other items"):
        await ask(client, chat, results(first, "rain"), **options)

    await ask(client, chat, results(first), key="k", **options)
    with pytest.raises(openai.ConflictError, match="other items"):
        await ask(client, chat, results(first, "rain"), key="k", **options)


async def test_a_retry_is_answered_though_its_output_was_rewritten(client, chat, provider, store):
    provider.script += [CALL, Say("Sunny.")]
    given = results(await ask(client, chat, "Weather?", tools=[WEATHER]))
    await ask(client, chat, given, key="k")
    entry = (await store.read(f"user-7/{chat}")).entries[3]
    shorter = Replacement(entry_id=entry.id, message=entry.message | {"output": "cut"})
    await store.rewrite_transcript_entries(f"user-7/{chat}", [shorter])

    assert (await ask(client, chat, given, key="k")).output_text == "Sunny."


async def test_outputs_that_were_all_added_as_items_still_get_a_reply(client, chat, provider):
    provider.script += [Say(calls=[("weather", {}), ("weather", {})]), Say("Both sunny.")]
    both = results(await ask(client, chat, "Weather?", tools=[WEATHER]))
    with pytest.raises(openai.BadRequestError, match="No tool output"):
        await ask(client, chat, [], key="k")
    await client.openai.conversations.items.create(chat, items=both)

    for _ in range(2):
        assert (await ask(client, chat, [], key="k")).output_text == "Both sunny."


async def test_an_input_may_not_leave_a_call_open(client, chat, provider):
    call = {"type": "function_call", "call_id": "c", "name": "weather", "arguments": "{}"}
    with pytest.raises(openai.BadRequestError, match="No tool output"):
        await ask(client, chat, [{"role": "user", "content": "Weather?"}, call])
    assert not provider.requests


async def test_keys_work_in_a_store_that_redacts(location, provider):
    async with (
        Store.open(location, redact=lambda text: re.sub(r"\d", "#", text)) as store,
        serving(store, provider.url) as service,
    ):
        client = await service.client()
        chat = (await client.openai.conversations.create()).id
        provider.script += [CALL, Say("Sunny.")]
        given = results(await ask(client, chat, "In 0150?", tools=[WEATHER], key="a"), "21 C")
        question = (await listed(client, chat))[0].id
        for _ in range(2):
            assert (await ask(client, chat, given, key="b")).output_text == "Sunny."
            await client.openai.conversations.items.delete(
                question, conversation_id=chat, extra_headers=once("c")
            )
        assert (await texts(store, chat))[2:] == ["## C", "Sunny."]


async def test_the_same_words_without_a_key_are_two_turns(client, chat, store):
    await asyncio.gather(*(ask(client, chat, "Yes") for _ in range(3)))
    assert await texts(store, chat) == ["Yes", "ok"] * 3


async def test_a_request_that_fails_leaves_nothing_and_its_retry_doubles_nothing(
    client, chat, provider, store
):
    broken = Say("Half", breaks=True)
    provider.script += [broken, CALL, broken, Say("Sunny.")]
    with pytest.raises(openai.APIError, match="ended its stream early"):
        await ask(client, chat, "Weather?", tools=[WEATHER], stream=True)
    assert await listed(client, chat) == []

    first = await ask(client, chat, "Weather?", tools=[WEATHER])
    with pytest.raises(openai.APIError, match="ended its stream early"):
        await ask(client, chat, results(first), tools=[WEATHER], stream=True)
    await ask(client, chat, results(first), tools=[WEATHER])
    assert len(await texts(store, chat)) == 5


async def test_what_a_dead_replica_never_answered_is_dropped(client, chat, store):
    lost = [{"role": "user", "content": "Hello"}]
    await store.drafts.admit(
        f"user-7/{chat}", lost, advancement_key="a", metadata={"api": "openai"}, lease=0.2
    )
    await ask(client, chat, "Hello")
    assert await texts(store, chat) == ["Hello", "ok"]


@pytest.mark.parametrize("key", [None, "k"])
@pytest.mark.parametrize("write", ["message", "nothing", "metadata"])
async def test_no_write_brings_back_a_conversation_that_is_deleted_meanwhile(
    client, chat, store, monkeypatch, write, key
):
    find = store.conversation

    async def found_and_then_deleted(session_key):
        found = await find(session_key)
        await store.delete(session_key)
        return found

    monkeypatch.setattr(store, "conversation", found_and_then_deleted)
    with pytest.raises(openai.ConflictError, match="deleted"):
        if write == "metadata":
            await client.openai.conversations.update(chat, metadata={}, extra_headers=once(key))
        else:
            await ask(client, chat, "Hello" if write == "message" else [], key=key)
    assert await find(f"user-7/{chat}") is None


async def test_another_hosts_waiting_input_is_kept(client, chat, service, store):
    async with service.host.turn(f"user-7/{chat}", "Mine", advancement_key="a"):
        pass
    await ask(client, chat, "Hello")
    assert await texts(store, chat) == ["Mine", "Hello", "ok"]


async def test_a_conversation_that_stays_busy_is_locked_as_at_openai(store, provider):
    async with serving(store, provider.url, busy_timeout=0.05) as service:
        client = await service.client()
        chat = (await client.openai.conversations.create()).id
        async with service.host.turn(f"user-7/{chat}", "Mine", advancement_key="a"):
            with pytest.raises(openai.BadRequestError) as refused:
                await ask(client, chat, "Hello")
    assert refused.value.code == "conversation_locked"


@both_ways
async def test_an_overflow_is_compacted_away_before_the_client_hears(
    client, chat, provider, store, stream
):
    for n in range(40):
        turn = [
            {"role": role, "content": f"{n} " + "word " * 200} for role in ("user", "assistant")
        ]
        await store.commit_turn(f"user-7/{chat}", turn, advancement_key=str(n))
    provider.limit = 15_000

    assert (await ask(client, chat, "Go on.", stream=stream)).output_text == "ok"
    assert provider.requests[0].refusal and len(await store.sessions(f"user-7/{chat}")) > 1


async def test_an_input_that_can_never_fit_is_refused_by_openais_code(client, chat, provider):
    provider.limit = 100
    with pytest.raises(openai.BadRequestError) as refused:
        await ask(client, chat, "word " * 2_000, stream=True)
    assert refused.value.code == "context_length_exceeded"
    assert await listed(client, chat) == []


async def test_a_history_that_is_refused_is_repaired(client, chat, provider):
    altered = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "mock-bad"}
    said = {"type": "message", "id": "msg_1", "role": "assistant", "content": "Hi."}
    items = [{"role": "user", "content": "Hi."}, altered, said]
    await client.openai.conversations.items.create(chat, items=items)

    assert (await ask(client, chat, "Go on.", stream=True)).output_text == "ok"
    assert provider.requests[0].refusal and not provider.requests[-1].refusal


@both_ways
async def test_a_reply_that_is_cut_short_ends_the_turn(client, chat, provider, store, stream):
    provider.script += [Say("Let me", calls=[("weather", {"city": "Oslo"})], cut_short=True)]
    for _ in range(2):
        reply = await ask(client, chat, "Weather?", tools=[WEATHER], stream=stream, key="k")
        assert reply.status == "incomplete"
    assert len(provider.requests) == 1 and not await store.drafts.get(f"user-7/{chat}")


@both_ways
async def test_the_engines_own_tools_are_answered_out_of_sight(store, provider, stream):
    async with serving(store, provider.url, engine="lossless") as service:
        client = await service.client()
        chat = (await client.openai.conversations.create()).id
        await ask(client, chat, "The code is 4711.")
        [search] = [
            t.name for t in await service.host.tools() if "query" in json.dumps(t.parameters)
        ]
        own = (search, {"query": "code"})
        provider.script += [Say("Looking.", [own]), Say(calls=[own, ("weather", {})]), Say("4711.")]
        options = {"tools": [WEATHER], "stream": stream}
        first = await ask(client, chat, "Code?", key="k", **options)
        again = await ask(client, chat, "Code?", key="k", **options)
        last = await ask(client, chat, results(first), **options)

    assert [getattr(item, "name", item.type) for item in first.output] == ["message", "weather"]
    assert [tool.name for tool in first.tools] == ["weather"]
    assert again.output == first.output and last.output_text == "4711."
    assert "4711" in provider.requests[2].messages[-1]["output"]
    assert first.usage.input_tokens == sum(request.tokens for request in provider.requests[1:3])


async def test_outputs_may_be_sent_again_after_the_engines_tools_were_used(store, provider):
    async with serving(store, provider.url, engine="lossless") as service:
        client = await service.client()
        chat = (await client.openai.conversations.create()).id
        own = Say(calls=[((await service.host.tools())[0].name, {})])
        provider.script += [CALL, own, Say("Half", breaks=True), Say("Sunny.")]
        given = results(await ask(client, chat, "Weather?", tools=[WEATHER]))
        with pytest.raises(openai.APIError, match="ended its stream early"):
            await ask(client, chat, given, stream=True)
        assert (await ask(client, chat, given)).output_text == "Sunny."
    assert (await texts(store, chat)).count("sunny") == 1


async def test_a_model_that_never_stops_using_the_engines_tools_is_stopped(
    store, provider, monkeypatch
):
    monkeypatch.setattr(responses, "ROUNDS", 2)
    async with serving(store, provider.url, engine="lossless") as service:
        client = await service.client()
        chat = (await client.openai.conversations.create()).id
        provider.script += [Say(calls=[((await service.host.tools())[0].name, {})])] * 5
        with pytest.raises(openai.InternalServerError, match="tools 2 times"):
            await ask(client, chat, "Go.")
    assert len(provider.requests) == 2


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"background": True}, "background"),
        ({"prompt": {"id": "p"}}, "prompt"),
        ({"context_management": []}, "context_management"),
        ({"store": False}, "store"),
        ({"conversation": None}, "conversation"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "item_reference"),
        ({"input": [{"id": "msg_1"}]}, "item_reference"),
        ({"api_base": "elsewhere"}, "api_base"),
    ],
)
async def test_what_is_not_served_is_refused_by_name(client, chat, provider, fields, named):
    body = {"model": "m", "conversation": chat, "input": "Hi", **fields}
    refused = await client.http.post("/v1/responses", json=body)

    assert (refused.status_code, refused.json()["error"]["type"]) == (400, "Unsupported")
    assert named in refused.json()["error"]["message"] and not provider.requests


async def test_other_routes_of_openai_are_refused_by_name(client, store):
    with pytest.raises(openai.BadRequestError, match="GET /v1/responses/resp_1"):
        await client.openai.responses.retrieve("resp_1")
    async with serving(store) as plain:
        with pytest.raises(openai.BadRequestError, match="--upstream"):
            await ask(await plain.client(), "any", "Hi")


async def test_an_agent_runs_on_a_conversation_id(client, chat, provider, store):
    @function_tool
    def weather(city: str) -> str:
        return f"sunny in {city}"

    provider.script += [CALL, Say("Sunny.")]
    agent = Agent("a", tools=[weather], model=OpenAIResponsesModel("mock-1", client.openai))
    config = RunConfig(tracing_disabled=True)
    run = await Runner.run(agent, "Weather?", conversation_id=chat, run_config=config)

    assert run.final_output == "Sunny."
    assert (await store.conversation(f"user-7/{chat}")).turns == 1
    assert "sunny in Oslo" in await texts(store, chat)
