import asyncio
import base64
import io
import itertools
import json
import shutil
import subprocess
import sys
from hashlib import blake2b
from itertools import count

import pytest
from sqlalchemy import Text, select, type_coerce
from sqlalchemy.util import await_

from engines import Host
from engines.testing import ScriptedModel
from tests.conftest import unavailable
from tests.support import postgres
from tests.support.agents import run
from tests.support.messages import reply, user
from tests.support.people import Paused, shows
from tests.support.secrets import files_holding, holders
from tests.support.stores import dump, encrypted_columns, fill, run_sql, stalled, stored, until
from transcript import (
    Busy,
    Damaged,
    InvalidInput,
    MissingExtra,
    Replacement,
    Store,
    Unavailable,
    WrongEncryptionKey,
)
from transcript.calls.requests import text_of
from transcript.db import keys, schema
from transcript.db.encryption import Key
from transcript.exchange import export, import_paths
from transcript.maintenance import erasure, finding, rekeying
from transcript.search import ranking, search_index
from transcript.search.queries import Question

OLD, NEW, OTHER = (bytes([number]) * 32 for number in (1, 2, 3))
CANARY = "zqcanaryxw"

# The text that a copy of the database shows. The manual lists the same.
VISIBLE = {
    "conversations": "session_key session_id last_key forked_from",
    "entries": "kind role advancement_key",
    "turns": "advancement_key",
    "drafts": "advancement_key after_key replaces",
    "draft_messages": "role",
    "queue": "advancement_key",
    "consumers": "name skipped deleted_key",
    "subscriptions": "name prefix",
    "state": "owner name",
    "calls": "advancement_key session_id engine model repairs",
    "texts": "digest",
    "subagents": "parent_key mode engine reason ancestor_key",
    "notices": "kind name",
    "removals": "session_key rule",
    "keys": "id state",
    "tokens": "digest id name prefix",
    "deletions": "digest",
}


@pytest.fixture(autouse=True)
def no_keys_unless_given(monkeypatch):
    monkeypatch.delenv(keys.VARIABLE, raising=False)


@pytest.fixture
def sqlite_path(tmp_path):
    return str(tmp_path / "store.db")


@pytest.fixture
async def postgres_url(postgres_database):
    return await postgres.new_schema(postgres_database)


def opened(location, *given, **options):
    return Store.open(location, encryption_keys=given or None, **options)


async def plant(store):
    """Put the canary in every encrypted column. Returns a turn that is still running."""
    key, about = "chat", {"about": CANARY}
    said = [user(f"{CANARY} one"), reply(f"{CANARY} two")]
    first = await store.commit_turn(key, said, advancement_key="a", metadata=about)
    await store.rewrite_transcript_entries(key, [Replacement(first.entries[1].id, reply(CANARY))])
    await store.update_metadata(key, about)
    await store.add_note(key, about)
    await store.create_successor(key, summary=CANARY, metadata=about)
    await store.notices.post("kind", key, about, live_for=60)
    state = store.consumers.state((await store.window(key)).target, "owner")
    state.put("name", CANARY)
    await state.save()

    async def failing(*_):
        raise RuntimeError(CANARY)

    host = Host(store, system_prompt=CANARY, background=False)
    with pytest.raises(RuntimeError):
        await run(host, "b", CANARY, failing, conversation=key)
    await run(host, "b", CANARY, ScriptedModel(CANARY), conversation=key)
    await store.fork(key, f"{key}/fork", metadata=about)
    await store.index()
    await store.consumers.catch_up(key, "consumer", failing)
    thought = {"type": "thinking", "thinking": CANARY, "signature": "c2ln"}
    thinker = ScriptedModel(reply([thought, {"type": "text", "text": CANARY}]))
    async with Host(store, dialect="anthropic", background=False) as other:
        await run(other, "a", CANARY, thinker, conversation=f"{key}/thinking")

    model = Paused("never", emits=[CANARY])
    turn = asyncio.create_task(run(host, "c", CANARY, model, conversation=key, metadata=about))
    await model.called.wait()
    assert await host.steer(key, CANARY, advancement_key="d")

    await shows(store, CANARY)
    return turn, model, host


async def finish(turn, model, host):
    model.script = ScriptedModel("one", "two")
    model.go.set()
    await turn
    await host.close()


