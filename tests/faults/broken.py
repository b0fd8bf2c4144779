"""Builds with one safeguard taken out. Each is a cluster's `setup`, and patches that process."""

import asyncio
import random
from dataclasses import replace

from tests.faults import actors, script
from transcript import CommitResult, LeaseLost, SessionTarget, Store, Unavailable
from transcript.consumers import positions, state
from transcript.db import schema
from transcript.drafts import steps
from transcript.ids import seq_of
from transcript.log import heads, turns
from transcript.log.append import append, append_event
from transcript.windows.window import Windows


def no_key_check(_):
    commit = turns.commit

    def commit_again(connection, turn):
        head = heads.find(connection, turn.session_key, locked=True)
        if head and turns.span(connection, head, turn.advancement_key):  # past the unique index too
            where = schema.turns.c.conversation_id == head.id
            known = schema.turns.c.advancement_key == turn.advancement_key
            connection.execute(schema.turns.delete().where(where, known))
        return commit(connection, turn)

    turns.commit = commit_again


def acknowledgement_before_the_commit(_):
    commit_turn = Store.commit_turn

    async def acknowledge(store, chat, messages, *, advancement_key):
        async def write_behind():
            await asyncio.sleep(random.uniform(0, 0.5))
            await commit_turn(store, chat, messages, advancement_key=advancement_key)

        store.backend.spawn(write_behind())
        return CommitResult("committed", False, [], SessionTarget(chat))

    Store.commit_turn = acknowledge


def no_fence_on_drafts(_):
    """An attempt that was taken over writes on, into whatever draft is there."""

    def held(connection, turn, locked=True):
        head = heads.find(connection, turn.session_key, locked=locked)
        if (draft := steps._state(connection, head)) is None:
            raise LeaseLost(turn.session_key, turn.advancement_key)
        return head, draft

    async def slow_tool(*_):
        await asyncio.sleep(random.uniform(0, 0.05))

    steps._held, actors.use_tool = held, slow_tool
    turns._end_draft = lambda connection, head, _: turns.remove_draft(connection, head)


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

    positions._held, positions._move, script.think = held, move_anyway, stall
    positions.renew = lambda *_: None


def torn_turns(_):
    """The last message of a turn does not reach the log."""

    def append_most(connection, head, nonce, kind, key, records, aborted):
        return append(connection, head, nonce, kind, key, records[:-1] or records, aborted)

    turns.append = append_most


def cursors_that_skip(_):
    read = Store.read

    async def read_most(store, *arguments, **options):
        page = await read(store, *arguments, **options)
        return replace(page, entries=page.entries[:-1])

    Store.read = read_most


def windows_that_go_stale(_):
    window, first = Windows.window, {}

    async def stale(windows, key, *limits):
        new = await window(windows, key, *limits)
        if new.entries:
            new.entries[:] = first.setdefault(key, new.entries.copy())
        return new

    Windows.window = stale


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

    Store.create_successor = create_successor
    actors.Operating.CHORES = ("summarise",)


def rewrites_that_are_dropped(_):
    async def nothing(*_):
        pass

    Store.rewrite_transcript_entries = nothing
    actors.Operating.CHORES = ("rewrite",)


def state_that_outlives_its_source(_):
    state.invalidate = lambda *_: None
    actors.Operating.CHORES = ("rewrite",)


def untyped_errors(_):
    async def fail(*_, **__):
        raise OSError("the driver's own")

    Store.commit_turn = fail


def store_that_never_opens(_):
    def refuse(*_, **__):
        raise Unavailable("The store is down.")

    Store.open = refuse
