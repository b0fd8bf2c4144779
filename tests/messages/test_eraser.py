import html
import json
from urllib.parse import quote, quote_plus

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.messages import calls
from transcript import InvalidInput
from transcript.messages import dialect_of, links_of
from transcript.messages.eraser import MARKER, Eraser

SECRET = "sk-9f3k"


def all_escaped(text):
    return "".join(f"\\u{ord(character):04x}" for character in text)


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(
    st.text('ab"\\/\né😀\0.*[', min_size=1, max_size=8),
    st.lists(st.booleans(), max_size=3),
)
def test_text_is_found_however_often_it_was_escaped_and_the_json_around_it_holds(middle, layers):
    secret = f"K{middle}Z"
    written = f"before {secret} after"
    for ascii_only in layers:
        written = json.dumps({"v": written}, ensure_ascii=ascii_only)
    eraser = Eraser(secret)

    assert eraser.may_be_in(json.dumps({"content": written}))
    erased = eraser.text(written)
    assert eraser.text(erased) == erased
    for _ in layers:
        erased = json.loads(erased)["v"]
    assert erased == f"before {MARKER} after"


@pytest.mark.parametrize(
    ("secret", "arguments", "erased"),
    [
        ("a/b", '{"p":  "a\\/b"}', {"p": MARKER}),
        ("é-1", '{"p": "\\u00E9-1"}', {"p": MARKER}),
        ("4111111111", '{"card": 4111111111, "n": 2}', {"card": MARKER, "n": 2}),
    ],
)
def test_a_calls_arguments_stay_json(secret, arguments, erased):
    message = Eraser(secret).message(calls("c", arguments=arguments))
    assert dialect_of(message).calls(message)[0].arguments == erased


def test_json_too_deep_to_read_is_erased_as_text():
    assert "4111" not in Eraser("4111").text("[" * 5000 + "4111" + "]" * 5000)


def test_keys_that_become_alike_keep_their_values():
    erased = Eraser(SECRET).value({SECRET: 1, MARKER: 2})
    assert sorted(erased.values()) == [1, 2]
    assert SECRET not in json.dumps(erased)


def test_the_marker_is_never_erased_again():
    eraser = Eraser("erased")
    assert eraser.text(eraser.text("it was erased")) == f"it was {MARKER}"


def assistant(*content, **more):
    return {"role": "assistant", "content": list(content), **more}


SAID = {"type": "text", "text": "fine"}
SIGNED = {
    "thinking": assistant({"type": "thinking", "thinking": SECRET, "signature": "SIG"}, SAID),
    "thinking alone": assistant({"type": "thinking", "thinking": SECRET, "signature": "SIG"}),
    "bare block": {
        "role": "assistant",
        "content": {"type": "thinking", "thinking": SECRET, "signature": "SIG"},
        "stop_reason": "end_turn",
    },
    "search": assistant(
        {"type": "server_tool_use", "id": "SIG", "name": "web_search", "input": {}},
        {
            "type": "web_search_tool_result",
            "tool_use_id": "SIG",
            "content": [{"title": SECRET, "encrypted_content": "SIG"}],
        },
        SAID,
    ),
    "reasoning item": {
        "type": "reasoning",
        "id": "rs_1",
        "summary": [{"type": "summary_text", "text": SECRET}],
        "encrypted_content": "SIG",
    },
    "text": assistant({"type": "text", "text": SECRET, "textSignature": "SIG"}, stopReason="stop"),
    "call": assistant(
        {
            "type": "toolCall",
            "id": "c",
            "name": "run",
            "arguments": {"key": SECRET},
            "thoughtSignature": "SIG",
        }
    ),
    "chat call": {
        "role": "assistant",
        "tool_calls": [
            calls("c", arguments=json.dumps({"key": SECRET}))["tool_calls"][0]
            | {"extra_content": {"google": {"thought_signature": "SIG"}}}
        ],
    },
    "part": {
        "kind": "response",
        "parts": [
            {"part_kind": "thinking", "content": SECRET, "signature": "SIG"},
            {"part_kind": "text", "content": "fine"},
        ],
    },
}


@pytest.mark.parametrize("message", SIGNED.values(), ids=SIGNED)
def test_a_signed_block_that_is_touched_goes_and_calls_stay(message):
    assert dialect_of(message).signed(message)
    assert Eraser("elsewhere").message(message) == message

    erased = Eraser(SECRET).message(message)

    assert SECRET not in json.dumps(erased)
    assert "SIG" not in json.dumps(erased)
    assert links_of(erased)[:3] == links_of(message)[:3]


def test_a_signed_block_that_is_not_touched_stays():
    thinking = {"type": "thinking", "thinking": "hmm", "signature": "SIG"}
    erased = Eraser(SECRET).message(assistant(thinking, {"type": "text", "text": SECRET}))
    assert erased == assistant(thinking, {"type": "text", "text": MARKER})


@pytest.mark.parametrize("text", ["", " ", None, "x" * 20_000, f"a{MARKER}", "user", "tool_call"])
def test_text_that_cannot_be_erased_safely_is_refused(text):
    with pytest.raises(InvalidInput):
        Eraser(text)


@pytest.mark.parametrize("secret", ["wJal/K7+bPx=", "pass word&é", "a\\b'c\"d"])
@pytest.mark.parametrize(
    "spell",
    [quote, quote_plus, lambda text: repr(text)[1:-1], html.escape, all_escaped],
    ids=["url", "form", "repr", "html", "escapes"],
)
def test_text_is_found_as_a_url_a_repr_or_a_page_spells_it(secret, spell):
    written, eraser = f"key={spell(secret)};", Eraser(secret)
    assert eraser.may_be_in(json.dumps({"content": written}))
    assert eraser.text(written) == f"key={MARKER};"


@pytest.mark.parametrize("before", [1, 41, 83, 125])
def test_the_longest_spelling_is_found_across_the_pieces_of_a_long_text(before):
    spelled = json.dumps("🔑🔑🔑")[1:-1].replace("\\", "\\" * 16)
    padding = "x" * (2**18 - before)
    assert Eraser("🔑🔑🔑").may_be_in(f"{padding}{spelled}{padding}")
    assert not Eraser("🔑🔑🔑").may_be_in(f"{padding}{spelled[:-1]}{padding}")
