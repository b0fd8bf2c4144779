"""The geometry of the chart of model calls. Lengths are percentages of the plot."""

import math
from dataclasses import dataclass

from transcript import Entry, ModelCall, Store, seq_of

_FEWEST = 24  # columns, so that a few calls do not make giant bars
_LOWEST = 4  # a bar's height, so that the smallest call is seen


@dataclass(slots=True)
class Bar:
    call: ModelCall
    x: float
    height: float
    budget: float
    began: Entry | None  # the compaction or reset that came just before this call


@dataclass(slots=True)
class Chart:
    bars: list[Bar]
    width: float  # of a column
    ticks: list[tuple[str, float]]


async def chart(store: Store, key: str, calls: list[ModelCall]) -> Chart | None:
    """Of calls given newest first."""
    if not calls:
        return None
    [previous] = await store.calls.list(key, before=calls[-1].number, limit=1) or calls[-1:]
    most = max(1, *(max(call.tokens, call.budget) for call in calls))
    power = 10 ** max(0, math.floor(math.log10(most)) - 1)
    step = next(power * each for each in (1, 2, 5, 10, 20, 50) if power * each * 5 >= most)
    scale, width = 100 / (most * 1.08), 100 / max(len(calls), _FEWEST)
    bars: list[Bar] = []
    known = await _compactions(store, key, [*calls, previous])
    for index, call in enumerate(reversed(calls)):
        began = None
        # A retraction goes back to an older session, which is no compaction.
        if _start(call) > _start(previous):
            began = known.get(call.session_id) or await store.entry(key, call.session_id)
        height, previous = max(_LOWEST, call.tokens * scale), call
        bars.append(Bar(call, index * width, height, call.budget * scale, began))
    ticks = [(_short(tick), tick * scale) for tick in range(0, most + 1, step)]
    return Chart(bars, width, ticks)


async def _compactions(store: Store, key: str, calls: list[ModelCall]) -> dict[str, Entry]:
    """By id, and in one read, those that most likely began these calls' sessions."""
    oldest, later = calls[-1], len({call.session_id for call in calls}) - 1
    if not later:
        return {}
    cursor = store.cursor_at(key, oldest.session_id) if _start(oldest) else None
    page = await store.read(key, cursor, kinds="compaction", limit=later)
    return {entry.id: entry for entry in page.entries}


def _start(call: ModelCall) -> int:
    return seq_of(call.session_id) or 0


def _short(tokens: int) -> str:
    return f"{tokens / 1000:g}k" if tokens >= 1000 else str(tokens)
