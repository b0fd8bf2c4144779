"""How soon another process sees a turn's text, stops it or follows it, and what streaming costs."""

import asyncio
import math
import random
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import aclosing, asynccontextmanager, suppress
from importlib import import_module
from multiprocessing.connection import Connection
from statistics import median
from time import monotonic  # the same clock in every process
from typing import Any

from benchmarks.bench import Bench
from benchmarks.contenders.base import WrongAnswer
from benchmarks.lines import Line, share
from benchmarks.measure import PROCESSES, interleave
from benchmarks.scenarios.players import Hosted
from benchmarks.scenarios.sustained import Load, run
from engines import Context, Host, TurnAborted
from transcript import Message, Store

STREAMS, TOKENS_A_SECOND = 200, 50

Part = Callable[[Host, Connection], Coroutine[Any, Any, None]]


async def across_processes(bench: Bench) -> list[Line]:
    """Each figure is the worst of its trials."""
    async with bench.location() as location:
        lines = await _delays(bench, location, "", 0)
        if bench.server:
            with import_module("tests.support.pgbouncer").PgBouncer(location) as pooler:
                lines += await _delays(bench, pooler.url, ", behind a pooler", 1000)
    return lines + await _beside_streams(bench)


async def _delays(bench: Bench, location: str, where: str, allowance: int) -> list[Line]:
    stops, texts, starts = list[float](), list[float](), list[float]()
    async with (
        Store.open(location) as store,
        Host(store) as host,
        _elsewhere(_hold, location) as holder,
    ):
        for number in range(bench.size(20, quick=2)):
            key, stopping = f"chat{where}-{number}", number % 2
            holder.send(key)
            await _hear(holder)
            texts += await _watch(store, key, random.Random(number).uniform(0.1, 0.8))
            if stopping:
                asked = monotonic()
                await host.stop(key)
                stops.append(await _hear(holder) - asked)
                continue
            asyncio.get_running_loop().call_later(0.3 + number / 97, holder.send, "finish")
            async with host.turn(key, "next", advancement_key="next") as turn:
                began = monotonic()
                turn.finish()
            starts.append(began - await _hear(holder))

    def line(name: str, seconds: list[float], target: int) -> Line:
        note = f"The median of {len(seconds)} is {median(seconds) * 1000:.0f} ms."
        return Line(name + where, "ms", max(seconds) * 1000, target + allowance, notes=(note,))

    return [
        line("a stop ends a model call", stops, 1000),
        line("emitted text is seen", texts, 300),
        line("a queued turn starts", starts, 100),
    ]


async def _watch(store: Store, key: str, seconds: float) -> list[float]:
    """The age of each word when it is first seen. A word is the time at which it was emitted."""
    began, ages, seen = monotonic(), list[float](), 0
    watching: Any = store.drafts.watch(key)
    async with aclosing(watching):
        async for draft in watching:
            now, words = monotonic(), [*map(float, draft.partial.split())]
            ages += [now - word for word in words[seen:] if word > began]
            seen = len(words)
            if now - began > seconds:
                break
    return ages


async def _hold(host: Host, pipe: Connection) -> None:
    """Stream a reply until told to finish, or stopped. It then sends the time of that."""
    ended = 0.0

    async def model(context: Context) -> Message:
        nonlocal ended
        pipe.send("streaming")
        try:
            while not pipe.poll():
                context.emit(f"{monotonic()} ")
                await asyncio.sleep(1 / TOKENS_A_SECOND)
        finally:
            ended = monotonic()
        return {"role": "assistant", "content": pipe.recv()}

    while key := await _hear(pipe):
        with suppress(TurnAborted):
            async with host.turn(key, "go", advancement_key="first") as turn:
                await turn.call_model(model)
            ended = monotonic()
        pipe.send(ended)


async def _beside_streams(bench: Bench) -> list[Line]:
    """The same process streams the replies, and another watches every one of them."""
    loads = {"one at a time": Load(8, 1), "64 at once": Load(64, 64, bench.size(8, quick=2))}
    lines = []
    async with (
        bench.location() as location,
        Store.open(location) as store,
        Host(store) as host,
        _elsewhere(_watch_all, location) as watcher,
    ):
        player = Hosted(host)
        await run(player, Load(64, 64, 1))
        for name, load in loads.items():

            async def sample(streams: int, _: int, load: Load = load) -> list[float]:
                async with _streaming(host, streams, watcher):
                    return [(await run(player, load)).rate]

            kinds = {"streams": STREAMS, "none": 0}
            rates = await interleave(kinds, bench.size(5, quick=1), sample, patience=math.inf)
            title = f"whole turns beside {STREAMS} streams, {name}"
            lines.append(share(title, rates["streams"], rates["none"], "no streams", 0.5))
    return lines


@asynccontextmanager
async def _streaming(host: Host, count: int, watcher: Connection) -> AsyncIterator[None]:
    keys = [f"stream-{random.getrandbits(64)}" for _ in range(count)]
    contexts, over = list[Context](), asyncio.Event()

    async def model(context: Context) -> Message:
        contexts.append(context)
        await over.wait()
        return {"role": "assistant", "content": "The end."}

    async def converse(key: str) -> None:
        async with host.turn(key, "go", advancement_key="first") as turn:
            await turn.call_model(model)

    async def emit() -> None:
        while not over.is_set():
            for context in contexts:
                context.emit("word ")
            await asyncio.sleep(1 / TOKENS_A_SECOND)

    async with asyncio.TaskGroup() as group:
        for work in (emit(), *map(converse, keys)):
            group.create_task(work)
        while len(contexts) < count:
            await asyncio.sleep(0.01)
        watcher.send(keys)
        await _hear(watcher)
        yield
        over.set()
    if await _hear(watcher) != count:
        raise WrongAnswer("A watcher did not see its reply to the end.")
    await host.idle()


async def _watch_all(host: Host, pipe: Connection) -> None:
    async def first_text(watching: AsyncIterator[Any]) -> None:
        while not (await anext(watching)).partial:
            pass

    async def to_the_end(watching: AsyncIterator[Any]) -> bool:
        return [draft.ended async for draft in watching][-1:] == [True]

    while True:
        watches = [*map(host.store.drafts.watch, await _hear(pipe))]
        await asyncio.gather(*map(first_text, watches))
        pipe.send("watching")
        pipe.send(sum(await asyncio.gather(*map(to_the_end, watches))))


@asynccontextmanager
async def _elsewhere(part: Part, location: str) -> AsyncIterator[Connection]:
    near, far = PROCESSES.Pipe()
    process = PROCESSES.Process(target=_play, args=(part, location, far), daemon=True)
    process.start()
    far.close()  # so that its death ends our wait
    try:
        await _hear(near)
        yield near
    finally:
        process.kill()
        process.join()
        near.close()


def _play(part: Part, location: str, pipe: Connection) -> None:
    async def play() -> None:
        async with Store.open(location) as store, Host(store, background=False) as host:
            await host.assemble("warm-up", prompt="the tokenizer")
            pipe.send("ready")
            await part(host, pipe)

    asyncio.run(play())


async def _hear(pipe: Connection) -> Any:
    return await asyncio.to_thread(pipe.recv)
