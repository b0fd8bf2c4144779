"""Builds with one safeguard taken out. Each is a cluster's `setup`, and patches that process."""

import asyncio
import random
from dataclasses import replace
from functools import cache

from msgspec import structs
from sqlalchemy import false

from tests.faults import actors, crowding, script
from tests.faults.patching import patch
from transcript import CommitResult, DraftBusy, SessionTarget, Store, Unavailable
from transcript.consumers import positions
from transcript.db import schema
from transcript.db.postgres import backend as postgres
from transcript.db.postgres import steps as postgres_steps
from transcript.db.steps import lookup
from transcript.drafts import admission, drafts, steps
from transcript.ids import seq_of
from transcript.log import commit, entries, heads, queue, sources, turns
from transcript.log.append import append_event
from transcript.log.tree import Tree
from transcript.models import StoredMessage
from transcript.windows.window import Windows


def no_key_check(_):
    """The guard lets a known key pass, and so does the unique index."""
    is_new, turn = commit.is_new, commit.Commit.turn

    def overwriting(*arguments, **flags):
        key, entries = turn(*arguments, **flags)
        return [key._replace(on_conflict=["first_seq", "last_seq"]), entries]

    patch(commit, "is_new", lambda head, asked: is_new(head, asked)[:-1])
    patch(commit.Commit, "turn", overwriting)


def acknowledgement_before_the_commit(_):
    commit_turn = Store.commit_turn

    async def acknowledge(store, chat, messages, *, advancement_key):
        async def write_behind():
            await asyncio.sleep(random.uniform(0, 0.5))
            await commit_turn(store, chat, messages, advancement_key=advancement_key)

        store.backend.spawn(write_behind())
        return CommitResult("committed", False, [], SessionTarget(chat))

    patch(Store, "commit_turn", acknowledge)


async def _slow_tool(*_):
    await asyncio.sleep(random.uniform(0, 0.05))


def no_fence_on_drafts(_):
    """An attempt that was taken over passes the guards, and writes over whatever draft is there."""
    messages = steps.Add.messages

    def any_draft(head, asked):
        return lookup(schema.drafts.c.token, {"conversation_id": head.id}).is_not(None)

    def overwriting(*arguments):
        return messages(*arguments)._replace(on_conflict=StoredMessage._fields)

    patch(commit, "is_held", any_draft)
    patch(steps.Add, "guard", lambda step, head, asked: [any_draft(head, asked)])
    patch(steps.Add, "messages", overwriting)
    patch(actors, "use_tool", _slow_tool)


def unfenced(step, terms):
    """A statement for PostgreSQL whose guard trusts what it read before it had the lock."""
    statement, fence = postgres_steps.Statement(step, terms), f"xmin = {postgres_steps._SEEN}"
    assert fence in statement.sql
    statement.sql = statement.sql.replace(fence, "true")
    return statement


def no_fence_on_snapshots(name):
    crowding.crowd(name)
    patch(postgres, "statement", cache(unfenced))


def erasures_that_end_no_attempt(name):
    crowding.crowd(name)
    patch(steps, "revoke", lambda *_: False)
    patch(actors, "use_tool", lambda *_: asyncio.sleep(0.3))
    patch(actors.Operating, "CHORES", ("erase",))


def no_fence_on_consumers(_):
    """A holder that stalled past its lease still stores its output."""
    move = positions._move

    def held(connection, hold):
        head = heads.find(connection, hold.session_key, locked=True)
        return head, positions._get(connection, head, hold.name)

    def move_anyway(connection, hold, done, changes):
        position = held(connection, hold)[1].position
        return move(connection, hold, done._replace(position=position), changes)

    async def stall(*_):
        await asyncio.sleep(0.8 * (random.random() < 0.2))

    patch(positions, "_held", held)
    patch(positions, "_move", move_anyway)
    patch(positions.Renew, "effects", lambda *_: ())
    patch(script, "think", stall)


