"""Steps of many conversations at once, against bare commits, takeovers, erasures and kills."""

import random
from collections import Counter

from tests.faults.cluster import Cluster
from tests.faults.crowding import CROWD, crowd
from tests.faults.effort import SEED, effort

STEPS = ("Admit", "StartCall", "AddReply", "Add", "CommitDraft", "Commit")


async def test_steps_that_go_together_lose_double_and_bring_back_nothing(location):
    """It goes on until each thing that it is there to try has happened often enough."""
    rng, goal, kills = random.Random(SEED), effort(short=3, long=25), 0

    def tried():
        counts = Counter({name: history.counts[name] for name in ("takeover", "interruption")})
        counts.update(dict.fromkeys([*STEPS, "partly missed"], 0))
        for _, step, passed, asked in history.records["batch"]:
            if step in STEPS and passed > 1:
                counts[step] += 1
            counts["partly missed"] += passed < asked
        return counts

    async with Cluster(location, setup=crowd, **CROWD) as cluster:
        history = cluster.history
        while min(tried().values()) < goal:
            assert kills < 20 * goal, f"too little was tried: {tried()}"
            await cluster.progress(30)
            cluster.kill(f"host-{rng.randrange(3)}")
            kills += 1
        await cluster.progress(10)
        await cluster.check()
    print(f"{kills} hosts killed; tried {dict(tried())}; {history}")
