"""Every route, found in the OpenAPI document, with no token, another tenant's, and a reader's."""

import asyncio
import json

import pytest

from tests.support.messages import exchange
from tests.support.service import Refused
from transcript_admin.api import application, guard, wire

KEY, SECRET = "user-7/chat", "marmalade"
ITEM = "msg_t0_dA"  # the first message of turn "t"
BODIES = {
    "commit": {"conversation": KEY, "messages": exchange("x"), "advancement_key": "new"},
    "assemble": {"conversation": KEY},
    "rewrite": {"conversation": KEY, "replacements": []},
    "compact": {"conversation": KEY, "force": True},
    "delete": {"conversation": KEY},
    "create_response": {"model": "m", "conversation": "chat", "input": "Hi"},
    "create_conversation": {},
    "create_items": {"items": [{"role": "user", "content": "Hi"}]},
    "update_conversation": {"metadata": {"a": "b"}},
}
QUERIES = {"search": {"query": SECRET, "conversation": KEY}, "list": {"prefix": "user-7/"}}
ROUTES = [
    pytest.param((method, path, operation["operationId"]), id=operation["operationId"])
    for path, methods in application(None).openapi()["paths"].items()
    for method, operation in methods.items()
    if path != "/health"
]

every_route = pytest.mark.parametrize("route", ROUTES)


@pytest.fixture(autouse=True)
async def stored(store):
    await store.commit_turn(KEY, exchange(SECRET), advancement_key="t")


async def call(client, route, id="chat"):
    """The status, and the body as far as its first piece."""
    method, path, name = route
    body = BODIES.get(name)
    if name == "create_response":
        body = body | {"conversation": id}
    query = QUERIES.get(name, {"conversation": KEY}) if path.startswith("/api/") else None
    url = path.format(id=id, item_id=ITEM)
    async with client.http.stream(method, url, json=body, params=query) as response:
        pieces = response.aiter_text()
        text = await anext(pieces)
        await pieces.aclose()
        return response.status_code, text


@every_route
async def test_a_route_serves_its_tenant_and_nobody_else(service, store, provider, route):
    before = await store.conversation(KEY)
    revoked = await service.client()
    await store.tokens.revoke(revoked.token.split("_")[1])
    for nobody in (service.holding(None), service.holding("tsk_made_up"), revoked):
        assert (await call(nobody, route))[0] == 401

    for prefix in ("user-70/", "user-7/chat/"):
        neighbour = await service.client(prefix)
        for id in ("chat", KEY, "..%2Fuser-7%2Fchat"):
            status, text = await call(neighbour, route, id)
            assert SECRET not in text
            if route[2] == "list" and prefix.startswith("user-7/"):
                assert json.loads(text)["items"] == []
            elif route[2] != "create_conversation":  # which makes one of its own
                assert status == 404

    status, _ = await call(await service.client(read_only=True), route)
    assert status == (200 if route[0] == "get" or route[2] == "assemble" else 403)
    assert await store.conversation(KEY) == before and not provider.requests
    assert (await call(await service.client(), route))[0] == 200


async def test_only_health_needs_no_token(service):
    nobody = service.holding(None).http
    assert (await nobody.get("/health")).json() == {"status": "ok"}
    for path in ("/openapi.json", "/docs", "/", "/health/"):
        assert (await nobody.get(path)).status_code == 401


async def test_outside_the_prefix_there_is_not_even_a_fork(service, store):
    await store.fork(KEY, "user-8/copy")
    await store.fork(KEY, "user-7/copy")
    await service.host.spawn(KEY, "user-8/helper")
    owner, other = await service.client(), await service.client("user-8/")

    assert "user-7" not in json.dumps(await other.get("list"))
    assert {each["forked_from"] for each in (await owner.get("list"))["items"]} == {None, KEY}
    hits = (await owner.get("search", query=SECRET, prefix="user-"))["hits"]
    assert {hit["session_key"] for hit in hits} == {KEY, "user-7/copy"}
    deleted = await owner.post("delete", conversation=KEY)
    assert (deleted["surviving_forks"], deleted["surviving_subagents"]) == (["user-7/copy"], [])
    assert await store.conversation("user-8/copy")


async def test_a_reader_assembles_without_compacting(service, store):
    for n in range(30):
        await store.commit_turn(KEY, exchange("word " * 200), advancement_key=str(n))
    reader = await service.client(read_only=True)
    before = await store.conversation(KEY)

    assert (await reader.post("assemble", conversation=KEY, context_window=4_000))["left_out"]
    assert await store.conversation(KEY) == before


async def test_a_stream_ends_when_its_token_is_revoked(client, store):
    async with client.http.stream("GET", "/api/follow", params={"conversation": KEY}) as response:
        await store.tokens.revoke(client.token.split("_")[1])
        await store.commit_turn(KEY, exchange("later"), advancement_key="u")
        text = (await response.aread()).decode()
    assert "Unauthorized" in text and "later" not in text


async def test_streams_are_limited_for_each_token_and_freed(service, client, monkeypatch):
    monkeypatch.setattr(wire, "STREAMS_OF_A_TOKEN", 1)
    follow = ("get", "/api/follow", "follow")
    async with client.http.stream("GET", "/api/follow", params={"conversation": KEY}):
        status, text = await call(client, follow)
        assert status == 429 and json.loads(text)["error"]["retryable"]
        assert (await call(await service.client(), follow))[0] == 200
    async with asyncio.timeout(30):
        while (await call(client, follow))[0] != 200:
            await asyncio.sleep(0.01)


@pytest.mark.parametrize("chunked", [False, True])
async def test_a_body_over_the_limit_is_refused(client, monkeypatch, chunked):
    monkeypatch.setattr(guard, "BODY_BYTES", 1_000)
    body = json.dumps(BODIES["commit"] | {"messages": exchange("x" * 1_000)}).encode()

    async def chunks():
        yield body

    refused = await client.http.post("/api/commit", content=chunks() if chunked else body)
    assert (refused.status_code, refused.json()["error"]["type"]) == (413, "LimitExceeded")


async def test_a_failure_of_the_store_does_not_say_where_that_is(client, store, caplog):
    await store.close()
    with pytest.raises(Refused) as refused:
        await client.get("list")
    assert (refused.value.status, refused.value.error["type"]) == (500, "StoreClosed")
    assert store.location not in refused.value.error["message"] and "StoreClosed" in caplog.text
