import io
import json
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
import zstandard

from tests.exchange.files import HEADER, chain, jsonl, load, problem_lines, run, said, window
from tests.exchange.test_export import fill, saved
from tests.support.stores import dump
from transcript import InvalidInput, Store
from transcript.exchange import branches, export, import_paths
from transcript.exchange.readers import openclaw

OPENCLAW = """
    CREATE TABLE session_nodes (session_key, current_session_id, spawned_by, parent_session_key);
    CREATE TABLE session_windows (session_id, session_key, created_at);
    CREATE TABLE transcript_events (session_id, seq, event_json, event_zstd);
    CREATE TABLE session_transcript_archives
        (session_id, session_key, reason, encoding, archive_blob);
"""


def database(path, script, *rows):
    with closing(sqlite3.connect(path)) as opened, opened:
        opened.executescript(script)
        for table, *cells in rows:
            opened.execute(f"INSERT INTO {table} VALUES ({','.join('?' * len(cells))})", cells)
    return path


@pytest.mark.parametrize(
    ("kind", "change"),
    [
        ("conversation", lambda row: row.update(session_id="nonsense")),
        ("conversation", lambda row: row.update(messages=99)),
        ("turn", lambda row: row.update(last_seq=99)),
        ("revision", lambda row: row.update(revision=2**40)),
        ("compaction", lambda row: row["body"].update(metadata="text")),
        ("compaction", lambda row: row["body"].update(first_kept_seq=10**30)),
        ("rewrite", lambda row: row["body"].update(seqs=[None])),
        ("call", lambda row: row["request"].update(base=1)),
    ],
)
async def test_an_export_whose_rows_disagree_is_refused_whole(store, tmp_path, kind, change):
    async with Store.open(tmp_path / "source.db") as source:
        await fill(source)
        path = await saved(source, tmp_path / "export.jsonl", "chat")
    rows = list(map(json.loads, path.read_bytes().splitlines()))
    change(next(row for row in rows if kind in (row["type"], row.get("kind"))))
    before = await dump(store)

    result = await load(store, jsonl(path, rows))

    assert result.status == "refused" and "damaged" in result.reason
    assert await dump(store) == before


async def test_an_export_that_repeats_a_row_far_from_the_first_is_refused(store, tmp_path):
    async with Store.open(tmp_path / "source.db") as source:
        await fill(source)
        path = await saved(source, tmp_path / "export.jsonl", "chat")
    *rows, end, last = map(json.loads, path.read_bytes().splitlines())
    again = next(row for row in rows if row["type"] == "turn")

    result = await load(store, jsonl(path, [*rows, again, end | {"rows": end["rows"] + 1}, last]))

    assert result.status == "refused" and f"Line {len(rows) + 1} " in result.reason


async def test_a_database_cell_of_the_wrong_type_stops_no_import(store, tmp_path):
    path = database(
        tmp_path / "agent.sqlite",
        OPENCLAW,
        ("session_windows", "s", 7, 1),
        ("transcript_events", "s", "1", json.dumps(said("u1", None)), None),
        ("transcript_events", "s", "2", None, 5),
    )
    [result] = await run(store, path)
    assert (await window(store, "7"), result.problem_count) == (["u1"], 1)


async def test_a_view_is_not_read_as_a_table_since_it_may_be_endless(store, tmp_path):
    script = """
        CREATE TABLE agent_sessions (session_id);
        CREATE VIEW agent_messages AS SELECT 1 id, 'a' session_id, '{}' message_data, 0 created_at;
    """
    assert (await load(store, database(tmp_path / "a.db", script))).status == "refused"


@pytest.mark.parametrize("limit", ["ARCHIVE_BYTES", "ARCHIVE_LINES"])
async def test_an_archive_that_unpacks_past_a_limit_is_refused(store, tmp_path, monkeypatch, limit):
    monkeypatch.setattr(openclaw, limit, 100, raising=False)
    packed = zstandard.compress(b"{}\n" * 101)
    row = ("session_transcript_archives", "s", "k", "reset", "zstd", packed)
    result = await load(store, database(tmp_path / "agent.sqlite", OPENCLAW, row))
    assert result.status == "refused" and "holds over" in result.reason


async def test_a_file_that_goes_to_and_fro_without_end_is_stopped(store, tmp_path, monkeypatch):
    monkeypatch.setattr(branches, "REREAD", 0, raising=False)
    records = [HEADER, *chain(*(f"u{n}" for n in range(99))), *chain(*(f"a{n}" for n in range(99)))]
    records += [{"type": "leaf", "targetId": name} for name in ("u98", "a98") * 50]
    result = await load(store, jsonl(tmp_path / "a.jsonl", records))
    assert result.status == "refused" and "earlier branches" in result.reason


async def test_a_record_too_deep_to_read_stops_only_its_own_file(store, tmp_path):
    content = '{"type":"search_result","source":"","content":' * 600 + "0" + "}" * 600
    message = f'{{"role":"user","content":[{content}]}}'
    deep = jsonl(
        tmp_path / "a.jsonl", [f'{{"type":"user","uuid":"u","sessionId":"s","message":{message}}}']
    )
    results = await run(store, deep, jsonl(tmp_path / "b.jsonl", [HEADER, said("u1", None)]))
    assert [each.status for each in results] == ["refused", "imported"]


async def test_a_rollback_that_cannot_be_read_is_reported(store, tmp_path):
    event = {"type": "event_msg", "payload": {"type": "thread_rolled_back", "num_turns": "1"}}
    assert problem_lines(await load(store, jsonl(tmp_path / "r.jsonl", [event]))) == [1]


@pytest.mark.parametrize(
    "first",
    [
        said("u1", None),
        {"type": "response_item", "payload": {}},
        {"sessionId": "s", "projectHash": "p"},
    ],
    ids=["pi", "codex", "gemini-cli"],
)
async def test_a_session_log_saved_as_one_list_is_not_read_without_its_branches(
    store, tmp_path, first
):
    (tmp_path / "a.json").write_text(json.dumps([first], indent=1))
    result = await load(store, tmp_path / "a.json")
    assert result.status == "refused" and "one record on each line" in result.reason


async def test_one_path_or_key_in_place_of_a_list_is_refused(store, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = jsonl(Path("log.jsonl"), [HEADER])
    for given in (path, str(path)):
        with pytest.raises(InvalidInput, match="even for one"):
            await anext(import_paths(store, given))
    with pytest.raises(InvalidInput, match="even for one"):
        await export(store, "chat", io.BytesIO())
