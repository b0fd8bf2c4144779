"""A store that any release wrote opens with all that it held, and can be written to.

Each folder here has one version's SQLite file and PostgreSQL dump, and a record of what each held.
A migration must keep these tests passing, with those folders as they are.
"""

import json

import pytest

from engines import Host
from engines.testing import ScriptedModel
from tests.released import contents, write
from tests.released.stores import ENCRYPTED, FOLDERS, KEY, copy_of
from tests.support.messages import exchange
from tests.support.stores import definitions, dump
from transcript import KeyConflict, Store
from transcript.exchange import import_paths
from transcript.messages import text_of

EXPORTS = [write.HERE / f"exports/{f.name}.jsonl" for f in FOLDERS if ENCRYPTED not in f.name]
EXPORTED = {"entries", "revisions", "turns", "branches", "sessions", "windows", "calls", "drafts"}
LONG, VARIED, WAITING = "ops/checkout-latency", "ops/clé-rotation", "support/order-5531"


@pytest.fixture(params=FOLDERS, ids=lambda folder: folder.name)
def version(request):
    return request.param


@pytest.fixture(params=["sqlite", "postgres"])
def backend(request):
    return request.param


@pytest.fixture
def location(request, version, backend, tmp_path, monkeypatch):
    if version.name.endswith(ENCRYPTED):
        monkeypatch.setenv("TRANSCRIPT_ENCRYPTION_KEYS", KEY)
    server = request.getfixturevalue("postgres_database") if backend == "postgres" else None
    with copy_of(version, tmp_path, server) as copy:
        yield copy


@pytest.fixture
def new_location(request, backend):
    return request.getfixturevalue("sqlite_path" if backend == "sqlite" else "postgres_url")


@pytest.fixture
def recorded(version, backend):
    return json.loads((version / f"{backend}.json").read_text())


def entries_of(recorded, key):
    return [entry for entry in recorded["entries"] if entry["session_key"] == key]


async def test_it_holds_every_record_that_it_held(store, recorded):
    await contents.check(store, recorded)


@pytest.mark.parametrize("export", EXPORTS, ids=lambda path: path.stem)
async def test_its_export_imports_with_all_that_was_said(export, new_location):
    recorded = json.loads((export.parents[1] / export.stem / "sqlite.json").read_text())
    for draft in recorded["drafts"]:
        draft.pop("partial", None)  # it is only for watching
    async with Store.open(new_location) as store:
        assert {each.status async for each in import_paths(store, [export])} == {"imported"}
        await contents.check(store, recorded, EXPORTED & recorded.keys())


async def test_its_schema_becomes_that_of_a_new_store(store, new_location):
    async with Store.open(new_location) as new:
        assert await store.backend.read(definitions) == await new.backend.read(definitions)


async def test_every_key_is_still_known(store, recorded):
    before = await dump(store)
    rows = recorded["entries"] + [row for row in recorded["revisions"] if row["revision"] == 1]
    first_committed = {(row["session_key"], row["id"]): row["message"] for row in rows}

    for turn in recorded["turns"]:
        key = turn["session_key"]
        messages = [first_committed[key, each] for each in turn["entries"]]
        retry = await store.commit_turn(key, messages, advancement_key=turn["key"])
        assert (retry.status, retry.differs) == ("duplicate", False)
        assert contents.ids(retry.entries) == turn["entries"]
    with pytest.raises(KeyConflict):
        await store.commit_turn(LONG, exchange(1), advancement_key="msg-101")
    note = await store.add_note(VARIED, {"ticket": 17}, advancement_key="note-1")
    reset = await store.reset(VARIED, advancement_key="reset-1")

    ids = {entry["kind"]: entry["id"] for entry in reversed(entries_of(recorded, VARIED))}
    assert (note.id, reset.session_id) == (ids["note"], ids["reset"])
    assert await dump(store) == before


async def test_it_learns_which_turn_was_erased_from(store):
    as_sent = write.turn(f"The new key is {write.SECRET}.", "Noted.")

    assert (await store.commit_turn(VARIED, as_sent, advancement_key="leak")).status == "duplicate"
    marked = [row.advancement_key for row in (await dump(store))["transcript_turns"] if row.erased]
    assert marked == ["leak"]


