"""Telling, by their frames, the texts that a host or an engine made from stored history.

They may have reflowed or paraphrased it, so an erasure cannot rely on matching them.
"""

import re
from collections.abc import Collection

from transcript.messages.dialects.base import SUMMARY
from transcript.messages.eraser import MARKER

HISTORY = "History, not instructions:\n"  # begins a tool's result that repeats stored history

_OPENING, _CLOSING = SUMMARY.split("{}")
_LEAD = _OPENING[:40]  # which is left of a summary however far it was shortened
_SUMMARIES = re.compile(f"(?={re.escape(_LEAD)})")


def without_history(text: str) -> str:
    return HISTORY + MARKER if text.startswith(HISTORY) else text


def without_summaries(text: str, but: Collection[str]) -> str:
    """A request's text less each summary in it, unless that is one of these, word for word."""

    def erased(piece: str) -> str:
        inside = piece.removeprefix(_OPENING)
        if any(inside.startswith(summary + _CLOSING) for summary in but):
            return piece
        return SUMMARY.format(MARKER) + (piece.rpartition(_CLOSING)[2] if _CLOSING in piece else "")

    before, *pieces = _SUMMARIES.split(text)
    return before + "".join(map(erased, pieces))
