import json

import pytest
import zstandard

from tests.exchange.files import (
    check_settled,
    jsonl,
    load,
    problem_lines,
    run,
    sent,
    title,
    turns,
    window,
)

A, B, C, D = (f"019f0000-0000-7000-8000-00000000000{end}" for end in "abcd")


def record(kind, /, **payload):
    return {"type": kind, "payload": payload}


def item(role, text):
    return record("response_item", type="message", role=role, content=text)


def event(kind, **fields):
    return record("event_msg", type=kind, **fields)


def turn(text):
    typed = event("item_completed", item={"type": "UserMessage"})
    return [item("user", text), typed, item("assistant", text.upper()), event("task_complete")]


def rollout(folder, ids, *records, after=None, day=1, **header):
    """`after` is the file that it takes over from, and how many lines of that stay."""
    first = 0
    if after:
        lines = after[0].read_bytes().splitlines(keepends=True)[: after[1]]
        first = json.loads(lines[-1])["ordinal"] + 1
        end = {"end_ordinal_exclusive": first, "end_byte_offset": sum(map(len, lines))}
        header["history_base"] = {"thread_id": after[0].stem[-36:], **end}
    path = folder / f"sessions/2026/09/0{day}/rollout-2026-09-0{day}T10-00-00-{'_'.join(ids)}.jsonl"
    path.parent.mkdir(parents=True, exist_ok=True)
    records = [record("session_meta", id=ids[0], **header), *records]
    return jsonl(path, [each | {"ordinal": n} for n, each in enumerate(records, first)])


def compress(path):
    packed = path.with_suffix(".jsonl.zst")
    packed.write_bytes(zstandard.compress(path.read_bytes()))
    path.unlink()
    return packed


async def test_a_rollout_is_the_same_conversation_once_it_is_compressed(store, tmp_path):
    path = rollout(tmp_path, [A], *turn("one"))
    await run(store, path)
    compress(rollout(tmp_path, [A], *turn("one"), *turn("two")))
    [result] = await run(store, tmp_path / "sessions")
    assert (result.session_key, result.messages) == (path.stem, 2)


@pytest.mark.parametrize("line_end", [b"\n", b"\r\n"])
@pytest.mark.parametrize("asked", ["folder", "each", "last"])
async def test_a_reverted_thread_is_one_conversation(store, tmp_path, asked, line_end):
    first = rollout(tmp_path, [A], *turn("one"), *turn("undone"))
    second = rollout(tmp_path, [A, B], *turn("undone too"), after=(first, 5), day=2)
    third = rollout(tmp_path, [A, C], *turn("two"), *turn("gone"), after=(first, 5), day=2)
    last = rollout(tmp_path, [A, D], *turn("three"), after=(third, 5), day=3)
    first.write_bytes(first.read_bytes().replace(b"\n", line_end))
    paths = {
        "folder": [tmp_path / "sessions"],
        "each": [compress(first), second, third, last],
        "last": [last],
    }

    results = await run(store, *paths[asked])

    assert {(each.session_key, each.problem_count) for each in results} == {(first.stem, 0)}
    assert await window(store, first.stem) == ["one", "ONE", "two", "TWO", "three", "THREE"]
    assert sum(each.retracted for each in results) == 6
    await check_settled(store, tmp_path / "sessions")


async def test_a_fork_begins_with_what_it_inherits_or_says_what_is_missing(store, tmp_path):
    first = rollout(tmp_path, [A], *turn("one"), *turn("later"))
    fork = rollout(tmp_path, [B], *turn("two"), after=(first, 5), day=2)
    await run(store, tmp_path / "sessions")
    assert await window(store, first.stem) == ["one", "ONE", "later", "LATER"]
    assert await window(store, fork.stem) == ["one", "ONE", "two", "TWO"]

    first.unlink()
    result = await load(store, fork)
    assert await window(store) == ["two", "TWO"] and A in result.problems[0]["reason"]


async def test_a_subagent_is_linked_and_hears_its_task(store, tmp_path):
    parent = rollout(tmp_path, [A], *turn("one"))
    content = [{"type": "input_text", "text": "Find trains"}, {"encrypted_content": "x"}]
    task = record("response_item", type="agent_message", author="/root", content=content)
    more = record("inter_agent_communication", author="/root", content="And buses")
    source = {"subagent": {"thread_spawn": {"parent_thread_id": A}}}
    child = rollout(tmp_path, [B], task, more, item("assistant", "Found"), source=source, day=2)

    results = await run(store, child, parent, prefix="p/")

    assert [each.problems for each in results] == [[], []]
    [linked] = await store.subagents.children(f"p/{parent.stem}")
    assert linked.session_key == f"p/{child.stem}"
    request = await sent(store, linked.session_key)
    assert all(text in request for text in ("Find trains", "encrypted", "And buses"))


async def test_an_aborted_turn_is_marked_and_no_other(store, tmp_path):
    marker = "<turn_aborted>The user interrupted.</turn_aborted>"
    records = [*turn("one"), event("turn_aborted"), *turn("two")[:3], item("user", marker)]
    records += [event("turn_aborted"), item("user", "three"), event("turn_aborted"), *turn("four")]
    await load(store, rollout(tmp_path, [A], *records))
    assert await turns(store) == [
        (["one", "ONE"], False),
        (["two", "TWO", marker], True),
        (["three"], True),
        (["four", "FOUR"], False),
    ]


async def test_newer_records_are_notes_unless_a_model_would_read_them(store, tmp_path):
    records = [*turn("one"), *turn("two"), event("thread_rolled_back", num_turns=1)]
    records += [record("security_risk_score", score=1), record("response_item", type="marker")]
    records += [event("thread_name_updated", thread_name="Trains")]
    records += [record("response_item", type="new_output", output="Text")]
    result = await load(store, rollout(tmp_path, [A], *records))
    assert (await window(store), await title(store)) == (["one", "ONE"], "Trains")
    assert problem_lines(result) == [len(records) + 1]


async def test_an_early_rollout_has_bare_items(store, tmp_path):
    header, state = (
        {"id": A, "timestamp": "2025-08-01", "instructions": None},
        {"record_type": "state"},
    )
    records = [header, state, item("user", "one")["payload"], state]
    result = await load(store, jsonl(tmp_path / "rollout.jsonl", records))
    assert (result.format, result.problems, await window(store)) == ("codex", [], ["one"])
