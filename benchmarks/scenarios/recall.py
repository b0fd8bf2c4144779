"""The `retrieval` engine: what an assembly takes, and what it leaves of a prompt cache."""

import math
import os
import random
import sqlite3
import tempfile
from contextlib import closing
from importlib import import_module
from pathlib import Path
from statistics import mean
from typing import Any

from benchmarks.bench import Bench
from benchmarks.lines import Line, growth
from benchmarks.measure import interleave, timed
from benchmarks.workload import Message, corpus
from engines import Context, Host
from transcript import Store
from transcript.messages import count_tokens, text_of

SAMPLES = Path(os.environ.get("TRANSCRIPT_SAMPLES") or Path(__file__).parents[3] / "shared/samples")

_BUDGET = 2_000
_PROMPTS = [  # without filler words, which would slow the bare query alone
    "default value function argument",
    "exception raised inside finally clause",
    "class attribute lookup descriptor instance",
    "format string width precision",
    "debugger breakpoint command",
]

replays = import_module("tests.support.replay")  # by name, since it has no annotations


async def recalling(bench: Bench) -> list[Line]:
    warm = await _warm_assembly(bench)
    if not (SAMPLES / "pi").is_dir():
        absent = "not measured: there are no samples. Set TRANSCRIPT_SAMPLES to their folder."
        return [warm, Line("prefix reuse", "", math.nan, notes=(absent,))]
    return [
        *[await _reuse(bench, engine) for engine in ("legacy", "lossless", "retrieval")],
        warm,
    ]


def _share(name: str, share: float, target: float, note: str) -> Line:
    """The line gives what falls short of the whole, since only an upper bound gets a verdict."""
    notes = (f"the rest is {share:.3f}, for a target of {target}. {note}",)
    return Line(name, "%", 100 * (1 - share), round(100 * (1 - target)), notes=notes)


async def _reuse(bench: Bench, engine: str) -> Line:
    """Passages count as sent and, since they go last, as not repeated."""
    previous: list[object] = []
    sent = repeated = 0

    async def each_request(context: Context, _: object) -> None:
        nonlocal previous, sent, repeated
        parts: list[object] = [(context.system_prompt, context.tools), *context.messages]
        sizes = list(map(count_tokens, context.messages))
        sizes.insert(0, context.estimated_tokens - sum(sizes))
        for part, before, size in zip(parts, previous, sizes, strict=False):
            if part != before:
                break
            repeated += size
        previous, sent = parts, sent + context.estimated_tokens

    # The recorded usage is that of other, larger requests, from which the host would learn a ratio.
    recorded = replays.pi_messages(SAMPLES)[: bench.size(None, quick=150)]
    messages = [{name: each[name] for name in each if name != "usage"} for each in recorded]
    async with (
        bench.location() as location,
        Store.open(location) as store,
        Host(store, engine, context_window=32_000, strict=True, config={}) as host,
    ):
        requests = await replays.replay(host, "pi", messages, each_request)
    note = f"{requests} requests of {sent // requests:,} tokens on average"
    return _share(
        f"prompt tokens not repeated, {engine}",
        repeated / sent,
        0.87 if engine == "retrieval" else 0.9,
        note,
    )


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
