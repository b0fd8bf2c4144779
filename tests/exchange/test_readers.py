import json
import sqlite3
from contextlib import closing
from datetime import UTC, datetime

import pytest
import zstandard
from langchain_core import messages as lc
from langchain_core.load import dumpd

from tests.exchange.files import (
    HEADER,
    chain,
    claude,
    jsonl,
    load,
    log,
    problem_lines,
    run,
    sent,
    window,
)
from transcript import InvalidInput, Store
from transcript.exchange import batches

CHAT = [{"role": "user", "content": "ok"}, {"role": "assistant", "content": "fine"}] * 2


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.json", json.dumps(CHAT)),
        ("a.json", "\ufeff" + json.dumps(CHAT, indent=1).replace("\n", "\r\n")),
        ("a.json", "[\n" + ",\n".join(map(json.dumps, CHAT)) + "\n]"),
        ("a.json", json.dumps({"score": float("nan"), "messages": CHAT})),
        ("a.json", json.dumps({"team": [{"role": "admin"}], "request": {"log": CHAT}}, indent=1)),
        ("a.json", "\n".join(map(json.dumps, CHAT))),
        ("a.jsonl", "\ufeff" + "\r\n\r\n".join(map(json.dumps, CHAT))),
        ("a.jsonl", "\n".join(json.dumps({"level": 1, "message": each}) for each in CHAT)),
    ],
    ids=range(8),
)
async def test_a_message_list_imports_however_it_was_saved(sqlite_path, tmp_path, name, text):
    (tmp_path / name).write_text(text)
    async with Store.open(sqlite_path) as store:
        result = await load(store, tmp_path / name)
        assert (result.turns, result.problems) == (2, [])
        assert (await store.window("chat")).messages == CHAT


async def test_a_request_keeps_its_system_prompt_and_its_other_fields(store, tmp_path):
    path = jsonl(tmp_path / "a.json", [{"model": "m", "system": "Be kind.", "messages": CHAT}])
    await load(store, path)
    system = {"role": "system", "content": "Be kind."}
    assert [entry.message for entry in await log(store)] == [system, *CHAT, {"model": "m"}]


async def test_each_line_of_wrappers_is_a_conversation(store, tmp_path):
    path = jsonl(tmp_path / "set.jsonl", [{"messages": CHAT}, "{", {"messages": CHAT[:2]}])
    found = [
        (each.session_key, each.messages, problem_lines(each)) for each in await run(store, path)
    ]
    assert found == [("set/1", 4, []), ("set/2", 0, [2]), ("set/3", 2, [])]


async def test_a_list_may_grow_but_not_change(store, tmp_path):
    path = tmp_path / "a.jsonl"
    await load(store, jsonl(path, CHAT[:1]))
    assert (await load(store, jsonl(path, CHAT))).messages == 3
    assert (await load(store, jsonl(path, [*CHAT[::-1], *CHAT]))).status == "conflict"
    assert (await store.window("chat")).messages == CHAT


async def test_a_folder_imports_what_it_can_and_names_the_rest(tmp_path):
    (tmp_path / "deep").mkdir()
    for name in ("chat.jsonl", "deep/chat.jsonl"):
        jsonl(tmp_path / name, CHAT)
    (tmp_path / "broken.json").write_text('[\n{"role": "user",\n')
    (tmp_path / "settings.json").write_text('{"theme": "dark"}')
    async with Store.open(tmp_path / "store.db") as store:
        results = await run(store, tmp_path, prefix="p/")
        with pytest.raises(InvalidInput, match="store itself"):
            await run(store, tmp_path / "store.db")
    assert [each.session_key or each.status for each in results] == [
        *("refused", "p/chat", "p/deep/chat", "skipped")
    ]
    assert "Line 3" in results[0].reason


