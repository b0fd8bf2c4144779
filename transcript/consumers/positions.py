"""Named positions in a conversation, each moved by one lease holder at a time.

A holder's output and its new position are one transaction that checks its token, so the effect
of each turn lands once, however holders die or freeze.

A feed's row outlives its conversation until the deletion is heard: under the negated id, which no
purge reaches, and with its lease. It stands in for its session key meanwhile, so a holder that
was delivering comes before the deletion, and a new conversation of that key after it.
"""

from collections.abc import Sequence
from contextlib import suppress
from itertools import groupby
from typing import Any, NamedTuple

from sqlalchemy import (
    BigInteger,
    ColumnElement,
    Connection,
    bindparam,
    case,
    delete,
    false,
    func,
    literal,
    literal_column,
    not_,
    null,
    select,
    update,
)

from transcript import limits
from transcript.consumers import state
from transcript.db.expressions import Now, Upsert, is_ahead, is_past, under
from transcript.db.query import Query, Row
from transcript.db.schema import IS_FAILING, consumers, conversations
from transcript.db.steps import Conditions, Effect, Insert, Step, Update, Values, lookup
from transcript.errors import LeaseLost, StaleTarget
from transcript.log import entries, heads, rewrites, turns
from transcript.log.entries import KEY, KIND, RETRACTED, SEQ
from transcript.log.heads import Head
from transcript.log.rewrites import Planned
from transcript.messages.codec import decode
from transcript.models import Consumer, Json, RewriteResult, SessionTarget, Turn

FEED = "feed:"  # begins the name of each feed
DELETED = -1  # the position of a feed that has a deletion to hear
ATTEMPTS = 5  # failures in a row that park a consumer
BACKOFF = 1_000_000  # microseconds after the first failure; each further one quadruples it
_BATCH_ENTRIES = 512
_BATCH_BYTES = 4 * limits.MIB


class Hold(NamedTuple):
    session_key: str
    name: str
    token: int
    lease: int  # microseconds

    @property
    def owner(self) -> str:
        """Consumers whose names agree up to a slash share their state."""
        return self.name.partition("/")[0]


class Batch(NamedTuple):
    """The turns between two positions, as the log stood at `target`."""

    target: SessionTarget
    position: int
    through: int
    turns: Sequence[Turn] = ()
    reached: int = 0
    delivered: int = 0
    skipped: frozenset[int] = frozenset()

    def had(self, turn: Turn, furthest: int) -> bool:
        """Whether a consumer that has been so far was given this turn on the way."""
        return turn.entries[-1].seq <= furthest and turn.entries[0].seq not in self.skipped


class Claiming(NamedTuple):
    session_key: str
    name: str
    token: int
    lease: int
    eager: bool  # it does not wait out a backoff
    with_turns: bool


class Finishing(NamedTuple):
    session_key: str
    name: str
    token: int
    lease: int
    done: Batch
    changes: state.Changes
    own: int  # entries that the run appended itself


class _Row(NamedTuple):
    position: int = 0
    reached: int = 0
    delivered: int = 0
    skipped: str | None = None
    token: int = 0
    failures: int = 0
    parked: bool = False
    error: str | None = None
    running: bool = False
    waiting: bool = False


_c, _v = consumers.c, conversations.c
WAITING = func.coalesce(is_ahead(_c.due_at, _c.duration), false())
RUNNING = is_ahead(_c.lease_until, _c.duration)
IS_FEED = under(_c.name, FEED)
KEY_OF = func.coalesce(lookup(_v.session_key, {"id": _c.conversation_id}), _c.deleted_key)
HEAD_OF = func.coalesce(lookup(_v.head_seq, {"id": _c.conversation_id}), 0)
_COLUMNS = (*_c[_Row._fields[:-2]], RUNNING, WAITING)
_ours = (_c.conversation_id == bindparam("conversation")) & (_c.name == bindparam("consumer"))
_GET = Query(select(*_COLUMNS).where(_ours))
# Subscribing and forgetting add and remove these rows without their conversations' locks.
_LOCK = Query(select(*_COLUMNS).where(_ours).with_for_update())
_deleted = (
    select(_c.conversation_id)
    .where(_c.deleted_key == bindparam("key"), _c.name == bindparam("consumer"))
    .order_by(_c.conversation_id.desc())
    .limit(literal_column("1"))
)
_OLDEST_DELETED, _LOCK_DELETED = Query(_deleted), Query(_deleted.with_for_update())
_REMOVE = Query(delete(consumers).where(_ours))
_FRESH = {"position": 0, "reached": 0, "failures": 0, "parked": False}


def _leased(token: Any, lease: Any) -> dict[str, Any]:
    """While held it falls due when its lease ends, so that a worker finds it if the holder dies."""
    return {
        "token": token,
        "lease_until": Now() + lease,
        "due_at": Now() + lease,
        "duration": lease,
    }