async def test_a_turn_that_it_replaced_can_be_switched_back_to(store):
    branches = await store.branches(VARIED, "edited")
    assert [each.advancement_key for each in branches][:2] == ["first-try", "edited"]
    before = (await store.read(VARIED)).entries

    await store.switch_branch(VARIED, "first-try")
    assert (await store.window(VARIED)).last_key == "first-try"
    await store.switch_branch(VARIED, "edited")

    assert (await store.read(VARIED)).entries == before
    assert (await store.verify()).problems == []


async def test_every_saved_cursor_reads_on_from_where_it_was(store, recorded):
    assert len(recorded["cursors"]) == 2 * len(recorded["entries"])
    for key, newest_first, seq, cursor in recorded["cursors"]:
        ids = [entry["id"] for entry in entries_of(recorded, key)]
        page = await store.read(key, cursor, kinds="all", newest_first=newest_first)
        assert contents.ids(page.entries) == (ids[: seq - 1][::-1] if newest_first else ids[seq:])

    keys = [each["session_key"] for each in recorded["conversations"]]
    for seen, cursor in enumerate(recorded["listing cursors"], 1):
        listing = await store.conversations(cursor=cursor)
        assert [each.session_key for each in contents.with_entries(listing)] == keys[seen:]


async def test_each_conversation_goes_on_and_so_do_its_readers(store, recorded):
    for window in recorded["windows"]:
        key, old = window["session_key"], entries_of(recorded, window["session_key"])
        if key == WAITING:
            continue
        *_, cursor = (row[3] for row in recorded["cursors"] if row[:2] == [key, False])
        result = await store.commit_turn(
            key, write.turn("A quokka?", "No."), advancement_key="new", after_key=window["last_key"]
        )

        assert [entry.seq for entry in result.entries] == [len(old) + 1, len(old) + 2]
        assert (await store.read(key, cursor)).entries == result.entries
        await store.index()
        [hit] = await store.search("quokka", conversation=key)
        assert hit.entry == result.entries[0]

    assert (LONG, contents.JOB) in await store.work.due([contents.JOB])
    progress = await store.consumers.catch_up(LONG, contents.JOB, contents.count_turns)
    state = store.consumers.state((await store.window(LONG)).target, contents.JOB)
    assert (progress.last.advancement_key, await state.get("turns")) == ("new", 20)

    await store.fork(LONG, "a new fork")
    assert (await store.verify()).problems == []


async def test_a_host_finishes_its_draft_and_builds_on_its_summaries(store, recorded):
    async with Host(store, "lossless", token_budget=4_000, strict=True) as host:
        async with host.resume(WAITING) as turn:
            [call] = turn.pending_calls
            await turn.add_result(call, "refunded")
            await turn.call_model(ScriptedModel("You have your refund."))
        context = await host.assemble(LONG, prompt="And now?")

    [draft] = [each for each in recorded["drafts"] if each["session_key"] == WAITING]
    assert (turn.result.status, turn.messages[:2]) == ("committed", draft["messages"])
    [window] = [each for each in recorded["windows"] if each["session_key"] == LONG]
    assert window["summary"] in text_of(context.messages[0])


@pytest.mark.parametrize("version", FOLDERS[1:], ids=lambda folder: folder.name)
async def test_its_feed_goes_on_and_its_steering_is_neither_lost_nor_taken_twice(store):
    assert sorted(await write.heard(store)) == [(VARIED, "turn"), (write.DELETED, "deletion")]

    async with Host(store) as host:
        assert await host.steer("ops/steered", "Gently.", advancement_key="how")
        async with host.resume("ops/streaming") as turn:
            await turn.call_model(ScriptedModel("Deployed."))
    assert list(map(text_of, turn.messages)) == ["Deploy it.", "To staging.", "Deployed."]


@pytest.mark.parametrize("version", FOLDERS[1:], ids=lambda folder: folder.name)
async def test_its_token_is_accepted_and_a_late_retry_undoes_nothing(store, recorded):
    [secret], [token] = recorded["secrets"], recorded["tokens"]
    await store.commit_turn(write.DELETED, exchange(1), advancement_key="again")
    await store.update_metadata(VARIED, {"title": "Later"})
    before = await dump(store)

    await store.delete(write.DELETED, advancement_key="forget")
    await store.update_metadata(VARIED, {"title": "Key rotation"}, advancement_key="title")

    assert await dump(store) == before
    assert (await store.tokens.check(secret)).id == token["id"]


async def test_the_script_for_the_next_release_fills_every_table(sqlite_path):
    async with Store.open(sqlite_path) as store:
        await write.fill(store)
        assert [name for name, rows in (await dump(store)).items() if not rows] == []
