import asyncio
import sqlite3
from contextlib import closing

import pytest

from benchmarks.bare import bare_writes
from benchmarks.bench import Bench
from benchmarks.contenders import Ours
from benchmarks.contenders.base import WrongAnswer
from benchmarks.durability import durability
from benchmarks.lines import RATE, Line, growth, versus
from benchmarks.report import cells
from benchmarks.scenarios import SCENARIOS
from benchmarks.workload import flatten, make_turns


def test_a_time_is_set_against_the_shortest_of_the_peers():
    line = versus("commit", "ms", {"ours": 2, "slow": 9, "quick": 3}, 2)
    assert cells(line) == ["commit", "2 ms", "quick", "3 ms", "1.50x", ">= 2x", "MISSED"]


def test_a_rate_is_set_against_the_highest_of_the_peers():
    line = versus("many", RATE, {"ours": 900, "slow": 100, "quick": 300}, 3)
    assert (line.against, line.ratio, line.met) == ("quick", 3, True)


def test_there_is_no_verdict_without_a_peer_or_a_target():
    assert versus("commit", "ms", {"ours": 5}, 2).met is None
    assert Line("idle", "ms", 5).met is None


def test_growth_and_limits_are_met_from_below():
    assert [growth("read", ms, 10, "short", 1.3).met for ms in (12, 14)] == [True, False]
    assert [Line("errors", "", count, 0).met for count in (0, 1)] == [True, False]


def test_a_read_that_is_short_or_out_of_order_is_refused():
    messages = flatten(make_turns(2))
    for wrong in (messages[1:], messages[::-1], []):
        with pytest.raises(WrongAnswer):
            Ours("unopened.db").check(wrong, messages)


async def test_a_contender_that_syncs_less_is_noticed(tmp_path):
    class Hasty(Ours):
        async def commit(self, key, turn):
            with closing(sqlite3.connect(tmp_path / "hasty.db")) as connection:
                connection.executescript(
                    "PRAGMA synchronous=NORMAL; CREATE TABLE t (x); INSERT INTO t VALUES (1)"
                )

    assert await durability(Bench(tmp_path), Ours) == ("synchronous=FULL journal_mode=wal", True)
    assert not (await durability(Bench(tmp_path), Hasty)).synced


async def test_a_scenario_runs_with_our_store_alone(tmp_path):
    lines = await SCENARIOS["cold"](Bench(tmp_path, quick=True))
    assert [line.name for line in lines] == [
        "read 400 cold, as a window",
        "read 400 cold, in pages",
    ]
    assert not list(tmp_path.iterdir())


async def test_the_floor_stores_every_write_of_those_that_share_a_sync(tmp_path):
    async def writer(number):
        for step in range(3):
            await write(f"{number}.{step}")

    async with bare_writes(Bench(tmp_path), str(tmp_path / "bare.db")) as write:
        await asyncio.gather(*map(writer, range(10)))
        with closing(sqlite3.connect(tmp_path / "bare.db")) as connection:
            assert connection.execute("SELECT count(DISTINCT body) FROM t").fetchall() == [(30,)]
