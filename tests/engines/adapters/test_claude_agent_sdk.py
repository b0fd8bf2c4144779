import asyncio
import json
from itertools import count
from uuid import uuid4

import claude_agent_sdk as sdk
import pytest
from claude_agent_sdk.testing import run_session_store_conformance

from engines import Host
from engines.adapters.claude_agent_sdk import TranscriptSessionStore
from tests.admin.web.conftest import web  # noqa: F401
from tests.admin.web.support import words
from tests.support.providers import faults
from transcript import InvalidMessage, Store, Unavailable
from transcript.messages import text_of

KEY = {"project_key": "shop", "session_id": "s1"}
CONVERSATION = "claude/shop/s1"


def line(uuid, role, content):
    message = {"role": role, "content": content}
    return {"type": role, "uuid": uuid, "parentUuid": None, "sessionId": "s1", "message": message}


def tag(name):
    return {"type": "tag", "tag": name, "sessionId": "s1"}


CALL = {"type": "tool_use", "id": "t1", "name": "Read", "input": {"path": "a.txt"}}
RESULT = {"type": "tool_result", "tool_use_id": "t1", "content": "The code is hunter2."}
BATCH = [
    tag("first"),
    line("1", "user", "Refund hunter2"),
    line("2", "assistant", [CALL]),
    {"type": "progress", "uuid": "3", "parentUuid": "2", "data": {"output": "The code is"}},
    line("4", "user", [RESULT]) | {"toolUseResult": {"type": "text", "id": "hunter2"}},
    line("5", "assistant", [{"type": "text", "text": "Refunded."}]),
    tag("last"),
]


@pytest.fixture
def sessions(store):
    return TranscriptSessionStore(store)


async def test_it_passes_the_sdks_own_suite_with_the_optional_parts(store):
    numbers = count()
    await run_session_store_conformance(
        lambda: TranscriptSessionStore(store, prefix=f"{next(numbers)}/")
    )
    optional = {"list_sessions", "list_session_summaries", "delete", "list_subkeys"}
    assert optional <= vars(TranscriptSessionStore).keys()


async def test_its_messages_have_their_roles_and_can_be_searched(store, sessions):
    await sessions.append(KEY, BATCH)

    roles = [entry.role for entry in (await store.read(CONVERSATION)).entries]
    assert roles == ["other", "user", "assistant", "other", "tool", "assistant", "other"]
    [hit] = await store.search("code", conversation=CONVERSATION)
    assert text_of(hit.entry.message) == "The code is hunter2."
    assert (await store.verify()).problems == []


async def test_the_inspector_shows_what_was_said_and_called(sessions, web):  # noqa: F811
    await sessions.append(KEY, BATCH)
    shown = words(await web.get("/chat", params={"key": CONVERSATION}))
    assert all(each in shown for each in ("Refund hunter2", "Read", "The code is", "Refunded."))
    assert "tool_use_id" not in shown


async def test_a_host_can_take_the_conversation_on(store, sessions):
    await sessions.append(KEY, BATCH)
    async with Host(store) as host:
        context = await host.assemble(CONVERSATION, prompt="And now?")

    assert (context.dialect, faults("anthropic", context.messages)) == ("anthropic", [])
    assert len(context.messages) == 5


@pytest.mark.parametrize("cut", range(len(BATCH) - 1))
async def test_entries_that_come_again_are_stored_once_however_they_are_batched(
    store, sessions, cut
):
    await sessions.append(KEY, BATCH)
    elsewhere = TranscriptSessionStore(store)
    for batch in (BATCH, BATCH[cut:], BATCH[: cut + 2]):
        await elsewhere.append(KEY, batch)

    assert await sessions.load(KEY) == BATCH
    assert (await store.conversation(CONVERSATION)).turns == 1


async def test_only_the_new_end_of_a_longer_batch_is_stored(sessions):
    longer = [*BATCH, tag("other"), tag("last"), line("6", "user", "More")]
    for batch in (BATCH, longer):
        await sessions.append(KEY, batch)
    assert await sessions.load(KEY) == longer


async def test_entries_with_no_uuid_may_be_said_twice(sessions):
    for name in "aaba":
        await sessions.append(KEY, [tag(name)])
    assert await sessions.load(KEY) == [*map(tag, "aaba")]


async def test_a_retry_after_a_lost_acknowledgement_is_stored_once(store, sessions, monkeypatch):
    commit = store.commit_turn

    async def unheard(*given, **options):
        await commit(*given, **options)
        raise Unavailable("The connection was lost.")

    with monkeypatch.context() as patched, pytest.raises(Unavailable):
        patched.setattr(store, "commit_turn", unheard)
        await sessions.append(KEY, [tag("a")])
    await sessions.append(KEY, [tag("a")])

    assert await sessions.load(KEY) == [tag("a")]


