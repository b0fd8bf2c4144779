"""The service and what it is set against, each in a process, and a client that costs little."""

import asyncio
import json
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from time import perf_counter
from typing import Any, NamedTuple

from fastapi import FastAPI, Request, Response
from fastapi.responses import StreamingResponse

from transcript import Json
from transcript_admin.api import serve

FIRST_TOKEN = b"response.output_text.delta"


class Answer(NamedTuple):
    body: bytes
    first_token: float | None = None  # milliseconds


class Connection:
    """Requests are bytes made beforehand. httpx would spend more on each than the server does."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer

    async def ask(self, request: bytes) -> Answer:
        start, reader = perf_counter(), self._reader
        self._writer.write(request)
        head = await reader.readuntil(b"\r\n\r\n")
        body, first = b"", None
        if length := head.partition(b"content-length: ")[2].partition(b"\r")[0]:
            body = await reader.readexactly(int(length))
        else:
            while size := int(await reader.readline(), 16):
                body += await reader.readexactly(size + 2)
                if first is None and FIRST_TOKEN in body:
                    first = (perf_counter() - start) * 1000
            await reader.readline()
        if not head.startswith(b"HTTP/1.1 200"):
            raise RuntimeError(f"{request[:60]!r} was answered {body[:300]!r}")
        return Answer(body, first)


@asynccontextmanager
async def connected(url: str) -> AsyncIterator[Connection]:
    port = int(url.rpartition(":")[2])
    reader, writer = await asyncio.open_connection("127.0.0.1", port, limit=1 << 20)
    try:
        yield Connection(reader, writer)
    finally:
        writer.close()


def request(token: str, route: str, body: Any = None, key: str | None = None) -> bytes:
    text = "" if body is None else json.dumps(body)
    headers = [f"{route} HTTP/1.1", "host: localhost", f"authorization: Bearer {token}"]
    headers += ["content-type: application/json", f"content-length: {len(text)}"]
    headers += [f"idempotency-key: {key}"] if key else []
    return "\r\n".join([*headers, "", text]).encode()


@asynccontextmanager
async def running(module: str, *arguments: str) -> AsyncIterator[str]:
    """The URL that the process prints."""
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-m", module, *arguments, stdout=asyncio.subprocess.PIPE
    )
    try:
        assert process.stdout
        yield (await process.stdout.readline()).decode().strip()
    finally:
        process.kill()
        await process.communicate()


def baseline() -> FastAPI:
    """A bare route, and a model that begins to answer as soon as it has parsed its request."""
    app, requests = FastAPI(), list[Json]()

    @app.post("/api/commit")
    async def bare(request: Request) -> Response:
        await request.json()
        return Response("{}", media_type="application/json")

    @app.post("/v1/responses")
    async def model(request: Request) -> Response:
        requests[:] = [await request.json()]
        return StreamingResponse(_reply(), media_type="text/event-stream")

    @app.get("/last")
    async def last() -> Response:
        return Response(json.dumps(requests[0]))

    return app


async def _reply() -> AsyncIterator[str]:
    def event(kind: str, **fields: Any) -> str:
        data = json.dumps({"type": f"response.{kind}", **fields})
        return f"event: response.{kind}\ndata: {data}\n\n"

    part = {"type": "output_text", "text": "It is done.", "annotations": []}
    item = {"id": f"msg_{perf_counter()}", "type": "message", "role": "assistant", "content": []}
    done = item | {"status": "completed", "content": [part]}
    yield event("created", response={"status": "in_progress", "output": []})
    yield event("output_item.added", output_index=0, item=item)
    yield event("content_part.added", output_index=0, part=part | {"text": ""})
    yield event("output_text.delta", output_index=0, delta=part["text"])
    await asyncio.sleep(0.02)
    yield event("output_item.done", output_index=0, item=done)
    yield event("completed", response={"status": "completed", "output": [done]})


if __name__ == "__main__":
    asyncio.run(serve(baseline(), "127.0.0.1", 0, lambda url: print(url, flush=True)))
