"""A conversation as a chat, its new turns as they come, and one entry in full."""

import asyncio
from dataclasses import dataclass, replace
from itertools import groupby, pairwise

from starlette.responses import RedirectResponse, Response

from transcript import Conversation, Draft, Entry, Message, Store
from transcript.messages import text_of
from transcript_admin.reports.changes import Change, changes
from transcript_admin.reports.entries import fragments, require, unstored
from transcript_admin.reports.search import matches
from transcript_admin.reports.summaries import rewritten
from transcript_admin.reports.timeline import Stretch, has_parent, message_at, producers, stretch
from transcript_admin.web import cards
from transcript_admin.web.cards import Card, Found
from transcript_admin.web.chart import chart
from transcript_admin.web.pages.common import PAGE, described
from transcript_admin.web.query import Query, entry_link
from transcript_admin.web.rendering import pretty, render

_LEAD = 12  # entries before one that was linked to
_CALLS, _RELATIVES, _REVISIONS = 40, 30, 10
_CHANGES = ("rewrite", "retraction", "switch", "erasure")  # to entries that a page may be showing
_ALONE = 100_000  # characters of a message that has a page to itself


@dataclass(slots=True)
class Block:
    """One entry, or a run of notes. It says whether it opens a day or a turn."""

    cards: list[Card]
    new_day: bool
    new_turn: bool


async def chat(store: Store, query: Query) -> Response:
    key = query.key
    draft = await store.drafts.get(key)
    conversation = await described(store, key)
    head = conversation.entries if conversation else 0
    if (moment := query.moment("date")) and (found := await message_at(store, key, moment)):
        return RedirectResponse(entry_link(key, found.id), 303)

    shown, hit = Stretch([], {}), None
    linked = await store.entry(key, query.at) if query.at != "" else None
    if linked and (words := query.text("q")):
        hit = Found(linked.seq, await matches(store, fragments(linked), words))
    if first := query.number("from"):
        shown = await stretch(store, key, await store.entry(key, first), 0, PAGE - 1)
    elif linked:
        shown = await stretch(store, key, linked, _LEAD, PAGE - _LEAD)
    elif last := query.number("to") or head:
        shown = await stretch(store, key, await store.entry(key, last), PAGE - 1, 0)
    at_end = not shown.entries or shown.entries[-1].seq >= head
    before = max((call.number + 1 for call in shown.calls.values()), default=None)
    return render(
        "chat",
        key=key,
        at_end=at_end,
        follows=not query.values.keys() & {"at", "from"},
        **await _about(store, key, conversation, None if at_end else before),
        **await _log(store, key, shown, draft if at_end else None, None, hit),
    )


async def about(store: Store, query: Query) -> Response:
    """The side panel alone, for a page that follows the conversation."""
    key = query.key
    return render("about", key=key, **await _about(store, key, await described(store, key), None))


async def live(store: Store, query: Query) -> Response:
    """What follows the entry `after`, or 204 if nothing does and the draft is as it was."""
    key, after = query.key, query.text("after")
    # The draft first: a turn that commits between the reads then shows twice, and never vanishes.
    draft = await store.drafts.get(key)
    page = await store.read(key, store.cursor_at(key, after), kinds="all", limit=PAGE)
    if not page.entries and _stamp(draft) == query.text("draft"):
        return Response(status_code=204)
    previous = await store.entry(key, after) if after else None
    shown = Stretch(page.entries, await producers(store, key, page.entries))
    return render("live", key=key, **await _log(store, key, shown, draft, previous))


async def entry(store: Store, query: Query) -> Response:
    key = query.key
    conversation, found = await require(store, key), await store.entry(key, query.at)
    shown = await stretch(store, key, found, _LEAD if found.role == "assistant" else 0, 0)
    revisions = await store.revisions(key, found.id)
    diffs = [
        (old, new, await asyncio.to_thread(_diff, found, old.message, new.message))
        for old, new in pairwise(revisions[-_REVISIONS - 1 :])
    ]
    turn = None
    if found.kind == "message" and found.advancement_key:
        turn = await store.turn(key, found.advancement_key)
    return render(
        "entry",
        key=key,
        conversation=conversation,
        card=cards.stored(key, [found], _ALONE)[0],
        call=shown.calls.get(found.seq),
        diffs=diffs[::-1],
        rewritten=await rewritten(store, key, [found]),
        turn=turn,
    )


async def _about(
    store: Store, key: str, conversation: Conversation | None, before: int | None
) -> dict[str, object]:
    """What `about.html` takes. Its chart ends `before` a call, or with the newest."""
    calls = await store.calls.list(key, before=before, limit=_CALLS)
    return {
        "conversation": conversation,
        "chart": await chart(store, key, calls),
        "has_parent": conversation and await has_parent(store, conversation),
        "forks": await store.forks(key, limit=_RELATIVES),
        "subagents": await store.subagents.children(key),
        "spawned": await store.subagents.get(key),
        "most": _RELATIVES,
    }


async def _log(
    store: Store,
    key: str,
    shown: Stretch,
    draft: Draft | None,
    previous: Entry | None,
    hit: Found | None = None,
) -> dict[str, object]:
    """What `live.html` takes. The day and turn of a `previous` entry are not repeated."""
    blocks: list[Block] = []
    turn = previous.advancement_key if previous and previous.kind == "message" else None
    day = previous.created_at.date() if previous else None
    made = cards.stored(key, shown.entries, hit=hit)
    for _, run in groupby(made, lambda card: card.entry.kind == "note" or card.entry.id):
        members = list(run)
        first = members[0].entry
        # An import puts notes after their turn, with their earlier times.
        date = first.created_at.date()
        new_day = day is None or (date > day if first.kind == "note" else date != day)
        day = date if new_day else day
        new_turn = first.kind == "message" and first.advancement_key != turn
        blocks.append(Block(members, new_day, new_turn))
        turn = first.advancement_key if new_turn else turn
    keys = [block.cards[0].entry.advancement_key or "" for block in blocks if block.new_turn]
    last = shown.entries[-1] if shown.entries else previous
    steps: list[Card] = []
    if draft:
        steps += cards.cards(
            (unstored(message, draft.updated_at), {"key": key, "draft": position})
            for position, message in list(enumerate(draft.messages))[-PAGE:]
        )
    return {
        "shown": shown,
        "blocks": blocks,
        "alternatives": await store.alternatives(key, keys) if keys else {},
        "rewritten": await rewritten(store, key, shown.entries),
        "after": last.id if last else "",
        "outdates": previous and any(entry.kind in _CHANGES for entry in shown.entries),
        "draft": draft,
        "steps": steps,
        "partial": draft.partial[-cards.ROOM :] if draft else "",
        "steering": [*map(text_of, draft.steering[:PAGE])] if draft else [],
        "stamp": _stamp(draft),
    }


def _stamp(draft: Draft | None) -> str:
    if draft is None:
        return ""
    sizes = map(len, (draft.messages, draft.partial, draft.steering))
    return "-".join(map(str, (draft.updated_at.timestamp(), draft.running, draft.aborted, *sizes)))


def _diff(entry: Entry, old: Message, new: Message) -> list[Change]:
    """Of the text or, if that is the same, of the JSON."""
    before, after = (
        "\n\n".join(each.text for each in fragments(replace(entry, message=message)))
        for message in (old, new)
    )
    return changes(before, after) if before != after else changes(pretty(old), pretty(new))
