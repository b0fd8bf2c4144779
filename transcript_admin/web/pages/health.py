"""Workers, their work, drafts and quarantines, as the store has them."""

from starlette.responses import Response

from transcript import Draft, Store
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
        drafts=await _drafts(store, prefix),
        most=_MOST,
    )


async def _drafts(store: Store, beginning: str) -> list[Draft]:
    """The page shows no message of theirs, so any beginning of a key will do."""
    exact = await store.drafts.get(beginning) if beginning else None
    following = await store.drafts.list(after=beginning, limit=_MOST + 1)
    return [each for each in (exact, *following) if each and each.session_key.startswith(beginning)]
