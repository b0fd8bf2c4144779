"""A draft as others see it, once or as it grows. Nothing here takes a lease."""

from collections.abc import AsyncIterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from sqlalchemy import Connection, select

from transcript.db.backend import Backend
from transcript.db.expressions import under
from transcript.db.schema import conversations, drafts
from transcript.drafts.lookout import Lookout
from transcript.drafts.looks import Progress, Status
from transcript.log import heads, partials, queue, turns
from transcript.log.partials import Piece
from transcript.messages.codec import decode
from transcript.models import Draft, to_datetime


class _Seen(NamedTuple):
    draft: Draft
    status: Status
    last: list[Piece]  # of its partial text, if it has any


def find(connection: Connection, session_key: str) -> Draft | None:
    seen = _read(connection, session_key)
    return seen and seen.draft


def listing(
    connection: Connection, prefix: str, after: str, running: bool | None, limit: int
) -> list[Draft]:
    # Driven by the drafts, which are few, however many conversations there are.
    key = select(conversations.c.session_key).where(conversations.c.id == drafts.c.conversation_id)
    chosen = select(key.scalar_subquery().label("key")).select_from(drafts)
    if running is not None:
        chosen = chosen.where(turns.RUNNING if running else ~turns.RUNNING)
    keys = chosen.subquery().c.key
    found = connection.scalars(
        select(keys).where(under(keys, prefix), keys > after).order_by(keys).limit(limit)
    )
    return [draft for session_key in found.all() if (draft := find(connection, session_key))]


async def watch(
    backend: Backend, lookout: Lookout[Progress], session_key: str
) -> AsyncIterator[Draft]:
    """Between two yields it holds nothing, so a watcher may be slow, or never come back."""
    if (seen := await backend.read(_read, session_key)) is None:
        return
    key, shown = seen.draft.advancement_key, None
    while seen and seen.draft.advancement_key == key:
        if seen.draft != shown:
            shown = seen.draft
            yield replace(shown, messages=shown.messages.copy())
        now = await lookout.until(session_key, partial(_differs, seen))
        seen = _extended(seen, now) or await backend.read(_read, session_key, seen)
    assert shown is not None
    ended = replace(shown, partial="", steering=[], running=False, ended=True)
    if turn := await backend.read(turns.find, session_key, key):
        last = turn.entries[-1]
        yield replace(
            ended, messages=turn.messages, aborted=last.aborted, updated_at=last.created_at
        )
    else:
        yield replace(ended, messages=[])


def _differs(seen: _Seen, now: Progress | None) -> bool:
    return now is None or (now.status, now.pieces[-1:]) != (seen.status, seen.last)


def _extended(seen: _Seen, now: Progress | None) -> _Seen | None:
    """With the newest pieces, if those are all that it lacks."""
    if now is None or now.status != seen.status or not now.pieces:
        return None
    if now.pieces[0].position == 0:
        text = partials.text_of(now.pieces)
    elif seen.last and seen.last[0] in now.pieces:
        new = now.pieces[now.pieces.index(seen.last[0]) + 1 :]
        text = seen.draft.partial + partials.text_of(new)
    else:
        return None
    return _Seen(replace(seen.draft, partial=text), seen.status, now.pieces[-1:])


def _read(connection: Connection, session_key: str, earlier: _Seen | None = None) -> _Seen | None:
    """Under one token a draft only grows, so an earlier reading spares most of it."""
    head = heads.find(connection, session_key)
    if head is None or (row := turns.draft(connection, head)) is None:
        return None
    known = earlier.draft if earlier and earlier.status.token == row.token != 0 else None
    messages = known.messages if known else []
    records = turns.draft_records(connection, head, len(messages))
    times = [known.created_at, known.updated_at] if known else []
    times += [to_datetime(record.created_at) for record in records]
    pieces, waiting = partials.pieces(connection, head.id), queue.waiting(connection, head)
    draft = Draft(
        session_key,
        row.advancement_key,
        messages + [decode(record.body) for record in records],
        decode(row.metadata or "{}"),
        row.replaces,
        bool(row.running),
        times[0],
        times[-1],
        partials.text_of(pieces),
        [decode(each.body or "") for each in waiting],
        bool(row.stopped),
    )
    return _Seen(draft, Status(*row[:3], row.stopped, row.running, len(waiting)), pieces[-1:])
