"""The list of conversations, and search."""

from datetime import timedelta
from typing import cast

from starlette.responses import Response

from transcript import Role, Store
from transcript_admin.reports.search import pieces
from transcript_admin.reports.subjects import subjects
from transcript_admin.web.query import Query, link
from transcript_admin.web.rendering import render

_CONVERSATIONS, _HITS = 30, 50


async def home(store: Store, query: Query) -> Response:
    prefix, since, until = query.text("prefix"), query.moment("since"), query.moment("until")
    until = until and until + timedelta(days=1)  # the form's last day is included
    if words := query.text("q"):
        hits = await store.search(
            words,
            conversation=query.key or None,
            prefix=None if query.key else prefix or None,
            everywhere=not (query.key or prefix),
            role=cast(Role, query.text("role")) or None,
            since=since,
            until=until,
            limit=_HITS,
        )
        found = [(hit, pieces(hit)) for hit in hits]
        return render("search", query=query, hits=found, full=len(hits) == _HITS)
    cursor = query.text("cursor") or None
    page = await store.conversations(
        prefix=prefix, cursor=cursor, limit=_CONVERSATIONS, since=since, until=until
    )
    filters = {name: query.text(name) for name in ("prefix", "since", "until")}
    older = link("/", **filters, cursor=page.cursor) if page.has_more else None
    rows = list(zip(page.items, await subjects(store, page.items), strict=True))
    return render("home", query=query, rows=rows, older=older, filtered=any(filters.values()))
