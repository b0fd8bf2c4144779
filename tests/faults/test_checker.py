"""The checker passes the real build, and catches each broken one by the check meant for it."""

from tests.faults.cluster import Cluster


async def test_a_cluster_left_in_peace_passes_every_check(location):
    async with Cluster(location) as cluster:
        await cluster.progress(100)
        await cluster.check()
    print(cluster.history)
