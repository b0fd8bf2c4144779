from pathlib import Path

import pytest

from engines import Host
from engines.testing import ScriptedModel
from tests.support.agents import run
from tests.support.messages import user
from tests.support.stores import dump, fill, run_sql
from transcript import NotFound, Replacement, Store
from transcript.db.schema import metadata


async def lived_in(store):
    """Entries 1-6 are messages, 7 a rewrite, 8 a compaction, and 9-10 a hosted turn."""
    entries = await fill(store, 3)
    await store.rewrite_transcript_entries("chat", [Replacement(entries[0].id, user("short"))])
    await store.create_successor("chat", summary="hello", first_kept_entry_id=entries[2].id)
    async with Host(store, system_prompt="Be brief.") as host:
        await run(host, "hosted", "question", ScriptedModel("answer"))
    await store.drafts.admit("chat", [user("under way")], advancement_key="next")
    await store.index()


DAMAGE = [
    ("log", "DELETE FROM transcript_entries WHERE seq = 3"),
    ("log", "UPDATE transcript_entries SET body = '{\"role' WHERE seq = 3"),
    ("log", "UPDATE transcript_entries SET body = replace(body, 'answer', 'a') WHERE seq = 4"),
    ("log", "UPDATE transcript_entries SET role = 'tool' WHERE seq = 3"),
    ("head", "DELETE FROM transcript_entries WHERE seq = 10"),
    ("head", "UPDATE transcript_conversations SET head_nonce = 1"),
    ("head", "UPDATE transcript_conversations SET turns = 9"),
    ("head", "UPDATE transcript_conversations SET last_key = 'turn-0'"),
    ("turns", "DELETE FROM transcript_turns WHERE first_seq = 3"),
    ("turns", "UPDATE transcript_turns SET last_seq = 5 WHERE first_seq = 3"),
    ("turns", "DELETE FROM transcript_entries WHERE seq IN (3, 4)"),
    ("revisions", "DELETE FROM transcript_revisions"),
    ("revisions", "UPDATE transcript_revisions SET body = ''"),
    ("revisions", "UPDATE transcript_entries SET revision = 1"),
    ("sessions", "UPDATE transcript_conversations SET session_id = '3-abc'"),
    ("sessions", "UPDATE transcript_entries SET body = replace(body, 'r_seq\":0', 'r_seq\":4')"),
    ("sessions", "UPDATE transcript_entries SET body = replace(body, 't_seq\":3', 't_seq\":30')"),
    ("sessions", "UPDATE transcript_entries SET body = '{}' WHERE seq = 8"),
    ("draft", "DELETE FROM transcript_draft_messages"),
    ("calls", "DELETE FROM transcript_texts"),
    ("calls", "UPDATE transcript_calls SET number = 2"),
    ("calls", "UPDATE transcript_calls SET request = replace(request, 'hosted', 'unknown')"),
    ("state", "UPDATE transcript_consumers SET position = 99"),
    ("index", "DELETE FROM transcript_documents WHERE (posting >> 6) % 256 = 3"),
    ("index", "UPDATE transcript_totals SET documents = 1"),
    ("database", "DELETE FROM transcript_conversations"),
]


async def test_each_kind_of_damage_is_caught_by_its_check(store):
    await lived_in(store)
    sound = await dump(store)

    def put_back(connection):
        for name, rows in sound.items():
            connection.execute(metadata.tables[name].delete())
            if rows:
                connection.execute(metadata.tables[name].insert(), [row._asdict() for row in rows])

    for check, statement in DAMAGE:
        await run_sql(store, statement.replace(":", "\\:"))
        assert check in {each.check for each in (await store.verify()).problems}, statement
        await store.backend.write(put_back)
    checked = await store.verify()
    assert (checked.conversations, checked.entries, checked.problems) == (1, 10, [])
    with pytest.raises(NotFound):
        await store.verify("mistyped")


async def test_a_missing_part_of_the_schema_is_caught(store):
    await run_sql(store, "ALTER TABLE transcript_notices RENAME TO elsewhere")
    try:
        [problem] = (await store.verify()).problems
    finally:
        await run_sql(store, "ALTER TABLE elsewhere RENAME TO transcript_notices")
    assert problem.text == "The schema lacks transcript_notices."


async def test_a_check_that_stops_at_the_index_keeps_what_it_found_in_the_log(store):
    await fill(store, 2)
    await run_sql(store, "DELETE FROM transcript_entries WHERE seq = 3")
    await run_sql(store, "ALTER TABLE transcript_documents RENAME TO elsewhere")
    try:
        checked = await store.verify("chat")
    finally:
        await run_sql(store, "ALTER TABLE elsewhere RENAME TO transcript_documents")

    assert (checked.conversations, checked.entries) == (1, 4)
    assert checked.problems[0].check == "log"
    assert checked.problems[-1].text.startswith("The check stopped.")


async def test_a_damaged_page_of_the_file_is_caught(sqlite_path):
    async with Store.open(sqlite_path) as store:
        await fill(store, 200)
    data = bytearray(Path(sqlite_path).read_bytes())
    page = data.index(b"userturn-100") // 2048 * 2048
    data[page : page + 2048] = bytes(2048)
    Path(sqlite_path).write_bytes(data)

    async with Store.open(sqlite_path, read_only=True) as store:
        assert (await store.verify()).problems[0].check == "database"


async def test_a_rebuild_mends_the_index_and_on_request_restarts_consumers(store):
    await lived_in(store)
    await run_sql(store, "DELETE FROM transcript_documents WHERE (posting >> 6) % 256 = 3")

    async def count(turn, lease):
        lease.state.put("turns", await lease.state.get("turns", 0) + 1)

    await store.consumers.catch_up("chat", "counter", count)

    assert await store.rebuild() == 1
    assert (await store.verify()).problems == []
    assert await store.search('"question 1"', conversation="chat")
    assert (await store.consumers.get("chat", "counter")).lag == 0
    await store.rebuild("chat", state=True)
    assert (await store.consumers.get("chat", "counter")).position == 0
    assert (await dump(store))["transcript_state"] == []
