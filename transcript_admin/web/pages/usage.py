"""Tokens and cost over a period, by conversation, model and day."""

from datetime import UTC, datetime, timedelta
from typing import Any

from starlette.responses import Response

from transcript import Store
from transcript_admin.reports.stats import caveats, cost
from transcript_admin.web.query import Query, link
from transcript_admin.web.rendering import render

_CONVERSATIONS = 50
_DAY = timedelta(days=1)


async def usage(store: Store, query: Query) -> Response:
    """A period's last day is included. With no first day, it is a week long."""
    today = datetime.now(UTC).replace(hour=0, minute=0, second=0, microsecond=0)
    last = query.moment("until") or max(today, query.moment("since") or today)
    first = query.moment("since") or last - 6 * _DAY
    sort: Any = query.text("sort") or None
    key, prefix = query.key, query.text("prefix")
    found = await store.calls.usage(
        key or None, prefix=prefix, since=first, until=last + _DAY, sort=sort, limit=_CONVERSATIONS
    )
    asked = {
        "key": key,
        "prefix": prefix,
        "since": first.date(),
        "until": last.date(),
        "sort": sort,
    }
    periods = {"Today": (0, 0), "Yesterday": (1, 1), "7 days": (6, 0), "30 days": (29, 0)}
    return render(
        "usage",
        usage=found,
        asked=asked,
        varied=lambda **changes: link("/usage", **asked | changes),
        periods={name: [today.date() - n * _DAY for n in ago] for name, ago in periods.items()},
        cost=cost,
        caveats=caveats(found),
    )
