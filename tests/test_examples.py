"""Each example runs as its own process, against the real framework."""

import asyncio
import json
import os
import signal
import subprocess
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import httpx
import pytest

from tests.support.postgres import free_port
from tests.support.stores import stored, until
from transcript import Store
from transcript.messages import text_of

ROOT = Path(__file__).parents[1]

pytestmark = pytest.mark.slow


def python(*arguments, cwd):
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)


def output_of(example, location, cwd):
    done = python("-m", f"examples.{example}", location, cwd=cwd)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def test_openai_agents(sqlite_path, tmp_path):
    assert output_of("with_openai_agents", sqlite_path, tmp_path) == [
        "Looking up Oslo.",
        "Failed: cut off.",
        "committed It snows.",
        "duplicate It snows.",
        "Stored: user assistant tool assistant",
    ]


def test_pydantic_ai(sqlite_path, tmp_path):
    assert output_of("with_pydantic_ai", sqlite_path, tmp_path) == [
        "run-1 Messages that I see: 1.",
        "run-2 Messages that I see: 3.",
        "run-1 Messages that I see: 1.",
        "Stored: 4",
    ]


def test_threads_and_forked_workers_store_each_turn_once(location, tmp_path):
    lines = output_of("from_sync_code", location, tmp_path)
    assert lines == ["Retries got the same answers: True", "Stored: 16"]


KILLED = """
import os, signal, sys
from transcript import Store
from transcript.log import commit
from examples import with_dbos

def die():
    os.kill(os.getpid(), signal.SIGKILL)

async def commit_turn(*arguments, real=Store.commit_turn, **options):
    if sys.argv[2] != "before":
        await real(*arguments, **options)
    die()

def store(*arguments, real=commit.store):
    real(*arguments)
    die()

Store.commit_turn = commit_turn
if sys.argv[2] == "during":  # with its rows written, and its transaction open
    commit.store = store
    commit.Commit.is_usual = lambda *_: False
with_dbos.main()
"""


@pytest.mark.parametrize(
    ("moment", "status"), [("before", "committed"), ("during", "committed"), ("after", "duplicate")]
)
async def test_a_dbos_workflow_killed_around_its_commit_stores_the_turn_once(
    location, tmp_path, moment, status
):
    killed = python("-c", KILLED, location, moment, cwd=tmp_path)
    assert (killed.returncode, killed.stdout) == (-signal.SIGKILL, "Calling the model.\n"), (
        killed.stderr
    )

    recovered = output_of("with_dbos", location, tmp_path)

    assert recovered == [f"The commit is {status}.", "Messages that I see: 1."]
    async with Store.open(location) as store:
        assert list(map(text_of, await stored(store))) == ["Hello", "Messages that I see: 1."]


@asynccontextmanager
async def replica(url):
    port = free_port()
    options = ["examples.web_service:app", "--port", str(port), "--log-level", "error"]
    environment = {**os.environ, "TRANSCRIPT_DB": url}
    server = subprocess.Popen(
        [sys.executable, "-m", "uvicorn", *options], cwd=ROOT, env=environment
    )
    try:
        async with httpx.AsyncClient(
            base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False
        ) as client:

            async def listening():
                assert server.poll() is None
                try:
                    return await client.get("/")
                except httpx.ConnectError:
                    await asyncio.sleep(0.1)

            await until(listening)
            yield client
    finally:
        server.kill()
        server.wait()


async def post(client, path, key, **body):
    response = await client.post(f"/chats/7/{path}", json=body, headers={"Idempotency-Key": key})
    return (
        [json.loads(line) for line in response.text.splitlines()]
        if response.is_success
        else response.status_code
    )


async def test_two_replicas_share_retries_approvals_and_a_client_that_disconnects(postgres_url):
    async with (
        Store.open(postgres_url) as store,
        replica(postgres_url) as one,
        replica(postgres_url) as two,
    ):
        racing = await asyncio.gather(
            *(post(each, "messages", "a", text="hi there") for each in (one, two))
        )
        fresh, repeat = sorted(racing, key=len, reverse=True)
        assert [event["delta"] for event in fresh[1:-1]] == ["hi ", "there "]
        assert (fresh[-1]["status"], repeat[-1]["status"]) == ("committed", "duplicate")
        assert fresh[-1]["reply"] == repeat[-1]["reply"]
        assert await post(two, "messages", "a", text="another text") == 409

        [call] = (await post(one, "messages", "b", text="refund"))[-1]["needs_approval"]
        assert call["arguments"] == {"amount": 20}
        assert (await post(two, "approval", "b", another=True))[-1] == {"needs_approval": [call]}
        for status in ("committed", "duplicate"):
            assert (await post(two, "approval", "b", call_0=True))[-1]["status"] == status
        assert await post(one, "approval", "unknown", call_0=True) == 404

        long = " ".join(["word"] * 40)
        request = {"json": {"text": long}, "headers": {"Idempotency-Key": "c"}}
        async with one.stream("POST", "/chats/7/messages", **request) as response:
            chunks = response.aiter_raw()
            assert await anext(chunks)
            await chunks.aclose()

        async def freed():
            return not (await store.drafts.get("7")).running

        await asyncio.wait_for(until(freed), 10)  # sooner than its lease would end
        assert (await post(two, "messages", "c", text=long))[-1]["status"] == "committed"

        said = ["hi there", "You said: hi there", "refund", "", "refunded", "You said: refunded"]
        assert list(map(text_of, await stored(store, "7"))) == [*said, long, f"You said: {long}"]
