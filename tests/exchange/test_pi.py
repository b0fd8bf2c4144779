import random
from datetime import UTC, datetime, timedelta

import pytest

from tests.exchange.files import (
    HEADER,
    chain,
    check_settled,
    jsonl,
    load,
    log,
    problem_lines,
    said,
    sent,
    title,
    turns,
    window,
)
from tests.support.messages import exchange
from tests.support.stores import dump
from transcript.exchange import batches
from transcript.messages import text_of


@pytest.fixture
def session(store, tmp_path):
    return lambda *records: load(store, jsonl(tmp_path / "s.jsonl", [HEADER, *records]))


def event(kind, name, parent, /, **fields):
    return {"type": kind, "id": name, "parentId": parent, **fields}


def compaction(name, parent, kept, summary="So far."):
    return event("compaction", name, parent, summary=summary, firstKeptEntryId=kept)


async def test_an_abandoned_branch_is_kept_out_of_the_window(store, session):
    records = chain("u1", "a1", "u2", "a2")
    await session(*records)
    records += chain("u3", "a3", after="a1")
    assert (await session(*records)).retracted == 2
    assert await window(store) == ["u1", "a1", "u3", "a3"]
    assert {entry.created_at.year for entry in await log(store)} == {2025}
    assert [e.message["content"] for e in await log(store) if e.retracted] == ["u2", "a2"]

    await session(*records, event("leaf", "l", "a3", targetId="a2"), said("u4", "l"))
    assert await window(store) == ["u1", "a1", "u2", "a2", "u4"]


async def test_a_side_entry_counts_only_once_it_is_selected(store, session):
    records = [*chain("u1", "a1"), said("a2", "u1", "assistant", appendMode="side")]
    await session(*records)
    assert await window(store) == ["u1", "a1"]
    assert (await log(store))[-1].message == records[-1]
    await session(*records, event("leaf", "l", "a2", targetId="a2"))
    assert await window(store) == ["u1", "a2"]


@pytest.mark.parametrize("seed", range(2))
async def test_the_window_is_the_active_branch_however_a_tree_grows(
    store, session, monkeypatch, seed
):
    monkeypatch.setattr(batches, "_STEPS", 3)
    chance, records, paths, leaf = random.Random(seed), [], {None: []}, None
    for number in range(60):
        parent = chance.choice(list(paths)) if chance.random() < 0.25 else leaf
        leaf = f"{chance.choice('uaan')}{number}"
        note = leaf[0] == "n"
        records += [event("custom", leaf, parent)] if note else chain(leaf, after=parent)
        paths[leaf] = paths[parent] + [leaf] * (not note)
        if chance.random() < 0.15 or number == 59:
            result = await session(*records)
            assert (result.status, result.problems) == ("imported", [])
            assert await window(store) == paths[leaf]
    before = await log(store)
    await session(*records)
    assert await log(store) == before


async def test_a_branch_never_retracts_turns_that_were_added_here(store, session):
    await session(*chain("u1", "a1"))
    await store.commit_turn("chat", exchange(1), advancement_key="mine")
    before = await window(store)
    result = await session(*chain("u1", "a1"), *chain("a2", after="u1"))
    assert result.status == "conflict"
    assert await window(store) == before


async def test_an_unknown_first_kept_entry_keeps_nothing_and_is_reported(store, session):
    result = await session(*chain("u1", "a1"), compaction("c", "a1", "gone"), said("u2", "c"))
    assert problem_lines(result) == [4]
    assert await window(store) == ["u2"]


async def test_a_cut_before_the_previous_one_stays_where_that_was(store, session):
    result = await session(
        *chain("u1", "a1", "u2", "a2"),
        compaction("c1", "a2", "u2"),
        compaction("c2", "c1", "u1", "Later."),
        said("u3", "c2"),
    )
    assert (result.compactions, problem_lines(result)) == (2, [7])
    assert (await store.window("chat")).summary == "Later."
    assert await window(store) == ["u2", "a2", "u3"]


