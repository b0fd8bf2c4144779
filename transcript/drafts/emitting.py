"""Text on its way from a model call to watchers. A store's calls write theirs together."""

import asyncio
from collections.abc import Callable, Sequence, Sized
from typing import Any

from msgspec import Struct
from sqlalchemy import Connection

from transcript import limits
from transcript.db import schema
from transcript.db.backend import Backend
from transcript.db.query import Row
from transcript.db.steps import Conditions, Delete, Effect, Insert, Step, lookup
from transcript.drafts.steps import Hold, has_token
from transcript.errors import InvalidInput, LimitExceeded, TranscriptError
from transcript.ids import new_nonce
from transcript.log import heads, partials
from transcript.messages.redactor import Redactor
from transcript.redaction.gate import sized
from transcript.redaction.streams import Stream

_PACE = 0.125  # seconds between writes


class _Emitted(Struct):
    session_key: str
    token: int
    length: int  # of the draft, as its attempt knows it
    nonce: int
    position: int
    body: str


class _Clear(Step[Any, Row | None]):
    request: type = Hold
    synced, tidies = False, True

    def guard(self, head: Any, asked: Any) -> Conditions:
        return [has_token(head, asked)]

    def effects(self, head: Any, asked: Any, item: Any) -> Sequence[Effect]:
        return [Delete(schema.partials, {"conversation_id": head.id})]

    def missed(self, connection: Connection, request: Any) -> Row | None:
        return heads.under_lock(connection, self, request)


class _Emit(_Clear):
    """Only into the draft as its attempt knows it.

    A piece that came late, or after a reply whose acknowledgement was lost, would outlast that
    reply, and an abort would store it as a second one.
    """

    request, together = _Emitted, 256

    def guard(self, head: Any, asked: Any) -> Conditions:
        ours = {"conversation_id": head.id, "token": asked.token}
        return [lookup(schema.drafts.c.length, ours) == asked.length]

    def effects(self, head: Any, asked: Any, item: Any) -> Sequence[Effect]:
        piece = {name: getattr(asked, name) for name in partials.Piece._fields}
        row = {"conversation_id": head.id} | piece
        return [Insert(schema.partials, row, on_conflict=("nonce", "body"))]


CLEAR, EMIT = _Clear(), _Emit()


class Emitters:
    """Those whose calls have emitted, and are not over."""

    def __init__(self, backend: Backend, redactor: Redactor | None) -> None:
        self.backend, self.loop, self.redactor = backend, asyncio.get_running_loop(), redactor
        self._open: set[Emitter] = set()

    def add(self, emitter: "Emitter") -> None:
        if not self._open:
            self.loop.call_soon(self._tick)
        self._open.add(emitter)

    def _tick(self) -> None:
        self._open = {each for each in self._open if not each.closed}
        for each in self._open:
            if not each.writing and (piece := each.unwritten()):
                self.backend.step_unawaited(EMIT, piece, each.landed)
        if self._open:
            self.loop.call_later(_PACE, self._tick)


class Emitter:
    """One call's text. A piece that fails is sent again with what has come since."""

    def __init__(self, emitters: Emitters, hold: Hold, draft: Sized) -> None:
        self._emitters, self._hold, self._draft = emitters, hold, draft
        self._texts: list[str] = []  # to be written
        self._stream = emitters.redactor and Stream(emitters.redactor)  # holds them back
        self._nonce = self._position = self._length = 0
        self.writing = 0  # how many of the texts are on their way
        self.closed = False
        self.refusal: Callable[[], TranscriptError] | None = None

    def __call__(self, text: str) -> None:
        if not isinstance(text, str):
            raise InvalidInput(f"The text to emit is {type(text).__name__}. Pass a string.")
        if self.refusal:
            raise self.refusal()
        if self.closed or not text:
            return
        if self._length + len(text) > limits.EMITTED:
            raise LimitExceeded(f"A call emits at most {limits.EMITTED:,} characters. Emit less.")
        (self._stream.texts if self._stream else self._texts).append(text)
        self._length += len(text)
        if not self._nonce:
            self._nonce = new_nonce()
            self._emitters.loop.call_soon_threadsafe(self._emitters.add, self)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy, as in another process, has nobody to tell."""
        return type(None), ()

    def close(self) -> bool:
        """Take no more text. Returns whether there was any."""
        self.closed = True
        return bool(self._length)

    def unwritten(self) -> _Emitted | None:
        if self._stream and (released := self._stream.release(self._length)):
            self._texts.append(released)
        self.writing = len(texts := self._texts.copy())
        if not texts:
            return None
        key, token = self._hold.session_key, self._hold.token
        body = partials.body_of("".join(texts))
        return _Emitted(key, token, len(self._draft), self._nonce, self._position, body)

    def landed(self, written: object, error: BaseException | None) -> None:
        if error is None and written and not self.closed:
            del self._texts[: self.writing]
            self._position += 1
        self.writing = 0

    async def flush(self) -> None:
        """Once closed, write the rest. That follows any piece on its way, and replaces it."""
        if stream := self._stream:
            whole = await sized(self._length, stream.whole)
            if whole.startswith(stream.released):
                self._texts.append(whole[len(stream.released) :])
            else:  # a secret did span the point, and what was written of it must go
                await self._emitters.backend.step(CLEAR, self._hold)
                self._texts, self._position, self._nonce = [whole], 0, new_nonce()
            self._stream = None
        if piece := self.unwritten():
            await self._emitters.backend.step(EMIT, piece)
