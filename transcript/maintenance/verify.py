"""Checking that a conversation's rows agree with each other. Each check yields what is wrong."""

from collections.abc import Awaitable, Callable, Iterator
from itertools import groupby, islice
from typing import TYPE_CHECKING, Any, get_args

from sqlalchemy import (
    Column,
    ColumnElement,
    Connection,
    Select,
    Table,
    bindparam,
    exists,
    func,
    select,
    true,
)

from transcript import validation
from transcript.calls.requests import with_fills
from transcript.db import schema, upkeep
from transcript.db.paging import Paged
from transcript.db.query import Query
from transcript.db.schema import IS_UNPURGED
from transcript.errors import Damaged, StoreError
from transcript.log import entries, events, heads, lineage, turns
from transcript.log.entries import BODY, KEY, KIND, RETRACTED, ROLE, SEQ, SIZE
from transcript.log.heads import Head
from transcript.log.scopes import EVERYWHERE, Member, Scope, pages
from transcript.log.tree import Tree
from transcript.maintenance import deletion, derived
from transcript.messages import Dialect, dialect_of
from transcript.messages.codec import readable
from transcript.models import Json, Kind, Message, Problem, Verification
from transcript.search import search_index
from transcript.validation import Place

_MOST = 5  # problems of one check in one conversation
_PAGE = 1_000
UNREADABLE = (ValueError, LookupError, TypeError)
CANNOT_BE_READ = "A record that it needs cannot be read."

_e, _t, _r, _v = schema.entries.c, schema.turns.c, schema.revisions.c, schema.conversations.c
_c, _d, _m = schema.calls.c, schema.drafts.c, schema.draft_messages.c


def _ours(*columns: Column[Any]) -> Select[*tuple[Any, ...]]:
    return select(*columns).where(columns[0].table.c.conversation_id == bindparam("conversation"))


def _counting(table: Table, *where: ColumnElement[bool]) -> Query:
    return Query(_ours(table.c.conversation_id).with_only_columns(func.count()).where(*where))


# Compiled once: in a short conversation, building statements would be most of the work.
_MESSAGE_COUNT = _counting(schema.entries, _e.kind == "message")
_TURN_COUNT, _REVISION_COUNT = _counting(schema.turns), _counting(schema.revisions)
_STATE_AHEAD = _counting(schema.state, schema.state.c.through_seq > bindparam("head"))
_CONSUMERS_AHEAD = Query(
    _ours(schema.consumers.c.name).where(schema.consumers.c.position > bindparam("head"))
)
# No join, which stale statistics would turn into a pass over all turns for each entry.
_its_turn = (_t.conversation_id == _e.conversation_id) & (_t.advancement_key == _e.advancement_key)
_span = [select(end).where(_its_turn).scalar_subquery() for end in (_t.first_seq, _t.last_seq)]
_KEYED = Paged(
    _ours(_e.seq, _e.advancement_key).add_columns(*_span).where(_e.kind == "message"), _PAGE
)
_HIDDEN = Paged(_ours(_e.seq, _e.retracted).where(_e.kind == "message"), _PAGE)
_FORKED_AT = Query(select(_v.forked_at_seq).where(_v.id == bindparam("conversation")))
_REVISED = Paged(_ours(_e.seq, _e.revision).where(_e.revision != 1), _PAGE)
_OLD = Paged(_ours(_r.revision, _r.body).where(_r.seq == bindparam("seq")), 8)
_DRAFT = Query(_ours(_d.advancement_key, _d.length))
_STEPS = Paged(_ours(_m.position, _m.body), 8)
_TEXTS = Paged(_ours(schema.texts.c.digest, schema.texts.c.body), 32)
_REQUESTS = Paged(_ours(_c.number, _c.request), _PAGE)


def problems(connection: Connection, session_key: str) -> list[Problem]:
    head = heads.find(connection, session_key)
    if head is None:
        return []
    found: list[Problem] = []
    with upkeep.leniently(connection):
        for name, check in _CHECKS.items():
            try:
                for text in islice(check(connection, head), _MOST):
                    found.append(Problem(name, session_key, text))
            except UNREADABLE:
                found.append(Problem(name, session_key, CANNOT_BE_READ))
    return found


def is_damage(error: StoreError) -> bool:
    """An outage, a lock or a closed store says nothing about what is stored."""
    return type(error) in (StoreError, Damaged)


def orphans(connection: Connection) -> list[str]:
    """Rows of no conversation, other than those of a removal that is under way, or unheard."""
    found = []
    owning = {table: table.c.conversation_id for table in deletion.OWNED}
    for table, owner in [*owning.items(), (schema.documents, search_index.OWNER)]:
        kept = schema.consumers.c.deleted_key.is_(None) if table is schema.consumers else true()
        owners = select(owner.label("id")).where(kept).distinct().subquery()
        owned = exists().where(schema.conversations.c.id == owners.c.id)
        leaving = exists().where(schema.removals.c.id == owners.c.id, IS_UNPURGED)
        if count := connection.scalar(select(func.count(owners.c.id)).where(~owned, ~leaving)):
            found.append(f"{table.name} has rows of {count:,} conversations that do not exist.")
    return found


