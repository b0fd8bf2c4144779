"""What is wrong and what to do about it, and then what is under way."""

from starlette.responses import Response

from transcript import Store
from transcript_admin.reports.health import LISTED, MOST, drafts, examine
from transcript_admin.web.query import Query
from transcript_admin.web.rendering import render


async def health(store: Store, query: Query) -> Response:
    prefix = query.text("prefix")
    return render(
        "health",
        prefix=prefix,
        health=await examine(store, prefix),
        running=await drafts(store, prefix, running=True, limit=LISTED + 1),
        listed=LISTED,
        most=MOST,
    )
