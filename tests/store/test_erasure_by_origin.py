"""What was made from an erased message loses it too, in whatever words."""

import json

import pytest

from tests.support.messages import calls, reply, result, user
from tests.support.secrets import SECRET, holders
from tests.support.stores import dump, fill, run_sql, stored
from transcript import SUMMARISER, Replacement
from transcript.maintenance import erasure
from transcript.messages import HISTORY, SUMMARY, clip
from transcript.messages.eraser import MARKER
from transcript.messages.extractive import LABEL

REWORDED = SECRET[::-1]
LEAK = [user(f"Deploy with {SECRET} today."), reply("Done.")]


async def summarised(store):
    """A summary from before the secret, one that covers it, and one that extends that."""
    await fill(store, 1)
    await store.create_successor("chat", summary="Small talk.")
    await store.commit_turn("chat", LEAK, advancement_key="leak")
    await store.create_successor("chat", summary=REWORDED, metadata={"nodes": [REWORDED], "n": 2})
    await fill(store, 1, start=1)
    return await store.create_successor("chat", summary=f"Still {REWORDED}.")


async def texts(store, key="chat"):
    return [each.summary for each in await store.sessions(key)][1:]


async def test_each_summary_that_covers_it_is_extracted_afresh_from_the_erased_log(store, other):
    live = await summarised(store)
    await store.fork("chat", "fork")
    assert REWORDED in (await other.window("chat")).summary

    dry = await store.erase(text=SECRET, conversation="chat", dry_run=True)
    done = await store.erase(text=SECRET, conversation="chat")

    assert dry.records == done.records == {"entries": 2, "summaries": 4}
    assert await holders(store, REWORDED) == await holders(store) == []
    first, second, third = await texts(store)
    assert first == "Small talk." and await texts(store, "fork") == [first, second, third]
    assert third == (await other.window("chat")).summary and third.startswith(LABEL)
    assert all(each in third for each in (first, f"Deploy with {MARKER} today.", "question 1"))
    session = await store.session("chat")
    assert (session.session_id, session.metadata["method"]) == (live.session_id, "extractive")
    assert ("chat", SUMMARISER) in await store.work.due([SUMMARISER])
    [event] = (await store.read("chat", kinds="erasure")).entries
    assert event.message["seqs"] == [4, 6, 9] and (await store.verify()).problems == []
    assert (await store.erase(text=SECRET, everywhere=True)).conversations == []


async def test_a_summary_stays_if_the_text_lies_among_its_kept_messages_or_before_a_reset(store):
    await fill(store, 1)
    kept = (await store.commit_turn("chat", LEAK, advancement_key="leak")).entries[0]
    await store.create_successor("chat", summary="Small talk.", first_kept_entry_id=kept.id)
    await store.reset("chat")
    await fill(store, 1, start=1)
    await store.create_successor("chat", summary="More of it.")

    assert (await store.erase(text=SECRET, conversation="chat")).records == {"entries": 1}
    assert await texts(store) == ["Small talk.", None, "More of it."]


async def test_it_is_traced_from_an_old_revision_and_into_a_retracted_summary(store):
    await summarised(store)
    first = (await store.turn("chat", "leak")).entries[0]
    await store.rewrite_transcript_entries("chat", [Replacement(first.id, user("Deploy."))])
    await store.pop("chat")

    await store.erase(text=SECRET, conversation="chat")

    assert await holders(store, REWORDED) == [] and (await texts(store))[2] == MARKER
    assert "Deploy." in (await store.window("chat")).summary


async def test_a_summary_without_its_messages_is_matched_and_reported(store):
    await store.add_note("chat", {"imported": True})
    await store.create_successor("chat", summary=f"The key is {SECRET}.")
    await fill(store, 1)
    await store.create_successor("chat", summary=REWORDED)

    outcome = await store.erase(text=SECRET, conversation="chat")

    imported, later = await texts(store)
    assert imported == f"The key is {MARKER}." and imported in later and "question 0" in later
    assert outcome.records == {"summaries": 2} and outcome.unreached[0].reason == "summary"


async def test_a_recorded_request_loses_our_own_copies_and_keeps_the_rest(store):
    await summarised(store)
    long = f"{'filler ' * 20}{SECRET}{' filler' * 90}"
    cut = next(text for n in range(200, 300) if f"{SECRET[:12]}\n" in (text := clip(long, n)))
    sent = [
        user(SUMMARY.format("Small talk.")),
        user(SUMMARY.format(f"Still {REWORDED}.") + "\n\nquestion 2"),
        user(clip(SUMMARY.format(f"{'Steps taken. ' * 90}{REWORDED}"), 300)),
        result("c", f"{HISTORY}{REWORDED}"),
        result("d", cut),
    ]
    attempt = await store.drafts.admit("chat", [user("question 2")], advancement_key="k")
    about = {"engine": "legacy", "model": None, "tokens": 7, "budget": 9}
    await attempt.start_call(
        await store.window("chat"), [*map(json.dumps, sent)], [None] * 5, **about
    )

    await store.erase(text=SECRET, conversation="chat")

    request, gone = await store.calls.request("chat", 1), SUMMARY.format(MARKER)
    assert request.call.tokens == 7 and request.messages == [
        sent[0],
        user(f"{gone}\n\nquestion 2"),
        user(gone),
        result("c", HISTORY + MARKER),
        result("d", cut.replace(SECRET[:12], MARKER)),
    ]


