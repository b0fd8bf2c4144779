import json
import traceback

import pytest

from benchmarks.workload import record_call
from tests.support.messages import user
from tests.support.stores import fill, run_sql
from transcript import Damaged, Replacement, Store


async def eventful(store):
    """Returns the target of before the first event."""
    entries = await fill(store, 3)
    await store.index()
    target = (await store.window("chat")).target
    await store.rewrite_transcript_entries("chat", [Replacement(entries[4].id, user("short"))])
    await store.pop("chat")
    await store.erase(text="answer 0", conversation="chat")
    await store.create_successor("chat", summary="hello", first_kept_entry_id=entries[2].id)
    await store.reset("chat")
    return target


async def derive(store, target):
    state = store.consumers.state(target, "owner")
    state.put("name", "value")
    await state.save()


USES = {
    "compaction": lambda store, target: store.sessions("chat"),
    "reset": lambda store, target: store.sessions("chat"),
    "erasure": derive,
    "rewrite": lambda store, target: store.search("short", conversation="chat"),
    "retraction": lambda store, target: store.search("short", conversation="chat"),
}


@pytest.mark.parametrize("kind", USES)
async def test_a_damaged_event_raises_an_error_that_names_verify_which_finds_it(
    store, location, kind
):
    target = await eventful(store)
    [event] = (await store.read("chat", kinds=kind)).entries
    wrong = [event.message | {name: [None]} for name in event.message]
    for body in ["{}", "[]", "7", '{"cut', *map(json.dumps, wrong)]:
        change = f"body = '{body}', size = {len(body)}".replace(":", "\\:")
        await run_sql(store, f"UPDATE transcript_entries SET {change} WHERE seq = {event.seq}")

        async with Store.open(location, read_only=True) as uncached:
            with pytest.raises(Damaged, match=f"{kind} at entry {event.seq} .* verify"):
                await USES[kind](store if kind == "erasure" else uncached, target)
        problems = (await store.verify()).problems
        assert f"Entry {event.seq} cannot be read." in [problem.text for problem in problems]


@pytest.mark.parametrize("body", ["[1]", '{"cut'])
async def test_a_message_that_is_no_json_object_raises_the_same_error(store, body):
    await fill(store, 1)
    await run_sql(store, f"UPDATE transcript_entries SET body = '{body}' WHERE seq = 1")

    with pytest.raises(Damaged, match="verify"):
        await store.entry("chat", 1)


@pytest.mark.timeout(20)
async def test_a_call_that_builds_on_itself_raises_the_same_error(store):
    await record_call(store, "chat")
    circular = json.dumps({"base": 1, "shared": 0, "parts": []})
    await run_sql(store, f"UPDATE transcript_calls SET request = '{circular}'")

    with pytest.raises(Damaged, match=r"call 1 .* verify"):
        await store.calls.request("chat", 1)
    assert (await store.verify()).problems


@pytest.mark.parametrize("turns", [3, 100], ids=["short", "long"])
async def test_text_that_is_not_utf8_is_never_quoted_and_verify_goes_past_it(sqlite_path, turns):
    async with Store.open(sqlite_path) as store:
        await fill(store, turns)
        await fill(store, 1, key="later")
        spoilt = "replace(body, 'question', 'private' || CAST(x'ff' AS TEXT))"
        await run_sql(store, f"UPDATE transcript_entries SET body = {spoilt} WHERE seq IN (1, 5)")

        with pytest.raises(Damaged) as raised:
            await store.read("chat")
        problems = (await store.verify()).problems

    assert "private" not in "".join(traceback.format_exception(raised.value)) + str(problems)
    assert [(each.session_key, each.text) for each in problems if each.check == "log"] == [
        ("chat", "Entry 1 cannot be read."),
        ("chat", "Entry 5 cannot be read."),
        ("later", "Entry 1 cannot be read."),
    ]
