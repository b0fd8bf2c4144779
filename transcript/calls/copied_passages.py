"""Format 1 copied passages of other conversations into call records. They become references.

A migration runs this, so its SQL names only the columns of that format.
"""

import re
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache, partial

from sqlalchemy import Connection, Text, bindparam, delete, select, type_coerce, update

from transcript.calls import quotes
from transcript.calls.quotes import CLOSING, OPENING, Source
from transcript.calls.requests import text_of
from transcript.db import schema
from transcript.db.encryption import keys_of
from transcript.db.expressions import Upsert
from transcript.ids import entry_id
from transcript.messages import decode, encode, said
from transcript.messages.codec import ENCRYPTED
from transcript.messages.eraser import MARKER
from transcript.messages.parts import strings
from transcript.models import Json, to_datetime

_HEADING = re.compile(r"^(\[(\d{4}-\d\d-\d\d)(?: in (.+))?\])(?=\n)", re.MULTILINE)
_SPEAKER = re.compile(r"(…?\n(?:…\n)?(?:user|assistant|tool|other): …?|…?\n\Z)")

_t, _c, _v = schema.texts.c, schema.calls.c, schema.conversations.c
_e, _r = schema.entries.c, schema.revisions.c
_stored = type_coerce(_t.body, Text)
_MAY_COPY = _stored.like("%<recalled>%") | _stored.like(f"{ENCRYPTED}%")
_REVISIONS = (
    select(_e.seq, _e.nonce, _e.created_at, _e.revision, _e.body, _r.revision, _r.body)
    .join_from(schema.conversations, schema.entries, _e.conversation_id == _v.id)
    .outerjoin(schema.revisions, (_r.conversation_id == _v.id) & (_r.seq == _e.seq))
    .where(_v.session_key == bindparam("key"), _e.kind == "message")
)

Days = dict[str, dict[str, tuple[str, int]]]  # by day and by what it says, an entry and a revision


def refer(connection: Connection, session_key: str | None = None) -> None:
    """A passage whose source is gone, or no longer says it, is erased."""
    days_of = lru_cache(maxsize=64)(partial(_days, connection))
    copies = select(_t.conversation_id, _t.digest).where(_MAY_COPY)
    if session_key is not None:
        its = select(_v.id).where(_v.session_key == session_key).scalar_subquery()
        copies = copies.where(_t.conversation_id == its)
    changed: dict[int, dict[str, Json]] = defaultdict(dict)
    for owner, digest in connection.execute(copies).all():
        place = _t.conversation_id == owner, _t.digest == digest
        body = connection.execute(select(_t.body).where(*place)).scalar_one()
        with suppress(ValueError, AttributeError):  # `verify` reports damage
            new, taken = _referring(body, days_of) if "<recalled>" in body else (body, {})
            if new != body:
                kept = text_of(new, keys_of(connection).secret)
                connection.execute(delete(schema.texts).where(*place))
                connection.execute(Upsert(schema.texts).values((owner, *kept)))
                changed[owner][digest] = {"text": kept.digest, "quotes": taken}
    for owner, parts in changed.items():
        ours = _c.conversation_id == owner
        for number, body in connection.execute(select(_c.number, _c.request).where(ours)).all():
            with suppress(ValueError, LookupError, TypeError, AttributeError):
                request = decode(body)
                mended = [part | parts.get(part.get("text"), {}) for part in request["parts"]]
                if mended != request["parts"]:
                    one = update(schema.calls).where(ours, _c.number == number)
                    connection.execute(one.values(request=encode(request | {"parts": mended})[0]))


def _referring(body: str, days_of: Callable[[str], Days]) -> tuple[str, Json]:
    message, sources = decode(body), dict[str, Source]()
    if "value" in message:  # a system prompt, or tools
        return body, {}

    def sourced(passage: str, key: str, day: str) -> str:
        those = days_of(key).get(day, {})
        whole = passage if passage in those else next((s for s in those if passage in s), None)
        if whole is None:
            return MARKER
        start = whole.find(passage)
        sources[passage] = Source(key, *those[whole], start, start + len(passage), len(whole))
        return passage

    for holder, name in strings(message):
        before, opening, rest = holder[name].partition(OPENING)
        inside, closing, after = rest.partition(CLOSING)
        first, *fields = _HEADING.split(inside)
        for heading, day, key, section in zip(*[iter(fields)] * 4, strict=True):
            pieces = _SPEAKER.split(section)
            pieces[::2] = [
                sourced(each, key, day) if key and each else each for each in pieces[::2]
            ]
            first += heading + "".join(pieces)
        holder[name] = before + opening + first + closing + after
    taken = quotes.take_out(message, sources.items())
    return encode(message)[0], taken


def _days(connection: Connection, key: str) -> Days:
    days: Days = defaultdict(dict)
    for seq, nonce, at, *revisions in connection.execute(_REVISIONS, {"key": key}):
        those = days[f"{to_datetime(at):%Y-%m-%d}"]
        for revision, body in (revisions[:2], revisions[2:]):
            with suppress(ValueError, TypeError):  # there is no older revision, or it is damaged
                those[said(decode(body))] = entry_id(seq, nonce), revision
    return days
