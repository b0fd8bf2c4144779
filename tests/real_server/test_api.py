"""OpenAI's SDKs for Python and for Node, through `transcript api`, to the real servers."""

import json
from contextlib import aclosing, asynccontextmanager
from itertools import cycle, islice
from pathlib import Path

import pytest

from tests.real_server.conversation import CAPITALS, said
from tests.real_server.node import typescript
from tests.real_server.servers import MODEL, llama_cpp, ollama
from tests.support.service import Client, replica
from transcript import Store

HERE = Path(__file__).parent
LAND = {"type": "string", "enum": [*CAPITALS]}
ATLAS = {
    "type": "function",
    "name": "atlas",
    "strict": True,
    "parameters": {
        "type": "object",
        "properties": {"land": LAND},
        "required": ["land"],
        "additionalProperties": False,
    },
}
WITH_ATLAS = {"tools": [ATLAS], "parallel_tool_calls": False, "max_output_tokens": 40}

each_sdk = pytest.mark.parametrize("sdk", ["python", "node"])
each_server = pytest.mark.parametrize(
    ("server", "template"), [(llama_cpp, "tools.jinja"), (ollama, "tools.gotmpl")]
)


@asynccontextmanager
async def service(path, upstream):
    """Yields the store and a client. The service is not told how small the window is."""
    async with Store.open(path) as store, replica(path, "--upstream", upstream) as process:
        client = Client(process.url, await store.tokens.create(prefix="user-7/"))
        async with aclosing(client.http):
            yield store, client


async def tool_loop(sdk, client, folder, chat, questions, helper=True, **request):
    """Each response's events. A call is answered from CAPITALS, until the model makes none."""
    request |= {"model": MODEL, "conversation": chat, "temperature": 0}  # or Ollama takes 1
    if sdk == "node":
        given = {"request": request, "questions": questions, "capitals": CAPITALS, "helper": helper}
        where = {"OPENAI_BASE_URL": f"{client.url}/v1", "OPENAI_API_KEY": client.token}
        printed = await typescript(HERE / "tool_loop.ts", folder, json.dumps(given), **where)
        return json.loads(printed)
    seen, responses = [], client.openai.responses
    for input in questions:
        while input:
            if helper:
                async with responses.stream(**request, input=input) as stream:
                    events = [event async for event in stream]
                    response = await stream.get_final_response()
            else:
                stream = await responses.create(**request, input=input, stream=True)
                events = [event async for event in stream]
                response = events[-1].response
            seen.append([event.to_dict(warnings=False) for event in events])
            input = [result(call) for call in response.output if call.type == "function_call"]
    return seen


def result(call):
    capital = CAPITALS[json.loads(call.arguments)["land"]]
    return {"type": "function_call_output", "call_id": call.call_id, "output": capital}


def output_of(events):
    """The response's items, once its events are seen to add up to them."""
    assert [event["sequence_number"] for event in events] == [*range(len(events))]
    assert (events[0]["type"], events[-1]["type"]) == ("response.created", "response.completed")
    output = events[-1]["response"]["output"]
    for index, item in enumerate(output):
        own = [event for event in events if event.get("output_index") == index]
        assert {event.get("item_id") or event["item"]["id"] for event in own} == {item["id"]}
        assert own[-1]["type"] == "response.output_item.done"
        assert "".join(event.get("delta", "") for event in own) == text(item)
    return output


def text(item):
    return item.get("arguments") or (item.get("content") or item["summary"])[0]["text"]


async def taught(store, client, turns, preamble=None):
    """A conversation from which the model takes what to do. Storing it costs the server no time."""
    chat = (await client.openai.conversations.create()).id
    for number, land in enumerate(islice(cycle(CAPITALS), turns)):
        call = {"call_id": f"call_{number}"}
        arguments = json.dumps({"land": land})
        turn = [
            said("user", f"Look up {land}."),
            *([said("assistant", preamble)] if preamble else []),
            {"type": "function_call", "name": "atlas", "arguments": arguments, **call},
            {"type": "function_call_output", "output": CAPITALS[land], **call},
            said("assistant", f"It is {CAPITALS[land]}."),
        ]
        await store.commit_turn(f"user-7/{chat}", turn, advancement_key=f"example-{number}")
    return chat


async def stored(store, chat):
    """The model's own items, which alone have ids."""
    messages = [each.message for each in (await store.read(f"user-7/{chat}")).entries]
    return [(message["id"], text(message)) for message in messages if "id" in message]


@each_sdk
@pytest.mark.parametrize("helper", [False, True], ids=["create", "helper"])
async def test_a_streamed_tool_loop_goes_on_past_a_compaction(sdk, helper, tmp_path, sqlite_path):
    lands, examples = ["Japan", "Peru", "Egypt"], 10
    questions = [f"Look up {land}." for land in lands]
    questions[1] = "I like trains. " * 10 + questions[1]  # which the window has no room for
    with llama_cpp(tmp_path, HERE / "tools.jinja") as url:
        async with service(sqlite_path, url) as (store, client):
            chat = await taught(store, client, examples)
            seen = await tool_loop(sdk, client, tmp_path, chat, questions, helper, **WITH_ATLAS)
            calls = (await store.calls.list(f"user-7/{chat}"))[::-1]
            turns = (await store.conversation(f"user-7/{chat}")).turns
            replies = await stored(store, chat)

    items = [item for events in seen for item in output_of(events)]
    assert [json.loads(text(call))["land"] for call in items[::2]] == lands
    assert all(CAPITALS[land] in text(item) for land, item in zip(lands, items[1::2], strict=True))
    assert replies == [(item["id"], text(item)) for item in items]
    assert turns == examples + len(lands)
    [refused] = [call for call in calls if call.error]
    assert "exceeds the available context size" in refused.error
    assert 2 <= calls.index(refused) < len(calls) - 2, "A whole turn is to be on each side."
    assert calls[0].session_id == refused.session_id != calls[-1].session_id


@each_sdk
@each_server
async def test_a_helper_takes_words_before_a_call(sdk, server, template, tmp_path, sqlite_path):
    with server(tmp_path, HERE / template) as url:
        async with service(sqlite_path, url) as (store, client):
            chat = await taught(store, client, 3, preamble="Looking.")
            seen = await tool_loop(sdk, client, tmp_path, chat, ["Look up Peru."], **WITH_ATLAS)
            replies = await stored(store, chat)

    [words, call], [answer] = map(output_of, seen)
    assert (text(words), json.loads(text(call))) == ("Looking.", {"land": "Peru"})
    assert "Lima" in text(answer)
    assert replies == [(item["id"], text(item)) for item in (words, call, answer)]


@each_sdk
@each_server
async def test_a_helper_takes_reasoning(sdk, server, template, tmp_path, sqlite_path):
    with server(tmp_path, HERE / template) as url:
        async with service(sqlite_path, url) as (store, client):
            chat = await taught(store, client, 0)
            seen = await tool_loop(
                sdk, client, tmp_path, chat, ["Hi.", "Why?"], max_output_tokens=4
            )

    assert [[item["type"] for item in output_of(events)] for events in seen] == [["reasoning"]] * 2
