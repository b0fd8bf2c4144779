"""Bringing the rows of an earlier format up to date, for a migration and an import alike."""

import json
from contextlib import suppress
from typing import Any

from sqlalchemy import Connection, text

from transcript.db.encryption import keys_of
from transcript.messages.codec import ENCRYPTED

_MARKER = "[erased]"
_MAY_BE_MARKED = f"(body LIKE '%{_MARKER}%' OR body LIKE '{ENCRYPTED}%')"
_ERASURES = (
    "SELECT conversation_id, seq, created_at, body FROM transcript_entries"
    " WHERE kind <> 'message' AND kind = 'erasure' AND {ours}"
)
_MARK_TURN = """
UPDATE transcript_turns SET erased = true WHERE conversation_id = :id AND advancement_key =
    (SELECT advancement_key FROM transcript_entries
     WHERE conversation_id = :id AND seq = :seq AND kind = 'message')
"""
# A turn that began before an erasure, and is the first to follow it, was a draft then.
_DRAFTED = """
SELECT e.seq, e.body FROM transcript_entries first, transcript_turns t, transcript_entries e
WHERE first.conversation_id = :id AND first.created_at <= :at AND first.seq =
    (SELECT min(seq) FROM transcript_entries
     WHERE conversation_id = :id AND seq > :seq AND kind = 'message')
  AND t.conversation_id = :id AND t.advancement_key = first.advancement_key
  AND e.conversation_id = :id AND e.seq BETWEEN t.first_seq AND t.last_seq
"""
_IN_DRAFT = """
SELECT position, body FROM transcript_draft_messages
WHERE conversation_id = :id AND created_at <= :at
"""
_MARK_DRAFT = "UPDATE transcript_drafts SET erased = true WHERE conversation_id = :id"
# A fork may end before its parent's erasure. Each message that was erased from has a revision.
_IN_FORKS = f"""
SELECT conversation_id, seq, body FROM transcript_revisions WHERE {{ours}} AND {_MAY_BE_MARKED}
    AND seq <= (SELECT forked_at_seq FROM transcript_conversations WHERE id = conversation_id)
"""
_ENDED_DRAFTS = """
SELECT conversation_id FROM transcript_drafts d WHERE {ours} AND EXISTS
    (SELECT 1 FROM transcript_turns t
     WHERE t.conversation_id = d.conversation_id AND t.advancement_key = d.advancement_key)
"""


def upgrade_from_1(connection: Connection, conversation: int | None = None) -> None:
    """Format 1 did not say which turns were erased from, and a draft could outlive its commit."""
    ours = "true" if conversation is None else f"conversation_id = {conversation:d}"

    decrypt = keys_of(connection).decrypt

    def rows(query: str, **values: int) -> list[Any]:
        return [*connection.execute(text(query.format(ours=ours)), values)]

    def marked(query: str, **values: int) -> list[Any]:
        return [row[:-1] for row in rows(query, **values) if _MARKER in decrypt(row[-1])]

    places = marked(_IN_FORKS)
    for number, seq, at, body in rows(_ERASURES):
        with suppress(ValueError, LookupError, TypeError):  # `verify` reports damage
            places += [(number, int(each)) for each in json.loads(decrypt(body))["seqs"]]
        places += [(number, each) for (each,) in marked(_DRAFTED, id=number, seq=seq, at=at)]
        if marked(_IN_DRAFT, id=number, at=at):
            connection.execute(text(_MARK_DRAFT), {"id": number})
    for number, seq in places:
        connection.execute(text(_MARK_TURN), {"id": number, "seq": seq})
    for (number,) in rows(_ENDED_DRAFTS):
        for table in ("transcript_drafts", "transcript_draft_messages"):
            connection.execute(text(f"DELETE FROM {table} WHERE conversation_id = {number:d}"))
