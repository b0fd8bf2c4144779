"""Choosing older passages for a prompt."""

import asyncio
import heapq
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any

from engines.base import Recalled
from engines.builtin.retrieval.cutting import cut
from engines.builtin.retrieval.worth import Matches, Nearness, Place, Source
from engines.builtin.retrieval.writing import Passage, written
from engines.context import recall
from engines.errors import ConfigError
from transcript import Entry, Message, Store
from transcript.limits import END, HITS
from transcript.messages import said, traits_of

if TYPE_CHECKING:
    from engines.builtin.retrieval.vectors import Vectors

Prefix = str | Callable[[str], str | None] | None

_SHORT_LINE = 12  # tokens; a budget has candidates enough if they are all this short
_SMALLEST = 60  # tokens worth searching for
_SCANNED = 60  # characters of long messages that are read, for each token of the budget
_LONG = 2_000  # characters
_BY_MEANING = 32  # conversations under a prefix, the last written to
_WORD = re.compile(r"[\w./-]{4,200}", re.ASCII)
_NAME = re.compile(r"[a-z][A-Z]|\w_\w|\w\w[./][a-z]{2}")  # getUser, ERR_4021, src/app.py
_NAMES = 16  # of one prompt
_NO_PHRASES = str.maketrans('"“”', "   ")  # a person's quotation marks ask for no exact match
_REPEATS = 32  # passages of a message found to be shown already, after which all are taken to be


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
        pruned: Collection[int] = (),
    ) -> Recalled:
        """Passages that are not `shown`, within `budget` once fenced.

        They are from before a `seq`, or from the later messages that are `pruned`.
        """
        prefix, end = self.prefix_of(key), max(before, max(pruned, default=0) + 1)
        if not prompt or not prompt.strip() or budget < _SMALLEST or (end <= 1 and not prefix):
            return Recalled(None)
        count = min(budget // _SHORT_LINE + 16, 2_000)
        scope: dict[str, Any] = {"prefix": prefix} if prefix else {"conversation": key}
        between = set(range(before, end)).difference(pruned)  # shown, but within the search
        limit = min(count + len(between), HITS)
        by_words = partial(store.search.scores, limit=limit, before={key: end}, **scope)
        # A name is in a few long messages, which lose to short ones with the prompt's other words.
        names = await asyncio.to_thread(_names, prompt)
        matches = Matches(
            *await asyncio.gather(
                by_words(query=prompt.translate(_NO_PHRASES)),
                by_words(query=" ".join(f'"{name}"' for name in names)),
                self._by_meaning(store, key, prefix, prompt, end, limit),
            )
        )
        for scores in matches:
            for seq in between:
                scores.pop((key, seq), None)
        worth = matches.messages()
        places = [
            place for place in worth if place[0] != key or place[1] < before or place[1] in pruned
        ]
        found = await store.search.entries(
            heapq.nlargest(count, places, key=lambda p: (worth[p], p))
        )
        if not found:
            return Recalled(None)

        def write() -> Recalled:
            seen = {prompt, *map(said, shown)}
            best = matches.passages(list(_sources(_unrefused(found), seen, budget)))
            return written(_once(best, seen), key, budget, store.token_counter)

        return await asyncio.to_thread(write)

    async def _by_meaning(
        self, store: Store, key: str, prefix: str | None, prompt: str, before: int, count: int
    ) -> Nearness:
        if self._vectors is None:
            return {}
        ends = {key: before}
        if prefix:
            listing = await store.conversations(prefix=prefix, limit=_BY_MEANING)
            ends |= {each.session_key: END for each in listing.items if each.session_key != key}
        floors = await asyncio.gather(*(recall.floor(store, each) for each in ends))
        spans = {each: range(floor, ends[each]) for each, floor in zip(ends, floors, strict=True)}
        return await self._vectors.nearest(store, prompt, spans, 2 * count)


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


def _unrefused(found: Sequence[tuple[str, Entry]]) -> list[tuple[str, Entry]]:
    """Without a refusal and what led to it, which the model would go on refusing."""
    asked = {(key, e.seq, e.advancement_key) for key, e in found if e.role != "assistant"}
    gone = set[Place]()
    for key, entry in found:
        if entry.role == "assistant" and traits_of(entry.message).broken == "refusal":
            gone.add((key, seq := entry.seq))
            while (key, seq := seq - 1, entry.advancement_key) in asked:
                gone.add((key, seq))
    return [(key, entry) for key, entry in found if (key, entry.seq) not in gone]


def _sources(found: Iterable[tuple[str, Entry]], seen: set[str], budget: int) -> Iterator[Source]:
    """Every short message, and the first of the long ones. What was said twice is taken once."""
    room = most = _SCANNED * budget
    taken = seen.copy()
    for key, entry in found:
        text = said(entry.message)
        long = len(text) > _LONG
        if (long and room <= 0) or entry.role == "system" or text in taken or not text.strip():
            continue
        taken.add(text)
        # Capped, so that one huge result does not shut out the rest.
        room -= long * min(len(text), most // 4)
        yield Source(key, entry, cut(text))


def _once(passages: Iterable[Passage], seen: set[str]) -> Iterator[Passage]:
    """Without a part of a message that is there already, as of a file that was read again."""
    given, repeats = "\n".join(seen), Counter[Place]()
    for source, number in passages:
        text, place = source.passages[number].strip(), (source.key, source.entry.seq)
        if len(source.passages) > 1:
            if repeats[place] >= _REPEATS or text in given:
                repeats[place] += 1
                continue
            given += text
        yield source, number
