"""BM25 over what the index keeps of a message: a code for each term, and its length, roughly.

A code is 29 bits of the term's hash and 2 for how often it occurs. Terms may share a hash, so
ranking only proposes candidates, and each hit is confirmed against its text.
"""

import math
import zlib
from array import array
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import NamedTuple, TypeVar

from transcript.search import terms
from transcript.search.queries import Question
from transcript.search.search_index import LENGTH_MASK, Document, posting

T = TypeVar("T")
Postings = list[list[int]]  # for each of `codes(question)`, the documents that have it

LENGTHS = [round(2 ** (rank / 3)) for rank in range(LENGTH_MASK + 1)]  # in terms, by class
_COUNTS = (1, 2, 3.5, 8)  # the occurrences that each level stands for
_LEVEL_OF = (0, 0, 1, 2, 2)
_LEVELS = len(_COUNTS)
_K1, _B = 1.2, 0.75
_REMEMBERED = 1 << 16  # runs


class Found(NamedTuple):
    """A document is in all the lists that it belongs in, or in none."""

    postings: Postings
    unread: list[int]  # for each term, about how many documents have it and are in none

    @classmethod
    def whole(cls, postings: Postings) -> "Found":
        return cls(postings, [0] * (len(postings) // _LEVELS))

    @property
    def counts(self) -> list[int]:
        """Of the documents that have each term."""
        return [
            having(lists) + n for lists, n in zip(by_term(self.postings), self.unread, strict=True)
        ]


def _code(term: str) -> int:
    return (zlib.crc32(term.encode()) & 0x7FFF_FFFC) - (1 << 31)


class _Codes(dict[str, Sequence[int]]):
    """By run. A plain lookup serves the runs seen before, which are most."""

    def __missing__(self, run: str) -> Sequence[int]:
        found = map(_code, terms.terms(run))
        if len(run) > terms.SHORT:
            return array("i", found)
        if len(self) >= _REMEMBERED:
            self.clear()
        self[run] = known = tuple(found)
        return known


_codes = _Codes()


def document(conversation: int, seq: int, text: str) -> Document:
    counts: Counter[int] = Counter()
    for runs in terms.runs(text):
        counts.update(chain.from_iterable(map(_codes.__getitem__, runs)))
    length = min(LENGTH_MASK, round(3 * math.log2(counts.total() or 1)))
    found = [code + (_LEVEL_OF[count] if count < 5 else 3) for code, count in counts.items()]
    found.sort()
    return Document(posting(conversation, seq, length), array("i", found))


def codes(question: Question) -> list[int]:
    return [_code(term) + level for term in question.terms for level in range(_LEVELS)]


def by_term(each_code: list[T]) -> list[list[T]]:
    """What is listed for each of `codes(question)`, in a group for each term."""
    return [each_code[at : at + _LEVELS] for at in range(0, len(each_code), _LEVELS)]


def include(postings: Postings, asked: list[int], documents: Iterable[Document]) -> None:
    """Add what the index has, or would have, of these documents."""
    firsts = list(enumerate(asked))[::_LEVELS]
    for each in documents:
        held, size = each.codes, len(each.codes)
        for number, code in firsts:
            at = bisect_left(held, code)
            if at < size and (level := held[at] - code) < _LEVELS:
                postings[number + level].append(each.posting)


def rarity(having: int, messages: int) -> float:
    return math.log(1 + (max(messages - having, 0) + 0.5) / (having + 0.5))


def scores(question: Question, found: Found, messages: int, length: int) -> dict[int, float]:
    """The documents that may match, scored within a scope of that size."""
    levels = dict(zip(question.terms, by_term(found.postings), strict=True))
    average = max(length, 1) / max(messages, 1)
    norms = [_K1 * (1 - _B + _B * each / average) for each in LENGTHS]
    allowed = _candidates(question, levels)
    totals: dict[int, float] = {}
    so_far = totals.get
    for lists, documents in zip(levels.values(), found.counts, strict=True):
        weight = rarity(documents, messages)
        for count, some in zip(_COUNTS, lists, strict=True):
            if some:
                worth = [weight * count * (_K1 + 1) / (count + norm) for norm in norms]
                for at in some if allowed is None else allowed.intersection(some):
                    totals[at] = so_far(at, 0.0) + worth[at & LENGTH_MASK]
    return totals


def is_whole(question: Question, unread: list[int]) -> bool:
    """Whether every match is a candidate, since it needs some term that was read in full."""
    left = dict(zip(question.terms, unread, strict=True))
    return not any(all(left[term] for term in need) for need in _needs(question))


def having(lists: Postings) -> int:
    return sum(map(len, lists))


def _needs(question: Question) -> list[list[str]]:
    """A match has all the terms of one of these."""
    if question.needs_all:
        return [question.terms]
    ranked = set(question.terms)
    known = ([term for term in each.terms if term in ranked] for each in question.clauses)
    return list(filter(None, known))


def _candidates(question: Question, levels: dict[str, Postings]) -> set[int] | None:
    """The documents with every term of some need. None if any term will do."""
    needs = _needs(question)
    alone = {need[0] for need in needs if len(need) == 1}
    if alone.issuperset(word for each in question.clauses for word in each.words if word in levels):
        return None
    chosen: set[int] = set()
    for need in needs:
        rarest, *others = sorted((levels[term] for term in need), key=having)
        chosen |= set(chain(*rarest)).intersection(*(chain(*each) for each in others))
    return chosen
