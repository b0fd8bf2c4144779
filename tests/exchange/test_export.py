import json

import pytest
from sqlalchemy import select

from benchmarks.workload import record_call
from tests.exchange.files import jsonl, log, run
from tests.support.messages import exchange, user
from tests.support.secrets import SECRET, holders
from tests.support.stores import run_sql
from transcript import Replacement, Store, StoreError
from transcript.db import schema
from transcript.exchange import dump, export, session_keys

ODD = {"role": "user", "content": "\0 \ud83d \u2028\n", "z": 10**30, "a": 0.1}


async def fill(store):
    """Some of everything that an export carries."""
    first = await store.commit_turn(
        "chat", [ODD, *exchange(0)], advancement_key="t0", metadata={"n": 1}, pinned=[0]
    )
    await store.rewrite_transcript_entries("chat", [Replacement(first.entries[1].id, user("new"))])
    await store.add_note("chat", {"seen": True}, advancement_key="n")
    await store.create_successor("chat", summary="So far.")
    second = await store.commit_turn("chat", exchange(1), advancement_key="t1")
    await store.retract("chat", from_entry_id=second.entries[1].id)
    await store.update_metadata("chat", {"owner": "é"})
    await store.fork("chat", "chat/fork")
    await store.reset("chat/fork")
    await store.subagents.spawn("chat", "chat/agent", mode="isolated", ttl=None)
    await record_call(store, "chat", last=1, model="m", system_prompt="Be kind.")
    for key in ("chat", "only a draft"):
        await (await store.drafts.admit(key, [user("more")], advancement_key="t2")).release()


async def saved(store, path, *keys):
    with path.open("wb") as out:
        await export(store, keys or await session_keys(store), out)
    return path


@pytest.fixture
async def source(tmp_path):
    async with Store.open(tmp_path / "source.db") as opened:
        await fill(opened)
        yield opened


async def test_a_store_moves_whole_from_sqlite(source, store, tmp_path, monkeypatch):
    monkeypatch.setattr(dump, "_PAGE", 2)
    path = await saved(source, tmp_path / "all.jsonl")
    assert [each.status for each in await run(store, path)] == ["imported"] * 4

    async def seen(each):
        entries = await log(each)
        return [
            (await each.conversations()).items,
            entries,
            await log(each, "chat/fork"),
            await each.sessions("chat"),
            await each.revisions("chat", entries[1].id),
            (await each.window("chat")).messages,
            await each.turn("chat", "t0"),
            await each.drafts.list(),
            await each.calls.request("chat", 1),
            await each.subagents.children("chat"),
            await each.delete("chat", dry_run=True),
            (await saved(each, tmp_path / "again.jsonl")).read_bytes(),
        ]

    assert await seen(store) == await seen(source)
    assert {each.messages for each in await run(store, path)} == {0}
    retry = await store.commit_turn("chat", [ODD, *exchange(0)], advancement_key="t0")
    assert (retry.status, retry.differs) == ("duplicate", False)
    assert (await (await store.drafts.resume("chat")).abort()).messages == [user("more")]
    flags = select(schema.conversations.c.unswept)
    assert all(await store.backend.read(lambda connection: connection.scalars(flags).all()))


async def test_a_later_export_brings_a_conversation_up_to_date(source, store, tmp_path):
    early = await saved(source, tmp_path / "early.jsonl")
    await run(store, early)
    await (await source.drafts.resume("chat")).abort()
    await source.restore("chat", (await log(source))[1].id)
    results = await run(store, await saved(source, tmp_path / "late.jsonl"), early)
    assert sum(each.messages for each in results) == 1
    assert await log(store) == await log(source)
    assert (await store.delete("chat", dry_run=True)).surviving_forks == ["chat/fork"]


async def test_an_export_never_replaces_what_was_added_here(source, store, tmp_path):
    await run(store, await saved(source, tmp_path / "a.jsonl", "chat/fork"))
    await store.commit_turn("chat/fork", exchange(2), advancement_key="here")
    await source.commit_turn("chat/fork", exchange(3), advancement_key="there")
    before, path = (
        await log(store, "chat/fork"),
        await saved(source, tmp_path / "a.jsonl", "chat/fork"),
    )
    assert [each.status for each in await run(store, path)] == ["conflict"]
    assert await log(store, "chat/fork") == before
    await run(store, path, key="copy")
    assert await log(store, "copy") == await log(source, "chat/fork")
    assert (await store.conversation("copy")).forked_from == "chat"