async def test_extension_messages_and_branch_summaries_reach_the_window(store, session):
    await session(
        event("custom_message", "m", None, customType="hint", content="Be brief.", display=True),
        event("branch_summary", "b", "m", fromId="m", summary="Tried X."),
    )
    assert await window(store) == ["Be brief.", "Tried X."]


async def test_a_reset_keeps_what_it_names_less_unpaired_results(store, session):
    orphan = said("r", "u1", "toolResult")
    records = [said("u1", None), orphan, *chain("u2", "a2", after="r")]
    records += [event("reset", "x", "a2", firstKeptEntryId="r"), said("u3", "x")]
    await session(*records)
    assert await window(store) == ["u2", "a2", "u3"]
    assert (await session(*records, said("u4", "u1"))).messages == 0  # there is no way back
    assert await window(store) == ["u2", "a2", "u3"]


async def test_a_note_in_mid_turn_follows_the_turn_and_times_are_the_sources(store, session):
    at = datetime(2025, 1, 2, 4, tzinfo=UTC)
    reply = said("a1", "n", "assistant", timestamp=at.isoformat())
    assert (await session(said("u1", None), event("model_change", "n", "u1"), reply)).turns == 1
    entries = await log(store)
    assert [entry.kind for entry in entries] == ["note", "message", "message", "note"]
    assert [entry.created_at for entry in entries[1:3]] == [at.replace(2025, 1, 2, 3, 4, 5), at]


async def test_a_record_that_changed_is_reported_and_the_stored_one_stays(store, session):
    def records(text):
        message = said("u1", None) | {"message": {"role": "user", "content": text}}
        return message, event("custom", "n", "u1", data=text), compaction("c", "n", "u1", text)

    await session(*records("old"))
    before = await log(store)
    assert problem_lines(await session(*records("new"))) == [2, 3, 4]
    assert await log(store) == before


@pytest.mark.parametrize("damaged", range(4))
async def test_a_repaired_line_is_taken_in(store, session, damaged):
    records = chain("u1", "a1", "u2", "a2", "u3")
    first = await session(*records[:damaged], '{"type": "mess', *records[damaged + 1 : 4])
    assert problem_lines(first) == [damaged + 2]

    second = await session(*records)
    if damaged == 3:  # the last line, cut short while it was being written
        assert (second.problems, await window(store)) == ([], ["u1", "a1", "u2", "a2", "u3"])
    else:
        assert (second.messages, problem_lines(second)) == (1, [damaged + 2])
        late = (await log(store, kinds="note"))[-1].message
        assert late["record"] == records[damaged]["message"]
    third = await session(*records)
    assert (third.messages, third.notes, third.problems) == (0, 0, [])


async def test_unknown_and_unstorable_records_are_reported_by_line(store, session):
    deep = said("u2", "u1")
    for _ in range(200):
        deep["message"] = {"inner": deep["message"]}
    result = await session(
        said("u1", None),
        {"type": ["new"], "m": said("u", None)["message"]},
        "7",
        deep,
        said("u3", "u2"),
    )
    assert problem_lines(result) == [3, 4, 5]
    assert await window(store) == ["u1", "u3"]


async def test_a_key_that_holds_another_conversation_is_left_alone(store, session):
    await store.commit_turn("chat", exchange(1), advancement_key="mine")
    assert (await session(*chain("u1"))).status == "conflict"
    assert len(await log(store)) == 2


async def test_a_repaired_header_is_the_same_conversation(store, session, tmp_path):
    await load(store, jsonl(tmp_path / "s.jsonl", ["{", *chain("u1", "a1")]))
    assert (await session(*chain("u8", "a9"))).status == "conflict"
    await session(*chain("u1", "a1", "u2"))
    assert await window(store) == ["u1", "a1", "u2"]


async def test_a_repeat_does_not_bring_erased_text_back(store, session):
    records = chain("u1", "a1", "u2")
    records[0]["message"]["content"] = "the key is sk-leaked"
    await session(*records[:2])
    await store.erase(text="sk-leaked", conversation="chat")
    result = await session(*records)
    assert (result.messages, result.problems) == (1, [])
    assert "sk-leaked" not in repr(await log(store))


def on(day):
    return datetime(2024, 5, day, tzinfo=UTC)


