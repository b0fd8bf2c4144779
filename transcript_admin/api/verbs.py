"""Our own verbs. A key goes in the query or the body, where no proxy tidies its slashes."""

import asyncio
from contextlib import suppress
from dataclasses import replace
from typing import Annotated, Literal

from fastapi import APIRouter, Header, Response
from pydantic import AwareDatetime

from engines import CompactOutcome
from transcript import (
    DeleteResult,
    InvalidInput,
    Listing,
    Page,
    Replacement,
    RewriteResult,
    Role,
)
from transcript_admin.api import shapes
from transcript_admin.api.guard import Calling, Key
from transcript_admin.api.shapes import Limit
from transcript_admin.api.wire import Attended, Events, answer

Kinds = Literal["messages", "all"]

_POLLS = 0.05, 1  # seconds: after a page, and once a conversation is quiet

router = APIRouter(prefix="/api", tags=["transcript"])


@router.post("/commit", response_model=shapes.Receipt)
async def commit(caller: Calling, asked: shapes.Commit, key: Key = None) -> Response:
    """Store a turn whole and once. A known key writes nothing, and answers `duplicate`."""
    if not (key := asked.advancement_key or key):
        raise InvalidInput("The turn has no key. Send advancement_key, or an Idempotency-Key.")
    result = await caller.store.commit_turn(
        caller.own(asked.conversation),
        asked.messages,
        advancement_key=key,
        after_key=asked.after_key,
        replaces=asked.replaces,
        metadata=asked.metadata,
        pinned=asked.pinned,
    )
    is_wanted = asked.with_entries or result.status == "duplicate"
    stored = [each.to_json() for each in result.entries] if is_wanted else None
    receipt = {"status": result.status, "differs": result.differs, "entries": stored}
    return answer(receipt | {"target": result.target.to_json()})


@router.get("/read", response_model=Page)
async def read(
    caller: Calling,
    conversation: str,
    cursor: str | None = None,
    limit: Limit = 100,
    kinds: Kinds = "messages",
    newest_first: bool = False,
) -> Response:
    """A page of the whole log. Pass its cursor for the next, now or later."""
    page = await caller.store.read(
        caller.own(conversation), cursor, limit=limit, kinds=kinds, newest_first=newest_first
    )
    return answer(page.to_json())


@router.get(
    "/follow", response_class=Response, responses={200: {"content": {"text/event-stream": {}}}}
)
async def follow(
    caller: Calling,
    conversation: str,
    cursor: str | None = None,
    kinds: Kinds = "messages",
    last_event_id: Annotated[str | None, Header()] = None,
) -> Response:
    """Each page from the cursor on, as an event `page` whose id is its cursor."""
    session_key, closing = caller.own(conversation), caller.streams.closing

    async def pages(events: Events) -> None:
        place, pause = last_event_id or cursor, _POLLS[0]
        with caller.streams.one(caller.token.id):
            while not closing.is_set():
                page = await caller.store.read(session_key, place, kinds=kinds, limit=shapes.PAGE)
                if page.entries or pause == _POLLS[1]:
                    await caller.check_again()
                if page.entries:
                    place, pause = page.cursor, _POLLS[0]
                    await events.send("page", page.to_json(), page.cursor)
                elif pause == _POLLS[1] or not events.begun:
                    await events.write(":\n\n")  # or a proxy would close it as idle
                if not page.has_more:
                    with suppress(TimeoutError):
                        await asyncio.wait_for(closing.wait(), pause)
                    pause = min(pause * 1.2, _POLLS[1])

    return Attended(pages)


@router.get("/window", response_model=shapes.Window)
async def window(
    caller: Calling, conversation: str, last: Limit = shapes.PAGE, token_budget: int | None = None
) -> Response:
    """The live session's summary and newest messages. Calls stay with their results."""
    found = await caller.store.window(
        caller.own(conversation), last=last, token_budget=token_budget
    )
    return answer(
        {
            "summary": found.summary,
            "pinned": [entry.to_json() for entry in found.pinned],
            "entries": [entry.to_json() for entry in found.entries],
            "complete": found.complete,
            "last_key": found.last_key,
            "target": found.target.to_json(),
        }
    )


@router.post("/assemble", response_model=shapes.Context)
async def assemble(caller: Calling, asked: shapes.Assemble) -> Response:
    """A request that is valid and fits. It compacts if it must, unless the token only reads."""
    context = await caller.host.assemble(
        caller.own(asked.conversation),
        compact=not caller.token.read_only,
        engine_tools=False,
        **{name: value for name, value in asked if value is not None and name != "conversation"},
    )
    return answer(
        {name: getattr(context, name) for name in shapes.Context.model_fields}
        | {"request": context.request()}
    )


@router.post("/rewrite", response_model=RewriteResult)
async def rewrite(caller: Calling, asked: shapes.Rewrite, key: Key = None) -> Response:
    """Replace messages, all or none. Ids and positions stay, and old revisions are kept."""
    replacements = [Replacement(**dict(each)) for each in asked.replacements]
    result = await caller.store.rewrite_transcript_entries(
        caller.own(asked.conversation), replacements, advancement_key=key
    )
    return answer(result.to_json())


@router.post("/compact", response_model=CompactOutcome)
async def compact(caller: Calling, asked: shapes.Compact, key: Key = None) -> Response:
    """Summarise the oldest messages into a new session. The log keeps them."""
    outcome = await caller.host.compact(
        caller.own(asked.conversation),
        advancement_key=key,
        **asked.model_dump(exclude_none=True, exclude={"conversation"}),
    )
    return answer(outcome.to_json())


@router.get("/search", response_model=shapes.Hits)
async def search(
    caller: Calling,
    query: str,
    conversation: str | None = None,
    prefix: str = "",
    limit: Limit = 20,
    role: Role | None = None,
    since: AwareDatetime | None = None,
    until: AwareDatetime | None = None,
    match: Literal["all", "any"] = "all",
) -> Response:
    """The best matches in one conversation or under a prefix, by default the token's."""
    under = caller.under(prefix) if conversation is None or prefix else ""
    hits = await caller.store.search(
        query,
        conversation=None if conversation is None else caller.own(conversation),
        prefix=under or None,
        everywhere=conversation is None and not under,
        limit=limit,
        role=role,
        since=since,
        until=until,
        match=match,
    )
    return answer({"hits": [hit.to_json() for hit in hits]})


@router.get("/list", response_model=Listing, operation_id="list")
async def conversations(
    caller: Calling,
    prefix: str = "",
    cursor: str | None = None,
    limit: Limit = 100,
    since: AwareDatetime | None = None,
    until: AwareDatetime | None = None,
) -> Response:
    """A page of conversations, last written to first."""
    page = await caller.store.conversations(
        prefix=caller.under(prefix), cursor=cursor, limit=limit, since=since, until=until
    )
    for each in page.items:
        if each.forked_from and not caller.sees(each.forked_from):
            each.forked_from = each.forked_at_seq = None
    return answer(page.to_json())


@router.post("/delete", response_model=DeleteResult)
async def delete(caller: Calling, asked: shapes.Asked, key: Key = None) -> Response:
    """Remove one conversation for good. Its forks and subagents stay, and are named."""
    result = await caller.store.delete(caller.own(asked.conversation), advancement_key=key)
    forks, subagents = (
        [*filter(caller.sees, keys)]
        for keys in (result.surviving_forks, result.surviving_subagents)
    )
    return answer(replace(result, surviving_forks=forks, surviving_subagents=subagents).to_json())
