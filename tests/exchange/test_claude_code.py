import pytest

from tests.exchange.files import (
    check_settled,
    claude,
    jsonl,
    load,
    problem_lines,
    sent,
    title,
    turns,
    window,
)

TALK = [claude("u1", None), claude("a1", "u1"), claude("u2", "a1"), claude("a2", "u2")]


@pytest.fixture
def session(store, tmp_path):
    async def imported(*records):
        result = await load(store, jsonl(tmp_path / "s.jsonl", records))
        await check_settled(store, tmp_path / "s.jsonl", key="chat")
        return result

    return imported


def queued(name, parent, prompt, **more):
    attachment = {"type": "queued_command", "prompt": prompt, **more}
    return {"type": "attachment", "uuid": name, "parentUuid": parent, "attachment": attachment}


def compacted(**kept):
    boundary = {"type": "system", "subtype": "compact_boundary", "uuid": "b", "parentUuid": None}
    summary = claude("summary", "b", "So far.", isCompactSummary=True)
    return [boundary | {"compactMetadata": kept}, summary]


async def test_what_is_typed_in_mid_turn_joins_the_turn(store, session):
    typed = queued("q1", "a1", [{"type": "text", "text": "Keep the rake"}], commandMode="prompt")
    notice = queued("q2", "q1", "Task done", commandMode="task-notification")
    caveat = claude("u0", None, isMeta=True)
    await session(caveat, *TALK[:2], typed, notice, claude("a2", "q2"))

    assert await turns(store) == [(["u0", "u1", "a1", "Keep the rake", "Task done", "a2"], False)]
    assert (await store.turn("chat", "import:u0")).metadata["injected_ids"] == ["u0", "q2"]
    assert "Keep the rake" in await sent(store)


@pytest.mark.parametrize("parent", ["summary", "a2"])
@pytest.mark.parametrize(
    "kept",
    [
        {"preservedMessages": {"anchorUuid": "summary", "uuids": ["u2", "a2"]}},
        {"preservedSegment": {"anchorUuid": "summary", "headUuid": "u2", "tailUuid": "a2"}},
    ],
)
async def test_a_compaction_keeps_the_messages_that_it_names(store, session, kept, parent):
    await session(*TALK, *compacted(**kept), claude("u3", parent))
    assert await window(store) == ["u2", "a2", "u3"]
    assert (await sent(store)).count("So far.") == 1


async def test_a_compaction_of_the_newest_messages_keeps_the_oldest(store, session):
    kept = {"anchorUuid": "b", "uuids": ["u1", "a1"]}
    await session(*TALK, *compacted(preservedMessages=kept), claude("u3", "summary"))
    assert await window(store) == ["u1", "a1", "u3"]


async def test_an_error_notice_is_in_the_log_and_is_no_reply(store, session):
    notice = claude("a0", "u1", "API Error: 529", isApiErrorMessage=True)
    filler = claude("a9", "a0", "No response requested.")
    filler["message"]["model"] = "<synthetic>"
    result = await session(TALK[0], notice, filler, claude("u2", "a9"), claude("a2", "u2"))
    assert (result.messages, await window(store)) == (5, ["u1", "u2", "a2"])
    assert "API Error" not in await sent(store)


async def test_an_interrupted_turn_is_marked(store, session):
    stop = "[Request interrupted by user]"
    await session(*TALK[:2], claude("u9", "a1", stop), claude("u2", "u9"))
    assert await turns(store) == [(["u1", "a1", stop], True), (["u2"], False)]


async def test_an_unknown_record_is_a_problem_only_if_it_holds_a_message(session):
    new = {"type": "invented-next-month", "uuid": "n", "content": "x", "detail": {"role": "lead"}}
    result = await session(new, *TALK, claude("u3", "a2") | {"type": "voice"}, {"type": "user"})
    assert (result.notes, problem_lines(result)) == (3, [6, 7])


async def test_the_best_title_wins_and_a_summary_of_another_file_is_none(store, session):
    records = [{"type": "summary", "summary": "Elsewhere", "leafUuid": "gone"}, *TALK]
    await session(*records)
    assert await title(store) is None
    for record, expected in [
        ({"type": "summary", "summary": "Summed up", "leafUuid": "a2"}, "Summed up"),
        ({"type": "custom-title", "customTitle": "Chosen"}, "Chosen"),
        ({"type": "ai-title", "aiTitle": "Guessed"}, "Chosen"),
    ]:
        await session(*(records := [*records, record]))
        assert await title(store) == expected
