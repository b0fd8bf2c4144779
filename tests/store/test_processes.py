import asyncio
import signal
from contextlib import AsyncExitStack, suppress

from tests.support import children
from tests.support.children import child, start_together
from tests.support.messages import exchange, reply, result, tool_turn, user
from tests.support.stores import dump, fill, messages_of, stored, until
from transcript import CommitResult, Replacement, TurnConflict


async def test_a_writer_killed_before_its_acknowledgement_has_its_retry_stored_once(
    store, location
):
    async with child(children.die_before_the_acknowledgement, location) as writer:
        assert await writer.exit_code() == -signal.SIGKILL
    entries = (await store.read("chat")).entries

    retry = await store.commit_turn("chat", tool_turn(1), advancement_key="turn-1")

    assert (retry.status, retry.differs, retry.entries) == ("duplicate", False, entries)
    assert await stored(store) == tool_turn(1)


async def test_a_writer_killed_at_any_moment_leaves_whole_turns_and_all_it_was_told(
    store, location
):
    async with child(children.commit_until_killed, location) as writer:
        while (told := await writer.hear()) < 20:
            pass
        writer.process.kill()
        with suppress(EOFError):
            while True:
                told = await writer.hear()
    survived = await stored(store)

    entries = await fill(store, told + 3, make=tool_turn)

    assert len(survived) in (4 * (told + 1), 4 * (told + 2))
    assert await stored(store) == messages_of(entries)
    assert messages_of(entries) == [message for n in range(told + 3) for message in tool_turn(n)]


async def test_a_process_killed_in_mid_compaction_leaves_the_old_session_live(store, location):
    entries = await fill(store, 2)
    target = (await store.window("chat")).target
    before = await dump(store)

    async with child(children.die_in_mid_compaction, location, target, entries[2].id) as worker:
        assert await worker.exit_code() == -signal.SIGKILL

    assert await dump(store) == before
    await store.create_successor(target, summary="redone", first_kept_entry_id=entries[2].id)
    sessions = await store.sessions("chat")
    assert [(each.summary, each.live) for each in sessions] == [(None, False), ("redone", True)]


async def test_a_turn_whose_process_was_killed_is_resumed_with_its_steps(store, location):
    async with child(children.die_in_mid_turn, location) as host:
        assert await host.exit_code() == -signal.SIGKILL

    async def idle():
        return not (await store.drafts.get("chat")).running

    await until(idle)
    await (await store.drafts.resume("chat")).commit([reply("done")])

    assert await stored(store) == [user("go"), reply("working"), reply("done")]


async def test_of_two_writers_that_read_the_same_head_one_gets_a_typed_conflict(store, location):
    await fill(store, 1)
    async with (
        child(children.answer_the_head, location, "a") as a,
        child(children.answer_the_head, location, "b") as b,
    ):
        await start_together([a, b])
        outcomes = {type(outcome): outcome for outcome in (await a.hear(), await b.hear())}

    won, lost = outcomes[CommitResult], outcomes[TurnConflict]
    assert (lost.expected, lost.actual) == ("turn-0", won.entries[0].advancement_key)
    assert await stored(store) == exchange(0) + won.messages


async def test_ten_hosts_commit_whole_turns_while_a_worker_maintains_and_a_reader_reads(
    store, other, location
):
    await fill(store, 1, make=tool_turn)

    async def maintain():
        window = await store.window("chat", last=4)
        shorter = Replacement(window.entries[2].id, result("call_0", "pruned"))
        await store.rewrite_transcript_entries("chat", [shorter])
        await store.create_successor("chat", summary="s", first_kept_entry_id=window.entries[0].id)
        assert len((await other.window("chat")).messages) % 4 == 0

    async with AsyncExitStack() as stack:
        hosts = [
            await stack.enter_async_context(child(children.open_and_commit, location, name, 10))
            for name in "abcdefghij"
        ]
        await start_together(hosts)
        answers = asyncio.gather(*(host.hear() for host in hosts))
        while not answers.done():
            await maintain()
        assert await answers == [["committed"] * 10] * 10

    log = (await store.read("chat", kinds="all", limit=100_000)).entries
    turns = [entry.advancement_key for entry in log if entry.kind == "message"]
    assert [entry.seq for entry in log] == list(range(1, len(log) + 1))
    assert turns == [key for key in dict.fromkeys(turns) for _ in range(4)]
    assert len(turns) == 404