async def test_an_interrupted_import_goes_on_where_it_stopped(store, tmp_path, monkeypatch):
    monkeypatch.setattr(batches, "_STEPS", 4)
    path = jsonl(tmp_path / "chat.jsonl", CHAT * 5)

    def interrupt(done, total):
        assert 0 < done < total
        raise EOFError

    with pytest.raises(EOFError):
        await run(store, path, progress=interrupt)
    assert len(await log(store)) == 4
    assert (await load(store, path)).messages == 16
    assert (await store.window("chat")).messages == CHAT * 5


async def test_an_import_leaves_work_for_consumers_and_a_turn_can_follow(store, tmp_path):
    await load(store, jsonl(tmp_path / "chat.jsonl", CHAT))
    flag = "SELECT unswept FROM transcript_conversations"
    assert await store.backend.read(lambda connection: connection.exec_driver_sql(flag).scalar())
    await store.commit_turn("chat", CHAT[:2], advancement_key="next", after_key="import:#2")
    assert (await store.conversation("chat")).turns == 3


async def test_claude_code_branches_only_where_a_prompt_goes_back(store, tmp_path):
    records = [claude("u1", None), claude("a1", "u1"), claude("a2", "u1"), claude("u2", "a1")]
    records += [claude("a3", "u2"), claude("u2", "a1"), claude("u3", "a1"), claude("a4", "u3")]
    result = await load(store, jsonl(tmp_path / "s.jsonl", records))
    assert (await window(store), problem_lines(result)) == (["u1", "a1", "a2", "u3", "a4"], [6])
    await load(store, jsonl(tmp_path / "s.jsonl", [*records, claude("u4", "a3")]))
    assert await window(store) == ["u1", "a1", "a2", "u2", "a3", "u4"]


async def test_no_record_is_lost_to_progress_siblings_or_a_parent_that_is_missing(store, tmp_path):
    records = [claude("u1", None), claude("a1", "u1")]
    records += [{"type": "progress", "uuid": "p", "parentUuid": "a1"}]
    for name in ("r1", "r2"):
        records.append(claude(name, "a1", [{"type": "tool_result", "content": name}]))
    records += [claude("a2", "p"), claude("u9", "a1") | {"isSidechain": True}]
    records += [claude("u2", "gone"), claude("a3", "gone too")]
    await load(store, jsonl(tmp_path / "claude.jsonl", records))
    assert await window(store) == ["u1", "a1", "r1", "r2", "a2", "u2", "a3"]
    assert [note.message["uuid"] for note in await log(store, kinds="note")] == ["p", "u9"]

    records = [HEADER, *chain("u1", "a1"), *chain("u2", "a2", after="gone")]
    await load(store, jsonl(tmp_path / "pi.jsonl", records), "pi")
    assert await window(store, "pi") == ["u1", "a1", "u2", "a2"]


async def test_an_empty_file_is_named_and_stops_no_other(store, tmp_path):
    results = await run(store, jsonl(tmp_path / "a.jsonl", []), jsonl(tmp_path / "b.jsonl", CHAT))
    assert "empty" in results[0].reason and results[1].messages == 4


async def test_codex_rolls_turns_back_and_keeps_chosen_messages_with_its_summary(store, tmp_path):
    def item(role, text):
        return {
            "type": "response_item",
            "payload": {"type": "message", "role": role, "content": text},
        }

    def event(kind, **fields):
        return {"type": "event_msg", "payload": {"type": kind, **fields}}

    records = [item("user", "one"), event("user_message"), item("assistant", "1")]
    records += [item("user", "two"), event("user_message"), item("assistant", "2")]
    records += [event("thread_rolled_back", num_turns=1)]
    await load(store, jsonl(tmp_path / "r.jsonl", records))
    assert await window(store) == ["one", "1"]
    payload = {"message": "", "replacement_history": [records[0]["payload"]]}
    await load(
        store, jsonl(tmp_path / "r.jsonl", [*records, {"type": "compacted", "payload": payload}])
    )
    assert await window(store) == []
    assert (await store.window("chat")).summary.endswith("user: one")


