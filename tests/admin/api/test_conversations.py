"""OpenAI's own SDKs, with only `base_url` changed."""

import json

import openai
import pytest
from agents import Agent, OpenAIConversationsSession, OpenAIResponsesModel, RunConfig, Runner
from openai.types.conversations import Conversation, ConversationItemList

from tests.admin.api.test_responses import CALL, WEATHER, ask, listed
from tests.support.providers import Say
from tests.support.service import once
from transcript.exchange.dump import session_keys
from transcript.messages import text_of


def said(*texts, **fields):
    return [{"role": "user", "content": text, **fields} for text in texts]


def words(items):
    return [item.content[0].text for item in items]


@pytest.fixture
def api(client):
    return client.openai.conversations


async def test_a_conversation_is_made_changed_and_deleted(api, store):
    made = await api.create(items=said("Hi"), metadata={"a": "1", "b": "2"})
    assert Conversation.model_validate(made.to_dict()) == await api.retrieve(made.id)
    assert (await api.update(made.id, metadata={"b": "3"})).metadata == {"b": "3"}
    assert (await store.window(f"user-7/{made.id}")).messages == said("Hi")

    deleted = await api.delete(made.id)
    assert (deleted.deleted, deleted.object) == (True, "conversation.deleted")
    for gone in (api.retrieve, api.delete, api.items.list):
        with pytest.raises(openai.NotFoundError):
            await gone(made.id)
    with pytest.raises(openai.NotFoundError):
        await api.items.create(made.id, items=said("Again"))
    assert (await store.conversations()).items == []


async def test_items_come_back_in_openais_shape_under_the_ids_that_they_were_given(api, chat):
    items = [
        *said("Weather?"),
        {"type": "function_call", "id": "fc_1", "call_id": "c", "name": "f", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "c", "output": "sunny"},
        {"role": "assistant", "content": "Sunny."},
    ]
    made = await api.items.create(chat, items=items, include=["reasoning.encrypted_content"])
    ConversationItemList.model_validate(made.to_dict(), strict=True)

    assert [item.id.partition("_")[0] for item in made.data] == ["msg", "fc", "fco", "msg"]
    assert made.data[1].id == "fc_1" and made.data[3].content[0].type == "output_text"
    assert (await api.items.list(chat)).data == made.data[::-1]
    for item in made.data:
        assert await api.items.retrieve(item.id, conversation_id=chat) == item
    assert (await api.items.list(chat, after="fc_1", order="asc")).data == made.data[2:]


@pytest.mark.parametrize("order", ["asc", "desc"])
async def test_pages_give_each_item_once_though_ids_repeat_and_a_turn_waits(
    client, api, chat, provider, order
):
    for start in range(0, 15, 5):
        await api.items.create(chat, items=said(*map(str, range(start, start + 5)), id="same"))
    provider.script.append(CALL)
    await ask(client, chat, "15", tools=[WEATHER])

    for limit in (1, 2, 7, 100):
        found = [item async for item in api.items.list(chat, order=order, limit=limit)]
        *messages, reasoning, call = found if order == "asc" else found[::-1]
        assert words(messages) == [*map(str, range(16))]
        assert (reasoning.type, call.type) == ("reasoning", "function_call")


async def test_deleting_an_item_hides_that_item_alone(client, api, chat, provider, store):
    one, two, three = (await api.items.create(chat, items=said("one", "two", "three"))).data
    assert (await api.items.delete(two.id, conversation_id=chat)).id == chat

    assert await listed(client, chat) == [one, three]
    assert (await api.items.list(chat, after=two.id, order="asc")).data == [three]
    for gone in (api.items.retrieve, api.items.delete):
        with pytest.raises(openai.NotFoundError):
            await gone(two.id, conversation_id=chat)
    await ask(client, chat, "four")
    assert " ".join(map(text_of, provider.requests[0].messages)).split() == ["one", "three", "four"]
    assert (await store.verify()).problems == []


async def test_deleting_a_call_that_awaits_its_result_frees_the_conversation(
    client, api, chat, provider
):
    provider.script.append(CALL)
    reply = await ask(client, chat, "Weather?", tools=[WEATHER])
    await api.items.delete(reply.output[-1].id, conversation_id=chat)

    assert [item.type for item in await listed(client, chat)] == ["message", "reasoning"]
    assert (await ask(client, chat, "Hello?")).output_text == "ok"
    assert not provider.requests[-1].refusal


