"""The whole of something that a page only shows part of. None of it is served as HTML.

A message is named by `at` in the log, by `draft` (a position), or by `call` and `i` in a request.
"""

import asyncio
import binascii
from base64 import b64decode
from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

from starlette.responses import PlainTextResponse, Response

from transcript import Entry, NotFound, Store
from transcript_admin.reports.entries import fragments, unstored
from transcript_admin.text import safe
from transcript_admin.web.query import Query
from transcript_admin.web.rendering import pretty

T = TypeVar("T")


async def text(store: Store, query: Query) -> Response:
    whole = _pick([*fragments(await _message(store, query))], query, "n").text
    return PlainTextResponse(await asyncio.to_thread(safe, whole))


async def json(store: Store, query: Query) -> Response:
    """A message exactly as stored or, with `call` alone, a whole request."""
    if (number := query.number("call")) and query.number("i") is None:
        value = (await store.calls.request(query.key, number)).to_json()
    else:
        value = (await _message(store, query)).message
    written = await asyncio.to_thread(pretty, value)
    # Python's escape for a lone surrogate is also JSON's.
    return Response(written.encode(errors="backslashreplace"), media_type="application/json")


async def image(store: Store, query: Query) -> Response:
    found = _pick([*fragments(await _message(store, query))], query, "n").picture
    if found is None:
        raise NotFound("The message holds no PNG, JPEG, GIF or WebP there. See its JSON.")
    try:
        return Response(b64decode(found.data.encode(errors="replace")), media_type=found.media_type)
    except binascii.Error as error:
        raise NotFound("The image is not valid base64. See the message's JSON.") from error


async def _message(store: Store, query: Query) -> Entry:
    key = query.key
    if number := query.number("call"):
        request = await store.calls.request(key, number)
        return unstored(_pick(request.messages, query, "i"), request.call.started_at)
    if query.number("draft") is not None:
        if (draft := await store.drafts.get(key)) is None:
            raise NotFound("The draft has ended. Look for its turn in the conversation.")
        return unstored(_pick(draft.messages, query, "draft"), draft.updated_at)
    entry = await store.entry(key, query.at)
    if (wanted := query.number("revision")) is None:
        return entry
    for revision in await store.revisions(key, entry.id):
        if revision.revision == wanted:
            return replace(entry, message=revision.message)
    raise NotFound(f"The entry has revisions 1 to {entry.revision}, and no {wanted}.")


def _pick(items: Sequence[T], query: Query, name: str) -> T:
    index = query.number(name) or 0
    if index >= len(items):
        raise NotFound(f"{name} is {index}, and there are only {len(items)}. Count from 0.")
    return items[index]
