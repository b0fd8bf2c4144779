"""Usage and cost, against the price of each call as `genai-prices` works it out."""

import random
import subprocess
import sys
from dataclasses import asdict
from datetime import UTC, datetime, timedelta

import genai_prices
import pytest
from genai_prices.data import providers
from sqlalchemy import Engine, event

from benchmarks.workload import record_call
from transcript import CallOutcome, InvalidInput, Store
from transcript.calls import prices
from transcript.messages import Usage

DAY = datetime(2026, 3, 1, tzinfo=UTC)


@pytest.fixture
def used(store, clock):
    async def record(key, model, *counts, at=DAY, error=None):
        clock.seconds = int(at.timestamp())
        ending = CallOutcome(usage=Usage(*counts) if counts else None, error=error)
        await record_call(store, key, model=model, ending=ending)

    return record


def list_price(model, usage, at, provider=None):
    counts = genai_prices.Usage(**asdict(usage))
    found = genai_prices.calc_price(counts, model, provider_id=provider, genai_request_timestamp=at)
    return float(found.total_price)


def names(rows):
    return [row.name for row in rows]


async def test_usage_is_divided_three_ways_over_a_period_and_sorted(store, used):
    await used("team/a", "gpt-4o-mini", 9000, 100, 8000)
    await used("team/b", "claude-sonnet-4-5", 2000, 300, 0, 1000, at=DAY + timedelta(hours=23.99))
    await used("team/b", "gpt-4o-mini", 50_000, 10, at=DAY + timedelta(days=1))
    await used("solo", "gpt-4o-mini", 10, 1, at=DAY - timedelta(seconds=1))
    usage = store.calls.usage

    day = await usage(since=DAY, until=DAY + timedelta(days=1))

    assert [(row.name, row.cache_read_tokens, row.cost) for row in day.by_conversation] == [
        ("team/a", 8000, pytest.approx((1000 * 0.15 + 8000 * 0.075 + 100 * 0.6) / 1e6)),
        ("team/b", 0, pytest.approx((1000 * 3 + 1000 * 3.75 + 300 * 15) / 1e6)),
    ]
    assert (day.total.calls, day.total.input_tokens, day.total.output_tokens) == (2, 11_000, 400)
    assert names((await usage()).by_day) == ["2026-02-28", "2026-03-01", "2026-03-02"]
    assert names((await usage()).by_model) == ["gpt-4o-mini", "claude-sonnet-4-5"]
    assert names((await usage(sort="cost")).by_model) == ["claude-sonnet-4-5", "gpt-4o-mini"]
    first = await usage(sort="cached", limit=1)
    assert (names(first.by_conversation), first.callers, first.total.calls) == (["team/a"], 3, 4)
    for since in (None, DAY - timedelta(days=9)):
        assert (await usage(prefix="team/", since=since)).total.calls == 3
        assert (await usage("team/b", since=since)).total.calls == 2
    await store.delete("team/b")
    assert (await usage(since=DAY)).total.calls == 1


async def test_an_unknown_model_has_no_cost_and_a_total_counts_what_it_leaves_out(store, used):
    await used("chat", "gpt-4o-mini", 1_000_000, 0)
    for model in ("our-own", None, "deepseek-r1:8b"):
        await used("chat", model, 5, 5)
    await used("chat", "gpt-4o")
    await used("chat", "gpt-4o", error=OSError("down"))

    usage = await store.calls.usage(sort="cost")

    assert [row.cost for row in usage.by_model] == [0.15, None, None, None, None]
    total = usage.total
    assert (total.cost, total.unpriced, total.unreported, total.failed) == (0.15, 3, 1, 1)


async def test_each_call_is_priced_by_its_own_size_date_and_hour(store, used):
    calls = [
        *(("claude-sonnet-4-5", size, DAY) for size in (150_000, 150_000, 200_000, 200_001)),
        *(("o3", 1000, datetime(2025, 6, day, tzinfo=UTC)) for day in (9, 10)),
        *(("deepseek-chat", 1000, datetime(2025, 6, 1, 16, at, tzinfo=UTC)) for at in (29, 30)),
    ]
    each = [list_price(model, Usage(size, 10), at) for model, size, at in calls]
    for model, size, at in calls:
        await used("chat", model, size, 10, at=at)

    assert each[3] > 1.9 * each[2] and each[4] != each[5] and each[6] != each[7]
    assert (await store.calls.usage()).total.cost == pytest.approx(sum(each))


