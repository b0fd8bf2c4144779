"""Summaries from `provider:model`, through the real SDK and a local mock of the HTTP API."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from engines import Compaction, Host
from engines.compaction import provider
from tests.support.agents import bulky
from tests.support.stores import fill
from transcript import InvalidInput

CUT_OFF = "## Requests\nThe user asked for"


class Api(BaseHTTPRequestHandler):
    def do_POST(self):
        script = self.server.script
        self.server.requests.append(
            json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        )
        step = script.pop(0) if len(script) > 1 else script[0]
        if step is None:
            time.sleep(1.5)
            return
        choice = {
            "index": 0,
            "finish_reason": "length" if step == CUT_OFF else "stop",
            "message": {"role": "assistant", "content": step},
        }
        answer = {
            "id": "1",
            "object": "chat.completion",
            "created": 1,
            "model": "m",
            "choices": [choice],
        }
        body = json.dumps(
            answer if isinstance(step, str) else {"error": {"message": "No."}}
        ).encode()
        self.send_response(200 if isinstance(step, str) else step)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Retry-After-Ms", "10")
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def api(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Api) as server:
        server.requests = []
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        monkeypatch.setenv("OPENAI_BASE_URL", f"http://127.0.0.1:{server.server_port}/v1")
        monkeypatch.setenv("OPENAI_API_KEY", "test")
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("script", "method"),
    [
        (["The gist."], "model"),
        ([429, 429, "The gist."], "model"),
        ([None, "The gist."], "model"),
        (["", "The gist."], "model"),
        ([429], "extractive"),
        ([401], "extractive"),
        ([""], "extractive"),
        ([CUT_OFF, "The gist."], "model"),
    ],
)
async def test_a_summary_comes_from_the_provider_or_falls_back(
    local, api, monkeypatch, script, method
):
    api.script = script
    monkeypatch.setattr(provider, "_TIMEOUT", 1 if None in script else 60)
    await fill(local, 10, make=bulky(100))
    async with Host(local, summariser="openai-chat:m") as host:
        outcome = await host.compact("chat", force=True, instructions="Keep the names.")

    assert outcome.compacted and outcome.details["method"] == method
    assert (outcome.summary == "The gist.") == (method == "model") and len(api.requests) <= 9
    system, prompt = api.requests[0]["messages"]
    assert system["role"] == "system" and "Keep the names." in prompt["content"]


async def test_a_provider_that_never_answers_costs_no_more_than_the_deadline(local, api):
    api.script = [None]
    await fill(local, 10, make=bulky(100))
    async with Host(local, summariser="openai-chat:m", compaction=Compaction(timeout=1)) as host:
        assert (await host.compact("chat", force=True)).details["method"] == "extractive"


@pytest.mark.parametrize("name", ["nobody:m", "no colon", "openai-chat:m"])
async def test_an_unknown_provider_or_a_missing_key_is_refused_at_once(local, monkeypatch, name):
    for variable in ("OPENAI_API_KEY", "OPENAI_BASE_URL"):
        monkeypatch.delenv(variable, raising=False)
    with pytest.raises(InvalidInput, match="provider:model"):
        Host(local, summariser=name)