async def test_a_conversation_spans_its_earliest_and_latest_times_in_any_order(store, tmp_path):
    def timed(name, parent, day, role="user"):
        return said(name, parent, role, timestamp=on(day).isoformat())

    header = HEADER | {"timestamp": on(5).isoformat()}
    note = event("label", "n", "u1", timestamp=on(3).isoformat())  # it is stored after its turn
    records = [header, timed("u1", None, 2), note, timed("a1", "n", 9, "assistant")]
    await load(store, jsonl(tmp_path / "s.jsonl", records))
    found = await store.conversation("chat")
    assert (found.created_at, found.updated_at) == (on(2), on(9))
    assert len((await store.conversations(until=on(3))).items) == 1

    await load(store, jsonl(tmp_path / "s.jsonl", [*records, timed("u2", None, 12)]))
    assert [entry.created_at for entry in await log(store, kinds="retraction")] == [on(12)]


async def test_importing_old_records_does_not_make_a_live_conversation_idle(store, session):
    await session(*chain("u1", "a1"))
    await store.commit_turn("chat", exchange(0), advancement_key="today")
    await session(*chain("u1", "a1", "u2"))
    assert (await store.prune(older_than=timedelta(days=1))).pruned == []


def saying(records, name, content):
    next(record for record in records if record["id"] == name)["message"]["content"] = content
    return records


SIGNED = [{"type": "thinking", "thinking": "It is 4821.", "thinkingSignature": "abc"}]


@pytest.mark.parametrize(
    ("secret", "content"), [("sk-leaked", "the key is sk-leaked"), ("4821", SIGNED)]
)
async def test_a_return_to_an_old_branch_copies_it_as_erased(store, session, secret, content):
    records = saying(chain("u1", "a1"), "a1", content)
    records += [compaction("c", "a1", "a1", f"They said {secret}."), *chain("a2", after="u1")]
    await session(*records)
    await store.erase(text=secret, conversation="chat")
    records += chain("u2", after="c")

    first, again = await session(*records), await session(*records)

    assert (first.messages, first.compactions, first.problems) == (2, 1, [])
    assert (again.messages, again.problems) == (0, [])
    stored = [entry.message for entry in await log(store) if entry.kind == "message"]
    assert stored[3] == stored[1]
    assert (await store.window("chat")).summary == "They said [erased]."


async def test_new_records_that_repeat_erased_text_are_stored_without_it(store, session):
    records = saying(chain("u1", "a1", "u2"), "u1", "Keys: sk-leaked, pw-leaked, and sk-leaked")
    await session(*saying(records, "u2", "Try pw-leaked or sk-leaked, not sk-other.")[:2])
    for secret in ("sk-leaked", "pw-leaked"):
        await store.erase(text=secret, conversation="chat")
    records.append(event("label", "n", "u2", label="sk-leaked"))
    records.append(compaction("c", "n", "u2", "pw-leaked"))

    assert (await session(*records)).problems == (await session(*records)).problems == []

    assert await window(store) == ["Try [erased] or [erased], not sk-other."]
    assert "leaked" not in repr(await dump(store))


@pytest.mark.parametrize(
    ("stored", "secret", "in_file"),
    [
        ("It is sk-leaked", "sk-leaked", "It is on"),  # edited since
        ("second to third to second to third", "second to third", None),  # which "to" stayed?
    ],
)
async def test_a_doubtful_guess_at_what_was_erased_changes_no_new_record(
    store, session, stored, secret, in_file
):
    records = saying(chain("u1", "a1", "u2"), "u1", stored)
    await session(*records[:2])
    await store.erase(text=secret, conversation="chat")

    await session(*saying(saying(records, "u1", in_file or stored), "u2", "a second one"))

    assert (await window(store))[-1] == "a second one"


async def test_an_abandoned_branch_can_be_switched_to_and_the_file_does_not_go_on_from_it(
    store, session
):
    records = chain("u1", "a1", "u2", "a2") + chain("u3", "a3", after="a1")
    await session(*records)
    await store.switch_branch("chat", "import:u2")

    assert (await session(*records)).problems == []
    records += chain("u4", after="a3")
    assert (await session(*records)).status == "conflict"
    assert await window(store) == ["u1", "a1", "u2", "a2"]

    await store.switch_branch("chat", "import:u3")
    await session(*records)
    assert await window(store) == ["u1", "a1", "u3", "a3", "u4"]