async def test_results_that_repeat_history_are_emptied_from_the_secret_on(store):
    def look_up(text):
        return [user("Look."), calls("c"), result("c", HISTORY + text)]

    await store.commit_turn("chat", look_up("Nothing yet."), advancement_key="before")
    await store.commit_turn("chat", LEAK, advancement_key="leak")
    await store.commit_turn("chat", look_up(REWORDED), advancement_key="after")
    await store.drafts.admit("chat", look_up(REWORDED), advancement_key="draft")

    await store.erase(text=SECRET, conversation="chat")

    messages = await stored(store)
    assert messages[:3] == look_up("Nothing yet.") and messages[5:] == look_up(MARKER)
    assert (await store.drafts.get("chat")).messages == look_up(MARKER)


@pytest.mark.parametrize("meanwhile", ["summary", "erasure"])
async def test_what_lands_just_before_the_last_batch_is_traced_too(
    store, other, monkeypatch, meanwhile
):
    await summarised(store)
    write, pending = store.backend.write, [meanwhile]

    async def meddling(operation, *arguments):
        if operation is erasure.erase and pending:
            if pending.pop() == "summary":
                await fill(other, 1, start=2)
                await other.create_successor("chat", summary=f"Again {REWORDED}.")
            else:
                await other.erase(text="Deploy", conversation="chat")
        return await write(operation, *arguments)

    monkeypatch.setattr(store.backend, "write", meddling)
    await store.erase(text=SECRET, conversation="chat")

    summary = (await store.window("chat")).summary
    assert await holders(store, REWORDED) == [] and f"with {MARKER} today." in summary
    assert ("Deploy" in summary) == (meanwhile == "summary")


async def only_matched(store):
    """As the first release erased, and as an erasure does that is killed between batches."""
    await summarised(store)
    await store.add_note("chat", {"from_seq": 4, "seqs": [4]})
    await run_sql(
        store,
        f"UPDATE transcript_entries SET body = replace(body, '{SECRET}', '{MARKER}')",
        "UPDATE transcript_entries SET size = length(body)",
        "UPDATE transcript_entries SET kind = 'erasure' WHERE kind = 'note'",
    )


async def test_any_erasure_finishes_one_that_only_matched(store):
    await only_matched(store)

    outcome = await store.erase(text=SECRET, everywhere=True)

    assert outcome.records == {"summaries": 2} and await holders(store, REWORDED) == []
    await fill(store, 1, start=2)
    await store.create_successor("chat", summary="A model's own, of the erased log.")
    before = await dump(store)
    await store.erase(text="something else", everywhere=True)
    assert await dump(store) == before


async def test_it_is_finished_in_forks_that_end_before_its_entry(store):
    await only_matched(store)
    through = (await store.entry("chat", 7)).advancement_key
    await store.fork("chat", "early", through_key=through)
    await store.fork("early", "second")

    await store.erase(text=SECRET, conversation="chat")

    assert await holders(store, REWORDED) == []
    await store.fork("chat", "late", through_key=through)
    before = await dump(store)
    await store.erase(text="something else", everywhere=True)
    assert await dump(store) == before


async def test_a_key_that_waits_for_a_feed_is_reported_until_the_feed_has_heard(store):
    async def hear(change):
        pass

    async def reasons():
        outcome = await store.erase(text=SECRET, everywhere=True)
        assert SECRET not in str(outcome)
        return [each.reason for each in outcome.unreached]

    await store.work.subscribe("feed:mirror")
    await store.commit_turn(f"u/{SECRET}", LEAK, advancement_key="leak")
    await store.delete(f"u/{SECRET}")
    assert "feed" in await reasons()

    await store.consumers.feed(f"u/{SECRET}", "feed:mirror", hear)
    assert "feed" not in await reasons() and await holders(store) == []


async def test_a_prefix_names_the_children_of_a_deleted_conversation_that_hold_it(store):
    await store.commit_turn("u/chat", LEAK, advancement_key="leak")
    await store.fork("u/chat", "shared/example")
    await store.delete("u/chat")

    outcome = await store.erase(text=SECRET, prefix="u/")

    [named] = [each.advice for each in outcome.unreached if each.reason == "relative"]
    assert "shared/example" in named