@pytest.mark.parametrize(
    ("model", "seller"),
    [
        ("anthropic/claude-sonnet-4.5", "openrouter"),
        ("us.anthropic.claude-sonnet-4-5-20250929-v1:0", "aws"),
    ],
)
async def test_a_name_that_shows_its_seller_gets_that_sellers_price(store, used, model, seller):
    await used("chat", model, 1000, 10)

    expected = list_price(model, Usage(1000, 10), DAY, seller)
    assert (await store.calls.usage()).total.cost == pytest.approx(expected)


def test_a_sum_of_calls_costs_what_each_does_for_every_model_in_the_table(monkeypatch):
    chance, ours = random.Random(1), prices.Prices()
    models = {f"{p.id} {m.id}": (p, m) for p in providers for m in p.models}
    monkeypatch.setattr(prices, "_find", lambda name: models[name][1])
    edges = [0, *prices.TIERS, 2_000_000]
    for name, (provider, model) in models.items():
        for each in model.prices if isinstance(model.prices, list) else ():
            hours = [getattr(each.constraint, end, None) for end in ("start_time", "end_time")]
            assert all(at is None or at.minute % 15 == at.second == 0 for at in hours), name
        tier = chance.randrange(len(edges) - 1)
        size = chance.choice([edges[tier] + 1, edges[tier + 1]])
        counts = size, 700, size // 2, size // 4, size // 8
        at = DAY + timedelta(hours=chance.randrange(-9000, 9000))
        one = genai_prices.Usage(**asdict(Usage(*counts)))
        expected = model.calc_price(one, provider, genai_request_timestamp=at).total_price

        found = ours.cost(name, at, tier, 3, Usage(*(3 * count for count in counts)))

        assert found == pytest.approx(3 * float(expected)), name


@pytest.mark.parametrize("scope", [{}, {"prefix": "ch"}, {"conversation": "chat"}])
async def test_a_period_reads_no_calls_but_its_own(sqlite_path, clock, scope):
    async def work():
        steps = []

        def count(connection, *_):
            connection.connection.driver_connection.set_progress_handler(lambda: steps.append(1), 1)

        event.listen(Engine, "before_cursor_execute", count)
        try:
            assert (await store.calls.usage(**scope, since=DAY)).total.calls == 1
        finally:
            event.remove(Engine, "before_cursor_execute", count)
        return len(steps)

    async with Store.open(sqlite_path) as store:
        clock.seconds = int(DAY.timestamp())
        await record_call(store, "chat")
        alone = await work()
        clock.seconds -= 1
        for number in range(100):
            await record_call(store, f"chat{number % 2 * number or ''}")

        assert 0 < await work() < 1.2 * alone


async def test_a_wrong_question_is_refused(store):
    for wrong in (
        {"sort": "size"},
        {"since": DAY, "until": DAY},
        {"since": datetime(2026, 1, 1)},
        {"conversation": "chat", "prefix": "c"},
    ):
        with pytest.raises(InvalidInput):
            await store.calls.usage(**wrong)


WORK = """
import asyncio, sys
from engines import Host
from engines.testing import ScriptedModel
from transcript import Store

async def main():
    async with Store.open(sys.argv[1]) as store, Host(store) as host:
        await store.calls.usage()
        async with host.turn("chat", "hi", advancement_key="k") as turn:
            await turn.call_model(ScriptedModel("hello"))
        print("genai_prices" in sys.modules)
        await store.calls.usage()
        print("genai_prices" in sys.modules)

asyncio.run(main())
"""


def test_prices_are_loaded_only_when_there_are_calls_to_price(sqlite_path):
    done = subprocess.run([sys.executable, "-c", WORK, sqlite_path], capture_output=True, text=True)
    assert done.stdout.split() == ["False", "True"], done.stderr
