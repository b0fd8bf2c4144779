"""The keys of turns, committed or in a draft, and what a retry of one is told."""

import json
from collections.abc import Iterable, Sequence
from itertools import takewhile
from typing import NamedTuple

from sqlalchemy import (
    ARRAY,
    BigInteger,
    Connection,
    Text,
    bindparam,
    func,
    literal_column,
    select,
    true,
)

from transcript.db import schema
from transcript.db.expressions import Among, array_of, is_ahead
from transcript.db.query import Query, Row
from transcript.errors import KeyConflict, NotFound, TurnConflict
from transcript.log import entries, heads, queue, tree
from transcript.log.heads import Head
from transcript.messages import role_of, text_of
from transcript.messages.codec import decode
from transcript.models import CommitResult, Message, StoredMessage, Turn


class Span(NamedTuple):
    first_seq: int
    last_seq: int
    metadata: str | None
    erased: bool


class DraftRow(NamedTuple):
    advancement_key: str
    token: int
    length: int
    after_key: str | None
    replaces: str | None
    metadata: str | None
    erased: bool
    unrun: bool
    closed: bool
    stopped: bool
    running: bool


_t, _d, _m = schema.turns.c, schema.drafts.c, schema.draft_messages.c
_CONVERSATION = bindparam("conversation", type_=BigInteger)
RUNNING = is_ahead(_d.lease_until, _d.duration)

_spans = select(*_t[Span._fields]).where(_t.conversation_id == _CONVERSATION)
_SPAN = Query(_spans.where(_t.advancement_key == bindparam("key")))
_found = _spans.add_columns(_t.unrun, _t.advancement_key)
_asked = func.unnest(bindparam("keys", type_=ARRAY(Text))).table_valued("key").render_derived()
# The limit keeps it a lookup for each key. Asked for all at once, PostgreSQL may read every turn.
_each = _found.where(_t.advancement_key == _asked.c.key).limit(literal_column("1")).lateral()
_SPANS = {
    "sqlite": Query(_found.where(Among(_t.advancement_key, bindparam("keys")))),
    "postgresql": Query(select(_each).select_from(_asked.join(_each, true()))),
}
_DRAFT = Query(
    select(*_d[DraftRow._fields[:-1]], RUNNING).where(_d.conversation_id == _CONVERSATION)
)
_DRAFT_RECORDS = Query(
    select(*_m[StoredMessage._fields])
    .where(_m.conversation_id == _CONVERSATION, _m.position >= bindparam("start"))
    .order_by(_m.position)
)


def span(connection: Connection, head: Head, key: str) -> Span | None:
    row = _SPAN.first(connection, conversation=head.id, key=key)
    return Span(*row) if row else None


def spans(connection: Connection, head: Head, keys: list[str]) -> dict[str, Span]:
    return {key: Span(*known) for *known, _, key in _of_keys(connection, head, keys)}


def _of_keys(connection: Connection, head: Head, keys: list[str]) -> list[Row]:
    query = _SPANS[connection.dialect.name]
    return query.rows(connection, conversation=head.id, keys=array_of(connection, keys))


def require(connection: Connection, head: Head, key: str) -> Span:
    known = span(connection, head, key)
    if known is None:
        raise NotFound(f"{head.session_key!r} has no turn {key!r}. Name one that was committed.")
    return known


def draft(connection: Connection, head: Head | None) -> DraftRow | None:
    row = _DRAFT.first(connection, conversation=head.id) if head else None
    return DraftRow(*row) if row else None


def draft_records(connection: Connection, head: Head, start: int = 0) -> list[StoredMessage]:
    rows = _DRAFT_RECORDS.rows(connection, conversation=head.id, start=start)
    return [StoredMessage(role, at, bool(pinned), *rest) for role, at, pinned, *rest in rows]


def rows_of(connection: Connection, head: Head, known: Span) -> list[Row]:
    after, before = known.first_seq - 1, known.last_seq + 1
    return entries.scan(connection, head.id, after=after, before=before, kinds="all")


def find(connection: Connection, session_key: str, key: str) -> Turn | None:
    head = heads.find(connection, session_key)
    known = span(connection, head, key) if head else None
    if head is None or known is None:
        return None
    stored = entries.to_entries(rows_of(connection, head, known))
    return Turn(key, stored, decode(known.metadata or "{}"))


def known(
    connection: Connection, head: Head, key: str, retried: Sequence[StoredMessage]
) -> CommitResult | None:
    """The turn in the log that has this key, or that took a steering message under it.

    A key that came with another message is refused, wherever that message is by now.
    """
    if found := span(connection, head, key):
        return duplicate(connection, head, key, retried, found)
    if (steering := queue.steering(connection, head, key)) is None:
        return None
    if steering.seq is None:
        check_opening(head, key, retried, [steering.body or ""], steering.erased)
        return None
    [entry] = entries.scan(
        connection, head.id, after=steering.seq - 1, before=steering.seq + 1, kinds="all"
    )
    found = require(connection, head, entry[entries.KEY])
    said = entries.bodies(connection, head.id, steering.seq, steering.seq, revision=1)
    check_opening(head, key, retried, said, found.erased)
    stored = entries.to_entries(rows_of(connection, head, found))
    return CommitResult("duplicate", False, stored, head.target)


def unrun(connection: Connection, session_key: str, keys: list[str]) -> set[str]:
    if (head := heads.find(connection, session_key)) is None:
        return set()
    return {key for *_, is_unrun, key in _of_keys(connection, head, keys) if is_unrun}


def duplicate(
    connection: Connection, head: Head, key: str, retried: Sequence[StoredMessage], known: Span
) -> CommitResult:
    stored = entries.bodies(connection, head.id, known.first_seq, known.last_seq, revision=1)
    differs = not same_messages(stored, [record.body for record in retried])
    if differs:
        check_opening(head, key, retried, stored, known.erased)
    current = entries.to_entries(rows_of(connection, head, known))
    return CommitResult("duplicate", differs, current, head.target)


def same_messages(these: Sequence[str], those: Sequence[str]) -> bool:
    """Equal as JSON, where the order of keys means nothing."""

    def canonical(body: str) -> str:
        return json.dumps(decode(body), sort_keys=True)

    return len(these) == len(those) and all(
        this == that or canonical(this) == canonical(that)
        for this, that in zip(these, those, strict=True)
    )


def check_opening(
    head: Head, key: str, retried: Sequence[StoredMessage], stored: Sequence[str], erased: bool
) -> None:
    """A retry opens with the same input. All of it counts, or a shared system prompt would pass."""

    def opening(bodies: Iterable[str]) -> list[tuple[str, str]]:
        messages = map(decode, bodies)
        if (first := next(messages, None)) is None:
            return []
        inputs = [first, *takewhile(_is_input, messages)] if _is_input(first) else [first]
        return [(role_of(message), text_of(message)) for message in inputs]

    if erased:
        return  # there is nothing left to compare with
    pairs = zip(opening(stored), opening(record.body for record in retried), strict=False)
    if any(this != that for this, that in pairs):
        raise KeyConflict(head.session_key, key)


def check_after(connection: Connection, head: Head, after_key: str | None) -> None:
    """No turn that is still in force may follow the one named, retracted or not."""
    if after_key is None or after_key == head.last_key:
        return
    seen = span(connection, head, after_key)
    if seen is None or tree.goes_past(connection, head, seen.first_seq, seen.last_seq):
        raise TurnConflict(head.session_key, after_key, head.last_key)


def _is_input(message: Message) -> bool:
    return role_of(message) in ("system", "user")
