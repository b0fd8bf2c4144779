"""The graph of summaries, and the lineage of sessions."""

from collections.abc import Iterator

from starlette.responses import Response

from transcript import Store
from transcript_admin.reports import summaries as report
from transcript_admin.reports.summaries import Branch
from transcript_admin.web import cards
from transcript_admin.web.pages.common import described
from transcript_admin.web.query import Query
from transcript_admin.web.rendering import render

_SESSIONS = 20


async def summaries(store: Store, query: Query) -> Response:
    key, top = query.key, query.text("node") or None
    conversation = await described(store, key)
    roots = await report.graph(store, conversation, top) if conversation else []
    began, more = await report.successors(store, key, query.text("before") or None, _SESSIONS)
    return render(
        "summaries",
        key=key,
        conversation=conversation,
        top=top,
        roots=roots,
        boxes=list(_boxes(roots, 0, 100)),
        sessions=cards.stored(key, began),
        rewritten=await report.rewritten(store, key, began),
        more=more,
    )


def _boxes(branches: list[Branch], x: float, width: float) -> Iterator[tuple[Branch, float, float]]:
    """Each node's left edge and width, in percent. Widths by entries would hide the newest."""
    weights = [(branch.node.last - branch.node.first + 1) ** 0.5 for branch in branches]
    for branch, weight in zip(branches, weights, strict=True):
        share = width * weight / sum(weights)
        yield branch, x, share
        yield from _boxes(branch.children, x, share)
        x += share
