"""Token counts in OpenAI's o200k_base encoding, with no network.

These functions compute for as long as their input takes: from an event loop, call them in a thread.
"""

import gzip
import hashlib
import io
import os
import re
import threading
from base64 import b64decode
from collections.abc import Callable, Iterator
from functools import cache
from importlib.resources import files
from typing import TYPE_CHECKING

from transcript.errors import TranscriptError
from transcript.messages.dialects import dialect_of
from transcript.messages.media import decoded_bytes, tokens_of
from transcript.messages.parts import (
    Extra,
    Media,
    Part,
    RawCall,
    RawResult,
    Signed,
    Text,
    Thinking,
    as_text,
)
from transcript.models import Message

if TYPE_CHECKING:
    from tiktoken import Encoding

TokenCounter = Callable[[Message], int]

MESSAGE_TOKENS = 4  # the role and the markers around a message
TOOL_TOKENS = 8  # the markers around a call or a result
_BYTES_PER_ENCRYPTED_TOKEN = 4  # it cannot be read here, so its size stands in for it

# Long text is counted in slices, since handing back a slice's tokens holds the GIL. A slice ends
# at a seam, which no token spans: after a letter or digit, before a space or a common mark. Text
# with no seam is cut anyway, a token or so off, since tiktoken panics on a million spaces.
_SLICE = 20_000
_LONGEST_SLICE = 500_000
_SEAM = re.compile(r"""[ \n,."+/，。、](?<=[^\W_].)""", re.DOTALL)

VOCABULARY = files("transcript.messages") / "data" / "o200k_base.tiktoken.gz"
_SHA256 = "a487b278b404d9652a066d42ddd5fe3389cc5bf241aa0dece608a51433a7c1e2"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_PIECES = (
    f"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}",
    f"{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}",
    r"\p{N}{1,3}",
    r" ?[^\s\p{L}\p{N}]+[\r\n/]*",
    r"\s*[\r\n]+",
)
# Grouped, those that look no further are matched in one pass.
_PATTERN = rf"(?:{'|'.join(_PIECES)})|\s+(?!\S)|\s+"

_loading = threading.Lock()
os.register_at_fork(  # a child forked during the load would inherit the lock, held for ever
    before=_loading.acquire, after_in_parent=_loading.release, after_in_child=_loading.release
)


def count_text(text: str) -> int:
    """The tokens of a text. One that spells a special token, like <|endoftext|>, is just text."""
    if not text:
        return 0
    with _loading:
        encoding = _encoding()
    return sum(map(len, map(encoding.encode_ordinary, _slices(text))))


def is_loaded() -> bool:
    """The first count takes a tenth of a second or more, to load the vocabulary."""
    return bool(_encoding.cache_info().currsize)


def count_tokens(message: Message) -> int:
    """The tokens of all that a model is sent of this message, with files estimated."""
    return MESSAGE_TOKENS + sum(map(_count_part, dialect_of(message).all_parts(message)))


def _count_part(part: Part) -> int:
    match part:
        case Text() | Thinking():
            return count_text(part.text)
        case RawCall():
            return TOOL_TOKENS + count_text(part.name) + count_text(as_text(part.arguments))
        case RawResult():
            return TOOL_TOKENS
        case Extra():
            return count_text(as_text(part.value))
        case Signed():
            return decoded_bytes(part.encrypted) // _BYTES_PER_ENCRYPTED_TOKEN
        case Media():
            return tokens_of(part)


def _slices(text: str) -> Iterator[str]:
    start = 0
    while start < len(text):
        limit = start + _LONGEST_SLICE
        seam = _SEAM.search(text, start + _SLICE, limit)
        end = seam.start() if seam else limit
        yield text[start:end]
        start = end


@cache
def _encoding() -> "Encoding":
    from tiktoken import Encoding

    packed = VOCABULARY.read_bytes()
    if hashlib.sha256(packed).hexdigest() != _SHA256:
        raise TranscriptError(f"{VOCABULARY} is damaged. Install transcript-store again.")
    # Line by line, so that other threads get their turn.
    lines = map(bytes.split, io.BytesIO(gzip.decompress(packed)))
    ranks = {b64decode(token): int(rank) for token, rank in lines}
    return Encoding("o200k_base", pat_str=_PATTERN, mergeable_ranks=ranks, special_tokens={})
