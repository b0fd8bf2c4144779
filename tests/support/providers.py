"""A server on loopback that answers the providers' real SDKs, and refuses as they do."""

import json
import threading
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support import providers_claude, providers_gemini, providers_openai
from tests.support import providers_wire as wire
from tests.support.providers_base import Request, rule
from tests.support.providers_rules import faults

__all__ = ["SERVED", "Provider", "Say", "faults"]

ROUTES = {
    "/v1/chat/completions": "openai-chat",
    "/v1/responses": "openai-responses",
    "/v1/messages": "anthropic",
}
SERVED = list(ROUTES.values())
_REPLIES = {
    "openai-chat": wire.chat,
    "openai-responses": wire.responses,
    "anthropic": wire.anthropic,
}
_WINDOWS = {
    "openai-chat": providers_openai.CHAT_WINDOW,
    "openai-responses": providers_openai.RESPONSES_WINDOW,
    "anthropic": providers_claude.WINDOW,
    "gemini": providers_gemini.WINDOW,
}
_ERROR_TYPES = {400: "invalid_request_error", 413: "request_too_large", 500: "server_error"}


@dataclass
class Say:
    """One scripted reply. `calls` holds (name, arguments). Chat completions show no thinking."""

    text: str = ""
    calls: Sequence = ()
    thinking: str = ""
    cut_short: bool = False  # at the output limit, halfway through the last call's arguments
    breaks: bool = False  # its stream ends without the last two events
    # Claude's alone:
    pauses: bool = False  # in a web search, whose result opens the next reply
    summary: str = ""  # a compaction block. With nothing else to say, it is signed.


@rule(None)
def _valid_history(request):
    return faults(request.dialect, request.messages)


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

    async def send(self, dialect, *, stream=False, model="mock-1", beta=False, **request):
        """Call the dialect's SDK, and return its whole response or its stream's final one."""
        if dialect == "gemini":
            return await self._send_to_gemini(stream, model=model, **request)
        if dialect == "anthropic":
            client = self.anthropic.beta if beta else self.anthropic
            api, final = client.messages, "get_final_message"
            request.setdefault("max_tokens", 1024)
        elif dialect == "openai-responses":
            api, final = self.openai.responses, "get_final_response"
        else:
            api, final = self.openai.chat.completions, "get_final_completion"
        if not stream:
            return await api.create(model=model, **request)
        async with api.stream(model=model, **request) as events:
            return await getattr(events, final)()

    async def _send_to_gemini(self, stream, **request):
        from google.genai import Client  # of the `hosts` extra

        options = {"base_url": self.url}
        async with Client(api_key="mock", vertexai=False, http_options=options).aio as client:
            if not stream:
                return await client.models.generate_content(**request)
            return [chunk async for chunk in await client.models.generate_content_stream(**request)]

    def model(self, *, stream=False):
        """A model function for a host's turn."""
        return lambda context: self.send(context.dialect, stream=stream, **context.request())

    def _answer(self, path, body, size):
        dialect, messages = ROUTES.get(path, "gemini"), body.get("messages", body.get("input", []))
        if dialect == "gemini":
            model, _, method = path.rpartition("/")[2].partition(":")
            body, messages = body | {"model": model, "stream": "stream" in method}, body["contents"]
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        request = Request(dialect, body, messages, limit=self.limit, size=size)
        request.tokens = self._count(request)
        broken = ((each, fault) for each in self._rules(request) for fault in each.check(request))
        request.rule, request.refusal = next(broken, (None, None))
        self.requests.append(request)
        if request.rule:
            return request.rule.status, _error(request)
        say = self.script.popleft() if self.script else "ok"
        say = Say(say) if isinstance(say, str) else say
        written = self.count([say.text, say.thinking, say.calls])
        head = len(self.requests), body["model"], request.tokens, written
        whole, events = self._reply(say, request, *head)
        events = events[:-2] if say.breaks else events
        return 200, events if body.get("stream") else whole

    def _rules(self, request):
        return _valid_history, _WINDOWS[request.dialect]

    def _count(self, request):
        apart = map(request.body.get, ("system", "instructions", "systemInstruction", "tools"))
        return self.count([request.messages, *apart])

    def _reply(self, say, request, *head):
        if request.dialect == "gemini":
            return providers_gemini.reply(say, request, *head)
        return _REPLIES[request.dialect](say, *head)


def _error(request):
    if request.dialect == "gemini":
        return {"error": {"code": 400, "message": request.refusal, "status": "INVALID_ARGUMENT"}}
    code = request.rule.code
    error = {"type": _ERROR_TYPES[request.rule.status], "message": request.refusal}
    if request.dialect != "anthropic":
        return {"error": error | {"param": None, "code": code}}
    return {"type": "error", "error": error | ({"details": {"error_code": code}} if code else {})}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        size = int(self.headers["Content-Length"])
        body = json.loads(self.rfile.read(size))
        status, answer = self.server.answer(self.path.partition("?")[0], body, size)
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
