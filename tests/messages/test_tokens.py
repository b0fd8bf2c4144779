import base64
import gzip
import hashlib
import json
import random
import subprocess
import sys

import pytest
import tiktoken

from transcript.messages import DIALECTS, Call, count_text, count_tokens
from transcript.messages.media import FILE_TOKENS
from transcript.messages.tokens import MESSAGE_TOKENS, VOCABULARY

WORDS = "word " * 999 + "word"
BLOB = base64.b64encode(random.Random(0).randbytes(300_000)).decode()


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    """tiktoken's own o200k_base, which finds our file in its cache and checks its hash."""
    cache = tmp_path_factory.mktemp("tiktoken")
    vocabulary = gzip.decompress(VOCABULARY.read_bytes())
    name = hashlib.sha1(b"https://openaipublic.blob.core.windows.net/encodings/o200k_base.tiktoken")
    (cache / name.hexdigest()).write_bytes(vocabulary)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TIKTOKEN_CACHE_DIR", str(cache))
        patch.setitem(sys.modules, "requests", None)  # a miss must fail, not download
        return tiktoken.get_encoding("o200k_base")


def test_counts_equal_tiktokens_own_in_any_script_and_at_any_length(reference):
    pieces = [
        *("the", "The", "HTTP", "camelCase", "'s", "'LL", "'d", "ǅ", "ʰ", "e\u0301", "1", "2024"),
        *(
            "²",
            "今天",
            "，",
            "。",
            "、",
            "привет",
            "مرحبا",
            "हिन्दी",
            "😀",
            "\ud83d",
            "\0",
            "_",
            "+",
        ),
        *(" ", "  ", "\t", "\n", "\r\n", ".", ",", '"', "/", "//", "{}", "<|endoftext|>"),
    ]
    generator = random.Random(0)
    for length in [*range(200), 600_000]:
        text = "".join(generator.choices(pieces, k=length))
        assert count_text(text) == len(reference.encode_ordinary(text))
    assert count_text(BLOB * 2) == len(reference.encode_ordinary(BLOB * 2))


def test_a_million_spaces_are_counted(reference):
    per_thousand = len(reference.encode_ordinary(" " * 128_000)) / 128
    assert count_text(" " * 1_100_000) == pytest.approx(per_thousand * 1_100, abs=5)


def run(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=60)


def test_the_vocabulary_loads_on_first_use_and_once_for_all_threads():
    done = run("""
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch
from transcript.messages import count_text
print("tiktoken" in sys.modules)
import tiktoken
with patch("tiktoken.Encoding", wraps=tiktoken.Encoding) as built, ThreadPoolExecutor(4) as pool:
    print(set(pool.map(count_text, ["hello world"] * 4)), built.call_count)
""")
    assert done.stdout == "False\n{2} 1\n", done.stderr


def test_a_process_forked_during_the_load_can_count():
    done = run("""
import os, signal, sys, threading, time
from transcript.messages import count_text
threading.Thread(target=count_text, args=["x"]).start()
while "tiktoken" not in sys.modules:
    time.sleep(0.001)
if os.fork() == 0:
    signal.alarm(20)
    os._exit(count_text("hello world"))
print(os.waitstatus_to_exitcode(os.wait()[1]))
""")
    assert done.stdout == "2\n", done.stderr


def test_a_damaged_vocabulary_is_refused(tmp_path):
    damaged = tmp_path / "vocabulary.gz"
    damaged.write_bytes(VOCABULARY.read_bytes()[:-1])
    done = run(f"""
import pathlib
from transcript.messages import tokens
tokens.VOCABULARY = pathlib.Path({str(damaged)!r})
tokens.count_text("x")
""")
    assert f"TranscriptError: {damaged} is damaged" in done.stderr


def assistant(*blocks, **fields):
    return {"role": "assistant", "content": list(blocks), **fields}


def user(*blocks):
    return {"role": "user", "content": list(blocks)}


@pytest.mark.parametrize(
    "message",
    [
        *(dialect.user_message(WORDS) for dialect in DIALECTS.values()),
        *(dialect.result_message(Call("c", "f", {}), WORDS) for dialect in DIALECTS.values()),
        assistant(tool_calls=[{"id": "c", "function": {"name": "f", "arguments": WORDS}}]),
        assistant(reasoning_content=WORDS, thinking_blocks=[{"thinking": WORDS}]),
        assistant({"type": "tool_use", "id": "c", "name": "f", "input": {"a": WORDS}}),
        assistant({"type": "thinking", "thinking": WORDS, "signature": BLOB}),
        assistant({"type": "server_tool_use", "input": {"query": WORDS}}),
        assistant({"type": "invented_later", "body": WORDS}),
        user({"type": "document", "source": {"type": "text", "data": WORDS}}),
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": WORDS}]},
        {"type": "apply_patch_call", "call_id": "c", "operation": {"diff": WORDS}},
        {"type": "shell_call_output", "call_id": "c", "output": [{"stdout": WORDS}]},
        {"role": "bashExecution", "command": "ls", "output": WORDS},
        {"role": "toolResult", "toolCallId": "c", "content": WORDS, "details": {"diff": WORDS}},
        {"role": "tool", "tool_call_ids": ["a", "b"], "content": WORDS},
        assistant({"type": "text", "text": WORDS}, stopReason="stop", usage={"raw": WORDS}),
    ],
)
def test_what_is_sent_counts_once_and_bookkeeping_does_not(message):
    assert count_text(WORDS) == 1_000
    assert 1_000 < count_tokens(message) < 1_030


def test_an_unfamiliar_message_counts_as_its_json():
    message = {"speaker": "甲", "line": "今天天气很好"}
    compact = json.dumps(message, ensure_ascii=False, separators=(",", ":"))
    assert count_tokens(message) == MESSAGE_TOKENS + count_text(compact)


@pytest.mark.parametrize(
    "message",
    [
        user({"type": "image_url", "image_url": {"url": f"data:image/png;base64,{BLOB}"}}),
        user({"type": "input_image", "file_id": "file_1"}),
        user({"type": "image", "source": {"type": "url", "url": "https://example.com/a.png"}}),
        user({"type": "image", "mimeType": "image/png", "data": BLOB}),
        user({"type": "input_audio", "input_audio": {"format": "wav", "data": BLOB}}),
        {"type": "image_generation_call", "result": BLOB},
    ],
)
def test_an_image_of_unknown_size_or_a_short_recording_has_a_fixed_estimate(message):
    assert count_tokens(message) == MESSAGE_TOKENS + FILE_TOKENS


PDF = {"type": "document", "source": {"media_type": "application/pdf", "data": BLOB}}


@pytest.mark.parametrize(
    "message",
    [
        user(PDF),
        user({"type": "input_file", "file_data": f"data:application/pdf;base64,{BLOB}"}),
        user({"type": "file", "file": {"file_data": BLOB}}),
        assistant(
            {"type": "web_fetch_tool_result", "tool_use_id": "s", "content": {"content": PDF}}
        ),
    ],
)
def test_a_document_is_estimated_from_its_size(message):
    assert count_tokens(message) == MESSAGE_TOKENS + 300_000 // 25


@pytest.mark.parametrize(
    "message",
    [
        assistant({"type": "redacted_thinking", "data": BLOB}),
        {"type": "reasoning", "summary": [], "encrypted_content": BLOB},
    ],
)
def test_encrypted_reasoning_is_estimated_from_its_size(message):
    assert count_tokens(message) == MESSAGE_TOKENS + 300_000 // 4
