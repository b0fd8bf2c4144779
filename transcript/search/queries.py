"""What a query asks for, and where a text has it. Every string is a query."""

import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import Literal, NamedTuple

from transcript.search import terms
from transcript.search.terms import Word

Match = Literal["all", "any"]
Span = tuple[int, int]

TERMS = 256  # that rank a search; of a longer query, the first and last halves
LONGEST = 1 << 16  # characters that are read; of a longer query, the first and last halves
PHRASE = 64  # words matched in a row; a longer phrase is matched in stretches
SNIPPET = 240  # characters
_ENOUGH = 200  # matches among which to choose a snippet
_QUOTED = re.compile(r'["“]([^"“”]*)["”]')
_FILLERS = frozenset(
    re.findall(
        r"\w+",
        """a about am an and are as at be been but by can could d did do does for from had has
        have he her him his how i if in into is it its ll m me my of on or our re s she should so
        t than that the their them then there these they this those to ve was we were what when
        where which who whom why will with would you your""",
    )
)


class Clause(NamedTuple):
    """Words that must follow one another. Where a pair is named, they must touch too."""

    words: tuple[str, ...]
    pairs: tuple[str | None, ...]

    @property
    def terms(self) -> list[str]:
        return [*self.words, *filter(None, self.pairs)]


@dataclass(slots=True)
class _Ending:
    """The clauses that end in certain words, as a tree from the last word backwards."""

    clauses: list[tuple[int, Clause]] = field(default_factory=list)  # that have no more words
    before: dict[str, "_Ending"] = field(default_factory=dict)


