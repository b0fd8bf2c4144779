"""Searches of long conversations and wide scopes, with the sizes that count as such made small."""

import asyncio

import pytest

from tests.support.messages import user
from tests.support.searching import say, seqs
from tests.support.stores import fill
from transcript.search import candidates, lookups, ranking, search_index


@pytest.fixture
def read(monkeypatch):
    """A list that gains every posting that the index gives."""
    read, postings = [], search_index.postings

    def counting(*arguments):
        found = postings(*arguments)
        read.extend(at for each in found for at in each)
        return found

    monkeypatch.setattr(search_index, "postings", counting)
    return read


@pytest.fixture
def short_stretches(monkeypatch):
    """Over 128 entries are long, and the newest 16 to 32 of those are read in full."""
    monkeypatch.setattr(search_index, "STRETCH", 16)
    monkeypatch.setattr(candidates, "_POSTINGS", 40)
    monkeypatch.setattr(candidates, "_OLDER", 5)


async def scored(store, query, limit=20, **options):
    found = await store.search.scores(query, conversation="chat", limit=limit, **options)
    return [seq for _, seq in found]


@pytest.mark.usefixtures("short_stretches")
async def test_an_old_message_of_common_words_is_found_if_it_is_the_best(store):
    await say(store, "rice beans", *["more rice and more beans"] * 600)
    await store.index()

    assert await seqs(store, "rice beans", limit=2) == [1, 601]
    assert await seqs(store, "rice beans", limit=2, match="any") == [1, 601]


async def test_matches_that_cannot_be_among_the_best_are_not_scored(store, monkeypatch):
    await say(store, *["zanzibar beans"] * 3, *["more beans"] * 500)
    scores, sizes = ranking._scores, []
    monkeypatch.setattr(ranking, "_FIRST", 10)
    monkeypatch.setattr(ranking, "_scores", lambda *a: sizes.append(len(a[1])) or scores(*a))

    assert await seqs(store, "zanzibar beans", match="any", limit=3) == [3, 2, 1]
    assert sizes == [3]
    assert await seqs(store, "zanzibar beans", match="any", limit=4) == [3, 2, 1, 503]


@pytest.mark.usefixtures("short_stretches")
class TestScoresInALongConversation:
    async def test_common_words_cost_the_same_however_long_it_is(self, store, read):
        costs = []
        for _ in range(3):
            await say(store, "zanzibar beans", *["more beans"] * 639)
            await store.index()
            read.clear()
            head = (await store.conversation("chat")).entries
            assert await scored(store, "more beans", limit=2) == [head, head - 1]
            costs.append(len(read))

        assert len(set(costs)) == 1 and 0 < costs[0] < 100

    async def test_an_old_message_with_a_rare_word_is_scored_by_its_common_ones_too(
        self, store, read, monkeypatch
    ):
        await say(store, "zanzibar beans", "zanzibar peas", *["more beans", "more rice"] * 300)
        await store.index()

        skimmed = await store.search.scores("zanzibar beans", conversation="chat", limit=3)
        cost = len(read)
        monkeypatch.setattr(candidates, "_LONG", 1000)
        exact = await store.search.scores("zanzibar beans", conversation="chat", limit=3)

        assert [seq for _, seq in skimmed] == [seq for _, seq in exact] == [1, 2, 601]
        assert skimmed == pytest.approx(exact, rel=0.1)
        assert cost < 40

    async def test_a_word_that_is_common_no_more_is_not_read_in_full_for_another_s_sake(
        self, store, read
    ):
        await say(store, "zanzibar beans", *["beans"] * 500, *["rice"] * 100)
        await store.index()

        assert await scored(store, "zanzibar beans", limit=1) == [1]
        assert len(read) < 50
        assert await scored(store, "beans", limit=2) == [501, 500]

    async def test_it_reads_everything_where_the_newest_give_too_few(self, store):
        await say(store, "rice and beans", *["beans", "rice", "and"] * 700)
        await store.index()

        assert len(await scored(store, "beans", limit=1000)) == 701
        assert await scored(store, "beans", before={"chat": 3}) == [2, 1]

    async def test_a_name_that_few_have_needs_no_more_than_its_rare_part(self, store, read):
        await say(store, "zanzibar.py", *["other.py"] * 600)
        await store.index()

        assert await scored(store, '"zanzibar.py"') == [1] and len(read) < 50


@pytest.mark.parametrize(("few", "lookup", "wide"), [(1, 1, 100), (1, 100, 100), (1, 1, 2)])
async def test_a_prefix_gives_the_same_hits_however_wide_it_is(
    store, monkeypatch, few, lookup, wide
):
    for key in ("ada/1", "ada/2", "ada/3", "adam/1", "adam/3"):
        await say(store, f"beans {key}", f"beans {key}", key=key)
    await store.index()
    for key in ("ada/1", "ada/4", "adam/2"):
        await say(store, "more beans", key=key)
    expected = await store.search("beans", prefix="ada/")
    for name, value in {"_FEW": few, "_LOOKUP": lookup, "_WIDE": wide}.items():
        monkeypatch.setattr(lookups, name, value)

    assert await store.search("beans", prefix="ada/") == expected
    assert sorted(hit.session_key for hit in expected) == [f"ada/{n}" for n in "11122334"]


async def test_a_prefix_does_not_pay_for_the_matches_of_others(store, read, monkeypatch):
    monkeypatch.setattr(lookups, "_LOOKUP", 32)
    await asyncio.gather(*(say(store, "beans", key=f"ada/{n}") for n in range(10)))
    await fill(store, 4, key="bob", make=lambda _: [user("beans")] * 500)
    await store.index()

    assert len(await store.search("beans", prefix="ada/")) == 10
    assert len(read) < 400


class TestScoresUnderAWidePrefix:
    @pytest.fixture(autouse=True)
    def soon_wide(self, monkeypatch):
        monkeypatch.setattr(lookups, "_WIDE", 10)
        monkeypatch.setattr(lookups, "_NEWEST", 4)
        monkeypatch.setattr(candidates, "_POSTINGS", 20)

    async def crowd(self, store, numbers):
        keys = [f"{owner}/{n}" for n in numbers for owner in ("ada", "bob")]
        await asyncio.gather(*(say(store, "more beans", key=key) for key in keys))

    async def test_common_words_cost_the_same_however_wide_it_is(self, store, read):
        costs = []
        for start in (0, 100, 200):
            await self.crowd(store, range(start, start + 100))
            await say(store, "beans", key=f"ada/{start}")  # an old one that was just written to
            await store.index()
            read.clear()
            [best, _] = await store.search.scores("beans", limit=2, prefix="ada/")
            assert best == (f"ada/{start}", 2)
            costs.append(len(read))

        assert len(set(costs)) == 1 and 0 < costs[0] < 50

    async def test_it_finds_an_old_rare_word_and_at_last_every_match_but_no_one_else_s(
        self, store, read
    ):
        for key in ("ada/old", "bob/old"):
            await say(store, "zanzibar beans", "zanzibar", key=key)
        await self.crowd(store, range(100))
        await store.index()

        best = await store.search.scores("zanzibar beans", prefix="ada/", limit=2)
        assert set(best) == {("ada/old", 1), ("ada/old", 2)} and len(read) < 50
        every = await store.search.scores("beans", prefix="ada/", limit=500)
        assert {key for key, _ in every} == {f"ada/{n}" for n in ("old", *range(100))}
