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

from transcript.db.search_index import LENGTH_MASK, Document
from transcript.messages import terms
from transcript.messages.queries import Question

Postings = list[list[int]]  # for each of `codes(question)`, the documents that have it

LENGTHS = [round(2 ** (rank / 3)) for rank in range(LENGTH_MASK + 1)]  # in terms, by class
_COUNTS = (1, 2, 3.5, 8)  # the occurrences that each level stands for
_LEVEL_OF = (0, 0, 1, 2, 2)
_LEVELS = len(_COUNTS)
_K1, _B = 1.2, 0.75
_REMEMBERED = 1 << 16  # runs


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
    return Document(conversation, seq, length, array("i", found))


def codes(question: Question) -> list[int]:
    return [_code(term) + level for term in question.terms for level in range(_LEVELS)]


def include(postings: Postings, asked: list[int], unindexed: Iterable[Document]) -> None:
    """Add what the index would hold of these documents."""
    firsts = list(enumerate(asked))[::_LEVELS]
    for each in unindexed:
        held, size = each.codes, len(each.codes)
        for number, code in firsts:
            at = bisect_left(held, code)
            if at < size and (level := held[at] - code) < _LEVELS:
                postings[number + level].append(each.posting)


def scores(
    question: Question, postings: Postings, messages: int, length: int, most: int | None = None
) -> dict[int, float]:
    """The documents that may match, or `most` of them, scored within a scope of that size."""
    levels = {
        term: postings[number * _LEVELS : (number + 1) * _LEVELS]
        for number, term in enumerate(question.terms)
    }
    average = max(length, 1) / max(messages, 1)
    norms = [_K1 * (1 - _B + _B * each / average) for each in LENGTHS]
    allowed = _candidates(question, levels, most if most and _having(postings) > most else None)
    totals: dict[int, float] = {}
    so_far = totals.get
    for lists in levels.values():
        having = _having(lists)
        rarity = math.log(1 + (max(messages - having, 0) + 0.5) / (having + 0.5))
        for count, found in zip(_COUNTS, lists, strict=True):
            if found:
                worth = [rarity * count * (_K1 + 1) / (count + norm) for norm in norms]
                for posting in found if allowed is None else allowed.intersection(found):
                    totals[posting] = so_far(posting, 0.0) + worth[posting & LENGTH_MASK]
    return totals


def _candidates(
    question: Question, levels: dict[str, Postings], most: int | None
) -> set[int] | None:
    """The documents with every term of the clauses that they need. None if any term will do.

    `most` are taken from the rarest clauses and, of the clause that fills it, from the newest.
    """
    needs = [question.terms] if question.needs_all else [each.terms for each in question.clauses]
    alone = {need[0] for need in needs if len(need) == 1}
    if most is None and alone.issuperset(chain(*(each.words for each in question.clauses))):
        return None
    known = ([levels[term] for term in need if term in levels] for need in needs)
    rarest_first = [sorted(lists, key=_having) for lists in known if lists]
    chosen: set[int] = set()
    for first, *others in sorted(rarest_first, key=lambda lists: _having(lists[0])):
        found = set(chain(*first)).intersection(*(chain(*each) for each in others)) - chosen
        if most is not None and len(chosen) + len(found) >= most:
            return chosen.union(sorted(found)[len(chosen) - most :])
        chosen |= found
    return chosen


def _having(lists: Postings) -> int:
    return sum(map(len, lists))
