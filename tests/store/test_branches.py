import asyncio

import pytest

from tests.support.messages import reply, user
from tests.support.stores import dump, run_sql
from transcript import (
    DraftBusy,
    InvalidInput,
    NotFound,
    Replacement,
    StaleTarget,
    Store,
    TurnConflict,
    event_of,
)
from transcript.search import indexing


def said(key):
    return [user(f"ask {key}"), reply(f"tell {key}")]


async def say(store, *keys, replaces=None, chat="chat"):
    for key in keys:
        await store.commit_turn(chat, said(key), advancement_key=key, replaces=replaces)
        replaces = None


def keys_of(entries):
    return [*dict.fromkeys(entry.advancement_key for entry in entries)]


async def shown(store, chat="chat"):
    assert (await store.verify(chat)).problems == []
    return keys_of((await store.read(chat)).entries)


def marked(branches):
    return [each.advancement_key + "*" * each.live for each in branches]


async def summarise(store, summary, keeping):
    kept = (await store.turn("chat", keeping)).entries[0].id
    return await store.create_successor("chat", summary=summary, first_kept_entry_id=kept)


async def window_of(store):
    assert (await store.verify("chat")).problems == []
    window = await store.window("chat")
    return window.summary, keys_of(window.entries)


@pytest.fixture
async def edited(store):
    """After `start`, turn `a` and its sequel were replaced by turn `b` and its own."""
    await say(store, "start", "a", "a2")
    await say(store, "b", "b2", replaces="a")


async def test_a_turn_and_its_edits_are_listed_oldest_first_from_any_of_them(store, edited):
    await say(store, "c", replaces="b")

    for key in "abc":
        assert marked(await store.branches("chat", key)) == ["a", "b", "c*"]
    assert marked(await store.branches("chat", "start")) == ["start*"]
    assert marked(await store.branches("chat", "a2")) == ["a2"]


async def test_one_read_says_which_turns_of_a_page_have_alternatives(store, edited):
    await say(store, "b3", replaces="b2")

    found = await store.alternatives("chat", ["start", "b", "b3", "unknown", "b"])

    assert {key: marked(each) for key, each in found.items()} == {
        "b": ["a", "b*"],
        "b3": ["b2", "b3*"],
    }
    assert await store.alternatives("unwritten", ["a"]) == {}


async def test_a_switch_copies_nothing_and_appends_one_entry_that_names_both_branches(
    store, edited
):
    before = await store.conversation("chat")
    await store.window("chat")

    assert await store.switch_branch("chat", "a")

    after, window = await store.conversation("chat"), await store.window("chat")
    assert (after.entries, after.messages) == (before.entries + 1, before.messages)
    what = event_of(await store.entry("chat", after.entries))
    assert (what["from_seq"], what["hidden"], what["revived"]) == (3, [[8, 11]], [[3, 6]])
    assert await shown(store) == keys_of(window.entries) == ["start", "a", "a2"]
    assert window.last_key == "a2"
    assert marked(await store.branches("chat", "b")) == ["a*", "b"]


async def test_switching_to_a_live_turn_writes_nothing_and_spares_a_draft(store, edited):
    await store.drafts.admit("chat", [user("more")], advancement_key="draft")
    before = await dump(store)

    assert not await store.switch_branch("chat", "b")
    assert await dump(store) == before


async def test_a_branch_comes_back_with_the_continuation_that_was_last_live_under_it(store, edited):
    await store.switch_branch("chat", "a")
    await say(store, "a3", "a4", replaces="a2")
    await store.switch_branch("chat", "b")
    assert await shown(store) == ["start", "b", "b2"]

    await store.switch_branch("chat", "a")
    assert await shown(store) == ["start", "a", "a3", "a4"]

    await store.switch_branch("chat", "b")
    await store.switch_branch("chat", "a2")
    assert await shown(store) == ["start", "a", "a2"]


async def test_a_turn_that_was_only_retracted_can_be_brought_back(store):
    await say(store, "a", "b")
    await store.retract("chat", from_entry_id=(await store.entry("chat", 1)).id)

    await store.switch_branch("chat", "a")

    assert await shown(store) == ["a", "b"]


async def test_the_rest_of_a_turn_is_no_alternative_to_what_took_its_place(store):
    await say(store, "a")
    await store.pop("chat")
    await store.commit_turn("chat", [reply("again")], advancement_key="b")

    assert marked(await store.branches("chat", "b")) == ["b*"]


async def test_editing_a_hidden_alternative_replaces_the_live_one(store, edited):
    await store.switch_branch("chat", "a")

    assert keys_of((await store.window("chat", before_key="b")).entries) == ["start"]
    await say(store, "c", replaces="b")

    assert await shown(store) == ["start", "c"]
    assert marked(await store.branches("chat", "c")) == ["a", "b", "c*"]


