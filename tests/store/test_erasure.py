import asyncio
import base64
import json
import random
import sqlite3
from contextlib import closing

import pytest

from tests.support.messages import calls, exchange, reply, result, user
from tests.support.secrets import SECRET, files_holding, holders
from tests.support.stores import dump, fill, run_sql, stored
from transcript import (
    CallOutcome,
    InvalidInput,
    KeyConflict,
    LeaseLost,
    NotFound,
    Replacement,
    StaleRewrite,
    StaleTarget,
    Store,
)
from transcript.maintenance import derived, erasure, replacing
from transcript.messages import links_of, pair
from transcript.messages.eraser import MARKER

LEAK = [
    user(f"use {SECRET}"),
    calls(f"id-{SECRET}", arguments=json.dumps({"key": SECRET})),
    result(f"id-{SECRET}", f"{'filler ' * 3000}KEY={SECRET}"),
    reply("done") | {SECRET: True},
]


async def leak(store, key="chat"):
    return await store.commit_turn(key, LEAK, advancement_key="leak", metadata={"k": SECRET})


def start_call(attempt, window, text):
    about = {"engine": "legacy", "model": None, "tokens": 1, "budget": 9}
    sent = [json.dumps(user(text))]
    return attempt.start_call(window, sent, [None], system_prompt=f"Know {text}", **about)


async def embed(turn, lease):
    """Like an embedding, it comes from the text without holding it."""
    seqs = turn.entries[0].seq, turn.entries[-1].seq
    lease.state.put(turn.advancement_key, list(json.dumps(turn.messages[0]).encode()), source=seqs)
    lease.state.put("turns", await lease.state.get("turns", 0) + 1)


async def everywhere(store):
    """Put the secret in each place that can hold text."""
    entries = (await leak(store)).entries
    await store.rewrite_transcript_entries("chat", [Replacement(entries[0].id, user("use it"))])
    await store.add_note("chat", {"saw": SECRET})
    await store.update_metadata("chat", {"title": SECRET})
    await store.reset("chat", metadata={"why": SECRET})
    [first, *_] = await fill(store, 1)
    await store.retract("chat", from_entry_id=first.id)
    await fill(store, 1, start=1)
    await store.create_successor("chat", summary=f"Uses {SECRET}.", metadata={"ids": [SECRET]})
    await store.fork("chat", "other/fork")
    await store.fork("other/fork", "other/grandchild")
    await store.subagents.spawn("chat", "other/subagent", mode="fork", ttl=None)
    window = await store.window("chat")
    target, calling = window.target, await store.drafts.admit("chat", LEAK, advancement_key="call")
    await start_call(calling, window, SECRET)
    await calling.end_call(CallOutcome(error=ValueError(SECRET)))
    await calling.discard()

    async def fails(lease):
        raise ValueError(SECRET)

    await store.consumers.run("chat", "failing", fails)
    await store.consumers.catch_up("chat", "embedder", embed)
    state = store.consumers.state(target, "engine")
    state.put("summary", SECRET)
    await state.save()
    await store.notices.post("quarantine", "one", {"reason": SECRET}, live_for=60)
    attempt = await store.drafts.admit(
        "chat", [user(SECRET)], advancement_key="next", metadata={"k": SECRET}
    )
    await attempt.release()
    await store.index()


async def test_erased_text_is_in_no_table_read_search_or_byte_of_the_file(store, other):
    await everywhere(store)
    assert SECRET in (await other.window("chat")).summary
    assert await store.search(SECRET, everywhere=True)
    before = await dump(store)
    held = {name.removeprefix("transcript_") for name in await holders(store)}
    assert held >= {"entries", "revisions", "turns", "conversations", "drafts", "draft_messages"}
    assert held >= {"calls", "texts", "state", "consumers", "notices"}

    dry = await store.erase(text=SECRET, conversation="chat", dry_run=True)
    assert await dump(store) == before
    done = await store.erase(text=SECRET, conversation="chat")

    assert await holders(store) == []
    assert (dry.conversations, dry.records) == (done.conversations, done.records)
    assert done.conversations == ["chat", "other/fork", "other/grandchild", "other/subagent"]
    assert (await other.window("chat")).summary == f"Uses {MARKER}."
    after = await dump(store)
    assert after["transcript_state"] == after["transcript_documents"] == []
    for digest in [row.digest for row in before["transcript_texts"]]:
        assert await holders(store, digest) == []
    request = await store.calls.request("chat", 1)
    assert (request.system_prompt, request.messages) == (f"Know {MARKER}", [user(MARKER)])
    pairing = pair([links_of(message) for message in await stored(store)])
    assert (len(pairing.answers), pairing.unanswered, pairing.orphans) == (1, [], [])
    await store.index()
    assert await store.search(SECRET, everywhere=True) == []
    assert await store.search("filler", conversation="chat")
    assert (await store.verify()).problems == []
    [event] = (await store.read("chat", kinds="erasure")).entries
    assert event.message["from_seq"] == 1
    reasons = [each.reason for each in done.unreached]
    assert reasons == (["copies"] if store.backend.name == "sqlite" else ["postgresql", "copies"])


