"""Looking up terms among very many messages at a fixed cost, for `search.scores` alone.

The newest messages are read in full, and show which terms are too common to read further. Of the
older ones, those with the most of the rarer terms are candidates, and their own documents say what
else they have. So a candidate is scored by all its terms, though not every match is a candidate.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable
from heapq import nlargest
from itertools import accumulate, chain

from sqlalchemy import Connection

from transcript.db.query import compute
from transcript.search import ranking, search_index
from transcript.search.indexing import IndexPosition
from transcript.search.ranking import Found, Postings, by_term, having
from transcript.search.search_index import Part

_LONG = 8  # stretches
_POSTINGS = 20_000  # of the rarer terms together
_OLDER = 1_000  # candidates


def is_long(indexed: IndexPosition) -> bool:
    return indexed.position > _LONG * search_index.STRETCH


def conversation(connection: Connection, long: IndexPosition, codes: list[int]) -> Found:
    last = long.position // search_index.STRETCH
    stretches = [Part(long.conversation, number) for number in (last - 1, last)]
    newest = Found.whole(search_index.postings(connection, codes, stretches))
    size = long.position - (last - 1) * search_index.STRETCH + 1
    return skim(connection, codes, newest, size, long.position, Part(long.conversation))


def skim(
    connection: Connection,
    codes: list[int],
    newest: Found,
    size: int,
    messages: int,
    part: Part,
    inside: Callable[[Postings], Postings] = list,
) -> Found:
    """From what the newest `size` of some messages have. The rest are those `inside` a part."""
    counts = [count * messages // max(size, 1) for count in newest.counts]
    rarest_first = sorted(range(len(counts)), key=counts.__getitem__)
    rarer = sorted(rarest_first[: bisect_right(list(accumulate(sorted(counts))), _POSTINGS)])
    asked = by_term(codes)
    wanted = [code for term in rarer for code in asked[term]]
    read = by_term(search_index.postings(connection, wanted, [part], _POSTINGS + 1))
    # One that the newest lack may have been common once.
    kept = {term: some for term, some in zip(rarer, read, strict=True) if having(some) <= _POSTINGS}
    postings = inside(list(chain(*kept.values())))
    if len(kept) == len(counts):
        return Found.whole(postings)
    whole = dict(zip(kept, by_term(postings), strict=True))
    for term in rarer:
        counts[term] = having(whole[term]) if term in whole else _POSTINGS + 1

    found = [each.copy() for each in newest.postings]
    older = compute(connection, _best, list(whole.values()), found, messages, _OLDER)
    documents = search_index.named(connection, older, codes)
    compute(connection, ranking.include, found, codes, documents)
    unread = [
        max(counts[term] - having(lists), int(term not in whole))
        for term, lists in enumerate(by_term(found))
    ]
    return Found(found, unread)


def _best(terms: list[Postings], known: Postings, messages: int, count: int) -> list[int]:
    """The other documents whose terms are rarest together, and of equals the newest."""
    worth: dict[int, float] = defaultdict(float)
    for lists in terms:
        rarity = ranking.rarity(having(lists), messages)
        for at in chain(*lists):
            worth[at] += rarity
    return nlargest(count, worth.keys() - chain(*known), key=lambda at: (worth[at], at))
