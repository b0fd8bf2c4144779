"""A server charges for each round trip, so work on many items makes no query for each."""

from benchmarks.workload import record_call
from tests.support.stores import fill
from transcript import Replacement
from transcript_admin.web.chart import chart


async def test_a_consumer_takes_a_batch_of_turns_in_a_few_queries(store, answers):
    await fill(store, 100)
    taken = []

    async def take(turn, _):
        taken.append(turn.advancement_key)

    answers.clear()
    await store.consumers.catch_up("chat", "job", take)

    assert taken == [f"turn-{n}" for n in range(100)] and len(answers) < 20


async def test_many_sessions_are_listed_and_charted_in_a_few_queries(store, answers):
    for n in range(30):
        [first, _] = await fill(store, 1, start=n)
        if n == 10:
            await store.reset("chat")
        else:
            await store.create_successor("chat", summary="s", first_kept_entry_id=first.id)
        await record_call(store, "chat")
    calls = await store.calls.list("chat")

    answers.clear()
    sessions, drawn = await store.sessions("chat"), await chart(store, "chat", calls)

    assert [bar.began.id for bar in drawn.bars[1:]] == [each.session_id for each in sessions[2:]]
    assert len(answers) < 20


async def test_a_restore_reads_only_the_revision_that_it_brings_back(store, answers):
    [entry, _] = await fill(store, 1)
    for n in range(10):
        edited = entry.message | {"content": f"edition {n}"}
        await store.rewrite_transcript_entries("chat", [Replacement(entry.id, edited)])

    answers.clear()
    await store.restore("chat", entry.id, revision=4)

    assert max(map(len, answers)) == 1
    assert (await store.entry("chat", entry.id)).message["content"] == "edition 2"
