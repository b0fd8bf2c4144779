"""The model calls of a conversation, and what one of them saw."""

from starlette.responses import Response

from transcript import Entry, ModelCall, Store, seq_of
from transcript.messages import tool_name
from transcript_admin.reports.entries import unstored
from transcript_admin.reports.omissions import Gap, omissions
from transcript_admin.web import cards
from transcript_admin.web.chart import chart
from transcript_admin.web.pages.common import PAGE, described
from transcript_admin.web.query import Query
from transcript_admin.web.rendering import render

_CALLS = 100


async def calls(store: Store, query: Query) -> Response:
    key, before = query.key, query.number("before")
    conversation = await described(store, key)
    found = await store.calls.list(key, before=before, limit=_CALLS)
    newest = await store.calls.list(key, limit=1)
    return render(
        "calls",
        key=key,
        conversation=conversation,
        calls=found,
        chart=await chart(store, key, found),
        newer=found[0].number + 1 + _CALLS if found and found[0] != newest[0] else None,
    )


async def call(store: Store, query: Query) -> Response:
    key, number = query.key, query.number("call") or 0
    request = await store.calls.request(key, number)
    missing = await omissions(store, key, request)
    around = await store.calls.list(key, before=number + _CALLS // 4, limit=_CALLS // 2)

    start = query.number("from") or 0
    sent = list(enumerate(request.messages))[start : start + PAGE]
    shown = cards.cards(
        (unstored(message, request.call.started_at), {"key": key, "call": number, "i": index})
        for index, message in sent
    )
    return render(
        "call",
        key=key,
        conversation=await store.conversation(key),
        request=request,
        tools=[tool_name(tool) for tool in request.tools],
        missing=missing,
        cuts={cut.seq: cut for cut in missing.cuts},
        gaps=_places(missing.gaps, request.sources),
        reply=await _reply(store, key, request.call),
        sent=list(zip([index for index, _ in sent], shown, strict=True)),
        start=start,
        seq_of=seq_of,
        size=PAGE,
        chart=await chart(store, key, around),
        is_last=around[0].number == number,
    )


async def _reply(store: Store, key: str, call: ModelCall) -> list[tuple[cards.Card, Entry | None]]:
    """Each message as it came, with its entry as that is now, once its turn is committed."""
    returned = await store.calls.reply(key, call.number)
    shown = cards.cards(
        (
            unstored(each.message, call.started_at),
            {"key": key}
            | ({"at": each.seq, "revision": 1} if each.seq else {"draft": each.position}),
        )
        for each in returned
    )
    entries = [await store.entry(key, each.seq) if each.seq else None for each in returned]
    return list(zip(shown, entries, strict=True))


def _places(gaps: list[Gap], sources: list[int | None]) -> dict[int, list[Gap]]:
    """Each gap under the index of the first message that was sent from beyond it."""
    places: dict[int, list[Gap]] = {}
    index = 0
    for gap in gaps:
        while index < len(sources) and (sources[index] or 0) < gap.last:
            index += 1
        places.setdefault(index, []).append(gap)
    return places
