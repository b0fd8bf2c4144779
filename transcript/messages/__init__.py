"""Reading messages of any family: their text, calls and results, groups, and tokens."""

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
    "Call",
    "Dialect",
    "Image",
    "Links",
    "Pairing",
    "Reply",
    "Result",
    "TokenCounter",
    "Usage",
    "count_text",
    "count_tokens",
    "dialect_for",
    "dialect_of",
    "groups",
    "links_of",
    "pair",
    "read_reply",
    "role_of",
    "text_of",
    "tool_name",
]