async def test_every_write_under_a_key_happens_once(client, api, store):
    headers = {"extra_headers": once("k")}
    made = await api.create(items=said("one"), metadata={"v": "0"}, **headers)
    chat = made.id
    added = await api.items.create(chat, items=said("two", "three", id="same"), **headers)
    await api.update(chat, metadata={"v": "1"}, **headers)
    await api.update(chat, metadata={"v": "2"})
    await api.items.delete("same", conversation_id=chat, **headers)

    assert (await api.create(items=said("one"), metadata={"v": "0"}, **headers)).id == chat
    assert await api.items.create(chat, items=said("two", "three", id="same"), **headers) == added
    assert (await api.update(chat, metadata={"v": "1"}, **headers)).metadata == {"v": "2"}
    await api.items.delete("same", conversation_id=chat, **headers)
    assert words(await listed(client, chat)) == ["one", "two"]
    for other in (said("other"), said("two"), said("two", "three", "four")):
        with pytest.raises(openai.ConflictError):
            await api.items.create(chat, items=other, **headers)
    assert await api.delete(chat, **headers) == await api.delete(chat, **headers)
    assert (await store.conversations()).items == []


async def test_a_key_that_made_one_conversation_adds_nothing_to_it_for_another(client, api):
    chat = (await api.create(metadata={"v": "0"}, extra_headers=once("k"))).id
    with pytest.raises(openai.ConflictError):
        await api.create(items=said("one"), metadata={"v": "1"}, extra_headers=once("k"))
    assert await listed(client, chat) == []


async def test_each_key_deletes_one_item_where_ids_repeat(client, api, chat):
    items = said("one", "two", "three", id="same") + said("four", id="other")
    await api.items.create(chat, items=items)
    for key in "abab":
        await api.items.delete("same", conversation_id=chat, extra_headers=once(key))
    with pytest.raises(openai.ConflictError):
        await api.items.delete("other", conversation_id=chat, extra_headers=once("a"))
    assert words(await listed(client, chat)) == ["one", "four"]


async def test_a_page_passes_over_deleted_items_in_few_reads(api, chat, store, monkeypatch):
    key, reads, read = f"user-7/{chat}", [], store.read
    first, *rest = (await store.commit_turn(key, said(*"x" * 60), advancement_key="t")).entries
    await store.retract(key, from_entry_id=rest[0].id)
    monkeypatch.setattr(store, "read", lambda *a, **k: reads.append(a) or read(*a, **k))

    assert words((await api.items.list(chat, limit=1)).data) == [first.message["content"]]
    assert len(reads) <= 3


async def test_two_tenants_may_use_one_key(service, api):
    other = (await service.client("user-8/")).openai.conversations
    ours = await api.create(items=said("ours"), extra_headers=once("k"))
    theirs = await other.create(items=said("theirs"), extra_headers=once("k"))
    assert words((await api.items.list(ours.id)).data) == ["ours"]
    assert words((await other.items.list(theirs.id)).data) == ["theirs"]


async def test_a_wider_token_reaches_a_conversation_by_the_rest_of_its_key(service, api):
    chat = (await api.create(items=said("Hi"))).id
    wider = (await service.client("")).openai.conversations
    assert words((await wider.items.list(f"user-7/{chat}")).data) == ["Hi"]


@pytest.mark.parametrize(
    "body", [{"items": said(*"x" * 21)}, {"items": [{}]}, {"metadata": {"a": "x" * 513}}]
)
async def test_what_openai_would_refuse_is_refused(api, store, body):
    with pytest.raises(openai.BadRequestError):
        await api.create(**body)
    assert (await store.conversations()).items == []


async def test_items_that_cannot_be_stored_leave_no_conversation(api, store):
    with pytest.raises(openai.APIStatusError, match="nested"):
        await api.create(items=said("x", deep=json.loads("[" * 300 + "]" * 300)))
    assert await session_keys(store) == []


async def test_the_agents_sdks_session_works(client, provider):
    session = OpenAIConversationsSession(openai_client=client.openai)
    agent = Agent("a", model=OpenAIResponsesModel("mock-1", provider.openai))
    provider.script += [Say("Hello.", thinking="Greet."), Say("Ada.")]
    for text in ("I am Ada.", "Who am I?"):
        await Runner.run(agent, text, session=session, run_config=RunConfig(tracing_disabled=True))
    assert "I am Ada." in str(provider.requests[-1].messages)

    assert text_of(await session.pop_item()) == "Ada."
    await session.add_items(said(*map(str, range(45))))
    assert [*map(text_of, await session.get_items(46))] == ["Who am I?", *map(str, range(45))]
    await session.clear_session()
    assert await session.get_items() == []
