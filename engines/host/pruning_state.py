"""What the host has done to a conversation's requests, kept so that any host repeats it.

That is how far pruning and a long turn's summary have got, and the repairs that a provider needed.
"""

from bisect import bisect_right
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from engines.context.input import AssemblyInput, Fold
from engines.context.prune import PrunedTo
from engines.context.repairs import Repair
from transcript import (
    Conflict,
    Json,
    Model,
    NotFound,
    SessionTarget,
    Store,
    TranscriptError,
    Window,
    seq_of,
)

OWNER, NAME = "host", "context"
_BUDGET = "budget"
_MOST_REPAIRS = 64
_SLACK = 0.6


@dataclass(slots=True)
class StandingRepair(Model):
    """What one model is spared of the entries from about one `seq` through another."""

    kind: str
    model: str | None
    dialect: str
    first: int
    last: int


async def load(store: Store, session_key: str) -> Json:
    stored: Json = await store.consumers.state(SessionTarget(session_key), OWNER).get(NAME, {})
    return stored


def last_round(stored: Json, window: Window) -> PrunedTo:
    """A compaction ends it, so that what it cleared can come back."""
    known = stored.get("round")
    if not known or stored["session"] != window.target.session_id:
        return PrunedTo()
    return PrunedTo(**known | {"made_at": _place(window, known["made_at"])})


def has_slack(stored: Json, filled: float) -> bool:
    """Whether this share of the budget is far less than the last round left filled.

    Between rounds a request only grows, unless history is withdrawn or the budget is raised.
    """
    return bool(filled < _SLACK * stored.get("filled", 0))


def fold(stored: Json, scene: AssemblyInput) -> Fold:
    ours = "fold" in stored and stored["draft"] == _identity(scene)
    return Fold(*stored["fold"]) if ours else Fold()


def with_pruning(
    stored: Json, scene: AssemblyInput, marks: PrunedTo, fold: Fold, filled: float
) -> Json:
    known = marks._asdict() | {"made_at": _mark(scene.window, marks.made_at)}
    value: Json = {"round": known, "session": scene.window.target.session_id, "filled": filled}
    if fold.through or fold.history_through:
        value |= {"fold": fold, "draft": _identity(scene)}
    return value | {name: stored[name] for name in stored.keys() & {"repairs"}}


def repairs(notes: Sequence[Json], scene: AssemblyInput) -> list[Repair]:
    """Those for this model whose stretch has not been compacted away."""
    ours = [note for note in notes if _served(scene).items() <= note.items()]
    found = [
        Repair(note["kind"], *(_place(scene.window, note[end]) for end in ("after", "through")))
        for note in ours
    ]
    return [repair for repair in found if repair.after < repair.through]


def note(repair: Repair, scene: AssemblyInput) -> Json:
    after, through = (_mark(scene.window, place) for place in repair[1:])
    return {"kind": repair.kind, "after": [*after], "through": [*through], **_served(scene)}


def with_repairs(stored: Json, window: Window, new: Sequence[Json]) -> Json:
    """A new one takes the place of an old one that it extends."""
    extended = [note | {"through": None} for note in new]
    old = [
        note
        for note in stored.get("repairs", ())
        if note | {"through": None} not in extended and _place(window, note["through"])
    ]
    return stored | {"repairs": [*old, *new][-_MOST_REPAIRS:]}


async def save(store: Store, read: SessionTarget, value: Json) -> None:
    state = store.consumers.state(read, OWNER)
    if "fold" in value:  # its summaries are the only text here
        fold = [
            store.redacted({"content": field})["content"] if isinstance(field, str) else field
            for field in value["fold"]
        ]
        value = value | {"fold": fold}
    state.put(NAME, value, redact=False)
    with suppress(Conflict, NotFound):  # the next assembly works it out again
        await state.save()


async def standing_repairs(store: Store, session_key: str) -> list[StandingRepair]:
    window = await store.window(session_key)
    return [
        StandingRepair(
            note["kind"],
            note["model"],
            note["dialect"],
            sum(note["after"]) + 1,
            sum(note["through"]),
        )
        for note in (await load(store, session_key)).get("repairs", ())
        if _place(window, note["through"])
    ]


async def clear_repairs(store: Store, session_key: str) -> list[StandingRepair]:
    if found := await standing_repairs(store, session_key):
        read = (await store.window(session_key, last=0)).target
        await save(store, read, await load(store, session_key) | {"repairs": []})
    return found


def _served(scene: AssemblyInput) -> Json:
    return {"model": scene.model, "dialect": scene.dialect.name}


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
    first = window.stored[0].seq if window.stored else seq_of(window.target.head) or 0
    compacted_away = not before and first > seq + beyond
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