async def test_consumers_start_afresh_and_make_their_state_from_what_is_left(store):
    await leak(store)
    await store.consumers.catch_up("chat", "embedder", embed)
    await store.erase(text=SECRET, everywhere=True)

    await store.consumers.catch_up("chat", "embedder", embed)

    state = store.consumers.state((await store.window("chat")).target, "embedder")
    assert json.loads(bytes(await state.get("leak"))) == user(f"use {MARKER}")
    assert await state.get("turns") == 1


async def test_only_the_scope_changes_and_only_where_the_text_is(store):
    for key in ("a/1", "a/2", "b/1"):
        await leak(store, key)
    await fill(store, 1, key="a/clean")

    assert (await store.erase(text=SECRET, prefix="a/")).conversations == ["a/1", "a/2"]

    assert await stored(store, "b/1") == LEAK
    assert (await store.conversation("a/clean")).entries == 2
    assert (await store.erase(text=SECRET, everywhere=True)).conversations == ["b/1"]
    assert (await store.erase(text=SECRET, everywhere=True)).conversations == []
    for scope in ({}, {"prefix": ""}, {"conversation": "a/1", "everywhere": True}):
        with pytest.raises(InvalidInput):
            await store.erase(text=SECRET, **scope)
    with pytest.raises(NotFound):
        await store.erase(text=SECRET, conversation="mistyped")


async def test_any_retry_of_an_erased_turn_is_a_duplicate_and_other_keys_still_conflict(store):
    thinking = {"type": "thinking", "thinking": SECRET, "signature": "x"}
    await leak(store)
    await store.commit_turn("chat", [user("hi"), reply([thinking])], advancement_key="signed")
    await fill(store, 1)
    await store.erase(text=SECRET, conversation="chat")
    await store.fork("chat", "fork", through_key="leak")

    for conversation, key in (("chat", "leak"), ("chat", "signed"), ("fork", "leak")):
        for messages in (LEAK, exchange(7)):
            retry = await store.commit_turn(conversation, messages, advancement_key=key)
            assert retry.status == "duplicate"
            assert SECRET not in str(retry.messages)
    with pytest.raises(KeyConflict):
        await store.commit_turn("chat", exchange(7), advancement_key="turn-0")


async def test_nothing_that_was_read_before_an_erasure_can_be_stored_after_it(store, other):
    await leak(store)
    window = await store.window("chat")
    entry, target = window.entries[0], window.target
    attempt = await store.drafts.admit("chat", [user(SECRET)], advancement_key="next")
    await start_call(attempt, window, "harmless")
    state = store.consumers.state(target, "engine")
    state.put("summary", SECRET)
    shorter = Replacement(entry.id, user(SECRET))

    async def job(lease):
        assert (await other.erase(text=SECRET, conversation="chat")).interrupted == ["chat"]
        with pytest.raises(LeaseLost):
            await lease.rewrite_transcript_entries([shorter])
        lease.state.put("summary", SECRET)

    assert (await store.consumers.run("chat", "job", job)).error is None

    for refusal, write in [
        (LeaseLost, attempt.add([reply(SECRET)])),
        (LeaseLost, attempt.commit()),
        (LeaseLost, attempt.abort()),
        (StaleTarget, state.save()),
        (LeaseLost, start_call(attempt, window, SECRET)),
        (StaleTarget, store.create_successor(target, summary=SECRET)),
        (StaleTarget, store.rewrite_transcript_entries(target, [shorter])),
        (
            StaleRewrite,
            store.rewrite_transcript_entries("chat", [Replacement(entry.id, user(SECRET), 1)]),
        ),
    ]:
        with pytest.raises(refusal):
            await write
    await attempt.end_call(CallOutcome(error=ValueError(SECRET)))
    assert (await store.calls.list("chat"))[0].error == MARKER
    again = await store.drafts.admit("chat", [user(SECRET)], advancement_key="next")
    with pytest.raises(StaleTarget):
        await start_call(again, window, SECRET)
    assert (await again.commit([reply("ok")])).messages == [user(MARKER), reply("ok")]
    await store.restore("chat", entry.id, revision=1)
    assert await holders(store) == []


