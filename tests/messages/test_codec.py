import enum
import json
import re
from collections import OrderedDict
from datetime import date
from types import MappingProxyType

import pydantic
import pytest
from anthropic.types.parsed_message import ParsedTextBlock
from hypothesis import given, settings
from hypothesis import strategies as st

from transcript import InvalidMessage, LimitExceeded, limits
from transcript.messages.codec import copier, decode, encode, plain

HALVES_OF_A_PAIR = re.compile("[\ud800-\udbff][\udc00-\udfff]")
texts = st.text(st.characters() | st.sampled_from('\0"\\\ud83d\udc00\u2028'), max_size=6).filter(
    lambda text: not HALVES_OF_A_PAIR.search(text)
)
numbers = st.integers() | st.floats(allow_nan=False, allow_infinity=False)
values = st.recursive(
    st.none() | st.booleans() | numbers | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=8,
)


def round_trip(value):
    return decode(encode(plain(value))[0])


def nested(depth):
    value = {}
    for _ in range(depth - 1):
        value = {"in": value}
    return value


@settings(derandomize=True, database=None, deadline=None, max_examples=200)
@given(st.dictionaries(texts, values, max_size=4))
def test_any_json_object_comes_back_with_its_types_and_key_order(value):
    body, size = encode(plain(value))

    assert repr(decode(body)) == repr(json.loads(body)) == repr(value)
    assert repr(copier(value)()) == repr(value)
    assert size == len(body.encode())
    assert "\0" not in body


def test_two_halves_side_by_side_come_back_as_the_character_that_json_reads_there():
    assert round_trip({"text": "\ud83d" + "\ude00"}) == {"text": "😀"}


def test_subclasses_tuples_and_other_mappings_become_plain():
    class Role(enum.StrEnum):
        USER = "user"

    given = OrderedDict(role=Role.USER, parts=(1, MappingProxyType({Role.USER: 2.5})))

    assert repr(plain(given)) == repr({"role": "user", "parts": [1, {"user": 2.5}]})


def test_a_model_is_dumped_by_alias_less_only_the_nulls_that_nobody_set():
    class Block(pydantic.BaseModel):
        made_on: date = pydantic.Field(alias="madeOn")
        speaker: str = "user"
        tags: list = []
        unset: int | None = None
        null: int | None = 1

    block = Block(madeOn=date(2024, 1, 2), null=None)
    block.tags.append("added in place")

    assert plain({"content": [block]})["content"] == [
        {"madeOn": "2024-01-02", "speaker": "user", "tags": ["added in place"], "null": None}
    ]


class Note(pydantic.BaseModel):
    text: str = "a"


class Holder(pydantic.BaseModel):
    notes: list[Note] = []
    anything: object = None
    hidden: str = pydantic.Field("", exclude=True)


def test_a_subclass_keeps_its_own_fields_where_its_parent_is_declared():
    class SignedNote(Note):
        by: str

    assert plain(Holder(notes=[SignedNote(by="b")])) == {"notes": [{"text": "a", "by": "b"}]}


@pytest.mark.parametrize(
    ("model", "path"),
    [
        (Holder(hidden="x"), "message.hidden"),
        (Holder(anything=[Holder(hidden="x")]), "message.anything[0].hidden"),
        (Holder(anything={"n": float("nan")}), "['n']"),
        (Holder(anything=pydantic.SecretStr("x")), "message.anything"),
    ],
)
def test_a_model_whose_dump_would_lose_a_value_is_refused(model, path):
    with pytest.raises(InvalidMessage, match=re.escape(path)):
        plain(model)


def test_what_anthropics_sdk_parsed_from_a_text_need_not_be_kept():
    block = ParsedTextBlock[Note](type="text", text='{"text": "b"}', parsed_output=Note(text="b"))
    assert plain(block) == {"type": "text", "text": '{"text": "b"}'}


def test_a_model_that_cannot_be_dumped_is_refused_with_its_path():
    class Block(pydantic.BaseModel):
        data: object

    with pytest.raises(InvalidMessage, match=re.escape("message['content'][0] cannot be dumped")):
        plain({"content": [Block(data=object())]})


@pytest.mark.parametrize(
    "bad", [b"raw", float("nan"), float("inf"), {1}, {1: "key"}, date(2024, 1, 2), 1j, dict]
)
def test_what_json_cannot_hold_is_refused_with_its_path(bad):
    with pytest.raises(InvalidMessage, match=re.escape("message['content'][1]['data']")):
        plain({"content": ["fine", {"data": bad}]})


@pytest.mark.parametrize("value", ["text", 1, None, [{}]])
def test_a_message_is_an_object(value):
    with pytest.raises(InvalidMessage, match="not a JSON object"):
        plain(value)


def test_nesting_is_kept_up_to_the_limit_and_refused_past_it():
    assert round_trip(nested(limits.NESTING)) == nested(limits.NESTING)
    with pytest.raises(LimitExceeded, match="nested"):
        plain(nested(limits.NESTING + 1))


def test_a_message_that_holds_itself_is_refused():
    message = {}
    message["twice"] = [message, message]
    with pytest.raises(LimitExceeded, match="holds itself"):
        plain(message)


@pytest.mark.parametrize("sign", [1, -1])
def test_integers_are_kept_up_to_the_limit_and_refused_past_it(sign):
    largest = sign * (10**limits.INTEGER_DIGITS - 1)
    assert round_trip({"n": largest}) == {"n": largest}
    with pytest.raises(LimitExceeded, match="digits"):
        plain({"n": largest + sign})


def test_copies_share_no_container():
    copy = copier({"a": [{"b": [1]}]})
    copy()["a"][0]["b"].append(2)
    assert copy() == {"a": [{"b": [1]}]}
