"""What the test providers have in common: a request, a rule, a signature and a count."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass

from tests.support import providers_media as media

GITHUB = "https://github.com"
_OPAQUE = {"type", "id", "call_id", "tool_call_id", "tool_use_id", "cache_control", "status"}
_OPAQUE |= {"signature", "encrypted_content"}


@dataclass
class Request:
    dialect: str
    body: dict
    messages: list
    tokens: int = 0
    refusal: str | None = None
    rule: "Rule | None" = None  # the one that refused it
    limit: int | None = None  # of tokens
    size: int = 0  # in bytes
    cached: int = 0  # tokens read from the prompt cache


@dataclass(frozen=True)
class Rule:
    """`check` yields the provider's complaints. `source` is a URL, or a file of an SDK."""

    check: Callable
    source: str | None
    status: int = 400
    code: str | None = None

    def __repr__(self):
        return self.check.__name__


def rule(source, **error):
    return lambda check: Rule(check, source, **error)


@rule(f"{GITHUB}/anthropics/claude-code/issues/3277")
def whole_characters(request):
    try:
        json.dumps([request.body, request.messages], ensure_ascii=False).encode()
    except UnicodeEncodeError:
        yield "The request body is not valid JSON: no low surrogate in string"


def window(source, wording, **error):
    @rule(source, **error)
    def within_the_window(request):
        if request.limit is not None and request.tokens > request.limit:
            yield wording.format(used=request.tokens, limit=request.limit)

    return within_the_window


def digest(*values):
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:24]


def sign(text):
    return "mock-" + digest(text)


def is_altered(text, signature):
    """Signatures from elsewhere pass."""
    return signature.startswith("mock-") and signature.partition(":")[0] != sign(text)


def blocks_of(content):
    return [{"type": "text", "text": content}] if isinstance(content, str) else content or []


def is_blank(content):
    blocks = blocks_of(content)
    return not blocks or any("text" in block and not block["text"].strip() for block in blocks)


def unknown(value, fields):
    return [key for key in value if key not in fields.split()]


def tokens(value):
    """A token for four characters of text, and media by its pixels or pages."""
    if isinstance(value, str):
        return len(value) // 4
    if isinstance(value, list):
        return sum(map(tokens, value))
    if not isinstance(value, dict):
        return 0
    if media.is_media(value):
        return media.tokens(value)
    return 1 + sum(tokens(each) for key, each in value.items() if key not in _OPAQUE)
