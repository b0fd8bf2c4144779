"""Hiding a message and all that follow it. The rows stay."""

from dataclasses import replace

from sqlalchemy import Connection, bindparam, func, select, true, update

from transcript.db import schema
from transcript.db.query import Query, Row
from transcript.errors import InvalidInput
from transcript.log import entries, heads, lineage, provisional, sources, tree
from transcript.log.append import append_event
from transcript.log.entries import END, KEY, KIND, RETRACTED, SEQ
from transcript.log.heads import Head
from transcript.models import Entry, Json, SessionTarget

_seq = schema.entries.c.seq
_retract = update(schema.entries).values(retracted=true()).where(entries.OURS)
_following = (_seq >= bindparam("start")) & entries.VISIBLE
_COUNT = Query(select(func.count()).where(entries.OURS, _following))
_RETRACT_MESSAGES = Query(_retract.where(_following))
_RETRACT_ONE = Query(_retract.where(_seq == bindparam("start")))


def retract(connection: Connection, target: SessionTarget, entry_id: str) -> int:
    head = heads.enter(connection, target)
    row = message(connection, head, entry_id)
    # A retry finds its entry retracted, and must spare the turns committed since.
    return 0 if row[RETRACTED] else retract_from(connection, head, row[SEQ])


def message(connection: Connection, head: Head, entry_id: str) -> Row:
    row = entries.get(connection, head.id, entry_id)
    if row[KIND] != "message":
        raise InvalidInput(f"Entry {entry_id} is a {row[KIND]}. Retract from a message.")
    return row


def pop(connection: Connection, target: SessionTarget) -> Entry | None:
    head = heads.find(connection, target.session_key, locked=True)
    if head is None:
        return None
    heads.check_session(connection, head, target.session_id)
    newest = entries.scan(connection, head.id, after=head.reset_seq, newest_first=True, limit=1)
    if not newest:
        return None
    retract_from(connection, head, newest[0][SEQ])
    return replace(entries.to_entries(newest)[0], retracted=True)


def retract_from(connection: Connection, head: Head, start: int, at: int | None = None) -> int:
    """Hide the messages from `start` on, and every summary of any of them. Returns how many.

    If that message is on a hidden branch, what stands in its place goes too.
    """
    start = tree.parting(connection, head, start)
    hidden: int = _COUNT.rows(connection, conversation=head.id, start=start)[0][0]
    if not hidden:
        return 0
    _RETRACT_MESSAGES.run(connection, conversation=head.id, start=start)
    retract_summaries(connection, head, start)
    record(connection, head, {"from_seq": start, "messages": hidden}, at)
    return hidden


def retract_one(connection: Connection, head: Head, seq: int) -> None:
    _RETRACT_ONE.run(connection, conversation=head.id, start=seq)


def retract_summaries(connection: Connection, head: Head, of: int, before: int = END) -> list[int]:
    later = entries.walk(connection, head.id, after=of, before=before, kinds="compaction")
    seqs = [row[SEQ] for row in later if lineage.first_kept(row) > of and not row[RETRACTED]]
    for seq in seqs:
        retract_one(connection, head, seq)
    return seqs


def record(connection: Connection, head: Head, what: Json, at: int | None = None) -> None:
    """Append the event of a retraction whose rows are flagged."""
    restate(connection, head)
    append_event(connection, head, "retraction", what, at=at)
    sources.invalidate(connection, head, what)


def restate(connection: Connection, head: Head) -> None:
    """Work out the live session and the last turn again, from the entries that are in force."""
    before, head.session_id = head.session_id, lineage.live_id(connection, head)
    if head.session_id != before:
        provisional.restate(connection, head)
    newest = entries.scan(connection, head.id, newest_first=True, limit=1)
    head.last_key = newest[0][KEY] if newest else ""
