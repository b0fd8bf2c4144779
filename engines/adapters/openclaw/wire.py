"""Calls in both directions over a pair of pipes. A frame is one line of JSON.

A call is `{id, method, params}`, and its answer `{id, result}` or `{id, error: {type, message}}`.
A call to the gateway names in `within` the call that it serves, whose rights it has.
"""

import asyncio
import itertools
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextvars import ContextVar
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from engines.errors import reason_of
from transcript import InvalidInput, Json, LimitExceeded, TranscriptError
from transcript.messages import decode, encode

log = logging.getLogger("engines")

FRAME_BYTES = 128 * 2**20  # twice the largest page that OpenClaw reads
_ERROR_LENGTH = 1000  # so that an error always fits in a frame
_IDS = 2**53  # JavaScript counts no further

Handler = Callable[[str, Json], Awaitable[Any]]
Shape = TypeVar("Shape", bound=BaseModel)

_serving: ContextVar[int | None] = ContextVar("serving", default=None)


class InvalidFrame(InvalidInput):
    """A line is not a call or an answer, or a call's parameters are not its method's."""


class GatewayError(TranscriptError):
    """The gateway could not do what it was asked."""


def checked(kind: type[Shape], value: Any, name: str) -> Shape:
    try:
        return kind.model_validate(value)
    except ValidationError as error:
        raise InvalidFrame(f"{name} is wrong: {reason_of(error)}. Install again.") from None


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
        try:
            async for line in self._lines():
                try:
                    self._take(_parsed(line), handler)
                except InvalidFrame as error:
                    self._refuse(error)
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

    async def _lines(self) -> AsyncIterator[bytearray]:
        """A line is refused as soon as it passes the limit, and none of it is kept."""
        line, size = bytearray(), 0
        while chunk := await self._reader.read(2**20):
            for index, part in enumerate(chunk.split(b"\n")):
                if index:
                    if size <= self._limit:
                        yield line
                    line, size = bytearray(), 0
                before, size = size, size + len(part)
                if size <= self._limit:
                    line += part
                elif before <= self._limit:
                    line.clear()
                    self._refuse(self._too_long())

    def _refuse(self, error: InvalidInput) -> None:
        """A frame is lost, and any call to the gateway may have been waiting for it."""
        self._send({"id": None, "error": _described(error)})
        for waiting in self._asked.values():
            if not waiting.done():
                waiting.set_result({"error": str(error)})

    def _take(self, frame: Json, handler: Handler) -> None:
        match frame:
            case {"id": int(id)} if isinstance(id, bool) or abs(id) >= _IDS:
                raise InvalidFrame("A frame's id is not one that the plugin gives. Install again.")
            case {"id": int(id), "method": _} if id in self._running:
                raise InvalidFrame("A call has the id of one that is running. Give it its own.")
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
        text, size = encode(frame)
        if size > self._limit:
            raise self._too_long()
        self._write(text.encode() + b"\n")

    def _too_long(self) -> LimitExceeded:
        return LimitExceeded(f"A frame has over {self._limit:,} bytes, which is the limit.")


def _parsed(line: bytearray) -> Json:
    try:
        return decode(line.decode())
    except (ValueError, TypeError, RecursionError):
        raise InvalidFrame("A frame is not a JSON object in UTF-8. Send one a line.") from None


def _described(error: Exception) -> Json:
    return {"type": type(error).__name__, "message": str(error)[:_ERROR_LENGTH]}
