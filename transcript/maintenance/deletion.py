"""Removing a conversation, with everything that is keyed by it.

One short transaction removes its row, and so makes all the rest unreachable: ids are never used
again. It leaves a pending removal, whose rows any process may then purge a step at a time.
"""

from hashlib import sha256

from sqlalchemy import (
    Connection,
    Table,
    delete,
    false,
    func,
    insert,
    literal,
    select,
    tuple_,
    update,
)

from transcript import limits
from transcript.consumers.due import record_deletion
from transcript.db import schema
from transcript.db.backend import Backend
from transcript.db.expressions import Upsert, under
from transcript.db.schema import IS_UNPURGED, removals
from transcript.errors import InvalidInput
from transcript.ids import now
from transcript.log import heads
from transcript.log.heads import Head
from transcript.log.scopes import Member, Scope
from transcript.maintenance.relatives import Follow, descendants, gather
from transcript.models import DeleteResult, SessionTarget
from transcript.search import search_index

STEP_ROWS, STEP_BYTES = 1_000, 16 * limits.MIB
_NOTHING = -1  # the entries on record for a key that found no conversation

OWNED = [table for table in schema.metadata.tables.values() if "conversation_id" in table.c]
# These have few rows, and are read across conversations.
_AT_ONCE = [schema.drafts, schema.consumers, schema.subagents, schema.totals]
_IN_STEPS = [table for table in OWNED if table not in _AT_ONCE]

_c, _r, _s, _d = schema.conversations.c, removals.c, schema.subagents.c, schema.deletions.c


def remove(
    connection: Connection, target: SessionTarget, forks: bool, subagents: bool
) -> list[Head]:
    """Take out a conversation, and the descendants asked for. Returns what they were."""
    head = heads.find(connection, target.session_key, locked=True)
    if head is None:
        return []
    heads.check_session(connection, head, target.session_id)
    doomed, root = {head.id: head}, [Member(head.id, head.session_key, head.head_seq, None)]
    follow = Follow(forks, subagents)
    # Until each is locked, it can be forked.
    while new := [each for each in descendants(connection, root, follow) if each.id not in doomed]:
        locked = (heads.find(connection, each.session_key, locked=True) for each in new)
        doomed |= {each.id: each for each in locked if each}
    for each in reversed(doomed.values()):
        unlink(connection, each)
    return [*doomed.values()]


def remove_once(connection: Connection, target: SessionTarget, key: str) -> int | None:
    """Returns how many entries went under this key, now or before, or None if nothing did.

    Nothing of the conversation is left to hold the key, so a hash of both stays on record. It does
    so where there was none to delete, too: a caller may be clearing the way for a new one.
    """
    digest = sha256(f"{target.session_key}\0{key}".encode()).hexdigest()
    heads.find(connection, target.session_key, locked=True)
    entries: int | None = connection.scalar(select(_d.entries).where(_d.digest == digest))
    if entries is None:
        gone = remove(connection, target, False, False)
        entries = gone[0].head_seq if gone else _NOTHING
        connection.execute(Upsert(schema.deletions).values(digest=digest, entries=entries))
    return None if entries == _NOTHING else entries


async def remove_all(
    backend: Backend,
    target: SessionTarget | None,
    scope: Scope,
    follow: Follow,
    dry_run: bool,
    key: str | None,
) -> DeleteResult:
    """One conversation at a time, so after a kill the same call removes the rest."""
    backend.check(writing=not dry_run)
    if key and (target is None or any(follow)):
        raise InvalidInput("A key is for deleting one conversation alone. Delete each under one.")
    chosen = await gather(backend, scope, follow)
    keys, entries = chosen.keys, chosen.entries
    if key and target and not dry_run:
        once = await backend.write(remove_once, target, key)
        keys, entries = [] if once is None else [target.session_key], once or 0
    elif not dry_run:
        targets = [target] if target else map(SessionTarget, keys)
        gone = [head for each in targets for head in await backend.write(remove, each, *follow)]
        keys, entries = [head.session_key for head in gone], sum(head.head_seq for head in gone)
    elif target and target.session_id and keys:
        await backend.read(_check, target)
    result = DeleteResult(keys, entries, chosen.other_forks, dry_run, chosen.other_subagents)
    if target is None:
        run = backend.read if dry_run else backend.write
        result.pruned = await run(_unrecord, scope.prefix, dry_run)
    return result


