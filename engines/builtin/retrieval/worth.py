"""What each message, and then each of its passages, is worth to a prompt."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

from transcript import Entry, Scores

K = TypeVar("K")
Place = tuple[str, int]  # a session key and a `seq`
Nearness = dict[Place, dict[int, float]]  # by the number of a passage

_MEANING, _NAMED = 0.6, 6  # beside words, at 1. A name outweighs a whole run of other matches.
_FEW = 12  # messages with a name, past which its weight falls
_WHOLE = 0.4  # of the worth of words goes by the whole message, and the rest by the passage
_NEAR, _FADE, _REACH = 0.4, 0.75, 4  # the next message's share; per passage between; in messages
_DILUTION, _DILUTED = 1 / 6, 32  # worth is divided by that power of a message's passages, up to 32
_OPENING = 1.2  # a message tends to begin with what it is about
_OVERHEAD = 500  # characters added to a cost, or scraps would crowd out whole statements


class Source(NamedTuple):
    """A message that may be recalled."""

    key: str
    entry: Entry
    passages: list[str]


class Matches(NamedTuple):
    """What the prompt's words, its names and its meaning found."""

    words: Scores
    names: Scores
    meaning: Nearness

    def messages(self) -> dict[Place, float]:
        """A first guess, from which to choose the messages to read."""
        own = self._own()
        near = _from_neighbours(own, {})
        return {place: own.get(place, 0) + near.get(place, 0) for place in own.keys() | near.keys()}

    def passages(self, sources: Sequence[Source]) -> Iterator[tuple[Source, int]]:
        """The passages of those messages by their numbers, the most worth for its length first."""
        read = {(each.key, each.entry.seq): each for each in sources}
        whole = _scaled(self.words)
        words, names = _within(self.words, read), _within(self.names, read)
        meaning = _scaled({(p, n): x for p, some in self.meaning.items() for n, x in some.items()})
        own, found, of_names = self._own(), {}, self._weight_of_names()
        for place, source in read.items():
            found[place] = [
                (
                    _WHOLE * whole.get(place, 0)
                    + (1 - _WHOLE) * words.get((place, number), 0)
                    + _MEANING * meaning.get((place, number), 0),
                    of_names * names.get((place, number), 0),
                )
                for number in range(len(source.passages))
            ]
            own[place] = max(map(sum, found[place]))
        near = _from_neighbours(own, {place: len(each.passages) for place, each in read.items()})

        ranked = []
        for place, source in read.items():
            share = min(len(source.passages), _DILUTED) ** -_DILUTION
            rates = [
                ((worth + near.get(place, 0)) * share + named) / (len(text) + _OVERHEAD)
                for (worth, named), text in zip(found[place], source.passages, strict=True)
            ]
            rates[0] *= _OPENING
            best = sorted(range(len(rates)), key=rates.__getitem__, reverse=True)
            # Each further passage of one message is likely to add less.
            ranked += [(rates[n] / k**2, place, -n) for k, n in enumerate(best, 1) if rates[n]]
        return ((read[place], -number) for _, place, number in sorted(ranked, reverse=True))

    def _own(self) -> dict[Place, float]:
        nearest = {place: max(some.values()) for place, some in self.meaning.items()}
        own: dict[Place, float] = defaultdict(float)
        weights = (self.words, 1), (self.names, self._weight_of_names()), (nearest, _MEANING)
        for scores, weight in weights:
            for place, score in _scaled(scores).items():
                own[place] += weight * score
        return own

    def _weight_of_names(self) -> float:
        """A name that is everywhere singles nothing out."""
        return _NAMED * (_FEW / max(_FEW, sum(_scaled(self.names).values()))) ** 2


def _scaled(scores: Mapping[K, float]) -> dict[K, float]:
    """To the best. Squaring keeps a crowd of weak matches below one strong one."""
    best = max(scores.values(), default=0)
    return {key: (score / best) ** 2 for key, score in scores.items() if score}


def _within(scores: Scores, read: Mapping[Place, Source]) -> dict[tuple[Place, int], float]:
    """The scores of the passages of the messages that matched."""
    texts = {
        (place, number): text
        for place, source in read.items()
        if place in scores
        for number, text in enumerate(source.passages)
    }
    return _scaled(dict(zip(texts, scores.of([*texts.values()]), strict=True)))


def _from_neighbours(own: Mapping[Place, float], sizes: Mapping[Place, int]) -> dict[Place, float]:
    """An answer tends to stand beside the words that were asked about, and not to repeat them."""
    near: dict[Place, float] = defaultdict(float)
    for (key, seq), worth in own.items():
        for side in (-1, 1):
            share = worth * _NEAR
            for other in range(seq + side, max(0, seq + side * (_REACH + 1)), side):
                near[key, other] += share
                share *= _FADE ** sizes.get((key, other), 1)
    return near
