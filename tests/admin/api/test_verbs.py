import json

import httpx2
import jsonschema
import pytest

from tests.support.messages import exchange, reply, user
from tests.support.service import Refused
from transcript_admin.api import application

KEY = "user-7/a b/../?ü"
DOCUMENT = application(None).openapi()


def described(verb, value):
    """The value, once it is seen to be as the OpenAPI document says."""
    [operation] = DOCUMENT["paths"][f"/api/{verb}"].values()
    schema = operation["responses"]["200"]["content"]["application/json"]["schema"]
    jsonschema.validate(value, schema | {"components": DOCUMENT["components"]})
    return value


async def commit(client, key, messages, **options):
    result = await client.post(
        "commit", key, conversation=KEY, messages=messages, **{"with_entries": True} | options
    )
    return described("commit", result)


async def refusal(call):
    with pytest.raises(Refused) as refused:
        await call
    return refused.value.status, refused.value.error["type"], refused.value.error["retryable"]


async def fill(client, turns=30):
    for n in range(turns):
        await commit(client, str(n), exchange(f"{n} " + "word " * 200))


async def test_a_turn_is_stored_once_and_comes_back_exactly(client):
    odd = [user("nul \0, 𝄞"), reply("ok") | {"n": [2**70, 0.1, None]}]
    first, retry = (
        await commit(client, "t", odd),
        await commit(client, None, odd, advancement_key="t"),
    )

    assert (first["status"], retry["status"]) == ("committed", "duplicate")
    plain = [await commit(client, key, odd, with_entries=None) for key in "tu"]
    assert [each["entries"] for each in plain] == [first["entries"], None]
    page = described("read", await client.get("read", conversation=KEY, limit=2))
    assert page["entries"] == first["entries"]
    assert [entry["message"] for entry in page["entries"]] == odd


async def test_half_of_an_emoji_from_javascript_comes_back(client):
    body = json.dumps({"conversation": KEY, "messages": [user("\ud83d")], "advancement_key": "t"})
    await client.http.post(
        "/api/commit", content=body, headers={"content-type": "application/json"}
    )
    [entry] = (await client.get("read", conversation=KEY))["entries"]
    assert entry["message"] == user("\ud83d")


async def test_errors_keep_their_names_and_say_whether_to_retry(client):
    await commit(client, "t", exchange("one"))
    two = exchange("two")

    assert await refusal(commit(client, "t", two)) == (409, "KeyConflict", False)
    assert await refusal(commit(client, "u", two, after_key="")) == (409, "TurnConflict", False)
    assert await refusal(commit(client, "u", [])) == (400, "InvalidMessage", False)
    assert await refusal(commit(client, None, two)) == (400, "InvalidInput", False)
    assert await refusal(commit(client, "u", two, afterKey="")) == (400, "InvalidInput", False)
    assert (await refusal(client.get("read", conversation=KEY, cursor="x")))[1] == "InvalidCursor"
    assert (await refusal(client.get("read", conversation=KEY, limit=1_001)))[0] == 400


@pytest.mark.parametrize(
    ("body", "kind"),
    [
        (b"{", "application/json"),
        (b"\xff\xfe\xfd", "application/json"),
        (b"[" * 100_000, "application/json"),
        (b"[]", "application/json"),
        (b"{}", "application/x-www-form-urlencoded"),
    ],
    ids=["cut", "no text", "deep", "a list", "a form"],
)
async def test_a_body_that_cannot_be_read_is_the_callers_error(client, body, kind):
    refused = await client.http.post("/api/commit", content=body, headers={"content-type": kind})
    assert (refused.status_code, refused.json()["error"]["type"]) == (400, "InvalidInput")


async def test_a_follower_gets_each_page_and_resumes_by_the_last_events_id(client):
    async def first_pages(count, **headers):
        query, found = {"conversation": KEY}, []
        headers["authorization"] = f"Bearer {client.token}"
        async with (
            httpx2.AsyncClient(trust_env=False, verify=False) as http,
            http.sse(f"{client.url}/api/follow", params=query, headers=headers) as events,
        ):
            await commit(client, f"t{count}", exchange(f"new {count}"))
            async for event in events:
                found += event.json()["entries"]
                if len(found) == count:
                    break
        return [entry["seq"] for entry in found], event.id

    await commit(client, "t", exchange("old"))
    seqs, place = await first_pages(4)
    assert seqs == [1, 2, 3, 4]
    assert (await first_pages(2, **{"last-event-id": place}))[0] == [5, 6]


async def test_assembly_gives_a_providers_request_that_fits(client):
    await fill(client)
    options = {"dialect": "anthropic", "system_prompt": "Be brief.", "context_window": 4_000}
    context = await client.post("assemble", conversation=KEY, prompt="Next?", **options)

    assert described("assemble", context)["estimated_tokens"] <= context["token_budget"] < 4_000
    assert "Be brief." in str(context["request"]["system"])
    assert "Next?" in str(context["request"]["messages"][-1])
    window = described("window", await client.get("window", conversation=KEY, last=2))
    assert window["summary"] and (len(window["entries"]), window["last_key"]) == (2, "29")


async def test_a_late_retry_of_a_rewrite_undoes_nothing(client):
    entry = (await commit(client, "t", exchange("one")))["entries"][0]

    same = {
        "conversation": KEY,
        "replacements": [{"entry_id": entry["id"], "message": entry["message"]}],
    }

    def rewrite(key, text):
        replacements = [{"entry_id": entry["id"], "message": user(text)}]
        return client.post("rewrite", key, conversation=KEY, replacements=replacements)

    idle = await client.post("rewrite", "i", **same)
    first = described("rewrite", await rewrite("a", "two"))
    await rewrite("b", "three")
    assert await rewrite("a", "two") == first
    assert await client.post("rewrite", "i", **same) == idle and not idle["changed"]
    assert (await refusal(rewrite("a", "four")))[1] == "KeyConflict"
    assert (await client.get("read", conversation=KEY))["entries"][0]["message"] == user("three")


async def test_a_retried_compaction_compacts_once(client, store):
    await fill(client)
    first = described("compact", await client.post("compact", "k", conversation=KEY, force=True))
    retry = await client.post("compact", "k", conversation=KEY, force=True)

    assert first["compacted"] and retry["compacted"] and retry["summary"] == first["summary"]
    assert len(await store.sessions(KEY)) == 2
    await client.post("compact", conversation=KEY, force=True)
    assert len(await store.sessions(KEY)) == 3


async def test_a_late_retry_of_a_delete_spares_a_new_conversation(client, store):
    await commit(client, "t", exchange("old"))
    first = described("delete", await client.post("delete", "k", conversation=KEY))
    assert first["deleted"] == [KEY] and not await store.conversation(KEY)

    await commit(client, "t", exchange("new"))
    assert await client.post("delete", "k", conversation=KEY) == first
    assert await store.conversation(KEY)


async def test_searching_and_listing_go_by_the_tokens_prefix(service, client, store):
    for key in (KEY, "user-7/b", "user-70/c"):
        await store.commit_turn(key, [user("a walrus")], advancement_key="t")

    async def found(client, **scope):
        hits = described("search", await client.get("search", query="walrus", **scope))["hits"]
        return {hit["session_key"] for hit in hits}

    assert await found(client) == {KEY, "user-7/b"}
    assert await found(client, conversation=KEY) == {KEY}
    assert len(await found(await service.client(""))) == 3
    page = described("list", await client.get("list", limit=1))
    rest = await client.get("list", cursor=page["cursor"])
    assert [each["session_key"] for each in page["items"] + rest["items"]] == ["user-7/b", KEY]
