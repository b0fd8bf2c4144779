"""Searches of long conversations and wide scopes, with the sizes that count as such made small."""

import asyncio
import random

import pytest

from tests.support.messages import user
from tests.support.searching import say, seqs
from tests.support.stores import fill
from transcript import Replacement
from transcript.search import candidates, lookups, search_index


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


@pytest.mark.usefixtures("short_stretches")
class TestALongConversation:
    async def test_common_words_cost_the_same_however_long_it_is(self, store, read):
        costs = []
        for _ in range(3):
            await say(store, "zanzibar beans", *["more beans"] * 639)
            await store.index()
            read.clear()
            head = (await store.conversation("chat")).entries
            assert await seqs(store, "more beans", limit=2) == [head, head - 1]
            assert len(await store.search.scores("more beans", conversation="chat", limit=9)) == 9
            costs.append(len(read))

        assert len(set(costs)) == 1 and 0 < costs[0] < 100

    async def test_an_old_message_with_a_rare_word_is_scored_by_its_common_ones_too(
        self, store, read, monkeypatch
    ):
        await say(store, "zanzibar beans", "zanzibar peas", *["more beans", "more rice"] * 300)
        await store.index()

        skimmed = await store.search.scores("zanzibar beans", conversation="chat", limit=3)
        assert await seqs(store, "zanzibar beans") == [1]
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

        assert await seqs(store, "zanzibar beans") == [1]
        assert len(read) < 50
        assert await seqs(store, "beans", limit=2) == [501, 500]

    async def test_it_looks_further_back_until_it_has_enough(self, store):
        await say(store, "rice and beans", *["beans", "rice", "and"] * 700)
        await store.index()

        assert await seqs(store, '"rice and beans"') == await seqs(store, "rice beans") == [1]
        assert await seqs(store, "beans", before_seq=4) == [2, 1]
        assert len(await seqs(store, "beans", limit=1000)) == 701
        early = await store.search.scores("beans", conversation="chat", before={"chat": 3})
        assert list(early) == [("chat", 2), ("chat", 1)]

    async def test_it_finds_every_match_that_a_scan_does_in_every_scope(self, store):
        rng, words = random.Random(0), [f"w{n}" for n in range(40)]
        weights = [1 / (1 + n) ** 1.5 for n in range(40)]

        def text():
            return " ".join(rng.choices(words, weights, k=3))

        texts = {key: [text() for _ in range(n)] for key, n in (("a/long", 300), ("a/short", 20))}
        entries = {key: await say(store, *said, key=key) for key, said in texts.items()}
        await store.index()
        texts["a/long"][0] = "w0 w39"  # which the index has not seen
        changed = Replacement(entries["a/long"][0].id, user("w0 w39"))
        await store.rewrite_transcript_entries("a/long", [changed])

        for asked in [["w0", "w39"], *(rng.choices(words, weights, k=2) for _ in range(15))]:
            for match, has in (("all", all), ("any", any)):
                due = {
                    (key, seq)
                    for key, said in texts.items()
                    for seq, each in enumerate(said, 1)
                    if has(word in each.split() for word in asked)
                }
                for limit in (3, 400):
                    hits = await store.search(
                        " ".join(asked), prefix="a/", match=match, limit=limit
                    )
                    found = {(hit.session_key, hit.entry.seq) for hit in hits}
                    assert found <= due and len(found) == len(hits) == min(limit, len(due))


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


async def test_a_wide_scope_is_ranked_by_an_estimate_of_its_size(store, monkeypatch):
    keys = [f"{owner}/{n}" for n in range(150) for owner in ("ada", "bob")]
    for key in keys:  # in turn, since the sample is of ids, and these must not vary
        await say(store, "rice", "more rice", key=key)
    await say(store, "zanzibar", key="ada/last")
    await store.index()
    [exact] = await store.search("zanzibar", prefix="ada/")
    monkeypatch.setattr(lookups, "_WIDE", 10)
    monkeypatch.setattr(lookups, "_SAMPLE", 60)

    [hit] = await store.search("zanzibar", prefix="ada/")

    assert hit.score != exact.score and hit.score == pytest.approx(exact.score, rel=0.05)


async def test_conversations_that_are_long_gone_do_not_thin_the_sample(store, monkeypatch):
    await asyncio.gather(*(say(store, "rice", key=f"old/{n}") for n in range(100)))
    await store.prune(max_bytes=1)
    for n in range(7):
        await say(store, *["beans"] * (n + 1), "rice", key=f"new/{n}")
    await store.index()
    exact = await store.search("rice", everywhere=True)
    monkeypatch.setattr(lookups, "_WIDE", 2)
    monkeypatch.setattr(lookups, "_SAMPLE", 7)

    assert await store.search("rice", everywhere=True) == exact


class TestAWideScope:
    @pytest.fixture(autouse=True)
    def soon_wide(self, monkeypatch):
        for name, value in {"_WIDE": 10, "_NEWEST": 4, "_EXACT": 20}.items():
            monkeypatch.setattr(lookups, name, value)
        monkeypatch.setattr(candidates, "_POSTINGS", 20)

    async def crowd(self, store, numbers):
        keys = [f"{owner}/{n}" for n in numbers for owner in ("ada", "bob")]
        await asyncio.gather(*(say(store, "more beans", key=key) for key in keys))

    @pytest.mark.parametrize("scope", [{"prefix": "ada/"}, {"everywhere": True}])
    async def test_common_words_cost_the_same_however_wide_it_is(self, store, read, scope):
        costs = []
        for start in (0, 100, 200):
            await self.crowd(store, range(start, start + 100))
            await say(store, "beans", key=f"ada/{start}")  # an old one that was just written to
            await store.index()
            read.clear()
            [best, _] = await store.search("beans", limit=2, **scope)
            assert (best.session_key, best.snippet) == (f"ada/{start}", "beans")
            costs.append(len(read))

        assert len(set(costs)) == 1 and 0 < costs[0] < 50

    async def test_it_finds_an_old_rare_word_and_at_last_every_match_but_no_one_else_s(
        self, store, read
    ):
        for key in ("ada/old", "bob/old"):
            await say(store, "zanzibar beans", "zanzibar", key=key)
        await self.crowd(store, range(100))
        await store.index()

        [hit] = await store.search("zanzibar beans", prefix="ada/")
        assert (hit.session_key, hit.entry.seq) == ("ada/old", 1) and len(read) < 50
        every = await store.search("beans", prefix="ada/", limit=500)
        assert {hit.session_key for hit in every} == {f"ada/{n}" for n in ("old", *range(100))}
