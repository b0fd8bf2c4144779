"""Programs in TypeScript against `transcript api`, with no model: Node's SDK, and the example."""

import asyncio
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from urllib.parse import urlsplit
from uuid import uuid4

import openai
import pytest

from tests.real_server.node import typescript
from tests.support.relay import carry
from tests.support.service import replica, serving
from transcript import Unavailable
from transcript.messages import text_of

HERE = Path(__file__).parent
EXAMPLE = HERE.parents[1] / "examples/with_typescript.ts"


@pytest.fixture
def location(sqlite_path):
    return sqlite_path


@pytest.fixture
async def token(store):
    return await store.tokens.create(prefix="user-7/")


@pytest.fixture
async def url(store, location):
    async with replica(location) as process:
        yield process.url


@asynccontextmanager
async def losing_answers(url, loses):
    """Yields a URL that leads to `url`. It hangs up on an answer if `loses(request)`."""
    links = set()

    async def link(client, to_client):
        links.add(asyncio.current_task())
        server, to_server = await asyncio.open_connection("127.0.0.1", urlsplit(url).port)
        asked = bytearray()

        class Noting:
            close = to_server.close

            def write(self, data):
                asked.extend(data)
                to_server.write(data)

        asking = asyncio.create_task(carry(client, Noting()))
        with suppress(ConnectionError):
            while (data := await server.read(65536)) and not (asked and loses(bytes(asked))):
                asked.clear()
                to_client.write(data)
        to_client.close()
        await asking

    async with await asyncio.start_server(link, "127.0.0.1", 0) as listener:
        yield f"http://127.0.0.1:{listener.sockets[0].getsockname()[1]}"
        await asyncio.gather(*links)


def first_tries(request):
    return b"x-stainless-retry-count: 0" in request.lower()


async def test_nodes_sdk_uses_each_route_of_conversations(url, token, store, tmp_path):
    where = {"OPENAI_BASE_URL": f"{url}/v1", "OPENAI_API_KEY": token}
    assert (await typescript(HERE / "conversations.ts", tmp_path, **where)).startswith("conv_")
    assert not (await store.conversations()).items


async def retried_in_node(url, token, folder):
    await typescript(HERE / "retried.ts", folder, OPENAI_BASE_URL=url, OPENAI_API_KEY=token)


async def retried_in_python(url, token, folder):
    def once():
        return {"extra_headers": {"Idempotency-Key": str(uuid4())}}

    direct = openai.DefaultAsyncHttpxClient(trust_env=False)
    async with openai.AsyncOpenAI(base_url=url, api_key=token, http_client=direct) as client:
        chat, add = await client.conversations.create(**once()), client.conversations.items.create
        await add(chat.id, items=[{"role": "user", "content": "keyed"}], **once())
        await add(chat.id, items=[{"role": "user", "content": "bare"}])


@pytest.mark.parametrize("write", [retried_in_python, retried_in_node])
async def test_an_sdk_whose_answers_are_lost_writes_once_only_under_a_key(
    write, url, token, store, tmp_path
):
    async with losing_answers(url, first_tries) as lossy:
        await write(f"{lossy}/v1", token, tmp_path)

    [chat] = (await store.conversations()).items
    entries = (await store.read(chat.session_key)).entries
    assert [text_of(entry.message) for entry in entries] == ["keyed", "bare", "bare"]


async def test_the_example_stores_each_turn_once_though_answers_are_lost(url, token, tmp_path):
    tried = set()

    def first_try_of_each(request):
        is_new = request not in tried
        tried.add(request)
        return is_new

    async with losing_answers(url, first_try_of_each) as lossy:
        printed = await typescript(EXAMPLE, tmp_path, TRANSCRIPT_URL=lossy, TRANSCRIPT_TOKEN=token)

    assert printed.splitlines() == [
        "message-1: duplicate",
        "message-2: duplicate",
        "read 1: I am going to Tromsø.",
        "read 2: Messages seen: 1.",
        "read 3: What should I pack?",
        "read 4: Messages seen: 3.",
        "after-4: duplicate",
        "followed 5: Thank you.",
        "followed 6: Messages seen: 5.",
        "found 1: I am going to Tromsø.",
    ]


async def test_the_example_gives_up_on_what_is_not_retryable(url, tmp_path, capfd):
    asked = []
    async with losing_answers(url, asked.append) as watched:
        with pytest.raises(AssertionError):
            await typescript(EXAMPLE, tmp_path, TRANSCRIPT_URL=watched, TRANSCRIPT_TOKEN="unknown")

    assert len(asked) == 1 and "Unauthorized" in capfd.readouterr().err


async def test_the_example_tries_again_what_is_retryable(store, token, tmp_path, monkeypatch):
    commit, faults = store.commit_turn, [Unavailable("The database is starting.")] * 2

    async def failing_at_first(*arguments, **options):
        if faults:
            raise faults.pop()
        return await commit(*arguments, **options)

    monkeypatch.setattr(store, "commit_turn", failing_at_first)
    async with serving(store) as service:
        where = {"TRANSCRIPT_URL": service.url, "TRANSCRIPT_TOKEN": token}
        printed = await typescript(EXAMPLE, tmp_path, **where)

    assert not faults and printed.startswith("message-1: committed\n")
