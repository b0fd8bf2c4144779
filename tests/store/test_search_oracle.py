"""Random histories, searched on both backends and by reading every message."""

import asyncio
import math
import random

import pytest

from tests.support.messages import reply, user
from tests.support.searching import say
from transcript import Replacement, Store
from transcript.search import candidates, indexing, lookups, ranking, search_index

WORDS = ["red", "green", "blue", "cat", "dog", "fish", "42", "猫", "über"]
KEYS = ["a/1", "a/2", "b"]


def oracle(messages, clauses, match):
    """BM25 by the book, given the index's rounding of counts and lengths."""
    texts = {place: text.split() for place, text in messages.items()}
    lengths = {at: round(2 ** (round(3 * math.log2(len(t))) / 3)) for at, t in texts.items()}
    average = sum(lengths.values()) / max(len(texts), 1)
    asked = set(" ".join(clauses).split())
    having = {word: sum(word in other for other in texts.values()) for word in asked}
    scores = {}
    for place, words in texts.items():
        if {"all": all, "any": any}[match](f" {c} " in f" {messages[place]} " for c in clauses):
            norm = 1.2 * (0.25 + 0.75 * lengths[place] / average)
            scores[place] = 0
            for word in asked:
                count = (0, 1, 2, 3.5, 3.5, 8)[min(words.count(word), 5)]
                rarity = math.log(1 + (len(texts) - having[word] + 0.5) / (having[word] + 0.5))
                scores[place] += rarity * count * 2.2 / (count + norm)
    return scores


async def change(rng, stores, step):
    def text():
        return " ".join(rng.choices(WORDS, range(1, 10), k=rng.randint(1, 14)))

    key, roll = rng.choice(KEYS), rng.random()
    turn, place = [user(text()) for _ in range(rng.randint(1, 4))], rng.random()
    for store, indexes in zip(stores, (rng.random(), rng.random()), strict=True):
        entries = (await store.read(key)).entries
        if roll < 0.5 or not entries:
            await store.commit_turn(key, turn, advancement_key=str(step))
        elif roll < 0.8:
            entry = entries[int(place * len(entries))]
            await store.rewrite_transcript_entries(key, [Replacement(entry.id, turn[0])])
        elif roll < 0.93:
            await store.retract(key, from_entry_id=entries[int(place**0.3 * len(entries))].id)
        elif roll < 0.97:
            await store.index.drop(key)
        else:
            await store.delete(key)
        if indexes < 0.25:
            await store.index(None if indexes < 0.1 else [key])


@pytest.mark.parametrize("seed", range(2))
async def test_both_backends_agree_with_reading_everything(
    seed, sqlite_path, postgres_url, monkeypatch
):
    monkeypatch.setattr(indexing, "_BATCH_ENTRIES", 5)
    rng = random.Random(seed)
    async with Store.open(sqlite_path) as lite, Store.open(postgres_url) as postgres:
        for step in range(80):
            await change(rng, (lite, postgres), step)
            scope, keys = rng.choice(
                [({"everywhere": True}, KEYS), ({"prefix": "a/"}, KEYS[:2])]
                + [({"conversation": key}, [key]) for key in KEYS]
            )
            messages = {
                (key, entry.seq): entry.message["content"]
                for key in keys
                for entry in (await lite.read(key)).entries
            }
            for match in ("all", "any"):
                sizes = rng.choices([1, 1, 2], k=rng.randint(1, 3))
                clauses = [" ".join(rng.choices(WORDS, k=size)) for size in sizes]
                query = " ".join(f'"{c}"' if " " in c else c for c in clauses)
                limit = rng.choice([3, 1000])
                first, second = [
                    [
                        ((hit.session_key, hit.entry.seq), hit.score)
                        for hit in await store.search(query, match=match, limit=limit, **scope)
                    ]
                    for store in (lite, postgres)
                ]
                expected = oracle(messages, clauses, match)
                best = sorted(expected.values(), reverse=True)[:limit]
                assert first == second
                assert [score for _, score in first] == pytest.approx(best)
                assert [expected[place] for place, _ in first] == pytest.approx(best)
        for key in KEYS:
            assert await lite.index.check(key) == await postgres.index.check(key) == []


@pytest.mark.parametrize("seed", range(2))
async def test_the_hits_are_the_best_however_large_the_scope(store, seed, monkeypatch):
    """With every size that counts as large made small, and words both common and rare."""
    monkeypatch.setattr(ranking, "_FIRST", 3)
    monkeypatch.setattr(search_index, "STRETCH", 8)
    monkeypatch.setattr(candidates, "_POSTINGS", 20)
    monkeypatch.setattr(lookups, "_WIDE", 10)
    monkeypatch.setattr(lookups, "_LOOKUP", 4)
    rng, words = random.Random(seed), [f"w{n}" for n in range(60)]

    def some(most):
        return rng.choices(words, [1 / n for n in range(1, 61)], k=rng.randint(1, most))

    sizes = {"a/long": 250} | {f"{owner}/{n}": 8 for owner in "ab" for n in range(15)}
    texts = {key: [" ".join(some(25)) for _ in range(size)] for key, size in sizes.items()}
    turns = {key: [(user, reply)[n % 2](t) for n, t in enumerate(texts[key])] for key in texts}
    await asyncio.gather(*(say(store, *turn[:-2], key=key) for key, turn in turns.items()))
    await store.index()
    await asyncio.gather(*(say(store, *turn[-2:], key=key) for key, turn in turns.items()))

    for _ in range(60):
        scope = rng.choice([{"everywhere": True}, {"prefix": "a/"}, {"conversation": "a/long"}])
        start = scope.get("prefix") or scope.get("conversation", "")
        keys = [key for key in texts if key.startswith(start)]
        messages = {(key, seq): text for key in keys for seq, text in enumerate(texts[key], 1)}
        match, role = rng.choice(["all", "any", "any"]), rng.choice([None, "user"])
        clauses = [*some(8 if match == "any" else 3), " ".join(some(2))]
        limit = rng.choice([1, 5, 20, 1000])
        query = " ".join(f'"{c}"' for c in clauses)
        hits = await store.search(query, match=match, role=role, limit=limit, **scope)

        scores = oracle(messages, clauses, match)
        expected = {at: score for at, score in scores.items() if not role or at[1] % 2}
        best = sorted(expected.values(), reverse=True)[:limit]
        places = [(hit.session_key, hit.entry.seq) for hit in hits]
        assert [hit.score for hit in hits] == pytest.approx(best)
        assert [expected[place] for place in dict.fromkeys(places)] == pytest.approx(best)
