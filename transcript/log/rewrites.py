"""Replacing messages in place. Ids and positions stay, and so does every old revision."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from sqlalchemy import BigInteger, Connection, bindparam, insert, select, update

from transcript import validation
from transcript.db import schema
from transcript.db.query import Query, Row
from transcript.errors import InvalidInput, KeyConflict, NotFound, RewriteRefused, StaleRewrite
from transcript.ids import now
from transcript.log import entries, events, heads, sources
from transcript.log.append import append_event
from transcript.log.entries import BODY, KIND, PINNED, REVISION, ROLE, SEQ, SIZE
from transcript.log.heads import Head
from transcript.messages import dialect_of, links_of
from transcript.messages.codec import decode, plain
from transcript.models import (
    Json,
    Message,
    Replacement,
    Revision,
    RewriteResult,
    SessionTarget,
    to_datetime,
)

_revisions = schema.revisions
_one = update(schema.entries).where(entries.OURS, schema.entries.c.seq == bindparam("place"))
_REPLACE = Query(_one.values({name: bindparam(name) for name in ("revision", "size", "body")}))
_PIN = Query(_one.values(pinned=bindparam("pinned")))
_KEEP = Query(insert(_revisions))
_old = select(*_revisions.c["revision", "body", "replaced_at"]).where(
    _revisions.c.conversation_id == bindparam("conversation"), _revisions.c.seq == bindparam("seq")
)
_OLD = Query(_old.order_by(_revisions.c.revision))
_ONE_OLD = Query(_old.where(_revisions.c.revision == bindparam("wanted", type_=BigInteger)))


class Planned(NamedTuple):
    entry_id: str
    expected_revision: int | None
    body: str
    size: int


def changes(replacements: Iterable[Replacement]) -> list[Planned]:
    if not isinstance(replacements, Iterable):
        raise InvalidInput("Pass a list of Replacement, even for one.")
    planned: dict[str, Planned] = {}
    total = 0
    for index, each in enumerate(replacements):
        name = f"replacements[{index}]"
        if not isinstance(each, Replacement) or not isinstance(each.entry_id, str):
            raise InvalidInput(f"{name} is not a Replacement(entry_id=..., message=...).")
        if each.entry_id in planned:
            raise RewriteRefused(each.entry_id, "it is replaced twice; name each entry once")
        if each.expected_revision is not None:
            validation.number(each.expected_revision, f"{name}.expected_revision", 0)
        body, size = validation.body(plain(each.message, f"{name}.message"), f"{name}.message")
        planned[each.entry_id] = Planned(each.entry_id, each.expected_revision, body, size)
        total += size
        validation.check_turn_size(len(planned), total)
    return list(planned.values())


def rewrite(
    connection: Connection, target: SessionTarget, planned: list[Planned], key: str | None = None
) -> RewriteResult:
    """Under a key, one that changes nothing leaves a note, or its retry might change something."""
    head = heads.enter(connection, target)
    first = entries.keyed(connection, head.id, "rewrite", key)
    if key and (first or entries.keyed(connection, head.id, "note", key)):
        for change in planned:
            held = history(connection, head.session_key, change.entry_id)
            if decode(change.body) not in [each.message for each in held]:
                raise KeyConflict(head.session_key, key)
        if first is None:
            return _apply(connection, head, [])
        what = events.of_row(first)
        return RewriteResult(True, len(what["seqs"]), what["bytes_freed"])
    heads.check_not_erased(connection, head, target)
    result = rewrite_locked(connection, head, planned, key)
    if key and not result.changed:
        append_event(connection, head, "note", {"asked": "rewrite"}, key=key)
    return result


def rewrite_locked(
    connection: Connection, head: Head, planned: list[Planned], key: str | None = None
) -> RewriteResult:
    pairs = [(_message(connection, head, change.entry_id), change) for change in planned]
    for row, change in pairs:
        if change.body != row[BODY]:
            _check_revision(row, change)
            if reason := _objection(decode(row[BODY]), decode(change.body)):
                raise RewriteRefused(change.entry_id, reason)
    return _apply(connection, head, pairs, key)


def restore(
    connection: Connection,
    target: SessionTarget,
    entry_id: str,
    wanted: int,
    expected: int | None,
    redacted: Callable[[Planned], Planned],
) -> RewriteResult:
    """Bring an old revision back as the newest. It was checked when it was first written."""
    head = heads.enter(connection, target)
    row = _message(connection, head, entry_id)
    old = _ONE_OLD.first(connection, conversation=head.id, seq=row[SEQ], wanted=wanted)
    if old is None and wanted != row[REVISION]:
        raise NotFound(f"Entry {entry_id} has revisions 1 to {row[REVISION]}, and no {wanted}.")
    body: str = old[1] if old else row[BODY]
    change = redacted(Planned(entry_id, expected, body, len(body.encode())))
    if change.body != row[BODY]:
        _check_revision(row, change)
    return _apply(connection, head, [(row, change)])


def history(connection: Connection, session_key: str, entry_id: str) -> list[Revision]:
    head = heads.get(connection, session_key)
    row = entries.get(connection, head.id, entry_id)
    old = _OLD.rows(connection, conversation=head.id, seq=row[SEQ])
    return [
        *(Revision(number, decode(body), to_datetime(at)) for number, body, at in old),
        Revision(row[REVISION], decode(row[BODY]), None),
    ]


def pin(connection: Connection, target: SessionTarget, entry_id: str, pinned: bool) -> None:
    head = heads.enter(connection, target)
    row = _message(connection, head, entry_id)
    if bool(row[PINNED]) != pinned:
        _PIN.run(connection, conversation=head.id, place=row[SEQ], pinned=pinned)
        append_event(connection, head, "rewrite", {"seq": row[SEQ], "pinned": pinned})


def _objection(old: Message, new: Message) -> str | None:
    """Why a provider, or the rest of the conversation, could not take `new` in place of `old`."""
    before, after = links_of(old), links_of(new)
    if (before.role, old.get("role")) != (after.role, new.get("role")):
        return f"its role would change from {old.get('role', before.role)!r}; keep the role"
    if before != after:
        return "it would break a pair of tool call and result; keep their ids, in order"
    originals = iter(dialect_of(old).signed(old))
    if not all(block in originals for block in dialect_of(new).signed(new)):
        return "it edits a signed block; keep such blocks whole and in order, or leave them out"
    return None


def _message(connection: Connection, head: Head, entry_id: str) -> Row:
    row = entries.find(connection, head.id, entry_id)
    if row is None:
        raise RewriteRefused(
            entry_id, f"it is unknown in {head.session_key!r}; use an id read there"
        )
    if row[ROLE] is None:
        raise RewriteRefused(entry_id, f"it is a {row[KIND]}, and only messages can be replaced")
    return row


def _check_revision(row: Row, change: Planned) -> None:
    if change.expected_revision is not None and change.expected_revision != row[REVISION]:
        raise StaleRewrite(change.entry_id, change.expected_revision, row[REVISION])


def _apply(
    connection: Connection, head: Head, pairs: list[tuple[Row, Planned]], key: str | None = None
) -> RewriteResult:
    # An entry that holds its replacement already is left alone, so a retry does no harm.
    pairs = [(row, change) for row, change in pairs if change.body != row[BODY]]
    if not pairs:
        return RewriteResult(False, 0, 0, "no replacement differs from what is stored")
    at = now()
    _KEEP.many(connection, [(head.id, row[SEQ], row[REVISION], at, row[BODY]) for row, _ in pairs])
    _REPLACE.many(
        connection,
        [(row[REVISION] + 1, new.size, new.body, head.id, row[SEQ]) for row, new in pairs],
    )
    freed = sum(max(0, row[SIZE] - change.size) for row, change in pairs)
    changed = sorted(row[SEQ] for row, _ in pairs)
    what: Json = {"from_seq": changed[0], "seqs": changed, "bytes_freed": freed}
    append_event(connection, head, "rewrite", what, key=key)
    sources.invalidate(connection, head, what)
    return RewriteResult(True, len(pairs), freed)
