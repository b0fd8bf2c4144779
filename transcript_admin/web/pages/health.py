"""Workers, their work, drafts and quarantines, as the store has them."""

from starlette.responses import Response

from transcript import Store
from transcript_admin.web.query import Query
from transcript_admin.web.rendering import render

_MOST = 50  # rows in each table


async def health(store: Store, query: Query) -> Response:
    prefix = query.text("prefix")
    workers, quarantines = [
        sorted(await store.notices.list(kind), key=lambda notice: not notice.live)
        for kind in ("worker", "quarantine")
    ]
    return render(
        "health",
        prefix=prefix,
        workers=workers,
        quarantines=quarantines,
        work=await store.work.list(prefix=prefix, limit=_MOST + 1),
        drafts=await store.drafts.list(prefix=prefix, limit=_MOST + 1),
        most=_MOST,
    )
