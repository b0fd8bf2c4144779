"""Reading messages of any family: their text, calls and results, groups, and tokens."""

from transcript.messages.cache import CachedMessage, MessageCache
from transcript.messages.codec import decode, encode, plain
from transcript.messages.dialects import (
    DIALECTS,
    Dialect,
    dialect_for,
    dialect_of,
    role_of,
    text_of,
)
from transcript.messages.mending import tool_name
from transcript.messages.pairing import Links, Pairing, groups, links_of, pair
from transcript.messages.parts import Call, Image, Result
from transcript.messages.replies import Reply, Usage, read_reply
from transcript.messages.tokens import TokenCounter, count_text, count_tokens

__all__ = [
    "DIALECTS",
    "CachedMessage",
    "Call",
    "Dialect",
    "Image",
    "Links",
    "MessageCache",
    "Pairing",
    "Reply",
    "Result",
    "TokenCounter",
    "Usage",
    "count_text",
    "count_tokens",
    "decode",
    "dialect_for",
    "dialect_of",
    "encode",
    "groups",
    "links_of",
    "pair",
    "plain",
    "read_reply",
    "role_of",
    "text_of",
    "tool_name",
]
