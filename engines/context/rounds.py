"""A round of pruning: take out all that may go, then put back what is worth most while it fits.

Each round starts from whole messages, so nothing stays cleared only because it once was.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from engines.context.fit import tokens
from engines.context.pieces import Protection, RequestMessage
from engines.context.prune import (
    LONGEST,
    Limits,
    LongText,
    PrunedTo,
    Pruner,
    replies,
    with_long_texts,
)
from engines.context.reasoning import digest_of
from engines.context.worth import Made, Shown, Text, lines_of, rank, strings
from transcript.messages import PLAIN, dialect_of, groups

_RECENT_REPLIES = 3  # stay whole with their results: as many as fit a third of the budget, or one
_TRIM_ABOVE, _TRIM_TO = 4_000, 3_000  # characters
_IMAGE = 5_000  # characters that take about as many tokens

# The fuller a round leaves the request, the sooner the next is due, and each one costs the cache.
_GOAL = 0.5  # of the budget less the system prompt and tools
_MOST = 0.75  # of the budget, which only texts in use may fill
_LEAST = 0.15  # of what is free, however much else has to stay

# Ages, as tokens of budget for each message since a text was made or its subject was named.
_IN_USE = 1_600
_CARRIED = 200  # past which the summary has to do


class Choice(NamedTuple):
    limits: Mapping[str, Sequence[Limits]]
    carried: list[RequestMessage]


@dataclass(eq=False, slots=True)
class _Slot:
    """A text, the limit that it has so far, and about the tokens that the rest of it would add."""

    index: int
    text: Text
    limit: int | None
    images: int = 0
    tokens: float = 0


class Round:
    """It makes one choice. Counting is slow, so use it from a thread."""

    def __init__(
        self, pruner: Pruner, pieces: Sequence[RequestMessage], budget: int, *, reasoning: bool
    ) -> None:
        """`reasoning` says whether unsigned reasoning may be shortened."""
        self._pruner, self._pieces, self._budget = pruner, pieces, budget
        self._reasoning = reasoning
        self._capped = capped = [piece.item for piece in pruner.apply(pieces, PrunedTo())]
        starts = [n for n in replies(pieces, _RECENT_REPLIES) if not pieces[n].carried]
        last = starts[-1] if starts else len(pieces)
        self._recent = next((n for n in starts if tokens(capped[n:]) <= budget / 3), last)
        # What precedes the first request sets the scene.
        self._first = next((n for n, item in enumerate(capped) if item.links.role == "user"), 0)
        self._calls: list[Made] = []
        self._slots: list[list[_Slot]] = [[] for _ in pieces]
        self._steps: dict[int, range] = {}  # by index, those that may be carried
        self._find_texts()
        self._find_steps()

    @property
    def spent(self) -> str:
        """The last old message that has signed reasoning."""
        old = (piece.item for piece in reversed(self._pieces[: self._recent]))
        return next((digest_of(item) for item in old if item.traits.reasoning == "bound"), "")

    @property
    def fixed(self) -> int:
        """The tokens of the messages that are recent or protected."""
        pieces = enumerate(self._pieces)
        return tokens([self._capped[n] for n, p in pieces if p.protection or n >= self._recent])

    def least(self) -> Choice:
        return self._choice(set())

    def choose(self, overhead: int, least: int) -> Choice:
        """`least` is the tokens of the request that the least choice makes."""
        budget, end = self._budget, self._pieces[-1].place + 1
        room = max(overhead + _GOAL * (budget - overhead) - least, _LEAST * (budget - least))
        extra = max(0, _MOST * budget - least - room)
        carried, shown = set[int](), Shown()
        for slot, idle in self._in_turn(shown, end):
            text, step = slot.text, self._steps.get(slot.index, range(0))
            age = end - (text.place if text.named_at is None else text.named_at)
            if self._pieces[slot.index].carried and (idle or not step or age > budget / _CARRIED):
                continue
            in_use = not idle and text.named_at is not None and age <= budget / _IN_USE
            rest = sum(self._size(index) for index in step if index not in carried)
            ends = slot.tokens * _TRIM_TO / max(_TRIM_TO, min(text.length, LONGEST))
            if rest + slot.tokens <= room + extra * in_use:
                slot.limit, room = None, room - rest - slot.tokens
                shown.add(text)
            elif not slot.limit and text.length > _TRIM_ABOVE and rest + ends <= room:
                slot.limit, room = _TRIM_TO, room - rest - ends
            else:
                continue
            carried.update(step)
        return self._choice(carried)

    def _in_turn(self, shown: Shown, end: int) -> Iterator[tuple[_Slot, bool]]:
        """The texts to put back, and whether each is idle. What `shown` supersedes comes last."""
        slots = {slot.text: slot for some in self._slots for slot in some}
        for slot in slots.values():
            if slot.limit is None and not self._pieces[slot.index].carried:
                shown.add(slot.text)
        idle = []
        for slot in map(slots.__getitem__, rank([*slots], self._calls, end)):
            if slot.limit is None:
                continue
            if slot.text.worth and not shown.supersedes(slot.text):
                yield slot, False
            else:
                idle.append((slot, True))
        yield from idle

    def _find_texts(self) -> None:
        by_id = dict[str, Made]()  # ids are reused, so each stands for its latest call
        for index, piece in enumerate(self._pieces):
            item = piece.item
            for call in dialect_of(item.value).calls(item.value) if item.links.calls else ():
                by_id[call.id] = made = Made(piece.place, call)
                self._calls.append(made)
            if item.links.calls or item.links.results or item.traits.reasoning == "plain":
                with_long_texts(item.value, partial(self._note, index, by_id))
            if cut := [slot for slot in self._slots[index] if slot.limit is not None]:
                sizes = [min(s.text.length + 1, LONGEST) + _IMAGE * s.images for s in cut]
                rate = (self._capped[index].tokens - self._size(index)) / sum(sizes)
                for slot, size in zip(cut, sizes, strict=True):
                    slot.tokens = rate * size

    def _note(self, index: int, calls: dict[str, Made], long: LongText) -> None:
        """Give a text its slot, with the lowest limit that it may have."""
        piece, policy = self._pieces[index], self._pruner.policy
        kind, said, call_id, images = long
        made = None if kind == "reasoning" else calls.get(call_id)
        name = made.call.name if made else ""
        allowed = name not in policy.deny and (policy.allow is None or name in policy.allow)
        may_go = (
            (self._reasoning if kind == "reasoning" else allowed)
            and self._first <= index < self._recent
            and piece.protection is not Protection.VERBATIM
            and (policy.hard_clear or len(said) > _TRIM_ABOVE or images > 0)
        )
        text = Text(kind, piece.place, made, len(said), lines_of(said[:LONGEST]))
        lowest = 0 if policy.hard_clear else _TRIM_TO
        self._slots[index].append(_Slot(index, text, lowest if may_go else None, images))

    def _find_steps(self) -> None:
        """A summarised step can be sent if it is whole, and no more than calls and results."""
        asked = {made.place: made for made in self._calls}
        for group in groups([piece.item.links for piece in self._pieces]):
            step = self._pieces[group.start : group.stop]
            links = [piece.item.links for piece in step]
            if not (
                all(p.carried and p.item.traits._replace(reasoning=None) == PLAIN for p in step)
                and sum(len(x.calls) for x in links) == sum(len(x.results) for x in links) > 0
            ):
                continue
            self._steps |= dict.fromkeys(group, group)
            if not any(slot.text.made for index in group for slot in self._slots[index]):
                # It has nothing to shorten, so its call stands for it.
                index = next(n for n in group if self._pieces[n].item.links.calls)
                made = asked[self._pieces[index].place]
                said = "\n".join(strings(made.call.arguments))
                text = Text("argument", made.place, made, 0, lines_of(said))
                self._slots[index].append(_Slot(index, text, 0))

    def _limits(self, index: int) -> list[int | None]:
        return [slot.limit for slot in self._slots[index]]

    def _size(self, index: int) -> int:
        return self._pruner.cut(self._pieces[index], (*self._limits(index),)).item.tokens

    def _choice(self, carried: set[int]) -> Choice:
        limits = defaultdict[str, list[Limits]](list)
        for index, piece in enumerate(self._pieces[: self._recent]):
            if self._slots[index] and (index in carried or not piece.carried):
                limits[digest_of(piece.item)].append(self._limits(index))
        cut = {k: v for k, v in limits.items() if any(x is not None for each in v for x in each)}
        return Choice(cut, [self._pieces[index] for index in sorted(carried)])
