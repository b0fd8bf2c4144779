"""How far pruning and a long turn's summary have got, kept so that any host repeats them."""

from bisect import bisect_right
from collections.abc import Sequence
from contextlib import suppress

from engines.context.plan import AssemblyInput, DraftSummary
from engines.context.prune import PrunedTo
from transcript import (
    Conflict,
    Json,
    NotFound,
    SessionTarget,
    Store,
    TranscriptError,
    Window,
    seq_of,
)

OWNER, NAME = "host", "context"
_BUDGET = "budget"


async def load(store: Store, session_key: str) -> Json:
    stored: Json = await store.consumers.state(SessionTarget(session_key), OWNER).get(NAME, {})
    return stored


def restore(stored: Json, scene: AssemblyInput) -> tuple[PrunedTo, DraftSummary]:
    marks = PrunedTo(*(_place(scene.window, mark) for mark in stored.get("marks", ())))
    ours = "fold" in stored and stored["draft"] == _identity(scene)
    return marks, DraftSummary(*stored["fold"]) if ours else DraftSummary()


async def save(store: Store, scene: AssemblyInput, marks: PrunedTo, fold: DraftSummary) -> Json:
    value: Json = {"marks": [_mark(scene.window, place) for place in marks]}
    if fold.through:
        value |= {"fold": fold, "draft": _identity(scene)}
    state = store.consumers.state(scene.window.target, OWNER)
    state.put(NAME, value)
    with suppress(Conflict, NotFound):  # the next assembly works it out again
        await state.save()
    return value


def _identity(scene: AssemblyInput) -> list[object] | None:
    """A key can return after a discard, but not with the same time."""
    return [scene.turn, scene.records[0].created_at] if scene.records else None


def _mark(window: Window, place: int) -> tuple[int, int]:
    """An entry, and a count of messages after it: a draft has no `seq` until it commits."""
    stored = min(place, len(window.stored))
    if stored:
        return window.stored[stored - 1].seq, place - stored
    return (seq_of(window.target.head) or 0, place) if place else (0, 0)


def _place(window: Window, mark: Sequence[int]) -> int:
    seq, beyond = mark
    before = bisect_right(window.stored, seq, key=lambda row: row.seq)
    compacted_away = not before and window.stored and window.stored[0].seq > seq + beyond
    return 0 if compacted_away else before + beyond


async def last_budget(store: Store, session_key: str) -> int | None:
    """For background work: that of its last model call or, failing one, of its last assembly."""
    for call in await store.calls.list(session_key, limit=1):
        return call.budget
    noted: int | None = await store.consumers.state(SessionTarget(session_key), OWNER).get(_BUDGET)
    return noted


async def note_budget(store: Store, read: SessionTarget, budget: int) -> None:
    """For an assembly outside a turn, which leaves no record of a call."""
    state = store.consumers.state(read, OWNER)
    if read.head and not store.read_only and await state.get(_BUDGET) != budget:
        state.put(_BUDGET, budget)
        with suppress(TranscriptError):  # the next assembly notes it
            await state.save()