def _freed(due_in: Any) -> dict[str, Any]:
    """Due in so many microseconds or, for NULL, never."""
    return {
        "token": 0,
        "lease_until": 0,
        "due_at": Now() + due_in,
        "duration": func.coalesce(due_in, 0),
    }


def _setting(*names: str, **values: Any) -> Query:
    given: dict[str, Any] = {name: bindparam(name) for name in names}
    return Query(update(consumers).values(given | values).where(_ours))


_lease = bindparam("lease", type_=BigInteger)
_HOLD = _setting(**_leased(bindparam("holder"), _lease))
_FREE = _setting(**_freed(_lease))
_new = {"conversation_id": bindparam("conversation"), "name": bindparam("consumer"), **_FRESH}
_CREATE = Query(Upsert(consumers).values(**_new, token=0, lease_until=0))
_MOVE = _setting("position", "reached", "delivered", "skipped", failures=0, error=None)
_FAIL = _setting("failures", "parked", "error")
_all = update(consumers).where(_c.conversation_id == bindparam("conversation"))
_deriving = _all.where(not_(IS_FEED))
_REWIND = Query(_deriving.values(position=bindparam("back")).where(_c.position > bindparam("back")))
_END_LEASES = Query(_deriving.values(_freed(literal(0))).where(_c.token != 0))
_OUTLIVE = Query(
    _all.where(IS_FEED).values(
        **_FRESH | {"position": DELETED},
        conversation_id=-_c.conversation_id,
        deleted_key=bindparam("key"),
        error=null(),
        due_at=case((RUNNING, _c.due_at), else_=Now()),
    )
)


def _key(head: Any, asked: Any) -> Values:
    return {"conversation_id": head.id, "name": asked.name}


class Claim(Step[Claiming, tuple[Consumer, Batch | None]]):
    """Take the lease if work is due and nobody has it."""

    request = Claiming

    def is_usual(self, request: Claiming) -> bool:
        return not request.with_turns and not request.name.startswith(FEED)

    def guard(self, head: Any, asked: Any) -> Conditions:
        unavailable = _c.parked | (_c.failures > 0) | RUNNING | (_c.position >= head.head_seq)
        return [head.head_seq > 0, lookup(_c.token, _key(head, asked), unavailable).is_(None)]

    def reads(self, head: Any, asked: Any) -> Values:
        return {"position": func.coalesce(lookup(_c.position, _key(head, asked)), 0)}

    def effects(self, head: Any, asked: Any, item: Any) -> Sequence[Effect]:
        leased = _leased(asked.token, asked.lease)
        return [Insert(consumers, {**_key(head, asked), **_FRESH, **leased}, on_conflict=[*leased])]

    def missed(self, connection: Connection, request: Claiming) -> tuple[Consumer, Batch | None]:
        hold = Hold(*request[:4])
        head = _find(connection, hold.session_key, hold.name, locked=True)
        if head is None:
            return Consumer(hold.session_key, hold.name, 0, 0), None
        if (row := _get(connection, head, hold.name)) is None:
            row = _Row()
            _CREATE.run(connection, conversation=head.id, consumer=hold.name)
        before = _describe(head.session_key, hold.name, head.head_seq, row)
        if before.running or before.parked or (before.backing_off and not request.eager):
            return before, None
        if not before.lag:
            _free(connection, head, hold, None)
            return before, None
        _renew(connection, head, hold)
        return before, _batch(connection, head, row, request.with_turns)

    def outcome(self, request: Claiming, found: Row) -> tuple[Consumer, Batch | None]:
        _, head_seq, *_, position = found
        batch = Batch(heads.target_of(request.session_key, found), position, head_seq)
        return Consumer(request.session_key, request.name, position, head_seq), batch


class Renew(Step[Hold, None]):
    request, together = Hold, 1000

    def guard(self, head: Any, asked: Any) -> Conditions:
        return [lookup(_c.token, _key(head, asked)) == asked.token]

    def effects(self, head: Any, asked: Any, item: Any) -> Sequence[Effect]:
        return [Update(consumers, _key(head, asked), _leased(asked.token, asked.lease))]

    def missed(self, connection: Connection, request: Hold) -> None:
        _renew(connection, _held(connection, request)[0], request)


class Release(Renew):
    tidies = True

    def effects(self, head: Any, asked: Any, item: Any) -> Sequence[Effect]:
        return [Update(consumers, _key(head, asked), _freed(literal(0)))]

    def missed(self, connection: Connection, request: Hold) -> None:
        with suppress(LeaseLost):
            _free(connection, _held(connection, request)[0], request, 0)


