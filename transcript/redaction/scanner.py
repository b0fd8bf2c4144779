"""Recognising credentials with Kingfisher. Never use its validator, which sends them out."""

import re
from collections.abc import Iterator
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

from transcript.errors import needs_extra
from transcript.messages.redactor import REDACTED

if TYPE_CHECKING:
    from kingfisher_sdk import Scanner

_SHORTEST = 12  # characters, of a secret and what it is known by
# Its rules were made for code, and many want a space or a quote after a key. Prose has these.
_PUNCTUATION = bytes.maketrans(b",!?*|)]}<>&#" + bytes(range(128, 256)), b" " * 140)
_FULL_STOP = re.compile(rb"[.:](?![\w/+=@-])")
# These end in a letter or a digit, which makes one word of them and a key that follows.
_ESCAPE = re.compile(
    rb"\x1b\[[\d;]*[A-Za-z]|\\(?:[nrt]|(?:x1b|u001b)\[[\d;]*[A-Za-z])|%[0-9A-F]{2}"
)
# A path's slash, emphasis or a dash beside a long word. Some keys have these in them, too.
_EDGE = re.compile(
    rb"/(?:(?=[\w-]{20})|(?<=[\w-]{20}/))|--(?<=\w{20}--)"
    rb"|_(?:(?<!\w_)_?(?=[\w-]{20})|(?<=[\w-]{20}_)_?(?!\w))"
)
_SCHEME = re.compile(rb".{3,4}://(?=[^\s/@]*@)")  # it knows a URL's password by only a few
# It hides the parts of a credential, which are mostly ids and hosts. These are not.
_SECRET_PARTS = ("secret-access-key", "security-token", "api-secret", "passphrase")
# A key that was cut short has no last line, which its rule wants. Its lines may have a margin.
_CUT_KEY = re.compile(
    rb"-----BEGIN[ A-Z]{0,40} PRIVATE KEY(?: BLOCK)?-----"
    rb"(?:(?:(?:\s|\\[rn])++|\r?\n.{1,40}?)[\w+/=]{40,})+"
    rb"(?:(?:\r?\n|\\n)[\w+/=]+(?![\w+/= ]))?"
)
_HEADER = re.compile(
    rb"uthorization[\\\"']*: *[\\\"']*(?i:bearer|basic|token) "
    rb"((?=[\w.~+/-]*\d)(?=[\w.~+/-]*[a-z])[\w.~+/-]{19,}[\w~+/-]=*)"
)


class Match(NamedTuple):
    start: int
    end: int
    kind: str


@cache
def load() -> "Scanner":
    with needs_extra("secrets"):
        from kingfisher_sdk import Scanner
    return Scanner()


def redact_secrets(text: str) -> str:
    """The text with "[redacted]" for each credential of a well-known kind. Nothing is sent out.

    Pass it as `redact` to `Store.open`. It needs the `secrets` extra.
    """
    pieces, at = [], 0
    for start, end, _ in matches(text):
        pieces += [text[at:start], REDACTED]
        at = end
    return "".join([*pieces, text[at:]])


def matches(text: str) -> list[Match]:
    """In order, and apart: those that overlap are joined."""
    if len(text) < _SHORTEST:
        return []
    data = text.encode(errors="surrogatepass")
    joined: list[Match] = []
    for each in sorted(_found(data)):
        if joined and each.start < joined[-1].end:
            joined[-1] = joined[-1]._replace(end=max(each.end, joined[-1].end))
        else:
            joined.append(each)
    return joined if len(data) == len(text) else [*_in_characters(data, joined)]


def _found(data: bytes) -> Iterator[Match]:
    """By offsets in bytes, which each copy keeps."""
    for copy in _copies(data):
        for each in load().scan(copy):
            is_part = each.rule_id.endswith(_SECRET_PARTS) and not each.secret.islower()
            is_stand_in = REDACTED in each.secret or each.secret == "password"
            if (each.visible or is_part) and not is_stand_in:
                kind = re.sub(r"^betterleaks\.|^.*/|\.\d+$", "", each.rule_id)
                yield Match(each.location["start_offset"], each.location["end_offset"], kind)
    for key in _CUT_KEY.finditer(data):
        yield Match(*key.span(), "private-key")
    for header in _HEADER.finditer(data):
        yield Match(*header.span(1), "token-in-header")


def _copies(data: bytes) -> set[bytes]:
    """The text, and the same with blanks over what would hide a key. Most come out equal."""

    def blank(found: re.Match[bytes]) -> bytes:
        return b" " * len(found[0])

    # It would take a text with NULs or a byte order mark for UTF-16, and give other offsets.
    data = data.replace(b"\0", b" ")
    spaced = _FULL_STOP.sub(b" ", _ESCAPE.sub(blank, data).translate(_PUNCTUATION))
    copies = {data, spaced, _EDGE.sub(blank, spaced)}
    if b"://" in data and b"@" in data:
        copies.add(_SCHEME.sub(lambda found: b"ftp://".rjust(len(found[0])), data))
    return copies


def _in_characters(data: bytes, found: list[Match]) -> Iterator[Match]:
    """Each byte but those that continue a character begins one."""
    continuing, at, length = bytes(range(0x80, 0xC0)), 0, 0
    for start, end, kind in found:
        first = length + len(data[at:start].translate(None, continuing))
        at, length = end, first + len(data[start:end].translate(None, continuing))
        yield Match(first, length, kind)
