"""A server on loopback that answers the real OpenAI and Anthropic SDKs, and refuses as they do."""

import json
import threading
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support import providers_wire as wire
from tests.support.providers_rules import faults

__all__ = ["SERVED", "Provider", "Say", "faults"]

ROUTES = {
    "/v1/chat/completions": ("openai-chat", wire.chat),
    "/v1/responses": ("openai-responses", wire.responses),
    "/v1/messages": ("anthropic", wire.anthropic),
}
SERVED = [dialect for dialect, _ in ROUTES.values()]
TOO_LONG = {
    "openai-chat": "This model's maximum context length is {limit} tokens. However, your messages "
    "resulted in {used} tokens. Please reduce the length of the messages.",
    "openai-responses": "Your input exceeds the context window of this model. "
    "Please adjust your input and try again.",
    "anthropic": "prompt is too long: {used} tokens > {limit} maximum",
}


@dataclass
class Say:
    """One scripted reply. `calls` holds (name, arguments). Chat completions show no thinking."""

    text: str = ""
    calls: Sequence = ()
    thinking: str = ""
    cut_short: bool = False
    breaks: bool = False  # its stream ends without the last two events


@dataclass
class Request:
    dialect: str
    body: dict
    messages: list
    tokens: int
    refusal: str | None


def estimate(prompt):
    return len(json.dumps(prompt, ensure_ascii=False)) // 4


class Provider:
    """Use it with `async with`. Once the script runs out, every reply is "ok"."""

    def __init__(self, *script, limit=None, count=estimate):
        self.script, self.limit, self.count = deque(script), limit, count
        self.requests = []

    async def __aenter__(self):
        from anthropic import AsyncAnthropic
        from openai import AsyncOpenAI

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.answer = self._answer
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        self.openai = AsyncOpenAI(base_url=f"{self.url}/v1", api_key="mock", max_retries=0)
        self.anthropic = AsyncAnthropic(base_url=self.url, api_key="mock", max_retries=0)
        return self

    async def __aexit__(self, *_):
        await self.openai.close()
        await self.anthropic.close()
        self._server.shutdown()
        self._server.server_close()

    async def send(self, dialect, *, stream=False, model="mock-1", **request):
        """Call the dialect's SDK, and return its whole response or its stream's final one."""
        if dialect == "anthropic":
            api, final = self.anthropic.messages, "get_final_message"
            request.setdefault("max_tokens", 1024)
        elif dialect == "openai-responses":
            api, final = self.openai.responses, "get_final_response"
        else:
            api, final = self.openai.chat.completions, "get_final_completion"
        if not stream:
            return await api.create(model=model, **request)
        async with api.stream(model=model, **request) as events:
            return await getattr(events, final)()

    def model(self, *, stream=False):
        """A model function for a host's turn."""
        return lambda context: self.send(context.dialect, stream=stream, **context.request())

    def _answer(self, path, body):
        dialect, reply = ROUTES[path]
        messages = body.get("messages", body.get("input", []))
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        used = self.count([messages, *map(body.get, ("system", "instructions", "tools"))])
        refusal, code = next(iter(faults(dialect, messages)), None), None
        if not refusal and self.limit is not None and used > self.limit:
            refusal = TOO_LONG[dialect].format(used=used, limit=self.limit)
            code = "context_length_exceeded"
        self.requests.append(Request(dialect, body, messages, used, refusal))
        if refusal:
            error = {"type": "invalid_request_error", "message": refusal}
            if dialect == "anthropic":
                return 400, {"type": "error", "error": error}
            return 400, {"error": error | {"param": None, "code": code}}
        say = self.script.popleft() if self.script else "ok"
        say = Say(say) if isinstance(say, str) else say
        written = self.count([say.text, say.thinking, say.calls])
        whole, events = reply(say, len(self.requests), body["model"], used, written)
        events = events[:-2] if say.breaks else events
        return 200, events if body.get("stream") else whole


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        status, answer = self.server.answer(self.path.partition("?")[0], body)
        kind, text = "application/json", json.dumps(answer)
        if isinstance(answer, list):
            kind, text = "text/event-stream", "".join(map(_event, answer))
            text += "data: [DONE]\n\n" if "chat" in self.path else ""
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


def _event(data):
    name = f"event: {data['type']}\n" if "type" in data else ""
    return f"{name}data: {json.dumps(data)}\n\n"
