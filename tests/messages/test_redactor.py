"""What a redact function is shown of a message, and what it cannot break."""

import base64
import json
import random
import re
from copy import deepcopy

import pytest

from tests.messages.test_dialects import EXCHANGES
from tests.support.messages import calls, user
from tests.support.secrets import SECRET, made_up, redact
from transcript import InvalidInput
from transcript.messages import dialect_of, links_of, text_of
from transcript.messages.redactor import Redactor


def arguments(function, written):
    message = Redactor(function).message(calls("a", arguments=written))
    return message["tool_calls"][0]["function"]["arguments"]


@pytest.mark.parametrize("family", EXCHANGES)
def test_a_function_that_changes_all_it_sees_leaves_structure_media_and_signed_blocks(family):
    scrambling = Redactor(lambda text: re.sub(r"[^\W_]", "x", text))
    for message in EXCHANGES[family]:
        given = deepcopy(message)
        redacted, dialect = scrambling.message(message), dialect_of(message)

        assert message == given and dialect_of(redacted) is dialect
        assert links_of(redacted) == links_of(message)
        assert dialect.images(redacted) == dialect.images(message)
        whole = [] if dialect.signature_is_optional else dialect.signed(message)
        assert dialect.signed(redacted) == whole
        assert dialect.is_final(redacted) == dialect.is_final(message)
        assert redacted.get("timestamp") == message.get("timestamp")
        assert text_of(redacted) == re.sub(r"\w", "x", text_of(message))
        for call in dialect.calls(redacted):
            assert (call.name, call.arguments) == ("look", {"xx": "xxx"})


@pytest.mark.parametrize(
    "held",
    [
        {"id": SECRET, "name": SECRET + "1", "type": SECRET + "2"},
        [{"type": "record", "id": SECRET, "client_id": SECRET + "1"}],
        {SECRET: 1, "[redacted]": 2},
    ],
)
def test_a_name_is_no_shelter_in_arguments_or_in_a_tools_output(held):
    blocks = [
        {"type": "tool_use", "id": "a", "name": "t", "input": held},
        {"type": "tool_result", "tool_use_id": "a", "content": held},
    ]
    for block, name in zip(blocks, ("input", "content"), strict=True):
        [redacted] = Redactor(redact).message(user([block]))["content"]
        assert SECRET not in str(redacted) and len(redacted[name]) == len(held)


@pytest.mark.parametrize(
    ("pattern", "written", "wanted"),
    [
        (r"pw=\S+", '{"run":"pw=abc","in":"/a b"}', {"run": "#", "in": "/a b"}),
        (r"\d{16}", '{"card": 4111111111111111, "n": 2}', {"card": "#", "n": 2}),
        ("one\ntwo", r'{"a": "one\ntwo"}', {"a": "#"}),
        ("ключ", json.dumps({"a": json.dumps(["ключ"])}), {"a": '["#"]'}),
        ("abc", '{"a": "abc", "a": "x"}', {"a": "x"}),
        ('(?<="pw": ")[^"]+', '{"pw": "abc"}', {"pw": "#"}),
        ('"pw": "[^"]+"', '{"pw": "abc"}', {"pw": "[redacted]"}),
    ],
)
def test_arguments_stay_json_of_the_same_shape(pattern, written, wanted):
    redacted = arguments(lambda text: re.sub(pattern, "#", text), written)
    assert json.loads(redacted) == wanted and "abc" not in redacted


def test_a_value_is_seen_with_its_name_in_an_object_too():
    by_name = Redactor(lambda text: re.sub('(?<="pw": ")[^"]+', "#", text))
    assert by_name.value({"pw": "abc", "other": "abc"}) == {"pw": "#", "other": "abc"}


@pytest.mark.parametrize("written", [r'{ "a" :"\u00e9\n", "b": 1.50 }', "{broken", "[" * 5000])
def test_arguments_without_a_secret_stay_letter_for_letter(written):
    assert arguments(redact, written) == written


def test_files_of_an_unknown_shape_are_not_text():
    data = base64.b64encode(random.Random(0).randbytes(9000)).decode()
    message = user([{"type": "clip", "bytes": data}, f"a data:audio/wav;base64,{data[:80]} b"])
    assert Redactor(str.upper).message(message)["content"] == [
        {"type": "clip", "bytes": data},
        f"A data:audio/wav;base64,{data[:80]} B",
    ]


def test_a_small_image_a_wrapped_file_and_a_signature_beside_the_content_are_not_text():
    data = random.Random(0).randbytes(9000)
    small = base64.b64encode(b"\x89PNG\r\n\x1a\n\0\0" + data[:80]).decode()
    message = {
        "role": "assistant",
        "content": [{"type": "clip", "bytes": base64.encodebytes(data).decode()}],
        "images": [small, small],
        "preview": small,
        "audio": {"id": "audio_a"},
        "extra_content": {"google": {"thought_signature": made_up(1, 80)}},
    }
    assert Redactor(str.upper).message(message) == message


@pytest.mark.parametrize("line", ["{}", "SERVICE_KEY={}"])
def test_a_long_list_of_keys_or_settings_is_text(line):
    keys = [*(made_up(n, 40) for n in range(300)), SECRET]
    assert SECRET not in Redactor(redact).text("\n".join(map(line.format, keys)))


def test_a_function_that_returns_no_text_is_refused():
    with pytest.raises(InvalidInput, match="returned NoneType"):
        Redactor(lambda text: None).message(user("hello"))