async def as_stored(store):
    """By column, the values that the database has."""

    def values(connection):
        raw = {str(each): type_coerce(each, Text) for each in encrypted_columns()}
        return {
            name: [*connection.scalars(select(value).where(value.is_not(None)))]
            for name, value in raw.items()
        }

    return await store.backend.read(values)


async def shown_by_a_copy(store, tmp_path):
    """What betrays the canary: the file, its WAL or a dump, a digest, or the index."""
    if store.database == "sqlite":
        found = files_holding(store.backend.path, CANARY)
    else:
        shutil.which("pg_dump") or unavailable("no pg_dump: install PostgreSQL's client programs")
        await store.backup(archive := tmp_path / "archive")
        sql = subprocess.run(["pg_restore", "-f-", archive], capture_output=True, check=True).stdout
        archive.unlink()
        assert b"COPY " in sql
        found = ["dump"] * (CANARY.encode() in sql)
    for _, digest, body in (await dump(store))["transcript_texts"]:
        found += ["digest"] * (digest == blake2b(body.encode(), digest_size=12).hexdigest())
    codes, whole = ranking.codes(Question(CANARY, "all")), [search_index.Part()]
    guessed = await store.backend.read(search_index.postings, codes, whole, 100, True)
    return found + ["index"] * any(guessed)


async def hits(store, word=CANARY):
    found = await store.search(word, everywhere=True, limit=1000)
    return sorted((hit.session_key, hit.entry.seq) for hit in found)


async def readable(store):
    calls = await store.calls.list("chat")
    requests = [await store.calls.request("chat", call.number) for call in calls]
    sizes = (await store.stats()).sizes
    entries = (await store.read("chat", kinds="all")).entries
    return entries, calls, requests, sizes, await store.drafts.get("chat"), await hits(store)


def test_every_text_column_is_encrypted_or_known_to_be_visible():
    visible = {
        name.removeprefix("transcript_"): names
        for name, table in schema.metadata.tables.items()
        if (names := " ".join(each.name for each in table.c if isinstance(each.type, Text)))
    }
    assert visible == VISIBLE


async def test_no_copy_of_the_database_shows_what_was_said(location, tmp_path):
    async with opened(location, NEW) as store:
        running = await plant(store)

        for name, values in (await as_stored(store)).items():
            assert values and all(each.startswith(Key(NEW).tag) for each in values), name
        assert await shown_by_a_copy(store, tmp_path) == []
        assert ("chat", 1) in await hits(store)
        assert (await store.calls.request("chat", 1)).system_prompt == CANARY
        await finish(*running)
        assert (await store.verify()).problems == []


@pytest.mark.parametrize("before", [(), (OLD,)], ids=["plain", "rotated"])
async def test_a_rekey_leaves_only_the_newest_key_needed_and_nothing_changed_for_readers(
    location, tmp_path, before
):
    async with opened(location, *before) as old:
        running = await plant(old)
        if not before:
            assert {"digest", "index"} < {*await shown_by_a_copy(old, tmp_path)}
        expected, digests = await readable(old), (await dump(old))["transcript_texts"]
        values = sum(map(len, (await as_stored(old)).values()))

        async with opened(location, NEW, *before) as store:
            assert await readable(store) == expected
            result = await store.rekey()
            assert (await store.rekey()).values == 0

        with pytest.raises(WrongEncryptionKey):
            await finish(*running)
        await running[-1].close()

    assert result.to_json() == {
        "key_id": Key(NEW).id,
        "retired": [Key(each).id for each in before],
        "values": values,
        "complete": True,
    }
    async with opened(location, NEW) as store:
        assert await readable(store) == expected
        assert await shown_by_a_copy(store, tmp_path) == []
        assert not {row.digest for row in digests} & {
            row.digest for row in (await dump(store))["transcript_texts"]
        }
        assert (await store.verify()).problems == []


async def test_a_rekey_that_is_cut_short_anywhere_leaves_a_whole_store_and_goes_on(
    location, tmp_path, monkeypatch
):
    monkeypatch.setattr(rekeying, "_ROWS", 3)
    monkeypatch.setattr(rekeying, "_CONVERSATIONS", 1)
    async with opened(location) as plain, Host(plain, system_prompt=CANARY) as host:
        for key in ("chat", "other"):
            for n in range(2):
                await run(host, f"{n}", CANARY, ScriptedModel("answer"), conversation=key)
        await plain.index()
        expected = await readable(plain)

    async with opened(location, NEW) as store:
        write, cuts = store.backend.write, 0

        async def failing(operation, *arguments):
            nonlocal cuts
            result = await write(operation, *arguments)
            if operation.__name__ in ("rewrite", "_hash_afresh"):
                cuts += 1
                raise Unavailable("The answer was lost.")
            return result

        monkeypatch.setattr(store.backend, "write", failing)
        while True:
            try:
                await store.rekey()
                break
            except Unavailable:
                assert await readable(store) == expected and cuts < 30
                assert (await store.verify()).problems == []

        assert cuts > 6 and await shown_by_a_copy(store, tmp_path) == []