class Question:
    """A parsed query: a text matches if it has all of the clauses or, with "any", one."""

    def __init__(self, query: str, match: Match) -> None:
        self.needs_all = match == "all"
        clauses: list[Clause] = []
        fillers: list[Clause] = []
        for number, text in enumerate(_pieces(query)):
            found = [(at, word) for at, words in terms.words(text) for word in words]
            if number % 2:
                clauses += _stretches([word for _, word in found])
            elif self.needs_all:
                clauses += chain(*map(_stretches, _touching([word for _, word in found])))
            else:
                for index, (at, word) in enumerate(found):
                    filler = text[at + word.start : at + word.end].lower() in _FILLERS
                    (fillers if filler else clauses).append(_clause([word]))
                    if word.pair:
                        clauses.append(_clause([found[index - 1][1], word]))
        self.clauses = list(dict.fromkeys(clauses or fillers))
        self.terms = list(dict.fromkeys(term for each in self.clauses for term in each.terms))
        del self.terms[TERMS // 2 : -TERMS // 2]
        self._longest = max((len(clause.words) for clause in self.clauses), default=0)
        self._endings = _Ending()
        for number, clause in enumerate(self.clauses):
            ending = self._endings
            for term in reversed(clause.words):
                ending = ending.before.setdefault(term, _Ending())
            ending.clauses.append((number, clause))

    def snippet(self, text: str) -> tuple[str, list[Span]] | None:
        """The stretch with the most of the query, and the matches in it. None if none is due."""
        found = self._find(text)
        if not found:
            return None
        first, last = _densest(found)
        start = max(0, min(first - max(0, SNIPPET - (last - first)) // 3, len(text) - SNIPPET))
        end = min(len(text), start + SNIPPET)
        if start:  # between words, where there is a space to cut at
            start = max(start, text.find(" ", start, first) + 1)
        if end < len(text) and (space := text.rfind(" ", last, end)) > 0:
            end = space
        before, after = "…" * (start > 0), "…" * (end < len(text))
        shift = len(before) - start
        spans = _merged(
            (low + shift, min(high, end) + shift) for low, high, _ in found if start <= low < end
        )
        shown = text[start:end].encode(errors="replace").decode()
        return before + shown + after, spans

    def spans(self, text: str) -> list[Span]:
        """The matches. First is the rarest of those where clauses meet, or else of all."""
        found = self._find(text)
        if not found:
            return []
        (first, last), counts = _densest(found), Counter(clause for *_, clause in found)
        near = [each for each in found if first <= each[0] < last]
        best = min(near if near[1:] else found, key=lambda each: counts[each[2]])[0]
        return sorted(_merged(each[:2] for each in found), key=lambda at: not at[0] <= best < at[1])

    def _find(self, text: str) -> list[tuple[int, int, int]]:
        """The start, end and clause of matches, in order, or nothing if too few clauses match."""
        found: list[tuple[int, int, int]] = []
        seen: set[int] = set()
        last, needed = self._endings.before, len(self.clauses) if self.needs_all else 1
        recent: deque[tuple[int, Word]] = deque(maxlen=self._longest)
        for at, words in terms.words(text):
            for word in words:
                recent.append((at, word))
                if word.term not in last and not word.parts:
                    continue
                for start, number in self._ending_at(recent):
                    if len(found) < _ENOUGH or number not in seen:
                        found.append((start, at + word.end, number))
                        seen.add(number)
                if len(found) >= _ENOUGH and len(seen) >= needed:
                    return sorted(found)
        return sorted(found) if len(seen) >= needed else []

    def _ending_at(self, recent: deque[tuple[int, Word]]) -> Iterator[tuple[int, int]]:
        """The start and number of each clause that the newest word completes."""
        ending: _Ending | None = self._endings
        others = recent[-1][1].parts  # what a clause may begin with, in place of the whole word
        for at, word in reversed(recent):
            if ending is None or not ending.before:
                return
            for term in (word.term, *others):
                for number, clause in ending.before[term].clauses if term in ending.before else ():
                    if _touch(recent, clause):
                        yield at + word.start, number
            ending, others = ending.before.get(word.term), (word.tail,) if word.tail else ()


def _pieces(query: str) -> list[str]:
    """What is outside quotes and what is inside, by turns."""
    if len(query) <= LONGEST:
        return _QUOTED.split(query)
    # Each half loses the word that the cut may have split.
    head, tail = query[: LONGEST // 2].rsplit(None, 1), query[-LONGEST // 2 :].split(None, 1)
    return [*_QUOTED.split("".join(head[:1])), "", *_QUOTED.split("".join(tail[-1:]))]


def _stretches(words: list[Word]) -> list[Clause]:
    """The last is of full length too, or a word or two would pass for the phrase."""
    starts = (max(0, min(at, len(words) - PHRASE)) for at in range(0, len(words), PHRASE))
    return [_clause(words[at : at + PHRASE]) for at in starts]


def _clause(words: list[Word]) -> Clause:
    return Clause(tuple(word.term for word in words), (None, *(word.pair for word in words[1:])))


def _touching(words: list[Word]) -> list[list[Word]]:
    groups: list[list[Word]] = []
    for word in words:
        if not word.pair:
            groups.append([])
        groups[-1].append(word)
    return groups


def _touch(recent: deque[tuple[int, Word]], clause: Clause) -> bool:
    backwards = zip(reversed(recent), reversed(clause.pairs), strict=False)
    return all(word.pair for (_, word), pair in backwards if pair)


def _merged(ordered: Iterable[Span]) -> list[Span]:
    spans: list[Span] = []
    for low, high in ordered:
        if spans and low <= spans[-1][1]:
            low, high = spans[-1][0], max(high, spans.pop()[1])
        spans.append((low, high))
    return spans


def _densest(found: list[tuple[int, int, int]]) -> Span:
    """From the first to the last match of the earliest stretch with the most clauses."""
    inside: Counter[int] = Counter()
    best, most, low = found[0][:2], 0, 0
    for high, (_, end, clause) in enumerate(found):
        inside[clause] += 1
        while low < high and end - found[low][0] > SNIPPET:
            leaving, low = found[low][2], low + 1
            inside[leaving] -= 1
            if not inside[leaving]:
                del inside[leaving]
        if len(inside) > most:
            best, most = (found[low][0], end), len(inside)
    return best