class Finish(Step[Finishing, None]):
    """End a whole run. If only its own entries came since, they do not make it due again."""

    request = Finishing

    def is_usual(self, request: Finishing) -> bool:
        return not request.changes and not request.own

    def guard(self, head: Any, asked: Any) -> Conditions:
        position = lookup(_c.position, _key(head, asked), _c.token == asked.token)
        return [position == asked.done.position]

    def effects(self, head: Any, asked: Any, item: Any) -> Sequence[Effect]:
        through = asked.done.through
        moved = {"position": through, "reached": through, "failures": 0, "error": null()}
        freed = _freed(case((through < head.head_seq, 0)))
        return [Update(consumers, _key(head, asked), moved | freed)]

    def missed(self, connection: Connection, request: Finishing) -> None:
        hold, (done, changes, own) = Hold(*request[:4]), request[4:]
        if own and _held(connection, hold)[0].head_seq == done.through + own:
            done = done._replace(through=done.through + own)
        advance(connection, hold, done, changes, False)


CLAIM, RENEW, RELEASE, FINISH = Claim(), Renew(), Release(), Finish()


def is_due(waited: ColumnElement[int] | int = 0) -> ColumnElement[bool]:
    return is_past(_c.due_at, _c.duration, waited)


def status(connection: Connection, session_key: str, name: str) -> Consumer:
    head = _find(connection, session_key, name)
    row = _get(connection, head, name) if head else None
    return _describe(session_key, name, head.head_seq if head else 0, row or _Row())


def advance(
    connection: Connection, hold: Hold, done: Batch, changes: state.Changes, go_on: bool
) -> Batch | None:
    """Store the output of `done` with its position. Returns the next batch, or frees the lease."""
    head, row = _move(connection, hold, done, changes)
    if go_on and row.position < head.head_seq:
        _renew(connection, head, hold)
        return _batch(connection, head, row, with_turns=True)
    if done.position == DELETED:
        _REMOVE.run(connection, conversation=head.id, consumer=hold.name)
    else:
        _free(connection, head, hold, 0 if row.position < head.head_seq else None)
    return None


def fail(
    connection: Connection, hold: Hold, done: Batch, changes: state.Changes, error: str
) -> Consumer:
    """Keep what was done before the failing turn, then back off or park. Nothing is skipped."""
    head, row = _held(connection, hold)
    if row.position == DELETED != done.position:  # and the error may quote what is gone
        raise _moved(hold)
    if done.through > done.position:
        head, row = _move(connection, hold, done, changes)
    failures = row.failures + 1
    parked = failures >= ATTEMPTS
    ours = {"conversation": head.id, "consumer": hold.name}
    _FAIL.run(connection, failures=failures, parked=parked, error=error, **ours)
    _free(connection, head, hold, None if parked else BACKOFF * 4 ** (failures - 1))
    return status(connection, hold.session_key, hold.name)


def save(connection: Connection, hold: Hold, read: SessionTarget, changes: state.Changes) -> None:
    """Store state under the lease without moving, for work too long to lose whole."""
    head, _ = _held(connection, hold)
    state.apply(connection, head, read, hold.owner, changes, replay=hold.name == hold.owner)


def rewrite(connection: Connection, hold: Hold, planned: list[Planned]) -> RewriteResult:
    return rewrites.rewrite_locked(connection, _held(connection, hold)[0], planned)


def rewind(connection: Connection, head: Head, seq: int) -> None:
    """Have consumers take all that follows `seq` again. What a holder read may no longer land."""
    _REWIND.run(connection, conversation=head.id, back=seq)
    _END_LEASES.run(connection, conversation=head.id)


def outlive(connection: Connection, head: Head, feeds: list[str]) -> None:
    """Keep a deletion on record for these feeds, and for any that has a position there."""
    for name in feeds:
        _CREATE.run(connection, conversation=head.id, consumer=name)
    _OUTLIVE.run(connection, conversation=head.id, key=head.session_key)


def check(connection: Connection, hold: Hold, position: int) -> Head:
    """For a holder that reads: it still holds, and is where it was."""
    head, row = _holding(connection, hold, locked=False)
    if row.position != position:
        raise _moved(hold)
    return head


def retry(connection: Connection, session_key: str, name: str) -> bool:
    """Make a parked or failing consumer due now, with its attempts restored."""
    head = _find(connection, session_key, name, locked=True) or heads.get(connection, session_key)
    row = _get(connection, head, name)
    if row is None or not row.failures or row.running:
        return False
    _FAIL.run(connection, conversation=head.id, consumer=name, failures=0, parked=False, error=None)
    _FREE.run(connection, conversation=head.id, consumer=name, lease=0)
    return True


def failing(connection: Connection, prefix: str, limit: int) -> list[Consumer]:
    rows = connection.execute(
        select(KEY_OF, _c.name, HEAD_OF, *_COLUMNS)
        .where(IS_FAILING, under(KEY_OF, prefix))
        .order_by(_c.conversation_id, _c.name)
        .limit(limit)
    )
    return [_describe(key, name, head_seq, _Row(*row)) for key, name, head_seq, *row in rows]


