"""Replacing a text in one conversation, a batch at a time.

Each batch appends its entry, drops the derived data and ends every lease, so a kill between two
leaves nothing inconsistent, and nothing read before one can be stored. The last batch also replaces
the summaries, and its entry is `complete`. Any later erasure finishes one that lacks that.
"""

from typing import NamedTuple

from sqlalchemy import Connection, Table, delete, func, insert, select, tuple_, update

from transcript.calls import requests
from transcript.db import schema
from transcript.db.paging import Paged
from transcript.drafts import steps
from transcript.ids import now, seq_of
from transcript.log import entries, heads, provisional
from transcript.log.append import append_event
from transcript.log.entries import KIND, REVISION
from transcript.log.heads import Head
from transcript.log.scopes import Member
from transcript.maintenance import derived, summaries
from transcript.maintenance.editor import Editor
from transcript.maintenance.erasable_columns import (
    COLUMNS,
    LOGGED,
    Cell,
    Key,
)
from transcript.messages.codec import decode, encode
from transcript.messages.eraser import Eraser
from transcript.models import Json

_PAGE = 500  # rows


class Summaries(NamedTuple):
    """New texts by `seq`, and the head of the log that they were made from."""

    texts: dict[int, str]
    read_at: int


def erase(
    connection: Connection,
    member: Member,
    editor: Editor,
    cells: list[Cell],
    last: Summaries | None,
) -> bool:
    """One batch. Returns whether it ended a running turn."""
    head = heads.find(connection, member.session_key, locked=True)
    if head is None or head.id != member.id:
        return False
    seqs: set[int] = set()
    digests: dict[str, str] = {}
    for number, key in cells:
        column = COLUMNS[number]
        table, where = column.table, column.at(head.id, key)
        row = entries.at(connection, head.id, *key) if table is schema.entries else None
        value = column.get(connection, head.id, key)
        erased = value and editor.erased(Cell(number, key), row[KIND] if row else None, value)
        if erased is None or erased == value:
            continue
        if table is schema.texts:  # its digest would confirm a guess
            connection.execute(delete(table).where(*where))
            digests[key[0]] = requests.keep_text(connection, head, erased)
            continue
        changes: Json = {column.name: erased}
        if "size" in table.c:
            changes["size"] = len(erased.encode())
        if row and row[KIND] == "message":  # so that a rewrite planned before is stale
            kept = (head.id, key[0], row[REVISION], now(), erased)
            connection.execute(insert(schema.revisions).values(kept))
            changes["revision"] = row[REVISION] + 1
        if table in LOGGED:
            seqs.add(key[0])
        _mark_erased(connection, head, table, key)
        connection.execute(update(table).where(*where).values(changes))
    _mend_calls(connection, head, digests)
    derived.drop(connection, head)
    interrupted = steps.revoke(connection, head)
    complete = last is not None and _replace_summaries(connection, head, editor.eraser, seqs, last)
    what: Json = {"from_seq": min(seqs, default=head.head_seq + 1), "seqs": sorted(seqs)}
    append_event(connection, head, "erasure", what | ({"complete": True} if complete else {}))
    return interrupted


def _replace_summaries(
    connection: Connection, head: Head, eraser: Eraser, seqs: set[int], new: Summaries
) -> bool:
    """Adds them to `seqs`. One that came too late to get a text is blanked, for the next pass."""
    overtaken = entries.exist(connection, head.id, new.read_at, entries.END, "erasure")
    texts, complete = {} if overtaken else new.texts, True
    for each in summaries.trace(connection, head.id, seqs).outdated:
        summaries.replace(connection, head.id, each, texts.get(each.seq), eraser)
        seqs.add(each.seq)
        complete &= each.seq in texts or each.retracted
        if each.seq == seq_of(head.session_id):
            provisional.restate(connection, head)
    return complete


def _mark_erased(connection: Connection, head: Head, table: Table, key: Key) -> None:
    """Record it with the turn or the draft, whose retry will carry the text as it was."""
    if table is schema.draft_messages:
        marking = update(schema.drafts).where(schema.drafts.c.conversation_id == head.id)
    elif table is schema.queue:
        q = schema.queue.c
        marking = update(table).where(q.conversation_id == head.id, q.advancement_key == key[0])
    elif table in LOGGED:
        e, t = schema.entries.c, schema.turns.c
        ours = e.conversation_id == head.id, e.seq == key[0], e.kind == "message"
        its = t.advancement_key == select(e.advancement_key).where(*ours).scalar_subquery()
        marking = update(schema.turns).where(t.conversation_id == head.id, its)
    else:
        return
    connection.execute(marking.values(erased=True))


def erase_shared(connection: Connection, eraser: Eraser, dry_run: bool) -> int:
    """Erase from what belongs to no conversation: notices, and the record of prunings."""
    changed = 0
    for value in (schema.notices.c.body, schema.removals.c.session_key):
        keys, is_json = list(value.table.primary_key), value.name == "body"
        for text, *key in Paged(select(value, *keys), _PAGE, *keys).rows(connection):
            erased = encode(eraser.value(decode(text)))[0] if is_json else eraser.text(text)
            changed += erased != text
            if erased != text and not dry_run:
                one = update(value.table).where(tuple_(*keys) == tuple(key))
                connection.execute(one.values({value.name: erased}))
    return changed


def _mend_calls(connection: Connection, head: Head, digests: dict[str, str]) -> None:
    c = schema.calls.c
    ours = update(schema.calls).where(c.conversation_id == head.id)
    # A call under way may end in an error that quotes its request. See `calls.steps.ending`.
    connection.execute(ours.where(c.ended_at.is_(None)).values(nonce=-func.abs(c.nonce)))
    requests.rename(connection, head, digests)
