"""A search: rank from the index and the backlog, then confirm the best against their text."""

import asyncio
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from contextlib import suppress
from datetime import datetime
from typing import get_args

from transcript import limits, validation
from transcript.db.backend import Backend
from transcript.db.query import Row
from transcript.errors import InvalidInput, StoreError
from transcript.limits import HITS
from transcript.log.entries import to_entries
from transcript.log.scopes import EVERYWHERE, Scope, scope_of
from transcript.models import Entry, Hit, Role
from transcript.search import backlog, fetching, indexing, lookups, ranking
from transcript.search.backlog import Backlog
from transcript.search.fetching import Filters
from transcript.search.indexer import Index
from transcript.search.lookups import Indexed
from transcript.search.queries import Match, Question
from transcript.search.ranking import Found
from transcript.search.scores import Scores
from transcript.search.search_index import CONVERSATION_SHIFT, place
from transcript.search.terms import searchable
from transcript.validation import Place

_BACKLOG = 500  # entries; a search that may write indexes a longer one first
_PAGE = 2048  # candidates
_INLINE = 2000  # characters; a longer query is parsed off the event loop

Ranking = Iterator[dict[int, float]]  # see `ranking.best_first`


class Search:
    """`store.search`. Await a call of it to search."""

    def __init__(self, backend: Backend, index: Index) -> None:
        self._backend, self._index = backend, index

    async def __call__(
        self,
        query: str,
        *,
        conversation: Place | None = None,
        prefix: str | None = None,
        everywhere: bool = False,
        limit: int = 20,
        role: Role | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        match: Match = "all",
        current: bool = False,
        before_seq: int | None = None,
    ) -> list[Hit]:
        """The best matches among the original messages of one scope, as of the last commit.

        `match="any"` takes a whole prompt. `since` is included and `until` is not. `current`
        leaves out what precedes the last reset.
        """
        scope = scope_of(conversation, prefix, everywhere)
        validation.number(limit, "limit", 1, HITS)
        if not isinstance(query, str):
            raise InvalidInput(f"The query is {type(query).__name__}. Pass text.")
        validation.choice(match, "match", get_args(Match))
        if role is not None:
            validation.choice(role, "role", get_args(Role))
        if before_seq is not None:
            validation.number(before_seq, "before_seq", 0)
            if conversation is None:
                raise InvalidInput("before_seq is a place in one log. Pass conversation= with it.")
        times = (
            validation.optional_moment(since, "since"),
            validation.optional_moment(until, "until"),
        )
        filters = Filters(role, *times, before_seq, bool(current))
        self._backend.check(writing=False)
        if len(query) > _INLINE:
            question = await asyncio.to_thread(Question, query, match)
        else:
            question = Question(query, match)
        if not question.terms:
            return []
        ranked, _ = await self._ranked(question, scope, limit, skim=False)
        hits: list[Hit] = []
        async for scores in _rounds(ranked):
            hits += await self._confirmed(question, filters, limit - len(hits), scores)
            if len(hits) == limit:
                break
        return hits

    async def scores(
        self,
        query: str,
        *,
        conversation: Place | None = None,
        prefix: str | None = None,
        limit: int = 20,
        before: Mapping[str, int] | None = None,
    ) -> Scores:
        """The best matches of any word since the last reset, by session key and `seq`.

        It reads the index alone, so a quoted phrase may be matched by its words in any order.
        Among very many messages it may pass over an old one that has only common words.
        `before` gives, for some conversations, the `seq` at which to stop.
        """
        scope, ends = scope_of(conversation, prefix, False), before or {}
        validation.number(limit, "limit", 1, HITS)
        question = await asyncio.to_thread(Question, query, "any")
        if not question.terms:
            return Scores()
        for skim in (True, False):
            ranked, indexed = await self._ranked(question, scope, limit, skim)
            best = await self._best(ends, limit, ranked)
            if len(best) == limit or ranking.is_whole(question, indexed.found.unread):
                break
        rarities = (ranking.rarity(count, indexed.messages) for count in indexed.found.counts)
        scores = Scores(dict(zip(question.terms, rarities, strict=True)))
        scores.update(best)
        return scores

    async def entries(self, places: Iterable[tuple[str, int]]) -> list[tuple[str, Entry]]:
        """The messages at these session keys and `seq`s, in that order, up to one page's bytes.

        What is no message, was retracted or precedes the last reset is left out.
        """
        wanted = [
            (validation.session_key(key), validation.number(seq, "seq", 0))
            for key, seq in validation.listed(places, "places", limits.PAGE_ENTRIES)
        ]
        found = await self._backend.read(fetching.current, wanted) if wanted else []
        decoded = await asyncio.to_thread(to_entries, [row for _, row in found])
        return [(key, entry) for (key, _), entry in zip(found, decoded, strict=True)]

    async def spans(self, text: str, query: str) -> list[tuple[int, int]]:
        """The start and end of up to about 200 matches in any text, best first. It reads nothing.

        There are none unless the text has every word and phrase.
        """
        return await asyncio.to_thread(lambda: Question(query, "all").spans(text))

    async def _ranked(
        self, question: Question, scope: Scope, limit: int, skim: bool
    ) -> tuple[Ranking, Indexed]:
        read, codes = self._backend.read, ranking.codes(question)
        indexed = await read(lookups.look_up, scope, codes, skim)
        due = [each for each in indexed.lagging if not each.resting]
        behind = sum([each.head_seq - each.position for each in due])
        if behind > _BACKLOG and not self._backend.read_only:
            with suppress(StoreError):  # a full disk or a replica: the backlog serves instead
                # Indexing all that is due also clears the flags that a search of all must read.
                keys = None if scope == EVERYWHERE else [each.session_key for each in due]
                await self._index(keys)
            indexed = await read(lookups.look_up, scope, codes, skim)
        if backlogs := await backlog.read(self._backend, indexed.lagging):
            indexed = await asyncio.to_thread(_caught_up, codes, indexed, backlogs)
        found, messages, length, _ = indexed
        return ranking.best_first(question, found, messages, length, limit), indexed

    async def _best(
        self, ends: Mapping[str, int], limit: int, ranked: Ranking
    ) -> dict[tuple[str, int], float]:
        names: dict[int, tuple[str, int]] = {}
        best = {}
        async for scores in _rounds(ranked):
            order = list(scores)
            for start in range(0, len(order), _PAGE):
                page = order[start : start + _PAGE]
                if unknown := {at >> CONVERSATION_SHIFT for at in page} - names.keys():
                    names |= await self._backend.read(fetching.named, [*unknown], snapshot=False)
                for at in page:
                    number, seq = place(at)
                    key, reset = names.get(number, ("", seq))  # deleted meanwhile
                    if reset < seq < ends.get(key, seq + 1):
                        best[key, seq] = scores[at]
                        if len(best) == limit:
                            return best
        return best

    async def _confirmed(
        self, question: Question, filters: Filters, limit: int, scores: dict[int, float]
    ) -> list[Hit]:
        read, order = self._backend.read, list(scores)
        hits: list[Hit] = []
        done, size = 0, min(limit, _PAGE)
        while len(hits) < limit and (candidates := order[done : done + size]):
            page = await read(fetching.fetch, candidates, filters)
            scored = [
                (*found, scores[at]) for at, found in zip(candidates, page, strict=False) if found
            ]
            hits += await asyncio.to_thread(_confirm, question, scored, limit - len(hits))
            done, size = done + len(page), min(size * 4, _PAGE)
        return hits


async def _rounds(ranked: Ranking) -> AsyncIterator[dict[int, float]]:
    while scores := await asyncio.to_thread(next, filter(None, ranked), None):
        yield scores


def _caught_up(codes: list[int], indexed: Indexed, backlogs: dict[int, Backlog]) -> Indexed:
    """As if the backlogs had been indexed."""
    (postings, unread), messages, length, _ = indexed
    if outdated := {(key, seq) for key, each in backlogs.items() for seq in each.outdated}:
        postings = [[at for at in found if place(at) not in outdated] for found in postings]
    for each in backlogs.values():
        documents = each.documents.values()
        ranking.include(postings, codes, documents)
        messages += len(documents) - len(each.outdated)
        length += indexing.weight([document.length for document in documents])
        length -= indexing.weight(each.outdated.values())
    return Indexed(Found(postings, unread), messages, length, [])


def _confirm(question: Question, scored: list[tuple[str, Row, float]], wanted: int) -> list[Hit]:
    hits: list[Hit] = []
    for session_key, row, score in scored:
        [entry] = to_entries([row])
        if found := question.snippet(searchable(entry.message)):
            hits.append(Hit(entry, session_key, found[0], score, found[1]))
            if len(hits) == wanted:
                break
    return hits
