import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from transcript.messages import DIALECTS, Links, dialect_for, dialect_of, groups, links_of, pair

USER, REPLY, THOUGHT = Links("user"), Links("assistant"), Links("assistant", leads=True)


def calls(*ids):
    return Links("assistant", calls=ids)


def results(*ids, role="tool"):
    return Links(role, results=ids)


def sizes(*links):
    return [len(group) for group in groups(links)]


def test_parallel_calls_stay_with_all_their_results():
    assert sizes(USER, calls("a", "b"), results("b"), results("a"), REPLY) == [1, 3, 1]
    assert sizes(calls("a"), calls("b"), results("a"), results("b"), REPLY) == [4, 1]


def test_reasoning_stays_with_what_follows_it():
    assert links_of({"type": "reasoning", "summary": []}) == THOUGHT
    assert sizes(THOUGHT, THOUGHT, calls("a"), results("a"), THOUGHT, REPLY, THOUGHT) == [4, 2, 1]


def test_a_reused_id_pairs_with_the_nearest_open_call():
    pairing = pair([calls("a"), calls("a"), results("a"), calls("a"), results("a")])
    assert pairing == ({(1, 0): 2, (3, 0): 4}, [(0, "a")], [])


def test_calls_with_one_id_in_one_message_are_answered_in_order():
    pairing = pair([calls("", ""), results(""), results(""), results("")])
    assert pairing == ({(0, 0): 1, (0, 1): 2}, [], [(3, "")])


def test_open_calls_lapse_once_the_model_replies_to_the_user():
    links = [calls("a", "b"), results("b"), USER, REPLY, results("a")]
    assert pair(links) == ({(0, 1): 1}, [(0, "a")], [(4, "a")])
    assert sizes(*links) == [2, 1, 1, 1]


def test_a_user_who_interrupts_does_not_close_a_call():
    assert sizes(calls("a"), USER, results("a"), REPLY) == [3, 1]
    assert sizes(calls("a", "b"), results("a", role="user"), REPLY, results("b")) == [4]


def test_a_hundred_thousand_messages_may_share_one_id():
    links = [calls("call_0")] * 50_000 + [results("call_0")] * 50_000
    assert pair(links).answers[0, 0] == 99_999
    assert groups(links) == [range(100_000)]
    assert sizes(*[calls("call_0"), results("call_0")] * 50_000) == [2] * 50_000


IDS = st.lists(st.sampled_from("ab"), max_size=3).map(tuple)
LINKS = st.one_of(
    st.sampled_from([USER, REPLY, THOUGHT]),
    IDS.map(lambda ids: calls(*ids)),
    st.builds(Links, st.sampled_from(["tool", "user"]), st.just(()), IDS, st.just(False)),
)


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(st.lists(LINKS, max_size=14))
def test_groups_end_exactly_where_a_cut_separates_nothing(links):
    answers = pair(links).answers
    safe = [
        cut
        for cut in range(1, len(links))
        if not links[cut - 1].leads
        and not any(call < cut <= result for (call, _), result in answers.items())
    ]
    assert [index for group in groups(links) for index in group] == list(range(len(links)))
    assert [group.start for group in groups(links)[1:]] == safe
    assert sum(len(pair(links[run.start : run.stop]).answers) for run in groups(links)) == len(
        answers
    )


def conversations(path):
    if path.suffix == ".json":
        return [run["traj"] for run in json.loads(path.read_bytes())]
    if path.suffix == ".traj":
        return [json.loads(path.read_bytes())["history"]]
    fields = {"message": "message", "user": "message", "assistant": "message"}
    fields["response_item"] = "payload"
    records = map(json.loads, path.read_bytes().splitlines())
    return [[record[fields[record["type"]]] for record in records if record["type"] in fields]]


@pytest.mark.parametrize(
    ("file", "family", "published"),
    [
        ("pi/before-compaction.jsonl", "openclaw", (454, 448, 6, 0)),
        ("claude-code/8463c716-a2ea-4c14-9efa-87158ebd9f20.jsonl", "anthropic", (177, 177, 0, 0)),
        ("claude-code/v1-thinking.jsonl", "anthropic", (32, 32, 0, 0)),
        ("claude-code/v1-hooks-fork.jsonl", "anthropic", (26, 26, 0, 0)),
        ("claude-code/growing-turn-2.jsonl", "anthropic", (2, 2, 0, 0)),
        ("codex/rollout-full-text.jsonl", "openai-responses", (102, 102, 0, 0)),
        ("codex/rollout-compacted-redacted.jsonl", "openai-responses", (365, 365, 0, 0)),
        ("openai-chat/tau-airline-tasks-0-9.json", "openai-chat", (274, 274, 0, 0)),
        ("openai-chat/swe-agent-marshmallow.traj", "openai-chat", (11, 11, 0, 0)),
    ],
)
def test_real_transcripts_have_their_known_calls_results_and_strays(
    samples, file, family, published
):
    counts = []
    for messages in conversations(samples / file):
        assert dialect_for(messages) is DIALECTS[family]
        assert {dialect_of(message).name for message in messages} <= {family, "openai-chat"}
        links = list(map(links_of, messages))
        assert "other" not in {each.role for each in links}
        _, unanswered, orphans = pair(links)
        called = sum(len(each.calls) for each in links)
        answered = sum(len(each.results) for each in links)
        counts.append((called, answered, len(unanswered), len(orphans)))
    assert tuple(map(sum, zip(*counts, strict=True))) == published
