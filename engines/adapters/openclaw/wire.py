"""Calls in both directions over a pair of pipes. A frame is one line of JSON.

A call is `{id, method, params}`, and its answer `{id, result}` or `{id, error: {type, message}}`.
A call to the gateway names in `within` the call that it serves, whose rights it has.
"""

import asyncio
import itertools
import logging
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import Any

from transcript import InvalidInput, LimitExceeded, TranscriptError
from transcript.messages import codec
from transcript.models import Json

log = logging.getLogger("engines")

FRAME_BYTES = 128 * 2**20  # twice the largest page that OpenClaw reads

Handler = Callable[[str, Json], Awaitable[Any]]

_serving: ContextVar[int | None] = ContextVar("serving", default=None)


class InvalidFrame(InvalidInput):
    """A line is not a call or an answer, or a call's parameters are not its method's."""


class GatewayError(TranscriptError):
    """The gateway could not do what it was asked."""


class Wire:
    def __init__(
        self,
        reader: asyncio.StreamReader,
        write: Callable[[bytes], object],
        limit: int = FRAME_BYTES,
    ) -> None:
        self._reader, self._write, self._limit = reader, write, limit
        self._ids = itertools.count(1)
        self._asked: dict[int, asyncio.Future[Json]] = {}
        self._running: dict[int, asyncio.Task[None]] = {}

    async def serve(self, handler: Handler) -> None:
        """Answer calls, several at a time, until the gateway closes the pipe."""
        line, size = bytearray(), 0
        try:
            while chunk := await self._reader.read(2**20):
                *ended, rest = chunk.split(b"\n")
                for end in ended:
                    try:
                        self._check(size + len(end))
                        self._take(_parsed(bytes(line + end)), handler)
                    except InvalidInput as error:
                        self._send({"id": None, "error": _described(error)})
                    line, size = bytearray(), 0
                size += len(rest)
                if size <= self._limit:
                    line += rest
        finally:
            running = list(self._running.values())
            for task in running:
                task.cancel()
            await asyncio.gather(*running, return_exceptions=True)

    async def ask(self, method: str, params: Json) -> Any:
        id = next(self._ids)
        self._asked[id] = asyncio.get_running_loop().create_future()
        try:
            self._send({"id": id, "within": _serving.get(), "method": method, "params": params})
            answer = await self._asked[id]
        finally:
            del self._asked[id]
        if "error" in answer:
            raise GatewayError(f"The gateway failed in {method}: {answer['error']}")
        return answer["result"]

    def _take(self, frame: Json, handler: Handler) -> None:
        match frame:
            case {"id": int(id), "method": str(method), "params": dict(params)}:
                self._running[id] = asyncio.create_task(self._answer(id, handler, method, params))
                self._running[id].add_done_callback(lambda _: self._running.pop(id, None))
            case {"id": int(id), "result": _} | {"id": int(id), "error": _}:
                if (waiting := self._asked.get(id)) and not waiting.done():
                    waiting.set_result(frame)
            case {"cancel": int(id)}:
                if task := self._running.get(id):
                    task.cancel()
            case _:
                raise InvalidFrame("A frame is neither a call nor an answer. Install again.")

    async def _answer(self, id: int, handler: Handler, method: str, params: Json) -> None:
        _serving.set(id)
        try:
            self._send({"id": id, "result": await handler(method, params)})
        except Exception as error:
            if not isinstance(error, TranscriptError):
                log.exception("%s failed", method)
            self._send({"id": id, "error": _described(error)})

    def _send(self, frame: Json) -> None:
        text, size = codec.encode(frame)
        self._check(size)
        self._write(text.encode() + b"\n")

    def _check(self, size: int) -> None:
        if size > self._limit:
            raise LimitExceeded(f"A frame has {size:,} bytes, and the limit is {self._limit:,}.")


def _parsed(line: bytes) -> Json:
    try:
        return codec.decode(line.decode())
    except (ValueError, TypeError, RecursionError):
        raise InvalidFrame("A frame is not a JSON object in UTF-8. Send one a line.") from None


def _described(error: Exception) -> Json:
    return {"type": type(error).__name__, "message": str(error)}
