"""How far pruning and a long turn's summary have got, kept so that any host repeats them."""

from bisect import bisect_right
from collections.abc import Sequence
from contextlib import suppress

from engines.context.plan import Fold, Scene
from engines.context.prune import Marks
from transcript import Conflict, NotFound, SessionTarget, Store, Window
from transcript.ids import seq_of
from transcript.log.entries import SEQ
from transcript.models import Json

OWNER, _NAME = "host", "context"


async def load(store: Store, session_key: str) -> Json:
    stored: Json = await store.consumers.state(SessionTarget(session_key), OWNER).get(_NAME, {})
    return stored


def restore(stored: Json, scene: Scene) -> tuple[Marks, Fold]:
    marks = Marks(*(_place(scene.window, mark) for mark in stored.get("marks", ())))
    ours = "fold" in stored and stored["draft"] == _identity(scene)
    return marks, Fold(*stored["fold"]) if ours else Fold()


async def save(store: Store, scene: Scene, marks: Marks, fold: Fold) -> None:
    value: Json = {"marks": [_mark(scene.window, place) for place in marks]}
    if fold.through:
        value |= {"fold": fold, "draft": _identity(scene)}
    state = store.consumers.state(scene.window.target, OWNER)
    state.put(_NAME, value)
    with suppress(Conflict, NotFound):  # the next assembly works it out again
        await state.save()


def _identity(scene: Scene) -> list[object] | None:
    """A key can return after a discard, but not with the same time."""
    return [scene.turn, scene.records[0].created_at] if scene.records else None


def _mark(window: Window, place: int) -> tuple[int, int]:
    """An entry, and a count of messages after it: a draft has no `seq` until it commits."""
    stored = min(place, len(window.rows))
    if stored:
        return window.rows[stored - 1][SEQ], place - stored
    return (seq_of(window.target.head) or 0, place) if place else (0, 0)


def _place(window: Window, mark: Sequence[int]) -> int:
    seq, beyond = mark
    before = bisect_right(window.rows, seq, key=lambda row: row[SEQ])
    compacted_away = not before and window.rows and window.rows[0][SEQ] > seq + beyond
    return 0 if compacted_away else before + beyond