def _unrecord(connection: Connection, prefix: str, dry_run: bool) -> list[str]:
    """One that is still to be purged only loses its rule, and so goes when that is done."""
    ours = _r.rule.is_not(None), under(_r.session_key, prefix)
    keys = sorted(set(connection.scalars(select(_r.session_key).where(*ours))))
    if not dry_run:
        connection.execute(update(removals).where(*ours, IS_UNPURGED).values(rule=None))
        connection.execute(delete(removals).where(*ours))
    return keys


def _check(connection: Connection, target: SessionTarget) -> None:
    heads.check_session(connection, heads.get(connection, target.session_key), target.session_id)


def unlink(connection: Connection, head: Head, rule: str | None = None, size: int = 0) -> None:
    """Take a locked conversation out of the store. With the `rule` of a pruning, record that."""
    # Its forks pass to its own parent, whose entries they may hold too.
    heir = connection.scalar(select(_c.parent_id).where(_c.id == head.id))
    orphans = update(schema.conversations).where(_c.parent_id == head.id)
    connection.execute(orphans.values(parent_id=heir))
    _pass_on_subagents(connection, head)
    record_deletion(connection, head)
    for table in _AT_ONCE:
        connection.execute(delete(table).where(table.c.conversation_id == head.id))
    connection.execute(delete(schema.conversations).where(_c.id == head.id))
    removal = (head.id, head.session_key, head.head_seq, size, head.updated_at, now(), rule, True)
    connection.execute(insert(removals).values(removal))


def _pass_on_subagents(connection: Connection, head: Head) -> None:
    """To the conversation that spawned it, whose data they may hold too."""
    key, above = head.session_key, func.coalesce(_s.ancestor_key, _s.parent_key)
    if heir := connection.scalar(select(above).where(_s.conversation_id == head.id)):
        its = (_s.ancestor_key == key) | (_s.ancestor_key.is_(None) & (_s.parent_key == key))
        connection.execute(update(schema.subagents).where(its).values(ancestor_key=heir))


async def purge(backend: Backend) -> None:
    """Finish every removal, whoever began it."""
    while await backend.write(purge_some):
        pass


async def vacuum(backend: Backend, *, full: bool = False) -> bool:
    await purge(backend)
    await backend.write(search_index.scrub)
    return await backend.vacuum(full=full)


def purge_some(connection: Connection) -> bool:
    """Delete some rows of a pending removal. Returns False once there is none."""
    pending = select(_r.id).where(IS_UNPURGED).order_by(_r.id).limit(1).with_for_update()
    conversation = connection.scalar(pending)
    if conversation is None:
        return False
    if _unindex(connection, conversation) and all(
        _purge(connection, table, conversation) for table in _IN_STEPS
    ):
        connection.execute(delete(removals).where(_r.id == conversation, _r.rule.is_(None)))
        connection.execute(update(removals).where(_r.id == conversation).values(unpurged=false()))
    return True


def _unindex(connection: Connection, conversation: int) -> bool:
    """Remove a conversation's first documents. Returns whether those were all."""
    seqs = search_index.lengths(connection, conversation, 0, search_index.LAST_SEQ, STEP_ROWS)
    if seqs:
        search_index.remove(connection, conversation, 0, max(seqs))
    return len(seqs) < STEP_ROWS


def _purge(connection: Connection, table: Table, conversation: int) -> bool:
    """Delete a conversation's first rows in one table. Returns whether those were all."""
    ours, keys = table.c.conversation_id == conversation, list(table.primary_key)[1:]
    first = select(table.c.get("size", literal(0)), *keys).where(ours).order_by(*keys)
    rows = connection.execute(first.limit(STEP_ROWS)).all()
    size, last = 0, None
    for row in rows:
        size, last = size + row[0], tuple(row[1:])
        if size >= STEP_BYTES:
            break
    if last is None:
        return True
    connection.execute(delete(table).where(ours, tuple_(*keys) <= last))
    return len(rows) < STEP_ROWS and size < STEP_BYTES
