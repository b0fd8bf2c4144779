"""The `retrieval` engine: what an assembly takes."""

import math
import random
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path
from statistics import mean
from typing import Any

from benchmarks.bench import Bench
from benchmarks.lines import Line, growth
from benchmarks.measure import interleave, timed
from benchmarks.workload import Message, corpus
from engines import Host
from transcript import Store
from transcript.messages import text_of

_BUDGET = 2_000
_PROMPTS = [  # without filler words, which would slow the bare query alone
    "default value function argument",
    "exception raised inside finally clause",
    "class attribute lookup descriptor instance",
    "format string width precision",
    "debugger breakpoint command",
]


async def recalling(bench: Bench) -> list[Line]:
    return [await _warm_assembly(bench)]


async def _warm_assembly(bench: Bench) -> Line:
    count, prose = bench.size(100_000, quick=5_000), corpus()[0]
    starts = random.Random(0).choices(range(len(prose) - 150), k=count)
    texts = [prose[at : at + 150] for at in starts]
    with (
        tempfile.TemporaryDirectory(prefix=".bench-", dir=bench.folder) as folder,
        closing(sqlite3.connect(Path(folder, "bare.db"))) as bare,
    ):
        with bare:
            bare.execute("CREATE VIRTUAL TABLE bare USING fts5(text, tokenize='porter unicode61')")
            bare.executemany("INSERT INTO bare VALUES (?)", zip(texts))

        async def query(prompt: str) -> None:
            ranked = "SELECT text FROM bare WHERE bare MATCH ? ORDER BY rank LIMIT 50"
            assert bare.execute(ranked, [" OR ".join(prompt.split())]).fetchall()

        async def sample(ask: Any, _: int) -> list[float]:
            return [mean([(await timed(ask(prompt)))[0] for prompt in _PROMPTS])]

        async with (
            bench.location() as location,
            Store.open(location) as store,
            Host(store, "retrieval", strict=True, config={}) as host,
        ):

            async def assemble(prompt: str) -> None:
                context = await host.assemble("chat", prompt=prompt, token_budget=_BUDGET)
                assert "<recalled>" in text_of(context.messages[-1])

            for start in range(0, count, 100):
                turn: list[Message] = [
                    {"role": ("user", "assistant")[number % 2], "content": text}
                    for number, text in enumerate(texts[start : start + 100])
                ]
                await store.commit_turn("chat", turn, advancement_key=str(start))
            await host.idle()
            await sample(assemble, 0)
            entrants = {"ours": assemble, "bare": query}
            ms = await interleave(entrants, bench.size(15, quick=3), sample, patience=math.inf)
    return growth(
        f"retrieval assembly, {count:,} messages", ms["ours"], ms["bare"], "FTS5 query", 5
    )
