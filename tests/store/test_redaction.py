"""With `redact`, a secret reaches no table, whichever way it is written."""

import io
import threading

import pytest

from tests.exchange.files import HEADER, jsonl, load, run
from tests.support.messages import calls, reply, result, user
from tests.support.secrets import SECRET, holders, redact
from tests.support.stores import dump, stored
from transcript import CallOutcome, InvalidInput, Replacement, Store, exchange
from transcript.messages import encode

SAID = f"It is {SECRET}."
CLEAN = redact(SAID)
NAMED = {"note": SAID, SECRET: [SAID]}


async def admitted(store, message="go", **options):
    return await store.drafts.admit("chat", [user(message)], advancement_key="draft", **options)


async def started(store, messages=(), **settings):
    attempt, bodies = await admitted(store), [encode(each)[0] for each in messages]
    costs = {"engine": "e", "model": "m", "tokens": 1, "budget": 1}
    window, sources = await store.window("chat"), [None] * len(bodies)
    await attempt.start_call(window, bodies, sources, **costs, **settings)
    return attempt


async def replacement(store):
    return [Replacement((await store.read("chat")).entries[0].id, user(SAID))]


async def step(store):
    await (await admitted(store)).add([calls("a", arguments=f'{{"key": "{SECRET}"}}')])


async def last_step(store):
    await (await admitted(store)).commit([reply(SAID)])


async def steering(store):
    await admitted(store)
    await store.drafts.steer("chat", user(SAID), advancement_key="steer")


async def rewrite(store):
    await store.rewrite_transcript_entries("chat", await replacement(store))


async def state(store):
    values = store.consumers.state((await store.window("chat")).target, "mine")
    values.put("name", NAMED)
    await values.save()


async def call_error(store):
    await (await started(store)).end_call(CallOutcome(error=ValueError(SAID)))


async def emitted(store):
    attempt = await started(store)
    attempt.emitter()(SAID)
    await attempt.abort()


def job(work):
    return lambda store: store.consumers.run("chat", "job", work)


async def keeping(lease):
    lease.state.put("name", SAID)


async def rewriting(lease):
    await lease.rewrite_transcript_entries(await replacement(lease.store))


async def failing(lease):
    raise ValueError(SAID)


WRITES = {
    "turn": lambda s: s.commit_turn("chat", [calls("a"), result("a", SAID)], advancement_key="2"),
    "large turn": lambda s: s.commit_turn("chat", [user(SAID * 2000)], advancement_key="2"),
    "turn's metadata": lambda s: s.commit_turn(
        "chat", [user("hi")], advancement_key="2", metadata=NAMED
    ),
    "note": lambda s: s.add_note("chat", NAMED),
    "metadata": lambda s: s.update_metadata("chat", NAMED),
    "summary": lambda s: s.create_successor("chat", summary=SAID),
    "summary's metadata": lambda s: s.create_successor("chat", summary="Hi.", metadata=NAMED),
    "reset": lambda s: s.reset("chat", metadata=NAMED),
    "fork": lambda s: s.fork("chat", "fork", metadata=NAMED),
    "draft": lambda s: admitted(s, SAID),
    "draft's metadata": lambda s: admitted(s, metadata=NAMED),
    "step": step,
    "last step": last_step,
    "steering": steering,
    "rewrite": rewrite,
    "request": lambda s: started(s, [user(SAID), user(f"It is {SECRET}!"), user(CLEAN)]),
    "system prompt": lambda s: started(s, system_prompt=SAID),
    "tools": lambda s: started(s, tools=[{"name": "t", "description": SAID}]),
    "call's error": call_error,
    "emitted": emitted,
    "state": state,
    "job's state": job(keeping),
    "job's rewrite": job(rewriting),
    "job's error": job(failing),
    "notice": lambda s: s.notices.post("kind", "name", NAMED, live_for=60),
}
NOT_EXPORTED = {"state", "job's state", "job's error", "notice"}
NEVER_RAISED = {"call's error", "emitted", "job's state", "job's rewrite", "job's error"}


async def begin(store):
    await store.commit_turn("chat", [user("hi"), reply("hello")], advancement_key="1")


@pytest.mark.parametrize("way", WRITES)
async def test_a_secret_is_in_no_table_after_a_write_or_the_import_of_its_export(
    location, tmp_path, way
):
    async with (
        Store.open(tmp_path / "plain.db") as plain,
        Store.open(location, redact=redact) as store,
    ):
        for each in (plain, store):
            await begin(each)
            await WRITES[way](each)
        assert await holders(store) == [] and await holders(store, "[redacted]")

        await exchange.export(plain, await exchange.session_keys(plain), out := io.BytesIO())
        assert await holders(plain) and (SECRET.encode() in out.getvalue()) != (way in NOT_EXPORTED)
        (path := tmp_path / "export.jsonl").write_bytes(out.getvalue())
        assert {each.reason for each in await run(store, path, prefix="copy/")} == {None}

        assert await holders(store) == [] and not (await store.verify()).problems
        for call in await store.calls.list("chat"):
            ours, copy = [await store.calls.request(k, call.number) for k in ("chat", "copy/chat")]
            assert (ours.messages, ours.system_prompt) == (copy.messages, copy.system_prompt)