async def test_a_summary_that_extends_an_erased_one_is_refused(store):
    entries = await fill(store, 3)
    await store.create_successor("chat", summary=SECRET, first_kept_entry_id=entries[2].id)
    target = (await store.window("chat")).target
    await store.erase(text=SECRET, conversation="chat")
    with pytest.raises(StaleTarget):
        await store.create_successor(target, summary=SECRET, first_kept_entry_id=entries[4].id)


async def test_what_is_copied_between_two_batches_is_erased_too(store, other, monkeypatch):
    monkeypatch.setattr(erasure, "BATCH_ROWS", 4)
    monkeypatch.setattr(replacing, "_PAGE", 3)
    monkeypatch.setattr(derived, "STEP", 5)
    entries = await fill(store, 6, make=lambda n: [user(f"{n} {SECRET}"), reply(SECRET)])
    await store.consumers.catch_up("chat", "embedder", embed)
    await store.index()
    write, batches = store.backend.write, []

    async def meddling(operation, *arguments):
        outcome = await write(operation, *arguments)
        assert (await other.verify("chat")).problems == []
        if operation is erasure.erase:
            batches.append(outcome)
            if len(batches) == 1:
                await other.rewrite_transcript_entries(
                    "chat", [Replacement(entries[0].id, user(SECRET))]
                )
                await other.create_successor("chat", summary=SECRET)
                await other.fork("chat", "a-fork")
        return outcome

    monkeypatch.setattr(store.backend, "write", meddling)
    await store.erase(text=SECRET, conversation="chat")

    assert len(batches) > 4
    assert await holders(store) == []


async def test_what_cannot_be_reached_is_reported_without_the_text(store):
    number = "4111111111111111"
    await store.commit_turn("parent", [user(number)], advancement_key=f"k-{number}")
    await store.fork("parent", f"fork-{number}")
    await store.commit_turn(f"fork-{number}", [user("x") | {"n": int(number)}], advancement_key="n")

    outcome = await store.erase(text=number, conversation=f"fork-{number}")

    assert {each.reason for each in outcome.unreached} >= {"keys", "numbers", "relative"}
    assert number not in json.dumps(outcome.to_json())


@pytest.mark.plain
async def test_a_reader_that_pins_the_wal_is_reported_and_a_vacuum_finishes(sqlite_path):
    async with Store.open(sqlite_path, timeout=0.2) as store:
        await leak(store)
        with closing(sqlite3.connect(sqlite_path, isolation_level=None)) as reader:
            reader.execute("BEGIN")
            reader.execute("SELECT count(*) FROM transcript_entries").fetchall()
            outcome = await store.erase(text=SECRET, everywhere=True)
        assert "reader" in [each.reason for each in outcome.unreached]
        assert files_holding(sqlite_path)

        done, _ = await asyncio.gather(store.vacuum(), fill(store, 20))

        assert done
        assert files_holding(sqlite_path) == []


@pytest.mark.plain
async def test_erasing_also_scrubs_what_a_delete_left_in_the_file(sqlite_path):
    async with Store.open(sqlite_path) as store:
        await leak(store)
        await store.delete("chat")
        assert files_holding(sqlite_path)
        await store.erase(text=SECRET, everywhere=True)
        assert files_holding(sqlite_path) == []


async def test_a_damaged_entry_does_not_keep_the_text(store):
    await fill(store, 1)
    await run_sql(store, f"UPDATE transcript_entries SET body = '{{{SECRET}' WHERE seq = 1")
    await store.erase(text=SECRET, everywhere=True)
    assert await holders(store) == []