def _log(connection: Connection, head: Head) -> Iterator[str]:
    previous = 0
    for row in entries.walk(connection, head.id, after=-entries.END, kinds="all"):
        seq, message = row[SEQ], readable(row[BODY])
        if seq != previous + 1:
            yield f"Entry {seq} follows entry {previous}."
        previous = seq
        if row[KIND] not in get_args(Kind) or not events.is_sound(row[KIND], message):
            yield f"Entry {seq} cannot be read."
        elif row[SIZE] != len(row[BODY].encode()):
            yield f"Entry {seq} is not of the size at which it was stored."
        elif row[ROLE] not in (_roles(message or {}) if row[KIND] == "message" else [None]):
            yield f"Entry {seq} is not of the role with which it was stored."


def _roles(message: Message) -> list[str]:
    """0.1.0 did not read these families, and stored the role that a message names, or `other`."""
    dialect = dialect_of(message)
    is_new = dialect.name in ("langchain", "gemini", "claude-code")
    return [dialect.role(message), *[Dialect.role(dialect, message)] * is_new]


def _head(connection: Connection, head: Head) -> Iterator[str]:
    def newest(kinds: entries.Kinds, column: int, otherwise: object) -> object:
        seqs = entries.scan(connection, head.id, kinds=kinds, newest_first=True, limit=1)
        return seqs[0][column] if seqs else otherwise

    facts = {
        "last entry": (head.head_seq, newest("all", SEQ, 0)),
        "last entry's nonce": (head.head_nonce, newest("all", entries.NONCE, head.nonce)),
        "last reset": (head.reset_seq, newest("reset", SEQ, 0)),
        "last turn": (head.last_key, newest("messages", KEY, "")),
        "count of messages": (head.messages, _count(connection, head, _MESSAGE_COUNT)),
        "count of turns": (head.turns, _count(connection, head, _TURN_COUNT)),
    }
    for name, (stated, actual) in facts.items():
        if stated != actual:
            yield f"The head gives {stated!r} as the {name}, and the log {actual!r}."


def _turns(connection: Connection, head: Head) -> Iterator[str]:
    rows = _KEYED.rows(connection, conversation=head.id)
    whole = 0
    for (key, first, last), members in groupby(rows, lambda row: tuple(row[1:])):
        seqs = [row[0] for row in members]
        whole += first is not None
        if first is None:
            yield f"Entry {seqs[0]} belongs to turn {key!r}, which is not recorded."
        elif (first, last, last - first + 1) != (seqs[0], seqs[-1], len(seqs)):
            yield (
                f"Turn {key!r} is recorded as entries {first} to {last}, and has "
                f"{len(seqs)} from {seqs[0]} to {seqs[-1]}."
            )
    if (empty := _count(connection, head, _TURN_COUNT) - whole) > 0:
        yield f"Turns that are recorded and have no messages: {empty:,}."


def _revisions(connection: Connection, head: Head) -> Iterator[str]:
    seen = 0
    for seq, current in _REVISED.rows(connection, conversation=head.id):
        kept = [
            number if readable(body) is not None else None
            for number, body in _OLD.rows(connection, conversation=head.id, seq=seq)
        ]
        seen += len(kept)
        if len(kept) != current - 1 or kept != list(range(1, current)):
            yield f"Entry {seq} is at revision {current}, and an earlier one is missing or damaged."
    if stray := _count(connection, head, _REVISION_COUNT) - seen:
        yield f"Old revisions of entries that were never rewritten: {stray:,}."


def _sessions(connection: Connection, head: Head) -> Iterator[str]:
    for kind in ("compaction", "reset"):
        for row in entries.walk(connection, head.id, kinds=kind):
            seq, what = row[SEQ], events.of_row(row)
            before = what["predecessor_seq"]
            began = entries.at(connection, head.id, before)
            if before and (
                before >= seq or not began or began[KIND] not in ("compaction", "reset")
            ):
                yield f"The session at entry {seq} follows entry {before}, which began none."
            elif not lineage.first_kept(began) <= lineage.first_kept(row) <= seq + 1:
                yield f"The session at entry {seq} keeps entries from outside its predecessor."
    live = lineage.live_id(connection, head)
    if head.session_id != live:
        yield f"The head gives {head.session_id} as the live session, and the log {live}."


def _branches(connection: Connection, head: Head) -> Iterator[str]:
    tree = Tree(connection, head)
    path = [(entries.END, entries.END), *tree.path(tree.tip)]
    # A fork by 0.1.0 may hold hidden messages without the retraction that hid them.
    copied = _FORKED_AT.rows(connection, conversation=head.id)[0][0] or 0
    for seq, hidden in _HIDDEN.rows(connection, conversation=head.id):
        while path[-1][1] < seq:
            path.pop()
        live = path[-1][0] <= seq
        if live and hidden and seq > copied and seq not in tree.alone:
            yield f"Entry {seq} is hidden, and no retraction or switch says so."
        elif not live and not hidden:
            yield f"Entry {seq} is visible, and is not on the live branch."
    rows = entries.walk(connection, head.id, kinds="compaction") if tree.moves else ()
    cuts = {row[SEQ]: lineage.first_kept(row) for row in rows if not row[RETRACTED]}
    for seq in sorted(cuts.keys() - tree.summaries_of(tree.tip, cuts)):
        yield f"The summary at entry {seq} is in force, and is of another branch."


