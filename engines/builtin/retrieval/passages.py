"""Choosing older passages for a prompt, and writing them out with their dates."""

import asyncio
import heapq
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple

from engines.context import fenced, recall
from engines.errors import ConfigError
from transcript import Entry, Message, Store, search_terms
from transcript.limits import END
from transcript.messages import TokenCounter, count_text

if TYPE_CHECKING:
    from engines.builtin.retrieval.vectors import Vectors

Prefix = str | Callable[[str], str | None] | None
Scores = Mapping[tuple[str, int], float]  # by session key and `seq`

# The share of a match's worth that goes to a message so far from it. An answer tends to follow
# the words that were asked about, and seldom repeats them.
_SPREAD = {0: 1.0} | {
    step * side: share * 0.8 ** (step - 1)
    for step in range(1, 5)
    for side, share in ((1, 0.4), (-1, 0.3))
}
_SHORT_LINE = 12  # tokens; a budget has candidates enough if they are all this short
_SMALLEST = 60  # tokens worth searching for
_LONGEST, _LONGEST_RESULT = 1_500, 600  # characters of one message
_HEADING = 8  # tokens
_MISSES = 8  # candidates that do not fit, after which the budget counts as spent
_BY_MEANING = 32  # conversations under a prefix, the last written to
_WORD = re.compile(r"[\w./-]{4,200}", re.ASCII)
_NAME = re.compile(r"[a-z][A-Z]|\w_\w|\w\w[./][a-z]{2}")  # getUser, ERR_4021, src/app.py
_NAMES = 16  # of one prompt
_NAMED = 4  # their ranking's weight, which is more than a run of word matches adds up to


class _Line(NamedTuple):
    key: str
    seq: int
    day: str
    text: str


