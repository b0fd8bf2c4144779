"""BM25 over what the index keeps of a message: a code for each term, and its length, roughly.

A code is 29 bits of the term's hash and 2 for how often it occurs. Terms may share a hash, so
ranking only proposes candidates, and each hit is confirmed against its text.
"""

import math
import zlib
from array import array
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import reduce
from heapq import nlargest
from itertools import chain
from operator import add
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
_K1, _B, _B_OF_TEXTS = 1.2, 0.75, 0.3
_REMEMBERED = 1 << 16  # runs
_FIRST = 4_000  # documents scored in a ranking's first round
_WIDER = 3  # times as many in the next, at most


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


class _List(NamedTuple):
    """The documents that have a term about as often."""

    term: int
    documents: list[int]
    worth: list[float]  # to a document of each class of length; the shortest gains most


def _code(term: str) -> int:
    return (zlib.crc32(term.encode()) & 0x7FFF_FFFC) - (1 << 31)


class _Codes(dict[str, bytes]):
    """By run, packed. A plain lookup serves the runs seen before, which are most."""

    def __missing__(self, run: str) -> bytes:
        found = array("i", map(_code, terms.terms(run))).tobytes()
        if len(run) <= terms.SHORT:
            if len(self) >= _REMEMBERED:
                self.clear()
            self[run] = found
        return found


_codes = _Codes()


def _codes_of(text: str) -> Iterator[int]:
    packed = (b"".join(map(_codes.__getitem__, runs)) for runs in terms.runs(text))
    return chain.from_iterable(array("i", each) for each in packed)


def document(conversation: int, seq: int, text: str) -> Document:
    counts = Counter(_codes_of(text))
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


def best_first(
    question: Question, found: Found, messages: int, length: int, wanted: int
) -> Iterator[dict[int, float]]:
    """The documents that may match, scored within a scope of that size: best, then newest, first.

    Each round scores the documents of a few more lists, those worth most for their size. No other
    document can score more than the best that each term's remaining lists offer, so whatever beats
    that sum is in its final place. A round takes no more lists than would settle `wanted` places.
    """
    average = max(length, 1) / max(messages, 1)
    norms = [_K1 * (1 - _B + _B * each / average) for each in LENGTHS]
    lists = [
        _List(term, some, [weight * count * (_K1 + 1) / (count + norm) for norm in norms])
        for term, weight in enumerate(rarity(count, messages) for count in found.counts)
        for count, some in zip(_COUNTS, found.postings[term * _LEVELS :], strict=False)
        if some
    ]
    allowed = _candidates(question, dict(zip(question.terms, by_term(found.postings), strict=True)))
    left = sorted(lists, key=lambda each: each.worth[0] / len(each.documents))
    scored: set[int] = set()
    waiting: dict[int, float] = {}
    most = _FIRST
    while left:
        if allowed is not None and (question.needs_all or len(allowed) <= most):
            new, left = allowed - scored, []
        else:
            target = nlargest(wanted, waiting.values())[-1] if len(waiting) >= wanted else 0
            spare = bisect_left(range(len(left)), target, 1, key=lambda n: _bound(left[:n])) - 1
            new = set(left.pop().documents)
            while len(left) > spare and len(new) + len(left[-1].documents) <= most:
                new.update(left.pop().documents)
            new = (new if allowed is None else new & allowed) - scored
        scored |= new
        waiting |= _scores(lists, new)
        bound = _bound(left)
        final = sorted((at for at, score in waiting.items() if score > bound), reverse=True)
        final.sort(key=waiting.__getitem__, reverse=True)
        yield {at: waiting.pop(at) for at in final}
        most, wanted = _WIDER * max(most, len(scored)), wanted * (_WIDER if final else 1)


def _scores(lists: list[_List], documents: set[int]) -> dict[int, float]:
    totals = dict.fromkeys(documents, 0.0)
    for _, some, worth in lists:
        for at in documents.intersection(some):
            totals[at] += worth[at & LENGTH_MASK]
    return totals


def _bound(lists: list[_List]) -> float:
    """Added up as a score is, term by term, so that rounding cannot put a score above it."""
    best = {each.term: each.worth[0] for each in sorted(lists, key=lambda each: each.worth[0])}
    return reduce(add, (best[term] for term in sorted(best)), 0.0)


def of_texts(rarities: Mapping[str, float], texts: Sequence[str]) -> list[float]:
    """BM25 by those terms. Length counts for less than among messages, which vary far more."""
    weights = {_code(term): weight for term, weight in rarities.items()}
    average = sum(map(len, texts)) / max(len(texts), 1) or 1
    scores = []
    for text in texts:
        norm = _K1 * (1 - _B_OF_TEXTS + _B_OF_TEXTS * len(text) / average)
        counts: dict[int, int] = {}
        for code in filter(weights.__contains__, _codes_of(text)):
            counts[code] = counts.get(code, 0) + 1
        scores.append(
            sum([weights[c] * n * (_K1 + 1) / (n + norm) for c, n in counts.items()], 0.0)
        )
    return scores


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