async def test_turns_forks_and_searches_go_on_during_a_rekey(location, monkeypatch):
    monkeypatch.setattr(rekeying, "_ROWS", 8)
    async with opened(location, OLD) as old:
        for key in ("a", "b"):
            await fill(old, 20, key=key, make=lambda n: [user(f"{CANARY} {n}")])
        await old.index()

    async with (
        opened(location, NEW, OLD) as store,
        opened(location, NEW, OLD) as other,
        Host(other, system_prompt="Be brief.") as host,
    ):
        write, writes, second_turn = store.backend.write, itertools.count(1), asyncio.Event()

        async def paced(*arguments, **options):
            if next(writes) == 4:  # or a slow first turn might outlast the whole rekey
                await second_turn.wait()
            return await write(*arguments, **options)

        monkeypatch.setattr(store.backend, "write", paced)
        rekey, turns = asyncio.create_task(store.rekey()), 0
        while not rekey.done():
            turns += 1
            if turns == 2:
                second_turn.set()
            await run(host, f"new-{turns}", CANARY, ScriptedModel("answer"), conversation="a")
            assert len(await other.search(CANARY, conversation="a", limit=999)) == 20 + turns
            if turns < 4:
                await other.fork("b", f"fork-{turns}")
        await rekey

    async with opened(location, NEW) as store:
        assert turns > 1 and len(await stored(store, "a")) == 20 + 2 * turns
        assert (await store.verify()).problems == []


async def test_a_rekey_finds_rows_that_were_copied_to_where_it_had_been(location, monkeypatch):
    monkeypatch.setattr(rekeying, "_ROWS", 2)
    async with opened(location, OLD) as old:
        await (await old.drafts.admit("early", [user("never mind")], advancement_key="k")).discard()
        await fill(old, 3)

    async with opened(location, NEW, OLD) as store:
        write = store.backend.write

        async def forking(operation, *arguments):
            if operation.__name__ == "rewrite":
                monkeypatch.setattr(store.backend, "write", write)
                await store.fork("chat", "early")
            return await write(operation, *arguments)

        monkeypatch.setattr(store.backend, "write", forking)
        await store.rekey()

    async with opened(location, NEW) as store:
        assert await stored(store, "early") == await stored(store)


async def test_an_erasure_misses_no_text_that_a_rekey_renames_meanwhile(location, monkeypatch):
    monkeypatch.setattr(finding, "BATCH_BYTES", 1)

    def digests(prompt):
        body = json.dumps({"value": prompt}, separators=(",", ":"))
        return text_of(body).digest, text_of(body, Key(NEW).secret).digest

    # The text that holds it begins as the last, and is renamed to be the first.
    others = [f"harmless {n}" for n in range(3)]
    named = [each for prompt in others for each in digests(prompt)]
    prompts = (f"{CANARY} {n}" for n in count())
    secret = next(p for p in prompts if digests(p)[0] > max(named) and digests(p)[1] < min(named))
    async with opened(location) as plain:
        for number, prompt in enumerate([*others, secret]):
            async with Host(plain, system_prompt=prompt) as host:
                await run(host, f"{number}", "question", ScriptedModel("answer"))

    async with opened(location, NEW) as store, opened(location, NEW) as other:
        read = store.backend.read

        async def rekeying_among_texts(operation, *arguments, **options):
            found = await read(operation, *arguments, **options)
            at = found.next if operation is erasure.find else None
            if at and erasure.COLUMNS[at.column].table in (schema.texts, schema.calls):
                monkeypatch.setattr(store.backend, "read", read)
                await other.rekey()
            return found

        monkeypatch.setattr(store.backend, "read", rekeying_among_texts)
        await store.erase(text=CANARY, conversation="chat")

        assert store.backend.read == read and await holders(store, CANARY) == []


