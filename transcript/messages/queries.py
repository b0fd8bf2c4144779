"""What a query asks for, and where a text has it. Every string is a query."""

import re
from collections import Counter, deque
from typing import Literal, NamedTuple

from transcript.messages import terms
from transcript.messages.terms import Word

Match = Literal["all", "any"]
Span = tuple[int, int]

TERMS = 256  # that rank a search; of a longer query, the first and last halves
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


class Question:
    """A parsed query: a text matches if it has all of the clauses or, with "any", one."""

    def __init__(self, query: str, match: Match) -> None:
        self.needs_all = match == "all"
        clauses: list[Clause] = []
        fillers: list[Clause] = []
        for number, text in enumerate(_QUOTED.split(query)):
            found = [(at, word) for at, words in terms.words(text) for word in words]
            if number % 2:
                clauses += [_clause([word for _, word in found])] if found else []
            elif self.needs_all:
                clauses += map(_clause, _touching([word for _, word in found]))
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
        self._ending: dict[str, list[tuple[int, Clause]]] = {}
        for number, clause in enumerate(self.clauses):
            self._ending.setdefault(clause.words[-1], []).append((number, clause))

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
        spans: list[Span] = []
        for low, high, _ in found:
            if start <= low < end:
                low, high = low + shift, min(high, end) + shift
                if spans and low <= spans[-1][1]:
                    low, high = spans[-1][0], max(high, spans.pop()[1])
                spans.append((low, high))
        shown = text[start:end].encode(errors="replace").decode()
        return before + shown + after, spans

    def _find(self, text: str) -> list[tuple[int, int, int]]:
        """The start, end and clause of matches, in order, or nothing if too few clauses match."""
        found: list[tuple[int, int, int]] = []
        seen: set[int] = set()
        ending, needed = self._ending, len(self.clauses) if self.needs_all else 1
        recent: deque[tuple[int, Word]] = deque(maxlen=self._longest)
        for at, words in terms.words(text):
            for word in words:
                recent.append((at, word))
                if word.term not in ending and not word.parts:
                    continue
                for term in (word.term, *word.parts):
                    for number, clause in ending.get(term, ()):
                        if len(clause.words) > 1 and not _ends_with(recent, clause):
                            continue
                        if len(found) < _ENOUGH or number not in seen:
                            base, opening = recent[-len(clause.words)]
                            found.append((base + opening.start, at + word.end, number))
                            seen.add(number)
                if len(found) >= _ENOUGH and len(seen) >= needed:
                    return sorted(found)
        return sorted(found) if len(seen) >= needed else []


def _clause(words: list[Word]) -> Clause:
    return Clause(tuple(word.term for word in words), (None, *(word.pair for word in words[1:])))


def _touching(words: list[Word]) -> list[list[Word]]:
    groups: list[list[Word]] = []
    for word in words:
        if not word.pair:
            groups.append([])
        groups[-1].append(word)
    return groups


def _ends_with(recent: deque[tuple[int, Word]], clause: Clause) -> bool:
    backwards = zip(reversed(recent), reversed(clause.words), reversed(clause.pairs), strict=False)
    return len(recent) >= len(clause.words) and all(
        word.term == term and pair in (None, word.pair) for (_, word), term, pair in backwards
    )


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
