"""Format 1 copied passages of other conversations into call records. They become references.

A migration runs this, so its SQL names only the columns of that format.
"""

import re
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache, partial
from itertools import groupby
from operator import itemgetter

from sqlalchemy import Connection, Text, bindparam, delete, select, type_coerce, update

from transcript.calls import quotes
from transcript.calls.quotes import CLOSING, OPENING, Source
from transcript.calls.requests import text_of
from transcript.db import schema
from transcript.db.encryption import keys_of
from transcript.db.expressions import Among, Upsert, array_of
from transcript.db.query import Query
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
_PAGE = 100  # texts
_its_text, _its_call = (each.conversation_id == bindparam("owner") for each in (_t, _c))
_TEXTS = Query(select(_t.digest, _t.body).where(_its_text, Among(_t.digest, bindparam("among"))))
_DROP_TEXT = Query(delete(schema.texts).where(_its_text, _t.digest == bindparam("old")))
_KEEP_TEXT = Query(Upsert(schema.texts))
_REQUESTS = Query(select(_c.number, _c.request).where(_its_call))
_SET_REQUEST = Query(
    update(schema.calls)
    .values(request=bindparam("request"))
    .where(_its_call, _c.number == bindparam("call"))
)
_REVISIONS = Query(
    select(_e.seq, _e.nonce, _e.created_at, _e.revision, _e.body, _r.revision, _r.body)
    .join_from(schema.conversations, schema.entries, _e.conversation_id == _v.id)
    .outerjoin(schema.revisions, (_r.conversation_id == _v.id) & (_r.seq == _e.seq))
    .where(_v.session_key == bindparam("key"), _e.kind == "message")
)

Days = dict[str, dict[str, tuple[str, int]]]  # by day and by what it says, an entry and a revision


def refer(connection: Connection, session_key: str | None = None) -> None:
    """A passage whose source is gone, or no longer says it, is erased."""
    days_of = lru_cache(maxsize=64)(partial(_days, connection))
    copies = select(_t.conversation_id, _t.digest).where(_MAY_COPY).order_by(_t.conversation_id)
    if session_key is not None:
        its = select(_v.id).where(_v.session_key == session_key).scalar_subquery()
        copies = copies.where(_t.conversation_id == its)
    for owner, rows in groupby(connection.execute(copies).all(), itemgetter(0)):
        digests = [digest for _, digest in rows]
        parts: dict[str, Json] = {}
        for start in range(0, len(digests), _PAGE):
            parts |= _mend_texts(connection, owner, digests[start : start + _PAGE], days_of)
        if parts:
            _mend_requests(connection, owner, parts)


def _mend_texts(
    connection: Connection, owner: int, digests: list[str], days_of: Callable[[str], Days]
) -> dict[str, Json]:
    """Returns, by the digest of each text that was replaced, how a request names it now."""
    parts, kept = dict[str, Json](), []
    for digest, body in _TEXTS.rows(connection, owner=owner, among=array_of(connection, digests)):
        with suppress(ValueError, AttributeError):  # `verify` reports damage
            new, taken = _referring(body, days_of) if "<recalled>" in body else (body, {})
            if new != body:
                text = text_of(new, keys_of(connection).secret)
                kept.append((owner, *text))
                parts[digest] = {"text": text.digest, "quotes": taken}
    if parts:
        _DROP_TEXT.many(connection, [(owner, digest) for digest in parts])
        _KEEP_TEXT.many(connection, kept)
    return parts


def _mend_requests(connection: Connection, owner: int, parts: dict[str, Json]) -> None:
    changed = []
    for number, body in _REQUESTS.rows(connection, owner=owner):
        with suppress(ValueError, LookupError, TypeError, AttributeError):
            request = decode(body)
            mended = [part | parts.get(part.get("text"), {}) for part in request["parts"]]
            if mended != request["parts"]:
                changed.append((encode(request | {"parts": mended})[0], owner, number))
    _SET_REQUEST.many(connection, changed)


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
    for seq, nonce, at, *revisions in _REVISIONS.rows(connection, key=key):
        those = days[f"{to_datetime(at):%Y-%m-%d}"]
        for revision, body in (revisions[:2], revisions[2:]):
            with suppress(ValueError, TypeError):  # there is no older revision, or it is damaged
                those[said(decode(body))] = entry_id(seq, nonce), revision
    return days