async def test_an_agents_sdk_database_imports_each_session(store, tmp_path):
    with closing(sqlite3.connect(tmp_path / "sessions.db")) as database, database:
        database.execute("CREATE TABLE agent_sessions (session_id)")
        database.execute(
            "CREATE TABLE agent_messages "
            "(id INTEGER PRIMARY KEY, session_id, message_data, created_at)"
        )
        rows = [*(("a", json.dumps(each)) for each in CHAT), ("b", "{"), ("b", json.dumps(CHAT[0]))]
        database.executemany(
            "INSERT INTO agent_messages VALUES (NULL, ?, ?, '2025-03-04 05:06:07')", rows
        )
    results = await run(store, tmp_path / "sessions.db")
    assert [(each.session_key, problem_lines(each)) for each in results] == [("a", []), ("b", [5])]
    assert (await store.window("a")).messages == CHAT
    assert (await log(store, "b"))[0].created_at == datetime(2025, 3, 4, 5, 6, 7, tzinfo=UTC)


async def test_a_running_openclaw_store_is_read_with_its_wal_and_its_archives(store, tmp_path):
    path, pack = tmp_path / "agent.sqlite", zstandard.compress
    texts = [json.dumps(record) for record in (HEADER, *chain("u1", "a1"))]
    cold = [
        {"kind": "event", "row": {"seq": n, "event_json": text}} for n, text in enumerate(texts)
    ]
    with closing(sqlite3.connect(path, isolation_level=None)) as database:
        database.executescript("""
            PRAGMA journal_mode=WAL;
            CREATE TABLE session_nodes
                (session_key, current_session_id, spawned_by, parent_session_key);
            CREATE TABLE session_windows (session_id, session_key, created_at);
            CREATE TABLE transcript_events (session_id, seq, event_json, event_zstd);
            CREATE TABLE session_transcript_cold_archives (session_id, archive_name, archive_blob);
            CREATE TABLE session_transcript_archives
                (session_id, session_key, reason, encoding, archive_blob);
            INSERT INTO session_nodes VALUES ('k', 'new', NULL, NULL);
            INSERT INTO session_windows VALUES ('new', 'k', 2), ('cold', 'k', 1);
        """)
        events = [(0, texts[0], None), (1, None, pack(texts[1].encode())), (2, None, b"rubbish")]
        database.executemany("INSERT INTO transcript_events VALUES ('new', ?, ?, ?)", events)
        database.execute(
            "INSERT INTO session_transcript_cold_archives VALUES ('cold', '', ?)",
            [pack("\n".join(map(json.dumps, cold)).encode())],
        )
        archives = [("old", "reset"), ("gone", "deleted"), ("new", "reset")]
        database.executemany(
            "INSERT INTO session_transcript_archives VALUES (?, 'k', ?, 'zstd', ?)",
            [(*archive, pack("\n".join(texts).encode())) for archive in archives],
        )
        wal = tmp_path / "agent.sqlite-wal"
        before = wal.read_bytes()
        deleted, earlier, result = await run(store, path)
        assert wal.read_bytes() == before
    assert (deleted.status, earlier.status) == ("skipped", "skipped")
    assert "gone of 'k' is left out, since it was deleted" in deleted.reason
    assert "new of 'k' is left out, for a later state" in earlier.reason
    assert (result.messages, result.resets, problem_lines(result)) == (5, 2, [3])
    assert await window(store, "k") == ["u1"]


async def test_an_unfamiliar_role_is_stored_and_reported(store, tmp_path):
    path = jsonl(tmp_path / "a.jsonl", [{"role": "USER", "content": "hi"}, {"content": "?"}, *CHAT])
    result = await load(store, path)
    assert (result.messages, result.notes, problem_lines(result)) == (5, 1, [1, 2])


