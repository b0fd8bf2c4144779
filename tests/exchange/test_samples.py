"""Files that other programs wrote. The counts were made without this package."""

import json
import shutil
from collections import Counter

import pytest

from engines.context.preparation import prepare
from tests.exchange.files import load, log, run
from tests.support.providers import faults
from transcript.messages import DIALECTS, MessageCache, links_of

CLAUDE = "claude-code/8463c716-a2ea-4c14-9efa-87158ebd9f20"
# Messages, calls, results, compactions, retracted messages.
COUNTS = {
    "pi/before-compaction.jsonl": (990, 454, 448, 2, 0),
    f"{CLAUDE}.jsonl": (458, 177, 177, 1, 0),
    f"{CLAUDE}/subagents/agent-a7be2f0.jsonl": (52, 19, 19, 0, 0),
    f"{CLAUDE}/subagents/agent-acompact-f46190.jsonl": (7, 0, 0, 0, 0),
    "claude-code/v1-thinking.jsonl": (96, 32, 32, 0, 0),
    "claude-code/v1-hooks-fork.jsonl": (79, 26, 26, 0, 2),
    "claude-code/growing-turn-1.jsonl": (3, 0, 0, 0, 0),
    "claude-code/growing-turn-2.jsonl": (20, 2, 2, 0, 0),
    "codex/rollout-full-text.jsonl": (249, 102, 102, 0, 0),
    "codex/rollout-compacted-redacted.jsonl": (1302, 365, 365, 1, 0),
    "gemini-cli/tool-call.jsonl": (6, 1, 1, 0, 0),  # a reply's words and its calls are two
    "openai-chat/tau-airline-tasks-0-9.json": (1238, 274, 274, 0, 0),
    "openai-chat/swe-agent-marshmallow.traj": (24, 11, 11, 0, 0),
    "openclaw/openclaw-agent.sqlite": (101, 9, 11, 1, 10),
}
# A request does not depend on the backend, so the two share the providers between them.
ASKED = {"sqlite": ("anthropic", "openai-responses"), "postgresql": ("openai-chat",)}


def records(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


@pytest.mark.parametrize("name", COUNTS)
async def test_a_sample_imports_whole_and_once_and_can_be_continued(store, samples, name):
    results = [each for each in await run(store, samples / name) if each.path.endswith(name)]
    assert {(each.status, each.problem_count) for each in results} == {("imported", 0)}
    entries = [entry for each in results for entry in await log(store, each.session_key)]
    links = [links_of(entry.message) for entry in entries if entry.kind == "message"]
    assert COUNTS[name] == (
        len(links),
        sum(len(each.calls) for each in links),
        sum(len(each.results) for each in links),
        sum(entry.kind == "compaction" for entry in entries),
        sum(entry.retracted for entry in entries),
    )
    assert sum(each.messages for each in results) == len(links)

    again = await run(store, samples / name)
    assert {(each.status, each.messages, each.notes, each.problem_count) for each in again} == {
        ("imported", 0, 0, 0)
    }
    cache = MessageCache(len)
    for result in results:
        stored = (await store.window(result.session_key)).messages
        items = [cache.of(message) for message in [*stored, {"role": "user", "content": "Go on."}]]
        for dialect in ASKED[store.backend.name]:
            request = prepare(items, cache=cache, dialect=DIALECTS[dialect])
            assert faults(dialect, [item.message() for item in request]) == []


@pytest.mark.parametrize(
    ("name", "kinds", "field"),
    [
        ("pi/before-compaction.jsonl", ["message"], "message"),
        (f"{CLAUDE}.jsonl", ["user", "assistant"], "message"),
        ("codex/rollout-full-text.jsonl", ["response_item"], "payload"),
    ],
)
async def test_a_file_cut_anywhere_grows_into_the_same_messages(
    store, samples, tmp_path, name, kinds, field
):
    data, path = (samples / name).read_bytes(), tmp_path / "growing.jsonl"
    for share in (0.1, 0.37, 0.7, 1):
        path.write_bytes(data[: int(len(data) * share)])
        result = await load(store, path)
    assert (result.status, result.problems) == ("imported", [])
    expected = [record[field] for record in records(path) if record["type"] in kinds]
    assert [entry.message for entry in await log(store, kinds="messages")] == expected


async def test_compactions_by_index_keep_what_they_name(store, samples):
    source = samples / "pi/before-compaction.jsonl"
    await load(store, source)
    lines = records(source)
    cuts = [record for record in lines if record["type"] == "compaction"]
    for session, cut in zip((await store.sessions("chat"))[1:], cuts, strict=True):
        kept = await store.entry("chat", session.first_kept_entry_id)
        assert session.summary == cut["summary"]
        assert kept.message == lines[cut["firstKeptEntryIndex"]]["message"]


async def test_claude_code_brings_its_summary_and_its_subagents(store, samples):
    await run(store, samples / f"{CLAUDE}.jsonl", key="work", prefix="me/")
    lines, window = records(samples / f"{CLAUDE}.jsonl"), await store.window("me/work")
    assert window.summary == lines[714]["message"]["content"]
    later = [each["message"] for each in lines[715:] if each["type"] in ("user", "assistant")]
    assert [entry.message for entry in window.entries] == later
    assert [child.session_key for child in await store.subagents.children("me/work")] == [
        "me/work/agent-a7be2f0",
        "me/work/agent-acompact-f46190",
    ]


async def test_a_catalogue_of_odd_records_loses_none(store, samples):
    result = await load(store, samples / "codex/record-catalogue.jsonl")
    assert (result.compactions, len(await log(store))) == (
        6,
        118 + 2,
    )  # an agent's message is a note too
    assert result.problems == []


async def test_an_openclaw_store_reads_as_openclaw_reads_it(store, samples, tmp_path):
    (folder := tmp_path / "agent").mkdir()
    path = shutil.copy(samples / "openclaw/openclaw-agent.sqlite", folder)
    before = {each: each.read_bytes() for each in folder.iterdir()}
    found = {}
    for result in await run(store, path):
        positions = Counter()
        for entry in await log(store, result.session_key, "message"):
            turn = await store.turn(result.session_key, entry.advancement_key)
            name = turn.metadata["source_ids"][positions[entry.advancement_key]]
            positions[entry.advancement_key] += 1
            session, _, own = name.partition("@")[0].partition(":")
            if not entry.retracted:
                place = result.session_key, session
                found.setdefault(place, []).append((own, entry.message["role"]))
    expected = json.loads((samples / "openclaw/expected.json").read_text())["sessions"]
    assert found == {
        (each["sessionKey"], each["sessionId"]): list(
            zip(each["entryIds"], each["roles"], strict=True)
        )
        for each in expected
    }
    assert {each: each.read_bytes() for each in folder.iterdir()} == before
    assert len((await store.window("agent:main:rewound")).entries) == 4
    assert len(await store.subagents.children("agent:main:parent")) == 1