async def test_a_uuid_with_new_content_loads_once_and_the_log_keeps_both(store, sessions):
    old, new, after = line("1", "user", "Old"), line("1", "user", "New"), line("2", "user", "On")
    for batch in ([old, after], [new], [old]):
        await sessions.append(KEY, batch)

    assert await sessions.load(KEY) == [new, after]
    assert [each.message for each in (await store.read(CONVERSATION)).entries] == [old, after, new]


async def test_writers_that_race_store_each_entry_once(store):
    writers = [TranscriptSessionStore(store) for _ in range(6)]
    own = [line(f"own {n}", "user", "Hi") for n in range(6)]
    await asyncio.gather(*(w.append(KEY, [*BATCH, o]) for w, o in zip(writers, own, strict=True)))

    assert (await store.conversation(CONVERSATION)).messages == len(BATCH) + 6


async def test_a_batch_with_a_bad_entry_stores_nothing(sessions):
    with pytest.raises(InvalidMessage):
        await sessions.append(KEY, [*BATCH, {"type": "x", "data": b"raw"}])
    assert await sessions.load(KEY) is None


async def test_a_deleted_session_can_be_written_again(sessions):
    for batch in (BATCH[:2], BATCH):
        await sessions.append(KEY, batch)
    await sessions.delete(KEY)
    await sessions.append(KEY, BATCH)
    assert await sessions.load(KEY) == BATCH


async def test_a_slash_in_a_name_reaches_no_other_project_or_session(sessions):
    keys = [("a", "b"), ("a", "b/c"), ("a/b", "c"), ("a", "b%2Fc")]
    for project, session in keys:
        await sessions.append({"project_key": project, "session_id": session}, [tag(session)])
    await sessions.delete({"project_key": "a", "session_id": "b"})

    assert {each["session_id"] for each in await sessions.list_sessions("a")} == {"b/c", "b%2Fc"}
    assert len(await sessions.list_sessions("a/b")) == 1


async def test_erased_text_leaves_the_summary_and_does_not_return_with_its_batch(store, sessions):
    await sessions.append(KEY, BATCH)
    assert "hunter2" in str(await sessions.list_session_summaries("shop"))

    await store.erase(text="hunter2", conversation=CONVERSATION)
    await TranscriptSessionStore(store).append(KEY, BATCH)
    await sessions.append(KEY, [tag("newest")])

    [summary] = await sessions.list_session_summaries("shop")
    assert "hunter2" not in str([summary, await sessions.load(KEY)])
    assert (summary["data"]["first_prompt"], summary["data"]["tag"]) == (
        "Refund [erased]",
        "newest",
    )
    assert (await store.verify()).problems == []


async def test_a_store_that_redacts_knows_a_repeat_and_one_that_only_reads_lists(location):
    async with Store.open(location, redact=lambda text: text.replace("hunter2", "*")) as store:
        for _ in range(2):
            await TranscriptSessionStore(store).append(KEY, BATCH)
    async with Store.open(location, read_only=True) as store:
        sessions = TranscriptSessionStore(store)
        assert await sessions.load(KEY) == json.loads(json.dumps(BATCH).replace("hunter2", "*"))
        assert (await store.conversation(CONVERSATION)).turns == 1
        assert (await sessions.list_session_summaries("shop"))[0]["data"]["tag"] == "last"


async def test_the_sdks_own_functions_read_real_sessions_as_they_do_from_memory(
    sessions, samples, tmp_path
):
    directory, memory = str(tmp_path), sdk.InMemorySessionStore()
    paths = sorted(samples.glob("claude-code/*.jsonl"))
    assert paths
    for path in paths:
        entries = [*map(json.loads, path.read_bytes().splitlines())]
        key = {"project_key": sdk.project_key_for_directory(directory), "session_id": str(uuid4())}
        await memory.append(key, entries)
        for size in (100, 500):
            for start in range(0, len(entries), size):
                await sessions.append(key, entries[start : start + size])

        assert await sessions.load(key) == entries
        ours, theirs = [
            await sdk.get_session_messages_from_store(each, key["session_id"], directory)
            for each in (sessions, memory)
        ]
        assert ours == theirs != []
    ours, theirs = [await sdk.list_sessions_from_store(e, directory) for e in (sessions, memory)]
    assert {e.session_id: e.summary for e in ours} == {e.session_id: e.summary for e in theirs}