async def test_an_erasure_excuses_only_the_messages_that_it_changed(store, tmp_path):
    path = tmp_path / "a.jsonl"
    leak = {"role": "user", "content": "sk-leaked"}
    await load(store, jsonl(path, [leak, *CHAT]))
    await store.erase(text="sk-leaked", conversation="chat")
    assert (await load(store, jsonl(path, [leak, *CHAT, CHAT[0]]))).messages == 1

    other = [{"role": "user", "content": f"other {n}"} for n in range(8)]
    assert (await load(store, jsonl(path, other))).status == "conflict"
    assert await window(store) == ["[erased]", "ok", "fine", "ok", "fine", "ok"]


async def test_no_list_of_a_document_is_passed_over_in_silence(store, tmp_path):
    path = tmp_path / "set.json"
    path.write_text(json.dumps({"train": [{"messages": CHAT}] * 2, "test": [{"messages": CHAT}]}))
    found = {result.session_key: result.messages for result in await run(store, path)}
    assert found == {"set/train/1": 4, "set/train/2": 4, "set/test/1": 4}

    path.write_text(json.dumps({"one": {"messages": CHAT}, "two": {"messages": CHAT}}))
    result = await load(store, path)
    assert (result.messages, result.notes, result.problem_count) == (4, 1, 1)


@pytest.mark.parametrize(
    "message",
    [
        {"content": [{"type": "text", "value": "Where?"}]},
        {"content": [{"type": "input_text", "text": {"value": "Where?"}}]},
        {"content": [{"type": "markdown", "body": "Where?"}]},
        {"content": "", "text": "Where?"},
    ],
    ids=range(4),
)
async def test_text_that_would_read_as_empty_is_reported(sqlite_path, tmp_path, message):
    picture = {"type": "image_url", "image_url": {"url": "https://example.com/a.png"}}
    fine = {"role": "user", "content": [picture, {"type": "text", "text": ""}]}
    async with Store.open(sqlite_path) as store:
        result = await load(store, jsonl(tmp_path / "a.jsonl", [fine, {"role": "user"} | message]))
    assert (result.messages, problem_lines(result)) == (2, [2])


async def test_sharegpt_becomes_chat_with_its_calls_answered(store, tmp_path):
    call = json.dumps({"name": "weather", "arguments": {"city": "Oslo"}})
    said = {"human": "Rain?", "function_call": call, "observation": "Wet", "gpt": "Yes."}
    turns = [{"from": speaker, "value": value} for speaker, value in said.items()]
    payments = [{"from": "0x1", "to": "0x2", "value": "5"}]
    items = [{"conversations": turns, "system": "Be brief."}, {"conversations": turns[2:]}]
    (tmp_path / "set.json").write_text(json.dumps(items))
    (tmp_path / "other.json").write_text(json.dumps(payments))

    results = await run(store, tmp_path / "set.json", tmp_path / "other.json")

    assert [(each.status, each.problems) for each in results] == [("imported", [])] * 2 + [
        ("refused", [])
    ]
    assert await window(store, "set/1") == ["Be brief.", "Rain?", "", "Wet", "Yes."]
    request = await sent(store, "set/1")
    assert "Oslo" in request and '"role": "tool"' in request
    assert "Wet" in await sent(store, "set/2")


@pytest.mark.parametrize("form", [lc.message_to_dict, dumpd, lc.BaseMessage.model_dump])
async def test_each_of_langchains_dumps_is_stored_exactly(store, tmp_path, form):
    messages = [
        lc.HumanMessage("Rain?"),
        lc.AIMessage("", tool_calls=[{"id": "c", "name": "weather", "args": {}}]),
        lc.ToolMessage("Wet", tool_call_id="c"),
        lc.AIMessage("Yes."),
    ]
    dumped = list(map(form, messages))

    result = await load(store, jsonl(tmp_path / "a.json", [{"messages": dumped}]))

    assert (result.turns, result.problems) == (1, [])
    assert (await store.window("chat")).messages == dumped
    assert '"role": "tool"' in await sent(store)