def edit(name, parent, target, content=None):
    replacement = content and {"content": content}
    return event("context_edit", name, parent, targetId=target, replacement=replacement)


@pytest.mark.parametrize("stored_first", [0, 4])
async def test_what_pi_removed_or_replaced_is_not_sent(store, session, tmp_path, stored_first):
    records = chain("u1", "a1", "u2", "a2")
    await session(*records[:stored_first])
    records += [edit("e1", "a2", "a2"), event("usage", "n", "e1"), *chain("a3", after="n")]
    records += [edit("e2", "a3", "a1", "first"), edit("e3", "e2", "a1", "second")]

    result = await session(*records)

    assert (result.retracted, result.problems) == (1, [])
    assert await window(store) == ["u1", "second", "u2", "a3"]
    assert "a2" not in await sent(store)
    await check_settled(store, tmp_path / "s.jsonl", key="chat")


@pytest.mark.parametrize("content", [None, "shorter"])
async def test_an_edit_holds_only_on_its_own_branch(store, session, tmp_path, content):
    records = [*chain("u1", "a1", "u2", "a2"), edit("e", "a2", "a1", content), said("u3", "e")]
    await session(*records, said("u4", "a2"))
    assert await window(store) == ["u1", "a1", "u2", "a2", "u4"]
    await session(*records, said("u4", "a2"), said("a3", "u3", "assistant"))
    assert await window(store) == ["u1", *[content] * bool(content), "u2", "a2", "u3", "a3"]
    await check_settled(store, tmp_path / "s.jsonl", key="chat")


async def test_a_branch_that_begins_with_a_removed_message_is_left_whole(store, session):
    await session(
        *chain("u1", "a1"), edit("e", "a1", "a1"), *chain("a2", after="e"), said("u2", "u1")
    )
    assert await window(store) == ["u1", "u2"]


async def test_a_compaction_that_names_itself_keeps_nothing(store, session):
    result = await session(*chain("u1", "a1"), compaction("c", "a1", "c"), said("u2", "c"))
    assert (await window(store), result.problems) == (["u2"], [])


async def test_a_turn_that_ends_in_an_aborted_reply_is_marked(store, session):
    records = chain("u1", "a1", "u2", "a2", "u3", "a3")
    records[3]["message"]["stopReason"] = "aborted"
    await session(*records)
    assert await turns(store) == [
        (["u1", "a1"], False),
        (["u2", "a2"], True),
        (["u3", "a3"], False),
    ]


async def test_the_title_follows_the_file_until_it_is_changed_here(store, session):
    names = [event("session_info", f"n{n}", None, name=f"Name {n}") for n in range(3)]
    await session(*names[:1])
    await session(*names[:2])
    assert await title(store) == "Name 1"
    await store.update_metadata("chat", {"title": "Mine"})
    await session(*names)
    assert await title(store) == "Mine"


async def test_erased_text_returns_neither_in_a_title_nor_in_an_edit(store, session):
    records = [*chain("u1", "a1"), event("session_info", "n", "a1", name="Key sk-leaked")]
    await session(*records)
    await store.erase(text="sk-leaked", conversation="chat")
    await session(*records, edit("e", "n", "a1", "It is sk-leaked"))
    assert (await title(store), await window(store)) == ("Key [erased]", ["u1", "It is [erased]"])
    assert "leaked" not in repr(await dump(store))


async def test_a_system_messages_sections_are_its_text(store, session):
    sections = {"preamble": "Be brief.", "gone": None, "rules": "Use tabs."}
    prompt = {"role": "system", "content": "", "sections": sections, "timestamp": 1}
    result = await session(event("message", "s", None, message=prompt), said("u1", "s"))

    assert result.problems == []
    assert text_of((await log(store, kinds="message"))[0].message) == "Be brief.\nUse tabs."
