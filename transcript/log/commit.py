"""Committing a turn once: its key, its entries and the end of its draft are one step."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import replace
from sqlalchemy import Connection, func

from transcript import validation
from transcript.db import schema
from transcript.db.expressions import Hex
from transcript.db.query import Row
from transcript.db.signals import signal
from transcript.db.steps import Conditions, Delete, Effect, Insert, Values, lookup, matching
from transcript.errors import KeyConflict, LeaseLost, Overtaken
from transcript.ids import entry_id, new_nonce
from transcript.log import entries, heads, partials, queue, retractions, turns
from transcript.log.append import Append, stored_as
from transcript.log.heads import Head
from transcript.log.turns import DraftRow
from transcript.messages import dialect_for
from transcript.messages.codec import decode
from transcript.models import CommitResult, Entry, SessionTarget, StoredEntry, StoredMessage
from transcript.validation import Place


class NewTurn(Struct):
    """A turn on its way to the log, and the conditions under which it may enter."""

    session_key: str
    advancement_key: str
    records: list[StoredMessage]
    nonce: int
    metadata: str | None = None
    session_id: str | None = None
    after_key: str | None = None
    replaces: str | None = None
    aborted: bool = False
    erased: bool = False  # text was erased from its draft
    token: int | None = None  # of the attempt whose draft this is

    @property
    def length(self) -> int:
        return len(self.records)

    @property
    def at(self) -> int:
        return self.records[-1].created_at

    @property
    def weight(self) -> int:
        return weight(self.records) + len(self.metadata or "")


class Commit(Append[NewTurn, Row | CommitResult]):
    """A turn that had no draft."""

    request, appends = NewTurn, True

    def is_usual(self, request: NewTurn) -> bool:
        return request.replaces is None

    def guard(self, head: Any, asked: Any) -> Conditions:
        unqueued = queue.lacks(head, asked.advancement_key)
        return [*is_new(head, asked), draft_token(head, asked).is_(None), unqueued]

    def moves(self, head: Any, asked: Any) -> Values:
        counts = {"messages": head.messages + asked.length, "turns": head.turns + 1}
        return {**super().moves(head, asked), **counts, "last_key": asked.advancement_key}

    def effects(self, head: Any, asked: Any, item: Any) -> Sequence[Effect]:
        return self.turn(head, asked, item, aborted=False, erased=False)

    def turn(self, head: Any, asked: Any, item: Any, *, aborted: Any, erased: Any) -> list[Effect]:
        key = {"conversation_id": head.id, "advancement_key": asked.advancement_key}
        span = {"first_seq": head.head_seq + 1, "last_seq": head.head_seq + asked.length}
        return [
            Insert(schema.turns, key | span | {"metadata": asked.metadata, "erased": erased}),
            self.entries(head, asked, item, "message", aborted),
        ]

    def creates(self, asked: Any) -> tuple[Conditions, Values] | None:
        return first_turn(asked)

    def missed(self, connection: Connection, request: NewTurn) -> CommitResult:
        turn, key = request, request.advancement_key
        if turn.token is None:
            at = turn.records[0].created_at
            head = heads.lock(connection, turn.session_key, turn.session_id, create_at=at)
        elif (found := heads.find(connection, turn.session_key, locked=True)) is not None:
            head = found
        else:
            raise lease_lost(turn)
        if result := turns.known(connection, head, key, turn.records):
            return result
        draft = turns.draft(connection, head)
        stopped = bool(draft and draft.stopped and draft.advancement_key == key)
        heads.check_session(connection, head, turn.session_id)
        turns.check_after(connection, head, None if stopped else turn.after_key)
        if queue.steering(connection, head, key):
            raise KeyConflict(head.session_key, key)
        token = draft.token if draft and draft.advancement_key == key else None
        if turn.token not in (None, token):
            raise lease_lost(turn)
        if draft and token != turn.token:
            drafted = [record.body for record in turns.draft_records(connection, head)]
            turns.check_opening(head, key, turn.records, drafted, draft.erased)
        return store(connection, head, replace(turn, token=token, aborted=stopped))


class CommitDraft(Commit):
    """A turn whose draft has this token. The draft goes with it."""

    def guard(self, head: Any, asked: Any) -> Conditions:
        return [*is_new(head, asked), is_held(head, asked), queue.is_empty(head)]

    def effects(self, head: Any, asked: Any, item: Any) -> Sequence[Effect]:
        turn = self.turn(head, asked, item, aborted=asked.aborted, erased=asked.erased)
        ours = {"conversation_id": head.id}
        return [*turn, Delete(schema.drafts, ours), Delete(schema.draft_messages, ours)]

    def creates(self, asked: Any) -> None:
        return None


COMMIT, COMMIT_DRAFT = Commit(), CommitDraft()


def is_new(head: Any, asked: Any) -> Conditions:
    """The key is unknown, and the conversation is just as the turn assumes."""
    key = {"conversation_id": head.id, "advancement_key": asked.advancement_key}
    return [
        head.session_id == func.coalesce(asked.session_id, head.session_id),
        head.last_key == func.coalesce(asked.after_key, head.last_key),
        lookup(schema.turns.c.first_seq, key).is_(None),
    ]


def draft_token(head: Any, asked: Any, *where: Any) -> Any:
    key = {"conversation_id": head.id, "advancement_key": asked.advancement_key}
    return lookup(schema.drafts.c.token, key, *where)


def is_held(head: Any, asked: Any) -> Any:
    """The draft has this attempt's token, and nobody has stopped it."""
    return draft_token(head, asked, ~schema.drafts.c.stopped) == asked.token


