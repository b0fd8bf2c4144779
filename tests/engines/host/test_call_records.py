import base64
import json
import random

import pytest
from sqlalchemy import func, select

from engines import AssembleResult, Host
from engines.testing import ScriptedModel
from tests.support.agents import chat, engine, run, words
from tests.support.messages import calls, reply, result, user
from tests.support.stores import dump, fill, run_sql, stored
from transcript import LeaseLost, NotFound, Replacement
from transcript.db import schema

TOOLS = [{"type": "function", "function": {"name": "read", "parameters": {}}}]


async def assert_recorded(store, contexts):
    records = (await store.calls.list("chat", limit=1000))[::-1]
    assert len(records) == len(contexts)
    for record, context in zip(records, contexts, strict=True):
        seen = await store.calls.request("chat", record.number)
        assert (seen.messages, seen.system_prompt) == (context.messages, context.system_prompt)
        assert (seen.tools, record.tokens) == (context.tools, context.estimated_tokens)


async def test_each_record_is_what_the_model_saw_through_compactions_rewrites_and_retractions(
    store,
):
    model = ScriptedModel()
    async with Host(store, context_window=4000, system_prompt="Be \0 brief.", tools=TOOLS) as host:
        for n in range(20):
            model.replies += [{**calls("a"), "annotations": []}, f"answer {n}"]
            size = 3000 if n == 7 else 150
            await run(host, f"turn-{n}", f"question {n}", model, tool=lambda _, s=size: words(s))
            if n == 15:
                newest = (await store.window("chat")).entries[-1]
                await store.rewrite_transcript_entries(
                    "chat", [Replacement(newest.id, reply("new"))]
                )
    entries = (await store.read("chat")).entries
    await store.rewrite_transcript_entries("chat", [Replacement(entries[0].id, user("edited"))])
    await store.retract("chat", from_entry_id=entries[8].id)

    assert len(await store.sessions("chat")) > 2
    await assert_recorded(store, model.contexts)


async def test_a_record_has_the_engine_model_usage_and_error_and_where_each_message_is(host, store):
    usage = {"prompt_tokens": 12, "completion_tokens": 3}
    choice = {"message": reply("hi"), "finish_reason": "stop"}
    response = {"object": "chat.completion", "model": "m-2", "choices": [choice], "usage": usage}
    await fill(store, 1)
    with pytest.raises(OSError):
        await run(host, "k", "go", ScriptedModel(OSError("no route")), model="m")
    await run(host, "k", "go", ScriptedModel(response), model="m")

    good, bad = await store.calls.list("chat")
    assert (bad.error, bad.model, bad.input_tokens) == ("OSError: no route", "m", None)
    assert (good.error, good.model, good.input_tokens, good.output_tokens) == (None, "m-2", 12, 3)
    assert (good.engine, good.advancement_key) == ("legacy", "k") and good.ended_at
    assert (await store.calls.request("chat", 2)).sources == [1, 2, 3]
    with pytest.raises(NotFound):
        await store.calls.request("chat", 3)


async def test_a_call_is_on_record_while_it_runs_and_after_its_draft_is_discarded(host, store):
    async with host.turn("chat", "first try", advancement_key="turn-0") as turn:
        contexts = [await turn.assemble()]
        assert (await store.calls.list("chat"))[0].ended_at is None
        await assert_recorded(store, contexts)
        await turn.discard()
    contexts.append(await chat(host, 0))

    await assert_recorded(store, contexts)


async def test_what_an_engine_makes_up_or_reorders_is_recorded_too(store):
    async def assemble(_, params):
        return AssembleResult(messages=[user("made up"), *params.messages[::-1]], recalled="old")

    await fill(store, 3)
    async with Host(store, engine(assemble=assemble)) as host:
        contexts = [await chat(host, n) for n in (3, 4)]

    await assert_recorded(store, contexts)


async def test_records_take_a_few_hundred_bytes_however_long_the_context_is(local):
    await fill(local, 200)
    async with Host(local, system_prompt=words(2000)) as host:
        for n in range(200, 270):
            await chat(host, n)

    def size(connection):
        columns = schema.calls.c.request, schema.texts.c.body
        return [connection.scalar(select(func.sum(func.length(each)))) for each in columns]

    requests, texts = await local.backend.read(size)
    assert requests < 70 * 300 and texts < len(words(2000)) + 100


async def test_a_call_ends_with_its_usage_though_its_reply_is_refused(host, store):
    usage = {"prompt_tokens": 12, "completion_tokens": 3}
    response = {"object": "chat.completion", "choices": [{"message": reply("hi")}], "usage": usage}
    async with host.turn("chat", "question", advancement_key="turn") as turn:
        await turn.assemble()
        await store.drafts.resume("chat", interrupt=True)
        with pytest.raises(LeaseLost):
            await turn.add(response)

    (record,) = await store.calls.list("chat")
    assert record.ended_at and record.output_tokens == 3


async def test_hosts_that_take_turns_each_build_on_their_own_records(host, store, other):
    model = ScriptedModel(*["answer"] * 4)
    async with Host(other) as second:
        for n, each in enumerate([host, second] * 2):
            await run(each, f"turn-{n}", f"question {n}", model)

    await assert_recorded(store, model.contexts)


def anthropic_image(data):
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}


def chat_image(data):
    return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}


@pytest.mark.parametrize(
    ("image", "dialect"),
    [
        (anthropic_image, "openai-chat"),
        (anthropic_image, "openai-responses"),
        (chat_image, "anthropic"),
    ],
)
async def test_a_translated_image_is_not_stored_again_and_reads_back(store, image, dialect):
    pictures = [base64.b64encode(random.Random(n).randbytes(30_000)).decode() for n in range(3)]
    old = user([{"type": "text", "text": "These?"}, *map(image, pictures[:2])])
    [entry, _] = await fill(store, 1, make=lambda _: [old, reply("Two cats.")])
    model = ScriptedModel("A dog.", "Yes.")
    async with Host(store, dialect=dialect) as host:
        await run(host, "in the draft", user([image(pictures[2])]), model)
        await run(host, "in the log", "Sure?", model)

    for context in model.contexts:
        sent = json.dumps(context.messages)
        assert all(each in sent and json.dumps(image(each)) not in sent for each in pictures)
    rows = str([tuple(row) for table in (await dump(store)).values() for row in table])
    assert [rows.count(each) for each in pictures] == [1, 1, 1]
    await assert_recorded(store, model.contexts)
    await store.rewrite_transcript_entries("chat", [Replacement(entry.id, user("No pictures."))])
    await assert_recorded(store, model.contexts)
    assert (await store.verify()).problems == []


async def test_a_reply_is_stored_though_the_start_of_its_call_was_lost(store):
    async def as_the_server_crashes(_):
        await run_sql(store, "DELETE FROM transcript_calls", "DELETE FROM transcript_texts")
        return calls("a")

    model = ScriptedModel("end")
    async with (
        Host(store, system_prompt="Be brief.", tools=TOOLS) as host,
        host.turn("chat", "go", advancement_key="k") as turn,
    ):
        await turn.call_model(as_the_server_crashes)
        assert (await store.drafts.get("chat")).messages == [user("go"), calls("a")]
        await turn.add_result(turn.pending_calls[0], "done")
        await turn.call_model(model)

    assert await stored(store) == [user("go"), calls("a"), result("a"), reply("end")]
    await assert_recorded(store, model.contexts)  # the next call builds on nothing that was lost
    assert (await store.verify()).problems == []
