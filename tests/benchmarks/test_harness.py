import asyncio
import sqlite3
from contextlib import closing
from dataclasses import asdict

import pytest

from benchmarks.bare import bare_writes
from benchmarks.bench import Bench
from benchmarks.chart import charted
from benchmarks.contenders import Ours
from benchmarks.contenders.base import WrongAnswer
from benchmarks.durability import durability
from benchmarks.lines import RATE, Line, growth, share, versus
from benchmarks.report import cells
from benchmarks.scenarios import SCENARIOS
from benchmarks.scenarios.players import Hosted, Player
from benchmarks.scenarios.sustained import Load, run
from benchmarks.workload import flatten, fresh_conversations, gist, make_turns
from engines import Host
from transcript import Store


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


def test_a_share_is_met_from_above_and_missed_if_nothing_got_done():
    rates = [(90, 100), (70, 100), (0, 0)]
    assert [share("hard", *pair, "easy", 0.8).met for pair in rates] == [True, False, False]


def test_the_chart_has_only_targets_against_peers():
    lines = [
        versus("turns", RATE, {"ours": 6, "Runner, peer": 2}, 2),
        versus("no target", RATE, {"ours": 6, "peer": 2}, None),
        versus("no peer", RATE, {"ours": 6}, 2),
        share("refused", 9, 10, "none refused", 0.8),
        growth("long", 12, 10, "short", 1.3),
    ]
    results = {"durability": {"ours": {}, "peer": {}}, "lines": list(map(asdict, lines))}
    assert charted(results) == {"turns": 3}


def test_fresh_conversations_repeat_no_key_and_no_text():
    conversations = fresh_conversations(20) | fresh_conversations(20)
    texts = {gist(message) for turns in conversations.values() for message in flatten(turns)}
    assert len(texts) == 40 * 8 * 4


async def test_a_player_that_forgets_the_history_is_refused():
    class Forgetful(Player):
        async def play(self, key, turn):
            return turn[:-1]

    assert (await run(Forgetful(), Load(2, 2, length=1))).sent == 3
    with pytest.raises(WrongAnswer, match="whole history"):
        await run(Forgetful(), Load(2, 2, length=2))


async def test_a_round_that_leaves_turns_unindexed_or_unstored_is_refused(tmp_path):
    async with Store.open(tmp_path / "store.db") as store, Host(store, background=False) as host:
        with pytest.raises(WrongAnswer, match="index"):
            await run(Hosted(host), Load(1, 1, length=1))
        with pytest.raises(WrongAnswer, match="lacks turns"):
            async with Hosted(host).round(fresh_conversations(1)):
                pass


async def test_a_refusal_is_set_against_the_same_commits_without_one(tmp_path):
    [line] = await SCENARIOS["refusals"](Bench(tmp_path, quick=True))
    assert (line.against, line.target) == ("none refused", 0.8)


@pytest.mark.parametrize("name", ["distance", "overload"])
async def test_a_scenario_about_a_server_has_no_lines_on_sqlite(tmp_path, name):
    assert await SCENARIOS[name](Bench(tmp_path, quick=True)) == []


@pytest.mark.slow
async def test_the_service_is_set_against_its_upstream_and_a_bare_route(tmp_path):
    short, long, commits, *_ = await SCENARIOS["http"](Bench(tmp_path, quick=True))
    assert (short.target, long.target) == (10, 10)
    assert (commits.against, commits.target) == ("a bare route", 0.5)
