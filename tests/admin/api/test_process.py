"""The command as operators run it, and an upstream that is slow or misbehaves."""

import asyncio
import json
import signal
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import openai
import pytest

from tests.admin.api.test_responses import ask, listed, texts
from tests.admin.cli.support import invoke
from tests.support import providers_wire
from tests.support.providers import Say
from tests.support.service import Client, replica, serving

WHOLE, EVENTS = providers_wire.responses(Say("Hello."), 1, "m", 1, 1)


@asynccontextmanager
async def upstream(answer):
    """`answer(head, writer)` speaks HTTP itself."""

    async def serve(reader, writer):
        head = (await reader.readuntil(b"\r\n\r\n")).decode().lower()
        await reader.readexactly(int(head.partition("content-length:")[2].split()[0]))
        try:
            await answer(head, writer)
        finally:
            writer.close()

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        yield f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/v1"


def pausing(until, heads):
    async def answer(head, writer):
        heads.append(head)
        writer.write(b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\n\r\n")
        for event in EVENTS:
            writer.write(f"data: {json.dumps(event)}\n\n".encode())
            if event["type"] == "response.output_text.delta":
                await until.wait()

    return answer


async def begun(client, chat):
    events = await client.openai.responses.create(
        model="m", conversation=chat, input="Hi", stream=True
    )
    while (await anext(events)).type != "response.output_text.delta":
        pass
    return events


def test_a_token_is_printed_once_listed_and_revoked(sqlite_path):
    created = invoke(sqlite_path, "token create --prefix user-7/ --read-only --name feed")
    [token] = created.stdout.split()
    [found] = json.loads(invoke(sqlite_path, "token list --json").stdout)

    assert created.output == f"{token}\n" and token.startswith(f"tsk_{found['id']}_")
    assert (found["prefix"], found["read_only"], found["name"]) == ("user-7/", True, "feed")
    files = Path(sqlite_path).parent.glob(f"{Path(sqlite_path).name}*")
    assert token[-43:].encode() not in b"".join(each.read_bytes() for each in files)
    assert found["id"] in invoke(sqlite_path, "token list").stdout
    assert invoke(sqlite_path, f"token revoke {found['id']}").exit_code == 0
    assert invoke(sqlite_path, f"token revoke {token}").exit_code == 3
    for scope in ("", "--prefix user-7", "--prefix=", "--prefix a/ --everywhere"):
        assert invoke(sqlite_path, f"token create {scope}").exit_code == 2


@pytest.mark.slow
async def test_sigterm_lets_a_reply_finish_and_ends_followers(store, location):
    go, heads = asyncio.Event(), []
    async with (
        upstream(pausing(go, heads)) as url,
        replica(location, "--upstream", url, TRANSCRIPT_UPSTREAM_KEY="operators") as process,
    ):
        assert process.url.startswith("http://127.0.0.1:")
        client = Client(process.url, await store.tokens.create(prefix="user-7/"))
        async with client.http:
            chat = (await client.openai.conversations.create()).id
            events, query = await begun(client, chat), {"conversation": "user-7/x"}
            async with client.http.stream("GET", "/api/follow", params=query) as follower:
                process.send_signal(signal.SIGTERM)
                await follower.aread()
            go.set()
            assert [event.type async for event in events][-1] == "response.completed"
        assert await process.wait() == 0

    assert await texts(store, chat) == ["Hi", "Hello."]
    assert "bearer operators" in heads[0] and client.token.lower() not in heads[0]


async def test_text_is_watched_as_it_comes_and_a_client_that_leaves_stores_nothing(store):
    go = asyncio.Event()
    async with upstream(pausing(go, [])) as url, serving(store, url) as service:
        client = await service.client()
        chat = (await client.openai.conversations.create()).id
        events = await begun(client, chat)
        async for draft in store.drafts.watch(f"user-7/{chat}"):
            if draft.partial == "Hello.":
                await events.close()
        go.set()
        assert draft.ended and await listed(client, chat) == []


async def test_a_stop_from_another_host_ends_the_stream_and_keeps_its_text(store):
    go = asyncio.Event()
    async with upstream(pausing(go, [])) as url, serving(store, url) as service:
        client = await service.client()
        chat = (await client.openai.conversations.create()).id
        events = await begun(client, chat)
        await service.host.stop(f"user-7/{chat}")
        with pytest.raises(openai.APIError, match="stopped"):
            await anext(events)
        go.set()
    assert await texts(store, chat) == ["Hi", "Hello."]


@pytest.mark.parametrize(
    ("status", "body", "passed_on", "retry"),
    [
        (401, '{"error": {"message": "Wrong key: oper***-key"}}', 502, "true"),
        (404, '{"error": {"message": "No such model for operator-key"}}', 404, "false"),
        (429, '{"error": {"message": "Slow down"}}', 429, "true"),
        (503, "<html>Down</html>", 503, "true"),
        (200, "<html>A portal</html>", 502, "true"),
        (200, "{}", 502, "true"),
    ],
)
async def test_an_upstreams_error_is_passed_on_without_the_operators_key(
    store, status, body, passed_on, retry
):
    async def answer(_, writer):
        writer.write(f"HTTP/1.1 {status} X\r\nretry-after: 7\r\n\r\n{body}".encode())

    async with upstream(answer) as url, serving(store, url) as service:
        client = await service.client()
        chat = (await client.openai.conversations.create()).id
        with pytest.raises(openai.APIStatusError) as refused:
            await ask(client, chat, "Hi")
        response = refused.value.response
        assert (response.status_code, response.headers["x-should-retry"]) == (passed_on, retry)
        assert "-key" not in response.text and await listed(client, chat) == []
        assert status != 429 or response.headers["retry-after"] == "7"


@pytest.mark.parametrize(("prefix", "is_shared"), [("user-7/", False), ("", True)])
async def test_a_window_that_one_tenants_error_names_is_not_anothers(store, prefix, is_shared):
    errors = [{"message": "Unknown tool: maximum context length is 4096 tokens"}]

    async def answer(_, writer):
        status, body = (400, {"error": errors.pop()}) if errors else (200, WHOLE)
        writer.write(f"HTTP/1.1 {status} X\r\n\r\n{json.dumps(body)}".encode())

    async def budget(prefix):
        client = await service.client(prefix)
        chat = (await client.openai.conversations.create()).id
        for _ in range(2):
            with suppress(openai.BadRequestError):
                await ask(client, chat, "Hi")
        return (await store.calls.list(prefix + chat))[0].budget

    async with upstream(answer) as url, serving(store, url) as service:
        assert await budget(prefix) < 4096
        assert (await budget("user-8/") < 4096) == is_shared
