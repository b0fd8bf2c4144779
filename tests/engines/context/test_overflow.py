import anthropic
import httpx2
import openai
import pytest
from pydantic_ai.exceptions import ModelContextWindowExceededError

from engines.context.overflow import Overflow, overflow_of, silent_overflow


@pytest.mark.parametrize(
    ("text", "tokens", "limit"),
    [
        ("prompt is too long: 213,462 tokens > 200,000 maximum", 213_462, 200_000),
        ("maximum context length is 8192 tokens. Yours resulted in 9000 tokens", 9000, 8192),
        ("input length and `max_tokens` exceed context limit: 190 + 20 > 200", 210, 200),
        ("input token count (1200) exceeds the maximum number of tokens allowed (900)", 1200, 900),
        ("Prompt has 5000 tokens, but the configured context size is 4096 tokens", 5000, 4096),
        ("exceeded model token limit: 4096 (requested: 5000)", 5000, 4096),
        ("413 status code (no body)", None, None),
        ("上下文过长", None, None),
    ],
)
def test_an_overflow_is_recognised_with_its_figures(text, tokens, limit):
    assert overflow_of(RuntimeError(text)) == Overflow(tokens, limit)


@pytest.mark.parametrize(
    "text",
    [
        "ThrottlingException: Too many tokens, please wait",
        "Rate limit reached on tokens per min (TPM): Limit 30000, Used 29000, Requested 2000",
        "Token limit exceeded: check your billing details",
        "Model context window too small",
        "context deadline exceeded",
        "input length max_tokens exceed 413 1" * 150_000,
    ],
    ids=range(6),
)
def test_other_faults_are_not_overflows(text):
    assert overflow_of(RuntimeError(text)) is None


def test_a_request_above_the_allowance_for_a_minute_is_not_recoverable():
    error = RuntimeError("Request too large on tokens per min (TPM): Limit 30000, Requested 45000")
    assert overflow_of(error) == Overflow(45_000, recoverable=False)


@pytest.mark.parametrize("sdk", [openai, anthropic])
def test_an_sdk_error_is_read_by_body_and_status_through_its_wrappers(sdk):
    def wrapped(status, body):
        response = httpx2.Response(status, request=httpx2.Request("POST", "http://localhost/"))
        error = RuntimeError("The model failed")
        error.__cause__ = sdk.APIStatusError("Failed", response=response, body=body)
        error.__cause__.__cause__ = error
        return ExceptionGroup("Tasks failed", [error])

    assert overflow_of(wrapped(400, {"code": "context_length_exceeded"})) == Overflow()
    assert overflow_of(wrapped(413, None)) == Overflow()
    assert overflow_of(wrapped(429, {"message": "Too many tokens"})) is None


@pytest.mark.parametrize(
    ("stop", "sent", "received", "expected"),
    [
        *(("stop", 1001, 5, True), ("stop", 1000, 5, False), (None, 2000, 0, False)),
        *(("length", 990, 0, True), ("length", 989, 0, False), ("length", 999, 1, False)),
    ],
)
def test_usage_shows_a_silent_overflow(stop, sent, received, expected):
    usage = {"input_tokens": sent, "output_tokens": received}
    assert silent_overflow(stop_reason=stop, context_window=1000, **usage) is expected


def test_an_error_whose_class_alone_names_an_overflow_is_one():
    assert overflow_of(ModelContextWindowExceededError("m", "Too much."))
