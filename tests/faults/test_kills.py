import asyncio
import random
from collections import Counter
from functools import partial

import pytest

from tests.faults import actors, checks
from tests.faults.cluster import Cluster
from tests.faults.effort import SEED, effort
from tests.faults.patching import patch


@pytest.mark.parametrize("run", range(effort(short=1, long=5)))
async def test_processes_killed_at_random_moments_lose_and_double_nothing(run, location):
    """A kill counts only if its victim had begun its work. Others land on a process starting up."""
    rng, goal = random.Random(f"{SEED}/{run}"), effort(short=30, long=500)
    killed, starting = Counter(), 0
    async with Cluster(location, lease=0.3) as cluster:
        history = cluster.history

        def ready(victim):  # a slow machine too gets turns done between kills
            return victim in cluster.working and 3 * len(history.acknowledged) >= killed.total()

        for victim in rng.choices(cluster.names, k=goal):
            await cluster.until(partial(ready, victim), f"work by {victim}")
            await asyncio.sleep(rng.uniform(0, 0.05))
            cluster.kill(victim)
            killed[victim.partition("-")[0]] += 1
            if rng.random() < 0.05 and (young := sorted(cluster.pids.keys() - cluster.working)):
                cluster.kill(rng.choice(young))
                starting += 1
        await cluster.progress(5)
        await cluster.check()
    print(f"{goal} killed at work {dict(killed)}, and {starting} while starting; {history}")


def hurried(_):
    patch(actors.Person, "ACTS", ("steer", "repeat", "stop", "hurry"))


async def test_steering_stops_and_queued_turns_outlast_kills(location):
    """It goes on until each thing that it is there to try has happened often enough."""
    rng, goal, kills = random.Random(SEED), effort(short=3, long=150), 0

    def tried():
        records = history.records
        return {
            **{kind: len(records[kind]) for kind in ("steered", "refused", "stop")},
            "heard": sum(bool(texts) for *_, texts in records["heard"]),
            "in line": len([*checks.in_line(history)]),
            "in doubt": sum(in_doubt for *_, in_doubt, _, _ in records["run"]),
            "killed": kills // 3,
        }

    crew = {"people": 2, "workers": 0, "readers": 0, "operators": 0}
    async with Cluster(location, setup=hurried, lease=0.4, **crew) as cluster:
        history = cluster.history
        while min(tried().values()) < goal:
            assert kills < 60 * goal, f"too little was tried: {tried()}"
            await cluster.progress(2)
            await asyncio.sleep(rng.uniform(0, 0.05))
            cluster.kill(rng.choice(sorted(cluster.working) or cluster.names))
            kills += 1
        await cluster.progress(5)
        await cluster.check()
    print(f"{kills} hosts and people killed; tried {tried()}; {history}")
