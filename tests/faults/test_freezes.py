"""A process stops for longer than its lease, and then goes on as if no time had passed."""

import asyncio
import random
import signal

import pytest

from tests.faults.cluster import Cluster
from tests.faults.effort import SEED, effort
from tests.faults.freezing import HELD, Freezer

LEASE = 0.3


@pytest.mark.parametrize("held", HELD)
async def test_a_frozen_holder_is_overtaken_or_waited_for_and_does_no_harm(location, store, held):
    """Only a freeze that others felt counts. One that also holds a lock lets nobody overtake."""
    freezer, goal, felt, freezes = Freezer(), effort(short=1, long=20), 0, 0

    async def was_felt(refusals, chat, *what):
        if held == "draft":
            return (chat, *what) in cluster.history.acknowledged
        if held == "consumer":
            return (await store.consumers.get(chat, what[0])).position >= what[1]
        return cluster.history.counts["retry after Busy"] > refusals

    async with Cluster(location, setup=freezer, lease=LEASE, timeout=LEASE) as cluster:
        while felt < goal:
            freezes += 1
            assert freezes <= 30 * goal, f"only {felt} freezes were felt"
            await cluster.progress(2)
            async with freezer.holder_of(held, cluster) as facts:
                refusals = cluster.history.counts["retry after Busy"]
                await asyncio.sleep(LEASE)
                for _ in range(10 + 5 * min(freezes - felt, 10)):
                    if await was_felt(refusals, *facts):
                        felt += 1
                        break
                    await asyncio.sleep(0.05)
        await cluster.progress(5)
        await cluster.check()
    print(f"{freezes} holders of a {held} frozen, {felt} felt by others; {cluster.history}")


async def test_processes_frozen_at_random_moments_do_no_harm(location):
    rng, rounds = random.Random(SEED), effort(short=3, long=40)
    async with Cluster(location, lease=LEASE, timeout=LEASE) as cluster:
        for _ in range(rounds):
            await cluster.progress(2)
            victims = rng.sample(cluster.names, 2)
            for name in victims:
                await asyncio.sleep(rng.uniform(0, 0.05))
                cluster.signal(name, signal.SIGSTOP)
            for name in victims:
                await asyncio.sleep(rng.uniform(1, 1.5) * LEASE)
                cluster.signal(name, signal.SIGCONT)
        await cluster.progress(5)
        await cluster.check()
    print(f"{2 * rounds} processes frozen; {cluster.history}")
