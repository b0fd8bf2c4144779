"""Reading one session of OpenClaw's own transcript, through the plugin."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from pydantic import Field

from engines.adapters.openclaw.wire import GatewayError, checked
from engines.contract import WireModel
from transcript import Json, Message

Ask = Callable[[str, Json], Awaitable[Any]]

_PAUSES = (0.05, 0.1, 0.25, 0.5, 1, 2, 4)  # seconds, while OpenClaw rebuilds its index


class NoTranscript(GatewayError):
    """OpenClaw has stored nothing of this session."""


class Diverged(GatewayError):
    """What was read before is no longer the beginning of the session."""


class _Entry(WireModel):
    entry_id: str
    parent_id: str | None
    seq: int = Field(gt=0, lt=2**53)
    message: Message


class _Event(WireModel):
    type: str
    id: str | None
    parent_id: str | None


class _Page(WireModel):
    kind: Literal["page", "reset", "missing", "unavailable"]
    cursor: str | None = None
    has_more: bool = False
    reason: str = ""
    entries: tuple[_Entry, ...] = ()
    events: tuple[_Event, ...] = ()


class Said(NamedTuple):
    id: str
    parent_id: str | None
    position: int  # among the messages of the active branch, from 0
    message: Message
    cursor: str | None  # reads on from this message if it is `exact`, or else from a little before
    exact: bool


@dataclass(slots=True)
class Resets:
    """Where `/new` was said. Only OpenClaw's raw events show that, and they are scanned once."""

    cursor: str | None = None
    fresh: set[str] = field(default_factory=set)  # events with a reset since the last message
    last_id: str | None = None


@dataclass(frozen=True, slots=True)
class Source:
    """A `fenced` one ends before the turn under way, if the gateway's call has that fence."""

    ask: Ask
    session_id: str
    fenced: bool = False

    async def messages(self, cursor: str | None = None) -> AsyncIterator[Said]:
        seen: set[str] = set()
        while True:
            page = await self._page("messages", cursor)
            if page.kind == "reset":
                raise Diverged(f"The session changed while it was read: {page.reason}.")
            expected = len(seen) + len(page.entries)
            seen.update(entry.entry_id for entry in page.entries)
            if len(seen) < expected:  # ids say where turns begin, so one would be stored in two
                raise GatewayError("OpenClaw gave two messages the same id. Check its transcript.")
            for entry in page.entries:
                exact = entry is page.entries[-1]
                cursor = page.cursor if exact else cursor
                position = entry.seq - 1
                yield Said(entry.entry_id, entry.parent_id, position, entry.message, cursor, exact)
            cursor = page.cursor
            if not page.has_more:
                return

    async def scan(self, resets: Resets) -> None:
        while True:
            page = await self._page("events", resets.cursor)
            resets.cursor = page.cursor
            if page.kind == "reset":
                resets.fresh, resets.last_id = set(), None
                continue
            for event in page.events:
                resets.last_id = event.id
                inherits = event.type not in ("message", "leaf") and event.parent_id in resets.fresh
                if event.id and (event.type == "reset" or inherits):
                    resets.fresh.add(event.id)
            if not page.has_more:
                return

    async def _page(self, what: str, cursor: str | None) -> _Page:
        fenced = self.fenced and what == "messages"
        params = {"sessionId": self.session_id, "cursor": cursor, "fenced": fenced}
        for pause in _PAUSES:
            page = checked(_Page, await self.ask(what, params), f"A page of {what}")
            if page.kind == "missing":
                raise NoTranscript(f"OpenClaw has no transcript of session {self.session_id}.")
            if page.has_more and page.cursor in (None, cursor):
                raise GatewayError(f"OpenClaw's {what} do not go on from their cursor.")
            if page.kind != "unavailable":
                return page
            await asyncio.sleep(pause)
        raise GatewayError("OpenClaw is rebuilding this session's index. Try again later.")