def _find(
    connection: Connection, session_key: str, name: str, *, locked: bool = False
) -> Head | None:
    """The conversation or, for a feed with deletions to hear, an empty head for the oldest."""
    head = heads.find(connection, session_key, locked=locked)
    query = _LOCK_DELETED if locked else _OLDEST_DELETED
    if name.startswith(FEED) and (row := query.first(connection, key=session_key, consumer=name)):
        return Head(row[0], session_key, 0, 0, 0, "", 0, "", 0, 0, 0)
    return head


def _get(connection: Connection, head: Head, name: str, *, locked: bool = False) -> _Row | None:
    row = (_LOCK if locked else _GET).first(connection, conversation=head.id, consumer=name)
    return _Row(*row) if row else None


def _describe(session_key: str, name: str, head_seq: int, row: _Row) -> Consumer:
    running = bool(row.running)
    backing_off = bool(row.failures and row.waiting) and not running
    return Consumer(
        session_key,
        name,
        row.position,
        head_seq,
        running,
        row.failures,
        backing_off,
        bool(row.parked),
        row.error,
    )


def _held(connection: Connection, hold: Hold) -> tuple[Head, _Row]:
    return _holding(connection, hold, locked=True)


def _holding(connection: Connection, hold: Hold, *, locked: bool) -> tuple[Head, _Row]:
    head = _find(connection, hold.session_key, hold.name, locked=locked)
    row = _get(connection, head, hold.name, locked=locked) if head else None
    if head is None or row is None or row.token != hold.token:
        raise LeaseLost(hold.session_key, f"consumer {hold.name!r}")
    return head, row


def _moved(hold: Hold) -> StaleTarget:
    return StaleTarget(hold.session_key, f"consumer {hold.name!r} was rewound")


def _renew(connection: Connection, head: Head, hold: Hold) -> None:
    _HOLD.run(
        connection, conversation=head.id, consumer=hold.name, holder=hold.token, lease=hold.lease
    )


def _free(connection: Connection, head: Head, hold: Hold, due_in: int | None) -> None:
    _FREE.run(connection, conversation=head.id, consumer=hold.name, lease=due_in)


def _move(
    connection: Connection, hold: Hold, done: Batch, changes: state.Changes
) -> tuple[Head, _Row]:
    head, row = _held(connection, hold)
    if row.position != done.position:
        raise _moved(hold)
    state.apply(connection, head, done.target, hold.owner, changes, replay=hold.name == hold.owner)
    given = {seq for turn in done.turns if (seq := turn.entries[0].seq) <= done.through}
    moved: Json = {
        "position": done.through,
        "reached": max(row.reached, done.through),
        "delivered": max(row.delivered, done.through),
        "skipped": " ".join(map(str, sorted(done.skipped - given))) or None,
    }
    _MOVE.run(connection, conversation=head.id, consumer=hold.name, **moved)
    return head, row._replace(failures=0, **moved)


def rows_after(connection: Connection, head: Head, position: int) -> list[Row]:
    """A batch of the entries that follow a position, to the end of a turn."""
    rows = entries.scan(
        connection,
        head.id,
        after=position,
        kinds="all",
        limit=_BATCH_ENTRIES,
        max_bytes=_BATCH_BYTES,
    )
    if (last := rows[-1])[KIND] == "message" and last[SEQ] < head.head_seq:
        end = turns.require(connection, head, last[KEY]).last_seq + 1
        rows += entries.scan(connection, head.id, after=last[SEQ], before=end, kinds="all")
    return rows


def _batch(connection: Connection, head: Head, row: _Row, with_turns: bool) -> Batch:
    if not with_turns:
        return Batch(head.target, row.position, head.head_seq)
    rows = rows_after(connection, head, row.position)
    through, found, skipped = rows[-1][SEQ], [], set(map(int, (row.skipped or "").split()))
    messages = [each for each in rows if each[KIND] == "message"]
    spans = turns.spans(connection, head, list({each[KEY] for each in messages}))
    for key, group in groupby(messages, lambda each: each[KEY]):
        members, span = list(group), spans.get(key) or turns.require(connection, head, key)
        if len(members) <= span.last_seq - span.first_seq:  # a rewind cut into it
            members = turns.rows_of(connection, head, span)
        if visible := [member for member in members if not member[RETRACTED]]:
            found.append(Turn(key, entries.to_entries(visible), decode(span.metadata or "{}")))
        elif span.first_seq > row.reached:  # if a switch revives it, that is its first delivery
            skipped.add(span.first_seq)
    had = row.reached, row.delivered, frozenset(skipped)
    return Batch(head.target, row.position, through, found, *had)