def _draft(connection: Connection, head: Head) -> Iterator[str]:
    _, length = _DRAFT.first(connection, conversation=head.id) or ("", 0)
    steps = _STEPS.rows(connection, conversation=head.id)
    held = [n for n, body in steps if readable(body) is not None]
    if len(held) != length or held != list(range(length)):
        yield f"The draft should hold {length} messages in order, and {len(held)} can be read."


def _calls(connection: Connection, head: Head) -> Iterator[str]:
    texts = _TEXTS.rows(connection, conversation=head.id)
    digests = {name for name, body in texts if readable(body) is not None}
    draft = {row[0]: row[1] for row in _DRAFT.rows(connection, conversation=head.id)}

    def reaches(part: Json) -> bool:
        if "text" in part:
            return part["text"] in digests
        if "turn" not in part:
            return bool(1 <= part["from"] <= part["to"] <= head.head_seq)
        span = turns.span(connection, head, part["turn"])
        length = span.last_seq - span.first_seq + 1 if span else draft.get(part["turn"], 0)
        return bool(0 <= part["from"] <= part["to"] < length)

    previous = 0
    for number, body in _REQUESTS.rows(connection, conversation=head.id):
        if number != previous + 1:
            yield f"Call {number} follows call {previous}."
        previous, request = number, readable(body)
        if request is None or not 0 <= request.get("base", 0) < number:
            yield f"The request of call {number} cannot be read."
            continue
        parts = [each for part in request["parts"] for each in with_fills(part)]
        own = [{"text": request[name]} for name in ("system_prompt", "tools") if name in request]
        if not all(map(reaches, own + parts)):
            yield f"Call {number} names text or messages that are not stored."


def _state(connection: Connection, head: Head) -> Iterator[str]:
    for (name,) in _CONSUMERS_AHEAD.rows(connection, conversation=head.id, head=head.head_seq):
        yield f"Consumer {name!r} is past the head of the log."
    if count := _count(connection, head, _STATE_AHEAD):
        yield f"Derived values made from entries that the log does not have: {count:,}."


_CHECKS: dict[str, Callable[[Connection, Head], Iterator[str]]] = {
    "log": _log,
    "head": _head,
    "turns": _turns,
    "revisions": _revisions,
    "sessions": _sessions,
    "branches": _branches,
    "draft": _draft,
    "calls": _calls,
    "state": _state,
}


def _count(connection: Connection, head: Head, counting: Query) -> int:
    return int(counting.rows(connection, conversation=head.id, head=head.head_seq)[0][0])


if TYPE_CHECKING:
    from transcript.store import Store

_MOST_PROBLEMS = 1_000


async def verified(store: "Store", conversation: Place | None, prefix: str) -> Verification:
    backend, scope = store.backend, await _scope(store, conversation, prefix)
    result = Verification(0, 0, [])

    async def check(member: Member) -> tuple[int, list[Problem], StoreError | None]:
        """An error comes with what was found before it, which may be its cause."""
        key, found = member.session_key, list[Problem]()
        try:
            found += await backend.read(problems, key)
            found += await _problems("index", key, store.index.check(key))
        except StoreError as error:
            return member.head_seq, found, error
        return member.head_seq, found, None

    try:
        for whole in (upkeep.faults, orphans) if scope == EVERYWHERE else ():
            result.problems += await _problems("database", None, backend.read(whole))
        async for page in pages(backend, scope):
            async for count, found, failure in backend.overlapping(check, page):
                result.conversations += 1
                result.entries += count
                result.problems += found
                if failure:
                    raise failure
                if len(result.problems) >= _MOST_PROBLEMS:
                    return result
    except StoreError as error:
        if not is_damage(error):
            raise
        result.problems.append(Problem("database", None, f"The check stopped. {error}"))
    return result


async def rebuild(store: "Store", conversation: Place | None, prefix: str, state: bool) -> int:
    backend, scope = store.backend, await _scope(store, conversation, prefix)
    await store.index.repair()
    count = 0
    async for page in pages(backend, scope):
        for member in page:
            await derived.shed(backend, member, with_state=state)
            await backend.write(derived.drop_by_key, member.session_key, state)
        await store.index([member.session_key for member in page])
        count += len(page)
    return count


async def _problems(check: str, key: str | None, finding: Awaitable[list[str]]) -> list[Problem]:
    try:
        texts = await finding
    except UNREADABLE:
        texts = [CANNOT_BE_READ]
    return [Problem(check, key, text) for text in texts]


async def _scope(store: "Store", conversation: Place | None, prefix: str) -> Scope:
    key = None if conversation is None else validation.session_key(conversation)
    scope = Scope(key, validation.prefix(prefix))
    if key is not None:
        await store.backend.read(heads.get, key)  # a mistyped key must not pass for a sound one
    return scope
