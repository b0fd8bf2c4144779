"""Answers on the wire: JSON, and events from work that ends when its client leaves."""

import asyncio
import json
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from transcript import Json
from transcript.messages import encode
from transcript_admin.api.errors import TooManyStreams, failure_of

STREAMS, STREAMS_OF_A_TOKEN = 2_000, 1_000  # on one replica
_UNREAD_FOR = 60  # seconds; a client that reads nothing for so long may not hold up a turn

_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-store"),
    (b"x-accel-buffering", b"no"),  # nginx
]
_encode = json.JSONEncoder(separators=(",", ":")).encode  # ASCII: clients split at U+2028


def answer(value: Json, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(encode(value)[0], status, headers, "application/json")


def refusal(error: Exception, scope: Scope) -> Response:
    status, body, headers = failure_of(error, scope)
    return answer({"error": body}, status, headers)


class Streams:
    """Counts what holds a connection open. `closing` asks those that have no end to end."""

    def __init__(self) -> None:
        self._open = Counter[str]()
        self.closing = asyncio.Event()

    @contextmanager
    def one(self, token_id: str) -> Iterator[None]:
        if self._open[token_id] >= STREAMS_OF_A_TOKEN or self._open.total() >= STREAMS:
            raise TooManyStreams(
                f"A replica serves {STREAMS:,} streams and responses at once, and "
                f"{STREAMS_OF_A_TOKEN:,} for one token. Retry when one has ended."
            )
        self._open[token_id] += 1
        try:
            yield
        finally:
            self._open -= Counter([token_id])


class Events:
    """Server-sent events. The status goes with the first, so an earlier error keeps its own."""

    def __init__(self, send: Send) -> None:
        self._send, self.begun = send, False

    async def send(self, name: str, data: Json, id: str | None = None) -> None:
        place = f"id: {id}\n" if id else ""
        await self.write(f"event: {name}\n{place}data: {_encode(data)}\n\n")

    async def write(self, text: str, *, more: bool = True) -> None:
        try:
            async with asyncio.timeout(_UNREAD_FOR):
                if not self.begun:
                    self.begun = True
                    await self._send(
                        {"type": "http.response.start", "status": 200, "headers": _HEADERS}
                    )
                await self._send(
                    {"type": "http.response.body", "body": text.encode(), "more_body": more}
                )
        except TimeoutError:
            raise asyncio.CancelledError from None


class Attended(Response):
    """Runs `work` while the client stays. It returns a value for JSON, or sends events."""

    def __init__(self, work: Callable[[Events], Awaitable[Any]]) -> None:
        super().__init__()
        self._work = work

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        work = asyncio.create_task(self._serve(scope, receive, send))
        leaving = asyncio.create_task(_until_gone(receive))
        try:
            await asyncio.wait([work, leaving], return_when=asyncio.FIRST_COMPLETED)
        finally:
            work.cancel()
            leaving.cancel()
            await asyncio.wait([work])
        if not work.cancelled():
            work.result()

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        events = Events(send)
        try:
            value = await self._work(events)
        except Exception as error:
            if not events.begun:
                raise
            body = failure_of(error, scope).error
            # OpenAI's SDKs raise on an event that has `error`. Their types have its fields beside.
            await events.send("error", body | {"type": "error", "error": body})
        if events.begun:
            await events.write("", more=False)
        else:
            await answer(value)(scope, receive, send)


async def _until_gone(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
