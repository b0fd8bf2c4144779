"""Whether background work keeps up, and whether it lands once."""

import asyncio
import time
from importlib import import_module
from itertools import cycle, islice

from benchmarks.bench import Bench
from benchmarks.lines import Line
from benchmarks.workload import flatten, make_turns
from engines import Host, SummaryRequest
from engines.context import recall
from engines.testing import ScriptedModel
from transcript import Store
from transcript.messages import count_tokens

# By name, since they have no annotations.
workers = import_module("tests.support.workers")
tools = import_module("tests.support.recall")

_TURN = 1_000  # tokens
_AT_ONCE = 200


async def summaries_in_time(bench: Bench) -> list[Line]:
    """One turn a second under `lossless`, with a summariser that takes two and says a lot."""
    turns, second = bench.size(300, quick=60), bench.size(1.0, quick=0.2)
    workload = flatten(make_turns(turns))
    words = cycle(" ".join(each["content"] for each in workload).split())
    summaries = waited = uncovered = 0

    async def summariser(request: SummaryRequest) -> str:
        nonlocal summaries
        await asyncio.sleep(2 * second)
        summaries += 1
        return recall.part(
            "The user and the assistant went on. " * 400, 0, request.max_tokens * 4 // 5
        )

    async with (
        bench.location() as location,
        Store.open(location) as store,
        Host(store, "lossless", context_window=32_000, summariser=summariser, strict=True) as host,
    ):
        for number in range(turns):
            request = {"role": "user", "content": ""}
            reply = {"role": "assistant", "content": f"Noted {number}."}
            while count_tokens(request) + count_tokens(reply) < _TURN:
                request["content"] += " ".join(["", *islice(words, 20)])
            model, start = ScriptedModel(reply), time.monotonic()
            async with host.turn("chat", request, advancement_key=str(number)) as turn:
                await turn.call_model(model)
            waited += time.monotonic() - start > second / 2  # far above a turn, far below a summary
            [context] = model.contexts
            covered = tools.covered(context)
            entries = (await store.read("chat")).entries[:-2]
            uncovered += sum(
                e.seq not in covered and not tools.is_shown(e, context) for e in entries
            )
            await asyncio.sleep(start + second - time.monotonic())
        note = f"{summaries} summaries and {len(await store.sessions('chat')) - 1} compactions."
    return [
        Line(f"lossless: of {turns} turns, waited", "%", 100 * waited / turns, 1, notes=(note,)),
        Line("lossless: messages neither shown nor covered", "", uncovered, 0),
    ]


async def tormented_workers(bench: Bench) -> list[Line]:
    """Four workers, killed and frozen at random, run one job and the index."""
    keys = [f"chat-{n}" for n in range(bench.size(10_000, quick=300))]
    turns = make_turns(2)

    async with bench.location() as location, Store.open(location) as store:
        await store.work.subscribe("job:tally")

        async def commit_all() -> None:
            for number, turn in enumerate(turns):
                for start in range(0, len(keys), _AT_ONCE):
                    some = keys[start : start + _AT_ONCE]
                    await asyncio.gather(
                        *(store.commit_turn(k, turn, advancement_key=str(number)) for k in some)
                    )

        async def finished() -> bool:
            timed_out = time.monotonic() - began > 600
            return timed_out or (committing.done() and not await store.work.list(limit=1))

        began, committing = time.monotonic(), asyncio.create_task(commit_all())
        harm = await workers.torment(location, finished, pause=2)
        await committing
        took = time.monotonic() - began
        note = f"{harm['killed']} killed and {harm['frozen']} frozen in {took:.0f} s."
        wrong = sum([await workers.tallied(store, key) != ["0", "1"] for key in keys])
    return [Line(f"workers: wrong in {len(keys):,} conversations", "", wrong, 0, notes=(note,))]
