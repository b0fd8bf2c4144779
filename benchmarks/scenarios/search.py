"""What indexing costs beside its floor, and what a search costs as the store grows."""

import asyncio
import math
import random
import sqlite3
import tempfile
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.bench import Bench
from benchmarks.lines import Line, growth
from benchmarks.measure import interleave, timed
from benchmarks.workload import Message, corpus, flatten, make_turns
from transcript import Store
from transcript.messages import count_text
from transcript.search.queries import Match
from transcript.search.terms import searchable

_LENGTH = 1000  # messages in each conversation
_ROUNDS = 10  # in which they grow together, so that none lies in one piece
_QUERIES = ["exception", "class attribute", '"the object"', "default value of a function argument"]
_KINDS: dict[str, tuple[str, Match]] = {
    "a rare word": ("breakpoint", "all"),
    "four common words": ("the value of object", "all"),
    "any of nine words": (
        "interpreter look up class attribute instance descriptor object name",
        "any",
    ),
}


async def searching(bench: Bench) -> list[Line]:
    return [await _indexing(bench), await _growth(bench), *await _everywhere(bench)]


async def _indexing(bench: Bench) -> Line:
    ours, floor = [], []
    count, rounds = bench.size(1000, quick=250), bench.size(5, quick=2)
    count_text("warm-up")
    with (
        tempfile.TemporaryDirectory(prefix=".bench-", dir=bench.folder) as folder,
        closing(sqlite3.connect(Path(folder, "bare.db"))) as bare,
    ):
        bare.execute("PRAGMA journal_mode=WAL")
        bare.execute("CREATE VIRTUAL TABLE bare USING fts5(text, content='')")

        async def insert_and_count(texts: list[str]) -> None:
            with bare:
                bare.executemany("INSERT INTO bare (text) VALUES (?)", zip(texts))
            for text in texts:
                count_text(text)

        async with bench.location() as location, Store.open(location) as store:
            for number in range(rounds):
                turns = make_turns(count, number)
                await asyncio.gather(
                    *(
                        store.commit_turn(f"chat-{n % 64}", turn, advancement_key=f"{number}-{n}")
                        for n, turn in enumerate(turns)
                    )
                )
                elapsed, indexed = await timed(store.index())
                assert indexed == 4 * count
                ours.append(elapsed)
                texts = [searchable(message) for message in flatten(turns)]
                floor.append((await timed(insert_and_count(texts)))[0])
    turn, least = sum(ours) / count / rounds, sum(floor) / count / rounds
    return growth("indexing a turn", turn, least, "FTS5 insert and tiktoken", 3)


async def _growth(bench: Bench) -> Line:
    few, many = bench.size((10_000, 1_000_000), quick=(1_000, 10_000))

    async def sample(store: Store, _: int) -> list[float]:
        total = 0.0
        for query in _QUERIES:
            elapsed, hits = await timed(store.search(query, conversation="chat-0", match="any"))
            assert hits
            total += elapsed
        return [total / len(_QUERIES)]

    async with (
        bench.location() as here,
        bench.location() as there,
        Store.open(here) as small,
        Store.open(there) as large,
    ):
        await _fill(small, few)
        await _fill(large, many)
        pair = {"small": small, "large": large}
        ms = await interleave(pair, bench.size(25, quick=5), sample, patience=math.inf)
    title = f"search of one conversation, among {many:,}"
    return growth(title, ms["large"], ms["small"], f"among {few:,}", 2)


async def _everywhere(bench: Bench) -> list[Line]:
    """The best 20 among many short conversations, beside FTS5's own BM25 of the same texts."""
    count, prose, rng = bench.size(300_000, quick=9_000), corpus()[0], random.Random(0)
    texts = [prose[at : at + 150] for at in rng.choices(range(len(prose) - 150), k=count)]
    lines = []
    with closing(sqlite3.connect(":memory:")) as bare:
        bare.execute("CREATE VIRTUAL TABLE bare USING fts5(text, tokenize='porter unicode61')")
        bare.executemany("INSERT INTO bare VALUES (?)", zip(texts))

        async def theirs(query: str, match: Match) -> list[Any]:
            words = (" OR " if match == "any" else " ").join(query.split())
            ranked = "SELECT text FROM bare WHERE bare MATCH ? ORDER BY rank LIMIT 20"
            return bare.execute(ranked, [words]).fetchall()

        async def sample(search: Any, _: int) -> list[float]:
            elapsed, hits = await timed(search())
            assert hits
            return [elapsed]

        async with bench.location() as location, Store.open(location) as store:
            messages: list[Message] = [{"role": "user", "content": text} for text in texts]
            for start in range(0, count, 3_000):
                await asyncio.gather(
                    *(
                        store.commit_turn(f"chat-{at}", messages[at : at + 30], advancement_key="1")
                        for at in range(start, start + 3_000, 30)
                    )
                )
            await store.index()
            for kind, (query, match) in _KINDS.items():
                pair = {
                    "ours": partial(store.search, query, match=match, everywhere=True),
                    "bare": partial(theirs, query, match),
                }
                ms = await interleave(pair, bench.size(9, quick=3), sample, patience=math.inf)
                title, ratio = f"search for {kind}, among {count:,}", ms["ours"] / ms["bare"]
                others = {"FTS5": ms["bare"]}
                lines.append(Line(title, "ms", ms["ours"], None, False, "FTS5", ratio, others))
    return lines


async def _fill(store: Store, messages: int) -> None:
    """Lines of chat. The searched conversation is the same in both stores, and in their middle."""
    prose, count = corpus()[0], messages // _LENGTH

    def lines(seed: str) -> list[Message]:
        starts = random.Random(seed).sample(range(len(prose) - 150), _LENGTH // _ROUNDS)
        return [{"role": "user", "content": prose[at : at + 150]} for at in starts]

    for number in range(_ROUNDS):
        for key in (f"chat-{(n + count // 2) % count}" for n in range(count)):
            await store.commit_turn(key, lines(f"{key} {number}"), advancement_key=str(number))
        await store.index()