async def test_a_rekey_gives_up_on_rows_that_stay_held_and_keeps_their_key_in_use(postgres_url):
    async with opened(postgres_url, OLD) as old:
        await old.update_metadata("chat", {"about": CANARY})

    async with opened(postgres_url, NEW, OLD, timeout=0.3) as store:
        async with stalled(postgres_url):
            with pytest.raises(Busy):
                await store.rekey()
        with pytest.raises(WrongEncryptionKey):
            await opened(postgres_url, NEW)
        assert (await store.rekey()).values == 1


@pytest.mark.parametrize("read_only", [False, True])
async def test_a_missing_or_wrong_key_is_refused_and_changes_nothing(location, read_only):
    async with opened(location, OLD) as store:
        await fill(store, 1)
        before = await as_stored(store)

        for given in [(), (OTHER,), (NEW, OTHER)]:
            with pytest.raises(WrongEncryptionKey, match=f"id {Key(OLD).id}.*{keys.VARIABLE}"):
                await opened(location, *given, read_only=read_only)

        assert await as_stored(store) == before
        await fill(store, 1, start=1)


@pytest.mark.parametrize("before", [(), (OLD,)], ids=["plain", "rotated"])
async def test_a_process_that_lacks_a_new_key_writes_nothing_more_and_is_told_why(location, before):
    async with opened(location, *before) as stale:
        await fill(stale, 1)
        attempt = await stale.drafts.admit("chat", [user("under way")], advancement_key="k")
        async with opened(location, NEW, *before) as store:
            await fill(store, 40, key="other")
            await store.index()
            rows = await dump(store)

            for write in (
                lambda: fill(stale, 3, start=1),
                lambda: fill(stale, 1, key="unheard of"),
                lambda: attempt.add([reply(CANARY)]),
                lambda: stale.add_note("chat", {"text": CANARY}),
                lambda: stale.notices.post("kind", "name", {"text": CANARY}, live_for=9),
            ):
                with pytest.raises(WrongEncryptionKey, match="after this process opened it"):
                    await write()
            for read in (stale.read("other"), stale.search("question", conversation="other")):
                with pytest.raises(WrongEncryptionKey, match=Key(NEW).id):
                    await read

            assert await dump(store) == rows


async def test_postgresql_records_a_key_only_after_the_writes_under_way(postgres_url):
    began, go = asyncio.Event(), asyncio.Event()

    def slow(connection):
        began.set()
        await_(go.wait())
        row = {"kind": "k", "name": "n", "posted_at": 0, "lease_until": 0, "body": "{}"}
        connection.execute(schema.notices.insert().values(row))

    async def is_waiting():
        waits = "SELECT 1 FROM pg_locks WHERE NOT granted AND mode = 'AccessExclusiveLock'"
        return await plain.backend.read(lambda connection: connection.exec_driver_sql(waits).all())

    async with opened(postgres_url) as plain:
        writing = asyncio.create_task(plain.backend.write(slow))
        await began.wait()
        opening = asyncio.ensure_future(opened(postgres_url, NEW))
        try:
            await until(is_waiting)
        finally:
            go.set()
        await writing
        async with await opening as store:
            assert (await store.rekey()).values == 1


async def test_a_new_key_can_be_handed_out_before_it_is_used_and_a_retired_one_stays_so(location):
    async with opened(location, OLD, NEW) as ready, opened(location, OLD) as unready:
        await fill(unready, 1)
        async with opened(location, NEW, OLD) as store:
            await fill(store, 1, start=1)
            await fill(ready, 1, start=2)
            assert await stored(ready) == await stored(store)

            await store.rekey()

            with pytest.raises(WrongEncryptionKey):
                await fill(ready, 1, start=3)
    with pytest.raises(WrongEncryptionKey, match="retired"):
        await opened(location, OLD, NEW)


async def test_only_a_store_with_text_from_before_warns_and_a_reader_records_no_key(
    location, caplog
):
    async with opened(location) as plain:
        await fill(plain, 1)
        async with opened(location, NEW, read_only=True) as reader:
            assert await stored(reader) == await stored(plain)
        await fill(plain, 1, start=1)
        with pytest.raises(InvalidInput, match=keys.VARIABLE):
            await plain.rekey()
    assert not caplog.text

    async with opened(location, NEW) as store:
        assert "transcript rekey" in caplog.text
        await store.rekey()
    caplog.clear()
    await (await opened(location, NEW)).close()
    assert not caplog.text


