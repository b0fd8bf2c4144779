"""Reading messages of any family: their text, calls and results, groups, and tokens."""

from transcript.messages.dialects import (
    DIALECTS,
    Dialect,
    dialect_for,
    dialect_of,
    role_of,
    text_of,
)
from transcript.messages.pairing import Links, Pairing, groups, is_fresh, links_of, pair
from transcript.messages.parts import Call, Image, Result
from transcript.messages.tokens import TokenCounter, count_text, count_tokens

__all__ = [
    "DIALECTS",
    "Call",
    "Dialect",
    "Image",
    "Links",
    "Pairing",
    "Result",
    "TokenCounter",
    "count_text",
    "count_tokens",
    "dialect_for",
    "dialect_of",
    "groups",
    "is_fresh",
    "links_of",
    "pair",
    "role_of",
    "text_of",
]