def first_turn(asked: Any) -> tuple[Conditions, Values]:
    assumes_nothing = [asked.session_id.is_(None), func.coalesce(asked.after_key, "") == ""]
    first_session = "0-" + Hex(asked.nonce)
    return assumes_nothing, heads.blank(asked.session_key, asked.nonce, first_session, asked.at)


def store(connection: Connection, head: Head, turn: NewTurn) -> CommitResult:
    """Append to a locked conversation a turn whose conditions have been checked."""
    if turn.replaces is not None:
        first = turns.require(connection, head, turn.replaces).first_seq
        retractions.retract_from(connection, head, first)
    if turn.token is None:
        return receipt(turn, COMMIT.force(connection, turn))
    steering, erased = queue.settle(connection, head, turn.records)
    turn = replace(turn, records=turn.records + steering, erased=turn.erased or erased)
    partials.clear(connection, head)
    signal(connection, head.session_key)
    return receipt(turn, COMMIT_DRAFT.force(connection, turn))


def abort(connection: Connection, head: Head, draft: DraftRow) -> CommitResult:
    """Commit a draft as it stands, whatever it assumed. Text that was cut short by this is kept."""
    turn = replace(as_turn(connection, head, draft), aborted=True)
    text = partials.text_of(partials.pieces(connection, head.id))
    if text.strip() and (draft.running or draft.stopped):
        dialect = dialect_for([decode(record.body) for record in turn.records[-32:]])
        turn.records += validation.records([dialect.assistant_message(text)])
    result = store(connection, head, turn)
    if draft.unrun:
        key = {"conversation_id": head.id, "advancement_key": turn.advancement_key}
        ours = matching(schema.turns, key)
        connection.execute(schema.turns.update().where(*ours).values(unrun=True))
    return result


def abort_any(connection: Connection, head: Head) -> Head:
    """Returns the head as it is afterwards."""
    if (draft := turns.draft(connection, head)) is None:
        return head
    abort(connection, head, draft)
    return heads.get(connection, head.session_key)


def as_turn(connection: Connection, head: Head, draft: DraftRow) -> NewTurn:
    return NewTurn(
        head.session_key,
        draft.advancement_key,
        turns.draft_records(connection, head),
        new_nonce(),
        draft.metadata,
        head.session_id,
        draft.after_key,
        draft.replaces,
        erased=bool(draft.erased),
        token=draft.token,
    )


def new_turn(
    conversation: Place,
    messages: Iterable[Any],
    advancement_key: str,
    after_key: str | None,
    replaces: str | None,
    metadata: object,
    pinned: Collection[int],
) -> NewTurn:
    target = validation.target(conversation)
    return NewTurn(
        target.session_key,
        validation.key(advancement_key),
        validation.records(messages, pinned),
        new_nonce(),
        validation.metadata(metadata),
        target.session_id,
        validation.after_key(after_key),
        validation.optional_key(replaces, "replaces"),
    )


def receipt(turn: NewTurn, before: Row | CommitResult) -> CommitResult:
    if isinstance(before, CommitResult):
        return before
    head = entry_id(before[1] + len(turn.records), turn.nonce)
    target = SessionTarget(turn.session_key, before[3], head)
    return CommitResult.committed(target, lambda: entries.to_entries(rows_of(turn, before)))


def rows_of(turn: NewTurn, before: Row) -> list[StoredEntry]:
    key = turn.advancement_key
    return stored_as(before[0], before[1], turn.nonce, "message", key, turn.records, turn.aborted)


def lease_lost(turn: Any, stored: Sequence[Entry] = ()) -> LeaseLost:
    """`stored` is what the log has under the turn's key."""
    if stored and stored[0].aborted:
        return Overtaken(turn.session_key, turn.advancement_key, [e.message for e in stored])
    return LeaseLost(turn.session_key, f"turn {turn.advancement_key!r}")


def held(connection: Connection, hold: Any, locked: bool = True) -> tuple[Head, DraftRow]:
    head = heads.find(connection, hold.session_key, locked=locked)
    draft = turns.draft(connection, head)
    if head is None or draft is None or draft.token != hold.token:
        stored = turns.find(connection, hold.session_key, hold.advancement_key)
        raise lease_lost(hold, stored.entries if stored else ())
    return head, draft


def size_of(records: Sequence[StoredMessage]) -> int:
    return sum([record.size for record in records])


def weight(records: Sequence[StoredMessage]) -> int:
    """About the bytes of memory that they take."""
    return size_of(records) + 200 * len(records)
