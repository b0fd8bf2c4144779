"""A commit gets the same answer whether or not it takes the short way."""

import asyncio
import json

import pytest
from fastapi import routing

from tests.support.messages import exchange, user

JSON = {"content-type": "application/json", "idempotency-key": "t"}


def body(**fields):
    return json.dumps({"conversation": "user-7/chat", "messages": exchange(1)} | fields).encode()


async def in_pieces(content):
    yield content[:5]
    await asyncio.sleep(0.05)
    yield content[5:]


@pytest.mark.parametrize(
    ("content", "headers", "status"),
    [
        (body(messages=[user("𝄞 \0") | {"n": [2**70, 0.1, -0.0]}], with_entries=True), JSON, 200),
        (body(messages=[user("\ud800")], with_entries=True), JSON, 200),
        (body(messages=[user("x") | {"n": float("nan")}]), JSON, 400),
        (body(after="misspelt"), JSON, 400),
        (body(pinned=["0"]), JSON, 400),
        (body(conversation="user-8/chat"), JSON, 404),
        (body(advancement_key="t"), JSON | {"idempotency-key": ""}, 400),
        (body(), JSON | {"content-type": "text/plain"}, 400),
        (body().replace(b"question", b"\xff"), JSON, 400),
        (b"[" * 5_000 + b"]" * 5_000, JSON, 400),
    ],
    ids=range(10),
)
async def test_a_commit_is_answered_alike_whole_and_in_pieces(client, content, headers, status):
    headers = headers | {"content-length": str(len(content))}
    whole, pieces = [
        await client.http.post("/api/commit", content=each, headers=headers)
        for each in (content, in_pieces(content))
    ]
    assert (whole.status_code, pieces.status_code) == (status, status)
    if status == 200:
        assert pieces.json() == whole.json() | {"status": "duplicate"}
        assert [e["message"] for e in whole.json()["entries"]] == json.loads(content)["messages"]
    else:
        assert pieces.json() == whole.json()


async def test_a_plain_commit_takes_the_short_way(client, monkeypatch):
    monkeypatch.delattr(routing, "solve_dependencies")
    assert (await client.http.post("/api/commit", content=body(), headers=JSON)).is_success
