"""Reading messages of any family: their text, calls and results, groups, and tokens."""

from transcript.messages.cache import CachedMessage, MessageCache
from transcript.messages.codec import decode, encode, plain
from transcript.messages.copies import HISTORY
from transcript.messages.dialects import (
    DIALECTS,
    Dialect,
    dialect_for,
    dialect_of,
    role_of,
    said,
    text_of,
    traits_of,
)
from transcript.messages.dialects.base import CUT_OFF, NOT_RUN, SUMMARY
from transcript.messages.extractive import extract, key_identifiers
from transcript.messages.mending import NO_ID, UNNAMED, portable_id, tool_name, valid_text
from transcript.messages.pairing import Links, Pairing, groups, links_of, pair
from transcript.messages.parts import Call, Extra, Image, Media, RawCall, Result, Text, as_text
from transcript.messages.replies import Reply, Usage, read_reply
from transcript.messages.text import abridge, clip, shorten
from transcript.messages.tokens import TokenCounter, count_text, count_tokens
from transcript.messages.tools import each_tool, tool_for
from transcript.messages.traits import PLAIN, Traits

__all__ = [
    "CUT_OFF",
    "DIALECTS",
    "HISTORY",
    "NOT_RUN",
    "NO_ID",
    "PLAIN",
    "SUMMARY",
    "UNNAMED",
    "CachedMessage",
    "Call",
    "Dialect",
    "Extra",
    "Image",
    "Links",
    "Media",
    "MessageCache",
    "Pairing",
    "RawCall",
    "Reply",
    "Result",
    "Text",
    "TokenCounter",
    "Traits",
    "Usage",
    "abridge",
    "as_text",
    "clip",
    "count_text",
    "count_tokens",
    "decode",
    "dialect_for",
    "dialect_of",
    "each_tool",
    "encode",
    "extract",
    "groups",
    "key_identifiers",
    "links_of",
    "pair",
    "plain",
    "portable_id",
    "read_reply",
    "role_of",
    "said",
    "shorten",
    "text_of",
    "tool_for",
    "tool_name",
    "traits_of",
    "valid_text",
]
