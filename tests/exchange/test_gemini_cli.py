import json

import pytest

from tests.exchange.files import check_settled, jsonl, load, log, run, sent, title, window

HEADER = {"sessionId": "12345678-aaaa", "projectHash": "p"}


def said(name, **more):
    kind = "gemini" if name[0] == "a" else "user"
    return {
        "id": name,
        "type": kind,
        "content": name if name[0] == "a" else [{"text": name}],
        **more,
    }


def call(name):
    result = {
        "functionResponse": {"id": name, "name": "read", "response": {"output": f"{name} out"}}
    }
    return {"id": name, "name": "read", "args": {"path": name}, "result": [result]}


TALK = [said(name) for name in ("u1", "a1", "u2", "a2")]
REPLY = said("a1", thoughts=[{"subject": "Plan", "description": "Read it."}], tokens={"input": 9})
TOOLS = [
    *(said("u1"), REPLY, REPLY | {"toolCalls": [call("c1")]}),
    REPLY | {"toolCalls": [call("c1"), call("c2")]},
    said("u9", content=call("c1")["result"] + call("c2")["result"]),
    {"id": "i", "type": "error", "content": "Quota exceeded"},
    *(said("a2"), {"$set": {"summary": "Reading"}}),
]


@pytest.fixture
def session(store, tmp_path):
    async def imported(*records):
        result = await load(store, jsonl(tmp_path / "s.jsonl", [HEADER, *records]))
        assert (result.format, result.problems) == ("gemini-cli", [])
        await check_settled(store, tmp_path / "s.jsonl", key="chat")

    return imported


@pytest.mark.parametrize("stops", [[], range(1, len(TOOLS))], ids=["whole", "growing"])
async def test_each_call_and_result_comes_once_however_often_it_was_written(store, session, stops):
    for stop in [*stops, None]:
        await session(*TOOLS[:stop])
    assert await window(store) == ["u1", "a1", "", "c1 out", "", "c2 out", "a2"]
    request = await sent(store)
    assert (request.count("c1 out"), request.count("c2 out"), "Quota" in request) == (1, 1, False)
    assert await title(store) == "Reading"


@pytest.mark.parametrize("stops", [[], [len(TOOLS)]], ids=["whole", "growing"])
async def test_a_masked_result_is_a_revision_and_a_patch_that_repeats_is_none(
    store, session, stops
):
    masked = {"functionResponse": {"id": "c1", "name": "read", "response": {"output": "masked"}}}
    results = [masked, *call("c2")["result"]]
    calls = [{"id": name, "result": results} for name in ("c1", "c2")]
    updates = [
        {"id": "a1", "content": [{"text": "a1"}, {"functionCall": {}}], "toolCalls": calls},
        {"id": "u9", "content": results},
        {"id": "unknown", "content": "nothing"},
    ]
    for stop in [*stops, None]:
        await session(*[*TOOLS, {"$patch": {"updates": updates}}][:stop])

    assert await window(store) == ["u1", "a1", "", "masked", "", "c2 out", "a2"]
    assert [entry.revision for entry in await log(store, kinds="message")] == [1, 1, 1, 2, 1, 1, 1]


@pytest.mark.parametrize("repeated", [False, True], ids=["older", "newer"])
async def test_what_came_with_a_result_is_kept_once(store, session, repeated):
    parts = [*call("c")["result"], {"text": "the file"}]
    reply = said("a1", toolCalls=[call("c") | {"result": parts}])
    await session(said("u1"), reply, *[said("u9", content=parts)] * repeated, said("a2"))

    assert await window(store) == ["u1", "a1", "", "c out\nthe file", "a2"]
    assert (await sent(store)).count("the file") == 1


async def test_a_later_reply_may_use_a_calls_id_again(store, session):
    await session(said("u1"), *(said(name, toolCalls=[call("c")]) for name in ("a1", "a2")))
    assert await window(store) == ["u1", "a1", "", "c out", "a2", "", "c out"]


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"$rewindTo": "u2"}, ["u1", "a1"]),
        ({"$rewindTo": "unknown"}, []),
        ({"$patch": {"removeIds": ["a1"]}}, ["u1", "u2", "a2"]),
        ({"$patch": {"id": "a1", "content": "masked"}}, ["u1", "masked", "u2", "a2"]),
        (said("a2", content="again"), ["u1", "a1", "u2", "again"]),
        ({"$set": {"messages": [said("u1", content="less"), TALK[1]]}}, ["less", "a1"]),
        ({"$set": {"messages": TALK[:2]}}, ["u1", "a1"]),
        ({"$set": {"messages": [*TALK, said("a5")]}}, ["u1", "a1", "u2", "a2", "a5"]),
    ],
)
async def test_the_window_is_the_history_that_gemini_cli_would_resume(
    store, session, change, expected
):
    await session(*TALK, change, said("u3"))
    assert await window(store) == [*expected, "u3"]


@pytest.mark.parametrize(
    "change",
    [
        [{"$set": {"messages": [said("up to now"), *TALK[2:]]}}],
        [
            said("up to now"),
            {"$patch": {"removeIds": ["u1", "a1"], "orderIds": ["up to now", "u2", "a2"]}},
        ],
    ],
)
async def test_a_compressed_history_begins_a_session_and_hides_nothing(store, session, change):
    await session(*TALK, *change, said("u3"))
    assert await window(store) == ["up to now", "u2", "a2", "u3"]
    assert not any(entry.retracted for entry in await log(store))


@pytest.mark.parametrize("indent", [None, 2])
async def test_an_older_session_goes_on_in_its_jsonl_and_has_its_subagents(store, tmp_path, indent):
    (chats := tmp_path / "chats").mkdir()
    (chats / HEADER["sessionId"]).mkdir()
    name, records = "session-2026-01-02T03-04-12345678", [said("u1"), TOOLS[2]]
    (chats / f"{name}.json").write_text(json.dumps(HEADER | {"messages": records}, indent=indent))
    jsonl(chats / f"{name}.jsonl", [HEADER, *records, said("a2")])
    child = {"sessionId": "c", "projectHash": "p", "kind": "subagent"}
    jsonl(chats / HEADER["sessionId"] / "c.jsonl", [child, said("u1")])

    results = await run(store, chats)

    assert [(each.messages, each.problems) for each in results] == [(1, []), (4, []), (1, [])]
    assert [each.session_key for each in await store.subagents.children(name)] == [f"{name}/c"]
    await check_settled(store, chats)
