"""A provider's chat endpoint on loopback, which answers from a script."""

import json
import threading
import uuid
from collections import defaultdict, deque
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

SUMMARY = "## Requests\nThe user sent several long notes about the garden."
OVERFLOW = (400, "This model's maximum context length is 128000 tokens.")
REFUSAL = (400, "The request has a mistake.")


def call(name, **arguments):
    function = {"name": name, "arguments": json.dumps(arguments)}
    id = f"call{uuid.uuid4().hex[:12]}"
    return {"tool_calls": [{"index": 0, "id": id, "type": "function", "function": function}]}


def text(message):
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(p.get("text", "") for p in content)


class Model(ThreadingHTTPServer):
    """`scripts` maps a cue to replies. A request that holds the cue takes the next, or "Noted."."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.scripts, self.requests, self.summaries = defaultdict(deque), [], []
        self.summary_error = None
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def reply(self, request):
        said = "\n".join(map(text, request["messages"]))
        if not request.get("tools"):
            self.summaries.append(said)
            return self.summary_error or SUMMARY
        self.requests.append(request)
        scripts = [replies for cue, replies in self.scripts.items() if replies and cue in said]
        return scripts[0].popleft() if scripts else "Noted."


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        reply = self.server.reply(request)
        if isinstance(reply, tuple):
            error = {"error": {"message": reply[1], "type": "invalid_request_error"}}
            return self._send(reply[0], "application/json", json.dumps(error))
        delta = {"content": reply} if isinstance(reply, str) else reply
        stop = "stop" if isinstance(reply, str) else "tool_calls"
        choices = [{"delta": {"role": "assistant", **delta}}, {"delta": {}, "finish_reason": stop}]
        chunk = {"id": uuid.uuid4().hex, "object": "chat.completion.chunk", "model": "m1"}
        events = [json.dumps(chunk | {"choices": [{"index": 0, **each}]}) for each in choices]
        body = "".join(f"data: {event}\n\n" for event in [*events, "[DONE]"])
        return self._send(200, "text/event-stream", body)

    def _send(self, status, kind, body):
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(body.encode())))
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *_):
        pass
