"""Recording that a model call has started, and how it ended."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import replace
from sqlalchemy import Connection, case, func, or_

from transcript.calls.requests import Described, Text
from transcript.db import schema
from transcript.db.query import Row
from transcript.db.steps import Conditions, Effect, Insert, Step, Update, Values, lookup
from transcript.ids import seq_of
from transcript.log import commit, entries, heads, queue
from transcript.log.entries import KIND
from transcript.messages.eraser import MARKER
from transcript.models import SessionTarget

_c = schema.calls.c


class Start(Struct):
    session_key: str
    advancement_key: str
    token: int
    nonce: int
    read: SessionTarget
    read_seq: int | None
    read_nonce: int | None
    session_id: str | None
    if_current: bool
    engine: str
    model: str | None
    tokens: int
    budget: int
    started_at: int
    repairs: str | None
    base: int | None  # the number of the call that `request` builds on
    base_nonce: int | None
    request: str
    texts: list[Text]
    whole: Callable[[], Described]  # the request, built on nothing


class Started(NamedTuple):
    number: int
    built_on_base: bool


class StartCall(Step[Start, Started | None]):
    """It is written before the request is sent, so it outlives a killed process. It is not synced.

    It gives None, and writes nothing, if the turn was steered or stopped or, with `if_current`, if
    readers would now see another history.
    """

    request, item, synced = Start, Text, False

    def items(self, request: Start) -> Sequence[Text]:
        return request.texts

    def guard(self, head: Any, asked: Any) -> Conditions:
        base = lookup(_c.nonce, {"conversation_id": head.id, "number": asked.base})
        return [
            commit.is_held(head, asked),
            queue.is_empty(head, queue.WAITS),
            head.head_seq == func.coalesce(asked.read_seq, head.head_seq),
            head.head_nonce == func.coalesce(asked.read_nonce, head.head_nonce),
            or_(asked.base.is_(None), base == asked.base_nonce),
        ]

    def reads(self, head: Any, asked: Any) -> Values:
        last = lookup(_c.number, {"conversation_id": head.id}, last=True)
        return {"number": func.coalesce(last, 0) + 1}

    def effects(self, head: Any, asked: Any, item: Any) -> Sequence[Effect]:
        names = ("nonce", "advancement_key", "engine", "model", "tokens", "budget", "started_at")
        call = {name: getattr(asked, name) for name in (*names, "repairs", "request")}
        call["session_id"] = func.coalesce(asked.session_id, head.session_id)
        ours = {"conversation_id": head.id}
        return [
            Insert(schema.calls, ours | {"number": head.number} | call),
            Insert(schema.texts, ours | {"digest": item.digest, "body": item.body}, on_conflict=()),
        ]

    def missed(self, connection: Connection, request: Start) -> Started | None:
        call, read = request, request.read
        head, draft = commit.held(connection, call)
        if draft.stopped or queue.waiting(connection, head):
            return None
        if read.head not in (None, head.target.head):
            heads.check_read(connection, head, read)
            heads.check_not_erased(connection, head, read)
            since = entries.walk(connection, head.id, after=seq_of(read.head) or 0, kinds="all")
            if call.if_current and any(row[KIND] != "note" for row in since):
                return None
        call = replace(call, read_seq=None, read_nonce=None)
        if (found := self.apply(connection, call)) is None:  # its base was lost, or erased from
            body, texts = call.whole()
            call = replace(call, base=None, request=body, texts=texts)
            found = self.apply(connection, call)
        assert found is not None
        return self.outcome(call, found)

    def outcome(self, request: Start, found: Row) -> Started:
        return Started(found[-1], request.base is not None)


class Ending(NamedTuple):
    session_key: str
    number: int
    nonce: int
    ended_at: int
    model: str | None
    input_tokens: int | None
    output_tokens: int | None
    cache_read_tokens: int | None
    cache_write_tokens: int | None
    cache_write_1h_tokens: int | None
    error: str | None
    origin: str | None


def ending(head: Any, how: Any) -> Update:
    """An erasure negates the nonce of a call under way, whose error might quote what it sent."""
    values = {name: getattr(how, name) for name in Ending._fields[3:]}
    values["error"] = case((how.error.is_not(None) & (_c.nonce < 0), MARKER), else_=how.error)
    key = {"conversation_id": head.id, "number": how.number}
    return Update(schema.calls, key, values, [func.abs(_c.nonce) == how.nonce])


class EndCall(Step[Ending, Row | None]):
    request, tidies = Ending, True

    def effects(self, head: Any, asked: Any, item: Any) -> Sequence[Effect]:
        return [ending(head, asked)]

    def missed(self, connection: Connection, request: Ending) -> Row | None:
        return heads.under_lock(connection, self, request)


START_CALL, END_CALL = StartCall(), EndCall()
