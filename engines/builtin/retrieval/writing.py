"""Writing out as many passages as fit a budget, with their dates and sources."""

from collections.abc import Iterable
from itertools import groupby

from engines.base import Recalled
from engines.builtin.retrieval.worth import Source
from engines.context import fenced
from transcript import Quote
from transcript.messages import TokenCounter, count_text

Passage = tuple[Source, int]

_HEADING, _LABEL = 8, 3  # tokens, about
_MISSES = 8  # passages that do not fit, after which the budget counts as spent


def written(best: Iterable[Passage], own: str, budget: int, counter: TokenCounter) -> Recalled:
    """The first that fit once fenced. They are picked by an estimate, which is then checked."""

    def size(text: str | None) -> int:
        return counter({"role": "user", "content": fenced(text or "")})

    chosen: list[Passage] = []
    headings: set[str] = set()
    room, misses = budget - size(""), 0
    for source, number in best:
        heading = _heading(source, own)
        cost = count_text(source.passages[number]) + _LABEL + _HEADING * (heading not in headings)
        if cost <= room:
            room -= cost
            chosen.append((source, number))
            headings.add(heading)
        elif (misses := misses + 1) >= _MISSES:
            break
    while chosen:
        recalled = _in_order(chosen, own)
        if (excess := size(recalled.text) - budget) <= 0:
            return recalled
        del chosen[-max(1, len(chosen) * excess // (budget + excess)) :]
    return Recalled(None)


def _heading(source: Source, own: str) -> str:
    day = source.entry.created_at.date().isoformat()
    return f"[{day}]" if source.key == own else f"[{day} in {source.key}]"


def _in_order(chosen: list[Passage], own: str) -> Recalled:
    """In the order of the log, under a heading for each day, with a mark for each gap."""
    lines, quotes = [], []
    heading, seq = None, 0
    ordered = sorted(chosen, key=lambda p: (p[0].key == own, p[0].key, p[0].entry.seq, p[1]))
    for source, passages in groupby(ordered, key=lambda passage: passage[0]):
        if heading != (heading := _heading(source, own)):
            lines.append(heading)
        elif source.entry.seq > seq + 1 and not lines[-1].endswith("… "):
            lines.append("…")
        seq, numbers = source.entry.seq, {number for _, number in passages}
        parts = [f"{source.entry.role}: "]
        for shown, run in groupby(range(len(source.passages)), key=numbers.__contains__):
            if shown:
                parts.append("".join(source.passages[n] for n in run))
                quotes.append(Quote(source.key, source.entry, parts[-1]))
            else:
                parts.append("… ")
        lines.append("".join(parts))
    return Recalled("\n".join(lines), quotes)