async def test_a_writer_that_saw_the_other_branch_is_refused(store, edited):
    await store.switch_branch("chat", "a")

    with pytest.raises(TurnConflict):
        await store.commit_turn("chat", said("c"), advancement_key="c", after_key="b2")
    await store.commit_turn("chat", said("c"), advancement_key="c", after_key="a2")


async def test_a_retry_under_a_hidden_or_a_revived_key_changes_no_branch(store, edited):
    await store.switch_branch("chat", "a")

    hidden = await store.commit_turn("chat", said("b"), advancement_key="b", replaces="a")
    revived = await store.commit_turn("chat", said("a"), advancement_key="a")

    assert (hidden.status, hidden.entries[0].retracted) == ("duplicate", True)
    assert (revived.status, revived.entries[0].retracted) == ("duplicate", False)
    assert await shown(store) == ["start", "a", "a2"]


async def test_each_branch_has_its_own_summary_and_shares_one_of_what_they_share(store):
    await say(store, "first", "start", "a", "a2")
    await summarise(store, "of a", keeping="a2")
    await say(store, "b", "b2", replaces="a")
    await summarise(store, "shared", keeping="start")

    await store.switch_branch("chat", "a")
    assert await window_of(store) == ("of a", ["a2"])
    await store.switch_branch("chat", "b")
    assert await window_of(store) == ("shared", ["start", "b", "b2"])
    await say(store, "c", replaces="b")
    await store.switch_branch("chat", "b")
    assert await window_of(store) == ("shared", ["start", "b", "b2"])


async def test_a_summary_that_would_pass_over_a_revived_branch_goes_out_of_use(store, edited):
    await summarise(store, "of start, and no a", keeping="b")

    await store.switch_branch("chat", "a")

    assert await window_of(store) == (None, ["start", "a", "a2"])


async def test_what_was_made_from_the_other_branch_cannot_be_stored(store, edited):
    read = (await store.window("chat")).target
    state = store.consumers.state(read, "engine")
    state.put("gist", "of b", source=(1, 9))

    await store.switch_branch("chat", "a")

    with pytest.raises(StaleTarget, match="switch"):
        await store.create_successor(read, summary="of b")
    with pytest.raises(StaleTarget, match="switch"):
        await state.save()


async def test_a_switch_does_not_undo_a_reset(store, edited):
    await store.reset("chat")
    await say(store, "fresh")

    await store.switch_branch("chat", "a")
    assert (await shown(store), await window_of(store)) == (["start", "a", "a2"], (None, []))
    await store.switch_branch("chat", "b")
    assert await window_of(store) == (None, ["fresh"])


async def test_a_branch_returns_as_rewritten_and_erased_and_without_an_older_summary(store):
    await say(store, "start", "a", "secret", "a3")
    await summarise(store, "paraphrased", keeping="a3")
    await say(store, "b", replaces="a")
    hidden = await store.entry("chat", 4)
    await store.rewrite_transcript_entries("chat", [Replacement(hidden.id, reply("shorter"))])
    await store.erase(text="ask secret", conversation="chat")

    await store.switch_branch("chat", "a")

    window = await store.window("chat")
    assert (window.summary, window.messages[3:5]) == (None, [reply("shorter"), user("[erased]")])


async def test_a_fork_that_ends_before_an_erasure_does_not_revive_the_summary_it_blanked(store):
    await say(store, "secret", "a2")
    await summarise(store, "paraphrased", keeping="a2")
    await say(store, "b", replaces="secret")
    await store.erase(text="ask secret", conversation="chat")
    await store.fork("chat", "fork", through_key="b")

    await store.switch_branch("fork", "secret")

    window = await store.window("fork")
    assert (window.summary, keys_of(window.entries)) == (None, ["secret", "a2"])


async def test_a_running_turn_refuses_a_switch_and_a_waiting_one_stays_on_its_branch(store, edited):
    attempt = await store.drafts.admit("chat", [user("more")], advancement_key="draft")
    with pytest.raises(DraftBusy):
        await store.switch_branch("chat", "a")
    await attempt.release()

    await store.switch_branch("chat", "a")
    assert (await shown(store), await store.drafts.get("chat")) == (["start", "a", "a2"], None)
    await store.switch_branch("chat", "b")
    assert await shown(store) == ["start", "b", "b2", "draft"]
    assert (await store.branches("chat", "draft"))[0].aborted


@pytest.mark.parametrize("indexed", ["never", "before", "after", "afresh"])
async def test_search_finds_the_live_branch_alone(store, edited, indexed, monkeypatch):
    monkeypatch.setattr(indexing, "_BATCH_ENTRIES", 3)  # so that the old retraction comes late
    if indexed != "never":
        await store.index()
    await store.switch_branch("chat", "a")
    if indexed in ("after", "afresh"):
        await (store.index() if indexed == "after" else store.rebuild("chat"))

    hits = await store.search("ask", conversation="chat")

    assert sorted(hit.entry.advancement_key for hit in hits) == ["a", "a2", "start"]
    assert await store.index.check("chat") == []


