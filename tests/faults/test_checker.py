"""The checker passes the real build, and catches each broken one by the checks meant for it."""

import pytest

from tests.faults import broken
from tests.faults.cluster import Cluster
from tests.faults.crowding import CROWD

# A build, the checks that must catch it, and who must run beside the hosts to show it.
BUILDS = [
    (broken.no_key_check, {"once"}, {}),
    (broken.acknowledgement_before_the_commit, {"acknowledged", "order"}, {}),
    (broken.no_fence_on_drafts, {"steps"}, {}),
    (broken.no_fence_on_consumers, {"consumers"}, {"workers": 2}),
    (broken.torn_turns, {"whole", "receipts", "verify"}, {}),
    (broken.cursors_that_skip, {"cursors"}, {"readers": 1}),
    (broken.windows_that_go_stale, {"windows"}, {"readers": 1}),
    (broken.successors_of_dead_sessions, {"sessions"}, {"operators": 1}),
    (broken.rewrites_that_are_dropped, {"maintenance"}, {"operators": 1}),
    (broken.state_that_outlives_its_source, {"consumers"}, {"operators": 1}),
    (broken.switches_that_consumers_miss, {"consumers"}, {"operators": 1}),
    (broken.switches_that_forget_the_sequel, {"branches"}, {"operators": 1}),
    (broken.erasures_that_end_no_attempt, {"erased"}, CROWD | {"operators": 1}),
    (broken.no_queue, {"queue"}, {"hosts": 1, "people": 1}),
    (broken.steering_that_an_abort_drops, {"steering"}, {"people": 1}),
    (broken.steering_that_is_never_taken, {"heard"}, {"people": 1}),
    (broken.stops_that_a_commit_overrules, {"stops"}, {"people": 1}),
    (broken.doubts_that_are_forgotten, {"unrun"}, {}),
    (broken.untyped_errors, {"errors"}, {}),
]
HOSTS_ONLY = {"people": 0, "workers": 0, "readers": 0, "operators": 0}


async def test_a_cluster_left_in_peace_passes_every_check(location):
    async with Cluster(location) as cluster:
        await cluster.progress(30)
        await cluster.check()


@pytest.mark.parametrize(("build", "checks", "crew"), BUILDS, ids=[b[0].__name__ for b in BUILDS])
async def test_a_broken_build_is_caught(location, build, checks, crew):
    await catch(location, build, checks, crew)


async def test_a_postgresql_guard_that_trusts_an_old_snapshot_is_caught(postgres_url):
    """Mostly a unique index stops it. `test_snapshots` stages the races that do harm."""
    await catch(postgres_url, broken.no_fence_on_snapshots, {"errors"}, CROWD | {"operators": 1})


async def catch(location, build, checks, crew):
    """Some faults need a race, so the cluster goes on, for longer each time, until one is lost."""
    async with Cluster(location, setup=build, lease=0.3, **HOSTS_ONLY | crew) as cluster:
        for turns in (10, 10, 20, 40, 80, 160, 320):
            await cluster.progress(turns)
            found = await cluster.violations()
            if checks <= found.keys():
                break
            cluster.start()
    assert checks <= found.keys(), found
    print(f"{build.__name__} was caught by {sorted(found)}; {cluster.history}")


async def test_a_cluster_that_gets_nothing_done_does_not_pass(sqlite_path):
    async with Cluster(sqlite_path, setup=broken.store_that_never_opens) as cluster:
        await cluster.until(lambda: cluster.history.counts["retry after Unavailable"], "retry")
        with pytest.raises(AssertionError, match="No progress"):
            await cluster.progress(patience=0.1)
        with pytest.raises(AssertionError, match="no turn was acknowledged"):
            await cluster.check()