class Passages:
    """Recall, for the `retrieval` engine and the `recall` memory plugin."""

    def __init__(self, prefix: Prefix = None, vectors: "Vectors | None" = None) -> None:
        self._prefix = _matcher(prefix) if isinstance(prefix, str) else prefix
        self._vectors = vectors

    def prefix_of(self, key: str) -> str | None:
        """A conversation only ever draws on a group that it belongs to."""
        prefix = self._prefix(key) if self._prefix else None
        return recall.closed(prefix) if prefix and key.startswith(prefix) else None

    async def choose(
        self,
        store: Store,
        key: str,
        prompt: str | None,
        *,
        before: int,
        shown: Iterable[Message],
        budget: int,
    ) -> str | None:
        """Passages from before a `seq` that are not `shown`, within `budget` once fenced."""
        prefix = self.prefix_of(key)
        if not prompt or not prompt.strip() or budget < _SMALLEST or (before <= 1 and not prefix):
            return None
        count = min(budget // _SHORT_LINE + 16, 2_000)
        scope: dict[str, Any] = {"prefix": prefix} if prefix else {"conversation": key}
        by_words = partial(store.search.scores, limit=count, before={key: before}, **scope)
        # A name is in a few long messages, which lose to short ones with the prompt's other words.
        names = await asyncio.to_thread(_names, prompt)
        words, named, meaning = await asyncio.gather(
            by_words(query=prompt),
            by_words(query=" ".join(f'"{name}"' for name in names)),
            self._by_meaning(store, key, prefix, prompt, before, count),
        )
        worth = _fused([(words, 1), (meaning, 1), (named, _NAMED)])
        places = [place for place in worth if place[0] != key or place[1] < before]
        found = await store.search.entries(
            heapq.nlargest(count, places, key=lambda p: (worth[p], p))
        )
        if not found:
            return None

        def write() -> str | None:
            seen = {prompt, *map(recall.said, shown)}
            lines = _lines(found, prompt, names, seen, budget)
            return _written(lines, key, budget, store.token_counter)

        return await asyncio.to_thread(write)

    async def _by_meaning(
        self, store: Store, key: str, prefix: str | None, prompt: str, before: int, count: int
    ) -> Scores:
        if self._vectors is None:
            return {}
        ends = {key: before}
        if prefix:
            listing = await store.conversations(prefix=prefix, limit=_BY_MEANING)
            ends |= {each.session_key: END for each in listing.items if each.session_key != key}
        floors = await asyncio.gather(*(recall.floor(store, each) for each in ends))
        spans = {each: range(floor, ends[each]) for each, floor in zip(ends, floors, strict=True)}
        return await self._vectors.nearest(store, prompt, spans, count)


def _matcher(pattern: str) -> Callable[[str], str | None]:
    """A `*` stands for the part of the key up to the character that follows it."""
    first, *rest = recall.closed(pattern).split("*")
    if not all(rest):
        raise ConfigError(f"The prefix is {pattern!r}. Follow each * with a separator.")
    parts = (f"[^{re.escape(part[0])}]+{re.escape(part)}" for part in rest)
    expression = re.compile(re.escape(first) + "".join(parts))
    return lambda key: found[0] if (found := expression.match(key)) else None


def _names(prompt: str) -> list[str]:
    words = (word.strip("./-") for word in dict.fromkeys(_WORD.findall(prompt)))
    return list(islice(filter(_NAME.search, words), _NAMES))


def _fused(rankings: Sequence[tuple[Scores, float]]) -> Scores:
    """Each has a weight. Squaring keeps a crowd of weak matches below one strong one."""
    worth: dict[tuple[str, int], float] = defaultdict(float)
    for scores, weight in rankings:
        best = max(scores.values(), default=0)
        for (key, seq), score in scores.items():
            own = weight * (score / best) ** 2
            for step, share in _SPREAD.items():
                if seq + step > 0:
                    worth[key, seq + step] += own * share
    return worth


def _lines(
    found: Iterable[tuple[str, Entry]], prompt: str, names: list[str], seen: set[str], budget: int
) -> Iterable[_Line]:
    """Best first. What was said twice, as in a fork or a file read again, is given once."""
    terms: list[str] | None = None
    for key, entry in found:
        text = recall.said(entry.message)
        if entry.role == "system" or text in seen or not text.strip():
            continue
        seen.add(text)
        longest = min(_LONGEST_RESULT if entry.role == "tool" else _LONGEST, 2 * budget)
        if len(text) > longest:
            terms = terms or [term for term in search_terms(prompt) if " " not in term]
            text = _excerpt(
                text, [name.lower() for name in names if name in text] or terms, longest
            )
        yield _Line(key, entry.seq, entry.created_at.date().isoformat(), f"{entry.role}: {text}")


def _excerpt(text: str, terms: list[str], size: int) -> str:
    """The stretch with the most of the terms, where one that is all over the text counts little."""
    starts = range(0, len(text) - size // 2, size // 2)
    stretches = [text[start : start + size].lower() for start in starts]
    worth, rarest = [0.0] * len(starts), {}
    stems = [term.removesuffix("i") or term for term in terms]  # "citi" is the term of "city"
    having = {stem: [n for n, each in enumerate(stretches) if stem in each] for stem in stems}
    for stem in sorted(having, key=lambda stem: -len(having[stem])):
        for number in having[stem]:
            worth[number] += 1 / len(having[stem])
            rarest[number] = stem
    best = worth.index(max(worth))
    middle = starts[best] + stretches[best].find(rarest[best]) if rarest else 0
    start = max(0, min(middle - size // 2, len(text) - size))
    end = start + size
    # Half an identifier misleads, so cut at a space if one is near.
    start = start and (text.find(" ", start, start + size // 8) + 1 or start)
    if end < len(text) and (space := text.rfind(" ", end - size // 8, end)) > 0:
        end = space
    return "…" * (start > 0) + text[start:end] + "…" * (end < len(text))


def _written(lines: Iterable[_Line], own: str, budget: int, counter: TokenCounter) -> str | None:
    """As many of the best lines as fit. They are picked by an estimate, which is then checked."""

    def size(text: str) -> int:
        return counter({"role": "user", "content": fenced(text)})

    chosen: list[_Line] = []
    headings: set[tuple[str, str]] = set()
    room, misses = budget - size(""), 0
    for line in lines:
        cost = count_text(line.text) + 1 + _HEADING * ((line.key, line.day) not in headings)
        if cost <= room:
            room -= cost
            chosen.append(line)
            headings.add((line.key, line.day))
        elif (misses := misses + 1) >= _MISSES:
            break
    while chosen and (excess := size(text := _in_order(chosen, own)) - budget) > 0:
        del chosen[-max(1, len(chosen) * excess // (budget + excess)) :]
    return text if chosen else None


def _in_order(lines: list[_Line], own: str) -> str:
    """In the order of the log, under a heading for each day, with a mark for each gap."""
    parts, last = [], None
    for line in sorted(lines, key=lambda line: (line.key == own, line.key, line.seq)):
        if last is None or (line.key, line.day) != (last.key, last.day):
            parts.append(f"[{line.day}]" if line.key == own else f"[{line.day} in {line.key}]")
        elif line.seq > last.seq + 1:
            parts.append("…")
        parts.append(line.text)
        last = line
    return "\n".join(parts)
