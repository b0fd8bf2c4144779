"""Shortening text without breaking it."""

import re
import unicodedata

from transcript.messages.tokens import count_text

_JOINER = "\u200d"
_LONGEST_CLUSTER = 32  # code points; a longer run of marks is no character, and is cut anywhere
_MOST_CHARS_PER_TOKEN = 12  # of text worth keeping, so that a huge one need not be counted
_LAST_WORD = re.compile(r"\s[!-~]{0,80}\Z")
_FIRST_WORD = re.compile(r"\A[!-~]{0,80}(?:\s|\Z)")


def clip(text: str, limit_chars: int, *, note: str = "") -> str:
    """Both ends of the text, around a marker that says how much is left out, and the `note`.

    The marker counts towards the limit. Where it has no room it loses the note, then the count.
    """
    if len(text) <= limit_chars:
        return text
    for remark in (f" {note}" if note else "", ""):
        room = limit_chars - len(_marker(len(text), remark))
        if room >= 0:
            head, tail = _ends(text, room)
            return head + _marker(len(text) - len(head) - len(tail), remark) + tail
    return "…".join(_ends(text, limit_chars - 1)) if limit_chars > 0 else ""


def shorten(text: str, limit_chars: int) -> str:
    """Both ends of the text around an ellipsis, in whole words: half an identifier misleads."""
    if len(text) <= limit_chars:
        return text
    head, tail = _ends(text, max(limit_chars - 3, 0))
    return f"{_LAST_WORD.sub('', head)} … {_FIRST_WORD.sub('', tail)}".strip()


def abridge(text: str, max_tokens: int) -> str:
    """The text shortened to a number of tokens."""
    room = min(len(text), max_tokens * _MOST_CHARS_PER_TOKEN)
    while room > 0:
        short = shorten(text, room)
        if (tokens := count_text(short)) <= max_tokens:
            return short
        room = room * max_tokens // (tokens + 1)
    return ""


def _marker(left_out: int, remark: str) -> str:
    return f"\n[… {left_out:,} characters left out.{remark}]\n"


def _ends(text: str, room: int) -> tuple[str, str]:
    """A head and a tail half its size, together within `room`."""
    end = room - room // 3
    start = len(text) - room // 3
    ends = range(end, max(end - _LONGEST_CLUSTER, -1), -1)
    starts = range(start, start + _LONGEST_CLUSTER)
    end = next((at for at in ends if _can_cut(text, at)), end)
    start = next((at for at in starts if _can_cut(text, at)), start)
    return text[:end], text[start:]


def _can_cut(text: str, at: int) -> bool:
    """Whether what a reader takes for one character ends before this position."""
    if not 0 < at < len(text):
        return True
    before, after = text[at - 1], text[at]
    if _is_flag_half(after):
        run = at
        while run and _is_flag_half(text[run - 1]):
            run -= 1
        return (at - run) % 2 == 0
    return not (
        _JOINER in (before, after)
        or before + after == "\r\n"
        or unicodedata.category(after).startswith("M")  # accents, vowel signs, variation selectors
        or "\u1160" <= after <= "\u11ff"  # the vowels and finals of a Hangul syllable
        or "\udc00" <= after <= "\udfff"  # the second half of a surrogate pair
        or "\U0001f3fb" <= after <= "\U0001f3ff"  # skin tones
        or "\U000e0020" <= after <= "\U000e007f"  # the tags of a region's flag
    )


def _is_flag_half(character: str) -> bool:
    return "\U0001f1e6" <= character <= "\U0001f1ff"