def torn_turns(_):
    """The last message of a turn does not reach the log."""
    patch(commit.Commit, "items", lambda step, turn: turn.records[:-1] or turn.records)


def cursors_that_skip(_):
    read = Store.read

    async def read_most(store, *arguments, **options):
        page = await read(store, *arguments, **options)
        return replace(page, entries=page.entries[:-1])

    patch(Store, "read", read_most)


def windows_that_go_stale(_):
    window, first = Windows.window, {}

    async def stale(windows, key, *limits):
        new = await window(windows, key, *limits)
        if new.entries:
            new.entries[:] = first.setdefault(key, new.entries.copy())
        return new

    patch(Windows, "window", stale)


def successors_of_dead_sessions(_):
    """Each successor branches from the first session, live or not."""

    async def create_successor(store, target, *, summary, first_kept_entry_id):
        def branch(connection):
            what = {"summary": summary, "first_kept_seq": seq_of(first_kept_entry_id)}
            head = heads.lock(connection, target.session_key)
            append_event(
                connection, head, "compaction", {**what, "predecessor_seq": 0, "metadata": {}}
            )
            return head.target

        return await store.backend.write(branch)

    patch(Store, "create_successor", create_successor)
    patch(actors.Operating, "CHORES", ("summarise",))


def rewrites_that_are_dropped(_):
    async def nothing(*_):
        pass

    patch(Store, "rewrite_transcript_entries", nothing)
    patch(actors.Operating, "CHORES", ("rewrite",))


def state_that_outlives_its_source(_):
    patch(sources, "invalidate", lambda *_: None)
    patch(actors.Operating, "CHORES", ("rewrite",))


def switches_that_consumers_miss(_):
    patch(positions, "rewind", lambda *_: None)
    patch(actors.Operating, "CHORES", ("switch",))


def switches_that_forget_the_sequel(_):
    def its_own_turn(tree, seq):
        key = entries.at(tree._connection, tree._head.id, seq)[entries.KEY]
        return seq + script.length_of(key) - 1

    patch(Tree, "last_under", its_own_turn)
    patch(actors.Operating, "CHORES", ("switch", "edit"))


def no_queue(_):
    """Those that wait take no place, and race for the conversation once it is free."""

    def waiting(connection, head, claim, ahead, *_, **__):
        if not claim.waits:
            raise DraftBusy(head.session_key, ahead)
        return admission.Queued(head.id)

    patch(admission, "_queued", waiting)
    patch(drafts, "_is_due", lambda key, joins, line: not line.running)
    patch(actors.Person, "ACTS", ("hurry",))


def steering_that_an_abort_drops(_):
    settle = queue.settle

    def dropping(*arguments):
        settle(*arguments)
        return [], False

    patch(queue, "settle", dropping)
    patch(actors.Person, "ACTS", ("steer", "steer", "stop"))


def steering_that_is_never_taken(_):
    """It stays in the queue until the turn is committed."""
    patch(queue, "WAITS", false())
    patch(queue, "waiting", lambda *_: [])
    patch(actors.Person, "ACTS", ("steer",))


def stops_that_a_commit_overrules(_):
    store = commit.store

    def answered(connection, head, turn):
        whole = len(turn.records) == script.length_of(turn.advancement_key)
        return store(connection, head, structs.replace(turn, aborted=turn.aborted and not whole))

    patch(commit, "store", answered)
    patch(actors.Person, "ACTS", ("stop",))


def doubts_that_are_forgotten(_):
    """Every attempt says, however it ends, that its pending calls have not run."""
    draft = turns.draft

    def sure(*arguments):
        return (found := draft(*arguments)) and found._replace(unrun=True)

    patch(turns, "draft", sure)


def untyped_errors(_):
    async def fail(*_, **__):
        raise OSError("the driver's own")

    patch(Store, "commit_turn", fail)


def store_that_never_opens(_):
    def refuse(*_, **__):
        raise Unavailable("The store is down.")

    patch(Store, "open", refuse)