@pytest.mark.parametrize(
    "altered",
    ["substr(body, 1, 30) || 'A' || substr(body, 31)", "substr(body, 1, 20)", "'gcm1'"],
)
async def test_an_altered_value_is_damage_which_a_rekey_keeps(location, altered):
    async with opened(location, OLD) as old:
        await fill(old, 2)
        await run_sql(old, f"UPDATE transcript_entries SET body = {altered} WHERE seq = 2")

    async with opened(location, NEW, OLD) as store:
        for _ in range(2):
            with pytest.raises(Damaged):
                await store.read("chat")
            problems = (await store.verify()).problems
            assert "Entry 2 cannot be read." in [problem.text for problem in problems]
            await store.rekey()


async def test_an_export_is_plain_and_an_import_encrypts_it_and_its_digests(location, tmp_path):
    async with opened(tmp_path / "plain.db") as plain:
        await finish(*await plant(plain))
        await export(plain, ["chat"], out := io.BytesIO())
        (tmp_path / "export.jsonl").write_bytes(out.getvalue())
        request = await plain.calls.request("chat", 1)
    history = [json.dumps(user(f"{CANARY} {n}")) for n in range(300)]
    (tmp_path / "long.jsonl").write_text("\n".join(history))

    async with opened(location, NEW) as store:
        results = import_paths(store, [tmp_path / "export.jsonl", tmp_path / "long.jsonl"])
        assert [result.messages async for result in results][-1] == 300
        await store.index()

        assert await shown_by_a_copy(store, tmp_path) == []
        assert await store.calls.request("chat", 1) == request
        await export(store, ["chat"], again := io.BytesIO())
        assert again.getvalue().count(CANARY.encode()) == out.getvalue().count(CANARY.encode())


async def test_a_backup_needs_the_key(sqlite_path, tmp_path):
    async with opened(sqlite_path, NEW) as store:
        await fill(store, 1)
        await store.backup(copy := tmp_path / "copy.db")
        with pytest.raises(WrongEncryptionKey):
            await opened(copy)
        async with opened(copy, NEW) as restored:
            assert await stored(restored) == await stored(store)


def test_equal_texts_are_stored_differently():
    key = Key(NEW)
    assert len({key.encrypt("same") for _ in range(1000)}) == 1000


async def test_keys_come_from_the_environment_or_a_file_in_hex_or_base64(
    sqlite_path, tmp_path, monkeypatch
):
    odd = b"\xfb\xff" * 16
    async with opened(sqlite_path, odd, OLD) as store:
        await fill(store, 1)
    (tmp_path / "keys").write_text(f"{odd.hex()}\r\n\n{OLD.hex()} \n", "utf-8-sig")

    for name, value in [
        (keys.VARIABLE, f"{odd.hex().upper()}, {OLD.hex()}"),
        (keys.VARIABLE, base64.b64encode(odd).decode()),
        (keys.VARIABLE, base64.urlsafe_b64encode(odd).decode().rstrip("=")),
        (keys.FILE_VARIABLE, str(tmp_path / "keys")),
    ]:
        with monkeypatch.context() as patched:
            patched.setenv(name, value)
            async with Store.open(sqlite_path) as store:
                assert len(await stored(store)) == 2


@pytest.mark.parametrize(
    ("given", "variables"),
    [
        *((each, {}) for each in ([], NEW, NEW.hex(), [NEW.hex()], [NEW[:16]], [NEW, None], 7)),
        (None, {keys.VARIABLE: ""}),
        (None, {keys.VARIABLE: f"{NEW.hex()},{NEW.hex()[1:]}"}),
        (None, {keys.FILE_VARIABLE: ""}),
        (None, {keys.FILE_VARIABLE: NEW.hex()}),
        (None, {keys.FILE_VARIABLE: "/dev/null"}),
        (None, {keys.VARIABLE: NEW.hex(), keys.FILE_VARIABLE: "keys"}),
    ],
)
async def test_what_is_no_key_is_refused_unquoted_before_a_store_is_made(
    tmp_path, monkeypatch, given, variables
):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(InvalidInput, match=r"(?i)encryption_keys") as refusal:
        await Store.open(tmp_path / "store.db", encryption_keys=given)
    assert "0202" not in str(refusal.value) and not [*tmp_path.iterdir()]


async def test_without_the_extra_a_key_names_it(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "cryptography.exceptions", None)
    with pytest.raises(MissingExtra, match="encryption"):
        await opened(tmp_path / "store.db", NEW)
