"""Adding up the tokens and the cost of model calls."""

import asyncio
import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from sqlalchemy import BigInteger, Connection, Select, case, cast, func, literal_column, select

from transcript.db import schema
from transcript.db.backend import Backend
from transcript.log.scopes import Scope, filtering
from transcript.messages import Usage
from transcript.models import Model, to_datetime

Order = Literal["name", "calls", "tokens", "input", "output", "cached", "cost"]

_SLOT = 15 * 60 * 1_000_000  # microseconds; prices that go by the time of day change between slots
_c, _v = schema.calls.c, schema.conversations.c


@dataclass(slots=True)
class CallTotals(Model):
    """The calls of one conversation, of one model, of one day in UTC, or of them all.

    `counted_tokens` is the hosts' own count of their requests. The others are the providers', and
    `input_tokens` includes the cache's. `cost` is in US dollars, or None if no call has one. It
    leaves out the `unpriced` calls, whose model has no known price, and the `unreported` ones,
    which have no counts and are not known to have failed.
    """

    name: str | None
    calls: int = 0
    failed: int = 0
    counted_tokens: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    cost: float | None = None
    unpriced: int = 0
    unreported: int = 0


@dataclass(slots=True)
class UsageReport(Model):
    """Usage in all, and divided three ways. `prices` names the table that the costs are from.

    `callers` is how many conversations made calls, of which `by_conversation` has the first.
    """

    total: CallTotals
    callers: int = 0
    by_conversation: list[CallTotals] = field(default_factory=list)
    by_model: list[CallTotals] = field(default_factory=list)
    by_day: list[CallTotals] = field(default_factory=list)
    prices: str | None = None


# Each gives the least to the row that comes first.
ORDERS: dict[Order, Callable[[CallTotals], Any]] = {
    "name": lambda row: row.name or "",
    "calls": lambda row: -row.calls,
    "tokens": lambda row: -row.input_tokens - row.output_tokens,
    "input": lambda row: -row.input_tokens,
    "output": lambda row: -row.output_tokens,
    "cached": lambda row: -row.cache_read_tokens,
    "cost": lambda row: (row.cost is None, -(row.cost or 0)),
}
_USUAL: tuple[Order, ...] = "tokens", "tokens", "name"  # of conversations, models and days


async def report(
    backend: Backend,
    scope: Scope,
    since: int | None,
    until: int | None,
    sort: Order | None,
    limit: int,
) -> UsageReport:
    chosen = _chosen(scope, since, until)
    if not await backend.read(_fetch, chosen.add_columns(_c.number).limit(1)):
        return UsageReport(CallTotals(None))
    prices = await asyncio.to_thread(importlib.import_module, "transcript.calls.prices")
    groups = await backend.read(_fetch, _grouped(chosen, prices.TIERS))
    return await asyncio.to_thread(_added_up, groups, sort, limit)


def _fetch(connection: Connection, query: Select[Any]) -> Sequence[Any]:
    return connection.execute(query).all()


def _chosen(scope: Scope, since: int | None, until: int | None) -> Select[Any]:
    """With `since`, the sums keep the planner from every index but that of the calls' times."""
    ours = (_v.id == _c.conversation_id) & scope.inside
    if since is not None:
        inside = filtering(scope.prefix) if scope.session_key is None else scope.inside
        ours = (_v.id == _c.conversation_id + 0) & inside & (_c.started_at >= since)
    calls = select().join_from(schema.calls, schema.conversations, ours)
    return calls if until is None else calls.where(_c.started_at < until)


def _grouped(calls: Select[Any], tiers: Sequence[int]) -> Select[Any]:
    """Calls that share a conversation, a model and its prices."""

    def number(value: int) -> Any:  # PostgreSQL cannot group by what has a parameter
        return literal_column(str(value), BigInteger)

    within = [(_c.input_tokens <= number(start), number(n)) for n, start in enumerate(tiers)]
    tier = case(*within, else_=number(len(tiers)))
    by = _v.session_key, _c.model, _c.started_at // number(_SLOT), tier
    sums = (func.sum(each) for each in (_c.tokens, *_c[tuple(Usage.__dataclass_fields__)]))
    return calls.add_columns(
        *by,
        func.count(),
        func.count(_c.error),
        func.count(_c.input_tokens),
        func.count().filter(_c.input_tokens.is_(None), _c.error.is_(None)),
        *(cast(func.coalesce(each, 0), BigInteger) for each in sums),
    ).group_by(*by)


def _added_up(groups: Sequence[Any], sort: Order | None, limit: int) -> UsageReport:
    from transcript.calls.prices import SOURCE, Prices

    prices, total = Prices(), CallTotals(None)
    tables: tuple[dict[str | None, CallTotals], ...] = {}, {}, {}
    for key, model, slot, tier, calls, failed, reported, unreported, counted, *counts in groups:
        at, used = to_datetime(slot * _SLOT), Usage(*counts)
        cost = prices.cost(model, at, tier, reported, used) if model and reported else None
        rows = [
            table.get(name) or table.setdefault(name, CallTotals(name))
            for table, name in zip(tables, (key, model, at.date().isoformat()), strict=True)
        ]
        for row in (total, *rows):
            row.calls += calls
            row.failed += failed
            row.unreported += unreported
            row.counted_tokens += counted
            row.input_tokens += used.input_tokens
            row.output_tokens += used.output_tokens
            row.cache_read_tokens += used.cache_read_tokens
            row.cache_write_tokens += used.cache_write_tokens
            if cost is None:
                row.unpriced += reported
            else:
                row.cost = round((row.cost or 0) + cost, 12)
    conversations, models, days = (
        sorted(sorted(table.values(), key=ORDERS["name"]), key=ORDERS[sort or usual])
        for table, usual in zip(tables, _USUAL, strict=True)
    )
    return UsageReport(total, len(conversations), conversations[:limit], models, days, SOURCE)
