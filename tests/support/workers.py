"""Jobs whose effects can be counted, and a crew of workers to kill and freeze."""

import asyncio
import os
import random
import signal
from contextlib import AsyncExitStack

from engines import Worker
from tests.support.children import child
from transcript import Store


async def tally(turn, lease):
    """Its effect is wrong if a turn is skipped, repeated or out of order."""
    await asyncio.sleep(0.001)
    lease.state.put("keys", [*await lease.state.get("keys", []), turn.advancement_key])


async def fussy(turn, lease):
    if turn.messages[0]["content"] == "poison":
        raise ValueError("cannot \x1b[31m digest it")
    await tally(turn, lease)


async def slow(turn, lease):
    print("started", flush=True)
    await asyncio.sleep(0.5)
    await tally(turn, lease)


async def tallied(store, key, name="tally"):
    target = (await store.window(key, last=0)).target
    return await store.consumers.state(target, f"job:{name}").get("keys", [])


async def work(pipe, location, options):
    async with Store.open(location) as store, Worker(store, lease=0.5, **options) as worker:
        await worker.run()


async def torment(location, finished, *, seed=0, pause=0.4, **options):
    """Keep four workers going until `await finished()`. Returns how many were killed and frozen."""
    rng, harm = random.Random(seed), {"killed": 0, "frozen": 0}
    options = options or {"jobs": [tally]}
    async with AsyncExitStack() as stack:
        crew = [await stack.enter_async_context(child(work, location, options)) for _ in range(4)]
        while not await finished():
            await asyncio.sleep(rng.uniform(0.2, 1) * pause)
            index = rng.randrange(4)
            victim = crew[index].process
            assert victim.is_alive(), "a worker ended by itself"
            if harm["killed"] <= harm["frozen"]:
                victim.kill()
                crew[index] = await stack.enter_async_context(child(work, location, options))
                harm["killed"] += 1
            else:
                os.kill(victim.pid, signal.SIGSTOP)
                await asyncio.sleep(0.7)  # past its lease
                os.kill(victim.pid, signal.SIGCONT)
                harm["frozen"] += 1
    return harm