async def test_a_deleted_parents_key_is_reported_while_its_subagent_names_it(store):
    await fill(store, 1, key=SECRET)
    await store.subagents.spawn(SECRET, "child", mode="isolated", ttl=None)
    await store.delete(SECRET)
    outcome = await store.erase(text=SECRET, everywhere=True)
    assert [each.reason for each in outcome.unreached if "'child'" in each.advice] == ["keys"]
    await store.delete("child")
    await store.erase(text=SECRET, everywhere=True)
    assert await holders(store) == []


async def test_a_wide_scope_passes_over_only_the_conversations_that_may_hold_the_text(
    store, monkeypatch
):
    filler, visited, find = [user("hello")] * 1500, set(), erasure.find
    turns = {
        "a/clean": filler,
        "a/cut by a page": [*filler, user(SECRET)],
        "a/longer than a page": [*filler, *filler, user(SECRET)],
        "a/large": [user("filler " * 3000 + SECRET)],
        "a/parent": [user("hello")],
        "a/short": [user("hello")],
    }
    for key, messages in turns.items():
        await store.commit_turn(key, messages, advancement_key="k")
    await store.commit_turn("a/keyed", [user("hello")], advancement_key=SECRET)
    await store.fork("a/parent", "outside")
    await store.update_metadata("outside", {"key": SECRET})

    def finding(connection, conversation, *rest):
        visited.add(conversation)
        return find(connection, conversation, *rest)

    monkeypatch.setattr(erasure, "find", finding)
    outcome = await store.erase(text=SECRET, prefix="a/")

    assert outcome.conversations == [
        "a/cut by a page",
        "a/large",
        "a/longer than a page",
        "outside",
    ]
    assert "keys" in [each.reason for each in outcome.unreached]
    assert len(visited) == 6  # all but the clean one and the short one


@pytest.mark.parametrize("scope", [{"conversation": "mine/a"}, {"prefix": "mine/"}])
async def test_relatives_at_any_distance_are_reported_even_across_a_deleted_parent(store, scope):
    await leak(store, "parent")
    for parent, child in [("parent", "mine/a"), ("parent", "sibling"), ("mine/a", "fork")]:
        await store.fork(parent, child)
    spawned = [
        ("fork", "helper"),
        ("helper", "its helper"),
        ("boss", "sibling's"),
        ("fork", "idle"),
    ]
    await store.subagents.spawn("sibling", "boss", mode="isolated", ttl=None)
    for parent, child in spawned:
        await store.subagents.spawn(parent, child, mode="isolated", ttl=None)
    for key in ("its helper", "sibling's", "stranger"):
        await leak(store, key)
    await store.delete("parent")

    outcome = await store.erase(text=SECRET, **scope)

    named = [
        each.advice.split(" is ")[0] for each in outcome.unreached if each.reason == "relative"
    ]
    assert named == [repr(key) for key in ("sibling", "its helper", "sibling's")]
    assert outcome.conversations == ["mine/a", "fork"]


async def test_media_is_not_text_whatever_its_shape(store):
    data = base64.b64encode(random.Random(1).randbytes(3000)).decode()
    data, tiny = f"{data[:2000]}Bob{data[2003:]}", "aaBobaaa"
    media = [
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": tiny}},
        {"type": "document", "source": {"type": "base64", "media_type": "x/pdf", "data": data}},
        {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{tiny}"}},
        {"type": "input_audio", "input_audio": {"format": "wav", "data": data}},
        {"inline_data": {"mime_type": "image/png", "data": data}},
        {"type": "text", "text": f"![](data:image/png;base64,{tiny})"},
    ]
    signed = reply([{"type": "thinking", "thinking": "Hm.", "signature": data}])
    path = "/home/{}/" + "Projects/site-2/" * 20

    def turn(name):
        plain = {"type": "document", "source": {"type": "text", "data": name}}
        said = [{"type": "text", "text": path.format(name)}]
        return [*(user([each, *said]) for each in [*media, plain]), signed]

    await store.commit_turn("chat", turn("Bob"), advancement_key="k")
    outcome = await store.erase(text="Bob", conversation="chat")

    assert await stored(store) == turn(MARKER)
    assert "numbers" not in [each.reason for each in outcome.unreached]
