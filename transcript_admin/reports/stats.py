"""The sizes of one conversation or of many, and usage in words."""

from transcript import CallTotals, Stats, Store, UsageReport
from transcript_admin.reports.entries import require
from transcript_admin.text import counted

_NAMED = 5  # models


async def stats(store: Store, key: str | None = None, *, prefix: str = "") -> Stats:
    if key is None:
        return await store.stats(prefix=prefix)
    await require(store, key)
    found = await store.stats(key)
    found.window_tokens = await (await store.window(key)).count()
    return found


def cost(totals: CallTotals) -> str:
    """A plus says that there are calls which it leaves out."""
    if (dollars := totals.cost) is None:
        return "unknown"
    figure = (
        "<$0.0001" if 0 < dollars < 0.0001 else f"${dollars:,.{4 if 0 < dollars < 0.1 else 2}f}"
    )
    return figure + "+" * bool(totals.unpriced or totals.unreported)


def caveats(usage: UsageReport) -> list[str]:
    """What the totals leave out, and where the prices are from."""
    total, found = usage.total, []
    if total.unpriced:
        names = [each.name or "(not named)" for each in usage.by_model if each.unpriced]
        found.append(
            f"The cost leaves out {counted(total.unpriced, 'call')} to models with no known "
            f"price: {', '.join(names[:_NAMED])}{' and others' * (len(names) > _NAMED)}."
        )
    if total.unreported:
        calls = counted(total.unreported, "call")
        found.append(f"Tokens and cost leave out {calls} with no usage reported.")
    return [
        *found,
        f"Costs are estimates, at the list prices of each call's time, from {usage.prices}. "
        "Imported logs and summarisers' calls are not counted.",
    ]
