"""Random histories, searched on both backends and by reading every message."""

import math
import random

import pytest

from tests.support.messages import user
from transcript import Replacement, Store
from transcript.search import indexing

WORDS = ["red", "green", "blue", "cat", "dog", "fish", "42", "猫", "über"]
KEYS = ["a/1", "a/2", "b"]


def oracle(messages, clauses, match):
    """BM25 by the book, given the index's rounding of counts and lengths."""
    texts = {place: text.split() for place, text in messages.items()}
    lengths = {at: round(2 ** (round(3 * math.log2(len(t))) / 3)) for at, t in texts.items()}
    scores = {}
    for place, words in texts.items():
        if {"all": all, "any": any}[match](f" {c} " in f" {messages[place]} " for c in clauses):
            norm = 1.2 * (0.25 + 0.75 * lengths[place] * len(texts) / sum(lengths.values()))
            scores[place] = 0
            for word in set(" ".join(clauses).split()):
                having = sum(word in other for other in texts.values())
                count = (0, 1, 2, 3.5, 3.5, 8)[min(words.count(word), 5)]
                rarity = math.log(1 + (len(texts) - having + 0.5) / (having + 0.5))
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