def refusing(text):
    if SECRET in text:
        raise PermissionError(text)
    return text


@pytest.mark.parametrize("way", WRITES)
async def test_if_the_function_raises_the_text_is_not_written(sqlite_path, way):
    async with Store.open(sqlite_path, redact=refusing) as store:
        await begin(store)
        if way in NEVER_RAISED:
            await WRITES[way](store)
        else:
            with pytest.raises(PermissionError):
                await WRITES[way](store)
        assert await holders(store) == []


async def test_a_refused_turn_leaves_nothing_and_its_key_free(location):
    async with Store.open(location, redact=refusing) as store:
        before = await dump(store)
        with pytest.raises(PermissionError):
            await store.commit_turn("chat", [user("hi"), reply(SAID)], advancement_key="1")
        assert await dump(store) == before


async def test_a_retry_is_compared_as_redacted(location):
    async with Store.open(location, redact=redact) as store:
        for _ in range(2):
            attempt = await admitted(store, SAID, interrupt=True)
            await attempt.add([reply(SAID)], position=1)
        await attempt.commit()
        again = await store.commit_turn("chat", [user(SAID), reply(SAID)], advancement_key="draft")

        assert (again.status, again.differs) == ("duplicate", False)
        assert await stored(store) == [user(CLEAN), reply(CLEAN)]


async def test_an_import_is_redacted_and_can_be_repeated(location, tmp_path):
    records = [
        HEADER | {"cwd": SAID},
        {"type": "message", "id": "u", "parentId": None, "message": user(SAID)},
        {"type": "custom", "id": "n", "parentId": "u", "data": NAMED},
        {"type": "compaction", "id": "c", "parentId": "n", "summary": SAID, "details": NAMED},
    ]
    path = jsonl(tmp_path / "chat.jsonl", records)
    async with Store.open(location, redact=redact) as store:
        await load(store, path)
        before, again = await dump(store), await load(store, path)

        assert await holders(store) == [] and (await store.window("chat")).summary == CLEAN
        assert not again.problems and await dump(store) == before


async def test_an_old_revision_comes_back_redacted(store, location):
    [entry] = (await store.commit_turn("chat", [user(SAID)], advancement_key="1")).entries
    await store.rewrite_transcript_entries("chat", [Replacement(entry.id, user("gone"))])
    async with Store.open(location, redact=redact) as careful:
        await careful.restore("chat", entry.id)
    assert await stored(store) == [user(CLEAN)]


async def test_an_error_is_redacted_before_it_is_cut_short(sqlite_path):
    async with Store.open(sqlite_path, redact=redact) as store:
        error = ValueError("x" * 1975 + SECRET)
        await (await started(store)).end_call(CallOutcome(error=error))
        assert (await store.calls.list("chat"))[0].error.endswith("x[redacted]")


async def test_a_value_that_holds_no_text_can_be_kept_from_the_function(sqlite_path):
    async with Store.open(sqlite_path, redact=str.upper) as store:
        await begin(store)
        values = store.consumers.state((await store.window("chat")).target, "mine")
        values.put("text", "abc")
        values.put("vector", "abc", redact=False)
        assert [each.value for each in await values.items()] == ["ABC", "abc"]


async def test_large_input_is_redacted_off_the_event_loop(sqlite_path):
    threads = set()

    def noting(text):
        threads.add(threading.current_thread())
        return text

    async with Store.open(sqlite_path, redact=noting) as store:
        attempt = await admitted(store, "word " * 10_000)
        await attempt.add([reply("word " * 10_000)])
    assert threads and threading.current_thread() not in threads


async def test_the_environment_names_a_function_for_stores_opened_without(sqlite_path, monkeypatch):
    monkeypatch.setenv("TRANSCRIPT_REDACT", "tests.support.secrets:redact")
    async with Store.open(sqlite_path) as store:
        assert store.redacted(user(SAID)) == user(CLEAN)


@pytest.mark.parametrize("name", ["nowhere:redact", "re:nothing", "re:ASCII", "two words", ""])
async def test_a_name_that_is_no_function_opens_nothing(tmp_path, monkeypatch, name):
    monkeypatch.setenv("TRANSCRIPT_REDACT", name)
    with pytest.raises(InvalidInput, match="function"):
        await Store.open(tmp_path / "store.db")
    assert not (tmp_path / "store.db").exists()
