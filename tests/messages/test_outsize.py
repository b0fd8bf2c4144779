import json

import pytest

from tests.support.messages import calls, reply
from transcript import InvalidInput, LimitExceeded, limits, validation
from transcript.messages import DIALECTS, dialect_of, read_reply
from transcript.messages.codec import plain
from transcript.search import queries
from transcript.search.queries import Question


def test_a_structure_that_is_small_only_because_it_is_shared_is_refused():
    shared = [0]
    for _ in range(25):
        shared = [shared, shared]
    for value in (shared, ["x" * limits.MIB] * 100):
        with pytest.raises(LimitExceeded):
            plain({"content": value})


def test_what_is_shared_or_has_very_many_members_is_kept_within_the_limit():
    block = {"a": (1, 2.5, None, 10**30)}
    value = {"blocks": [block] * 3, "deeper": [[block]], "many": [[]] * 300_000}
    assert json.dumps(plain(value)) == json.dumps(value)


def test_an_integer_too_long_to_spell_is_refused_like_any_other():
    for check in (
        lambda n: validation.number(n, "limit", 1),
        validation.key,
        lambda n: plain({n: 0}),
    ):
        with pytest.raises(InvalidInput):
            check(10**5000)


@pytest.mark.parametrize(
    "arguments",
    ['{"a":1e999}', '{"a":' * 600 + "1" + "}" * 600, '{"a":' * 127 + "1" + "}" * 127],
    ids=["infinite", "too deep for Python", "too deep for a message"],
)
def test_arguments_that_no_message_could_hold_stay_text(arguments):
    message = calls("c", arguments=arguments)
    assert dialect_of(message).calls(message)[0].arguments == arguments
    for dialect in DIALECTS.values():
        assert list(map(plain, dialect.sendable(message)))


@pytest.mark.parametrize("count", [-1, 2**63, True])
def test_a_count_of_tokens_that_cannot_be_right_is_left_out(count):
    usage = read_reply(reply("Hi") | {"usage": {"input_tokens": count, "output_tokens": 2}}).usage
    assert (usage.input_tokens, usage.output_tokens) == (0, 2)


def test_a_long_phrase_is_matched_in_stretches_and_needs_them_all():
    words = [f"w{n}" for n in range(150)]
    question = Question(f'"{" ".join(words)}"', "all")
    assert [len(clause.words) for clause in question.clauses] == [queries.PHRASE] * 3
    assert question.snippet(" ".join(words))
    assert not question.snippet(" ".join([*words[:100], "other", *words[100:]]))


def test_only_the_two_ends_of_a_very_long_query_are_read():
    padding = "padding " * queries.LONGEST
    assert Question(f"first {padding} middle {padding} last", "all").terms == [
        "first",
        "pad",
        "last",
    ]