async def test_a_damaged_export_stores_no_part_of_a_conversation(source, store, tmp_path):
    lines = (await saved(source, tmp_path / "a.jsonl", "chat")).read_text().split("\n")[:-1]
    for number in range(1, len(lines) - 1):
        before, line, after = lines[:number], lines[number], lines[number + 1 :]
        for damaged in (before, before + after, [*before, line[:20], *after]):
            results = await run(store, jsonl(tmp_path / "b.jsonl", damaged))
            assert {each.status for each in results} == {"refused"}
    assert await session_keys(store) == []


async def test_a_later_export_leaves_no_row_of_what_it_replaces(store, tmp_path):
    async with Store.open(tmp_path / "source.db") as source:
        await source.commit_turn("chat", [user(SECRET)], advancement_key="t0")
        await run(store, await saved(source, tmp_path / "1.jsonl"))
        await source.erase(text=SECRET, everywhere=True)
        await run(store, await saved(source, tmp_path / "2.jsonl"))
    assert await holders(store) == []


async def test_an_export_has_no_bare_control_and_its_drafts_are_counted(store, tmp_path):
    message = user("\x1b[2J \x9b2J \x85 \u2028 \u202e é")
    await (await store.drafts.admit("chat", [message], advancement_key="t0")).release()
    path = await saved(store, tmp_path / "a.jsonl")
    assert path.read_text().replace("\n", "").isprintable()
    [result] = await run(store, path, key="copy")
    assert (result.drafts, (await store.drafts.get("copy")).messages) == (1, [message])


@pytest.mark.parametrize(
    ("where", "change"),
    [
        ({"type": "conversation"}, {"updated_at": 2**62}),
        ({"kind": "message"}, {"role": "\x1b[2J"}),
        ({"kind": "compaction"}, {"body": {}}),
    ],
    ids=["time", "role", "summary"],
)
async def test_a_value_that_would_break_reading_is_refused(store, source, tmp_path, where, change):
    path = await saved(source, tmp_path / "a.jsonl", "chat")
    records = [json.loads(line) for line in path.read_bytes().splitlines()]
    next(each for each in records if where.items() <= each.items()).update(change)
    [result] = await run(store, jsonl(path, records))
    assert (result.status, "is damaged" in result.reason) == ("refused", True)
    assert await session_keys(store) == []


@pytest.mark.parametrize(
    "damage",
    [
        "UPDATE transcript_entries SET body = '{oops' WHERE seq = 2 AND conversation_id = 1",
        "DELETE FROM transcript_entries WHERE seq = 2 AND conversation_id = 1",
        "DELETE FROM transcript_turns WHERE conversation_id = 1",
        "UPDATE transcript_conversations SET metadata = '{oops' WHERE id = 1",
        "UPDATE transcript_entries SET body = CAST(x'ff' AS TEXT)"
        " WHERE seq = 2 AND conversation_id = 1",
    ],
    ids=["body", "entry", "turns", "metadata", "unreadable"],
)
async def test_a_damaged_conversation_is_named_and_costs_no_other(source, store, tmp_path, damage):
    await run_sql(source, damage)

    with pytest.raises(StoreError, match="'chat'") as raised:
        await saved(source, tmp_path / "a.jsonl")

    results = await run(store, tmp_path / "a.jsonl")
    assert [each.status for each in results] == ["refused"] + ["imported"] * 3
    assert raised.value.session_keys == ["chat"]
    assert await log(store, "chat/fork") == await log(source, "chat/fork")
    records = [json.loads(line) for line in (tmp_path / "a.jsonl").read_bytes().splitlines()]
    kept = [each.get("body") or each.get("metadata") for each in records]
    assert ("{oops" in kept) == ("{oops" in damage)


async def test_damage_to_what_stays_behind_does_not_trouble_an_export(source, tmp_path):
    await source.index()
    await run_sql(source, "UPDATE transcript_consumers SET position = 999")
    assert (await source.verify("chat")).problems
    await saved(source, tmp_path / "a.jsonl")


async def test_branches_move_with_a_conversation(store, tmp_path):
    async with Store.open(tmp_path / "source.db") as source:
        await source.commit_turn("chat", exchange(0), advancement_key="a")
        await source.commit_turn("chat", exchange(1), advancement_key="b", replaces="a")
        await source.switch_branch("chat", "a")
        await run(store, await saved(source, tmp_path / "all.jsonl"))
        assert await store.branches("chat", "b") == await source.branches("chat", "b")

    assert (await store.window("chat")).messages == exchange(0)
    await store.switch_branch("chat", "b")
    assert (await store.window("chat")).messages == exchange(1)