async def test_a_batch_of_the_index_that_a_switch_overtook_does_not_land(store, edited):
    starts = await store.backend.read(indexing.positions_of, ["chat"])
    [batch] = await store.backend.read(indexing.read, starts)
    indexing.tokenise(batch)

    await store.switch_branch("chat", "a")

    assert await store.backend.write(indexing.write, [batch]) == []


class Counting:
    """A consumer that counts turns, and keeps a value for each."""

    def __init__(self, store):
        self.store, self.heard = store, []

    async def __call__(self, turn, lease):
        self.heard.append((turn.advancement_key, lease.again))
        lease.state.put("count", await lease.state.get("count", 0) + 1)
        source = turn.entries[0].seq, turn.entries[-1].seq
        lease.state.put(f"turn/{turn.advancement_key}", True, source=source)

    async def run(self):
        self.heard.clear()
        await self.store.consumers.catch_up("chat", "job:count", self)
        state = self.store.consumers.state((await self.store.window("chat")).target, "job:count")
        return await state.get("count"), [each.name[5:] for each in await state.items("turn/")]


async def test_consumers_get_revived_turns_again_and_one_that_they_never_had_as_new(store, edited):
    job = Counting(store)
    assert await job.run() == (3, ["b", "b2", "start"])

    await store.switch_branch("chat", "a")
    assert await job.run() == (5, ["a", "a2", "start"])
    assert job.heard == [("a", False), ("a2", False)]

    for key in "ba":
        await store.switch_branch("chat", key)
        assert await job.run() == (5, [key, f"{key}2", "start"])
        assert job.heard == [(key, True), (f"{key}2", True)]


async def test_a_delivery_that_a_switch_overtook_does_not_pass_over_the_revived_turns(
    store, edited
):
    async def overtaken(turn, lease):
        await store.switch_branch("chat", "a")

    await store.consumers.catch_up("chat", "job:count", overtaken)

    assert await Counting(store).run() == (3, ["a", "a2", "start"])


async def test_a_reader_of_all_kinds_hears_of_a_switch_and_every_cursor_goes_on(store, edited):
    everything = await store.read("chat", kinds="all")
    newest = await store.read("chat", newest_first=True, limit=2)

    await store.switch_branch("chat", "a")

    [entry] = (await store.read("chat", everything.cursor, kinds="all")).entries
    assert entry.kind == "switch"
    older = await store.read("chat", newest.cursor, newest_first=True)
    assert keys_of(older.entries) == ["a2", "a", "start"]


async def test_a_fork_has_the_branches_that_it_copied_and_switches_alone(store, edited):
    await store.switch_branch("chat", "a")
    await store.fork("chat", "whole")
    await store.fork("chat", "part", through_key="a2")

    await store.switch_branch("whole", "b")

    assert await shown(store, "whole") == ["start", "b", "b2"]
    assert await shown(store, "part") == await shown(store) == ["start", "a", "a2"]
    assert marked(await store.branches("part", "a")) == ["a*"]


async def test_a_message_that_was_hidden_in_a_fork_stays_so_through_a_switch(store):
    await say(store, "a")
    await store.pop("chat")
    await store.fork("chat", "fork", through_key="a")
    await say(store, "b", replaces="a", chat="fork")

    await store.switch_branch("fork", "a")

    assert (await store.window("fork")).messages == [user("ask a")]


async def test_two_stores_that_switch_at_once_leave_one_whole_branch(store, location, edited):
    async with Store.open(location) as other:
        await asyncio.gather(
            *(each.switch_branch("chat", key) for key in "abab" for each in (store, other))
        )
    assert await shown(store) in (["start", "a", "a2"], ["start", "b", "b2"])


@pytest.mark.parametrize(
    ("which", "says"),
    [("seq = 3", "is hidden"), ("seq = 8", "is visible"), ("kind = 'compaction'", "summary")],
)
async def test_verify_finds_what_disagrees_with_the_live_branch(store, edited, which, says):
    await summarise(store, "of b", keeping="b2")
    await store.switch_branch("chat", "a")

    await run_sql(store, f"UPDATE transcript_entries SET retracted = NOT retracted WHERE {which}")

    problems = (await store.verify("chat")).problems
    assert [says in each.text for each in problems if each.check == "branches"] == [True]


async def test_an_unknown_turn_or_one_key_in_place_of_a_list_is_refused(store, edited):
    for method in (store.branches, store.switch_branch):
        for place in (("chat", "unknown"), ("unwritten", "a")):
            with pytest.raises(NotFound):
                await method(*place)
    with pytest.raises(InvalidInput, match="list"):
        await store.alternatives("chat", "a")
