"""The record of each model call: exactly what was sent, in a few hundred bytes.

A request is stored as JSON that names its parts:

- `base` and `shared`: it begins with that many messages of that earlier call;
- `parts`: runs of messages, `from` one position `to` another, either in the log at one
  `revision` or in a `turn` that was then a draft, each `without` some top-level fields;
- a part with `text`, `system_prompt` and `tools`: the digest of JSON that is stored once.
"""

from collections.abc import Iterator, Sequence
from hashlib import blake2b
from typing import Any, NamedTuple

from msgspec import Struct
from sqlalchemy import (
    Connection,
    bindparam,
    case,
    func,
    insert,
    literal_column,
    select,
    text,
    update,
)

from transcript.db import schema
from transcript.db.query import Query, Row
from transcript.errors import NotFound
from transcript.ids import now
from transcript.log import entries, heads, turns
from transcript.log.heads import Head
from transcript.messages.codec import decode, encode
from transcript.messages.eraser import MARKER
from transcript.models import Json, Message, ModelCall, ModelRequest, SessionTarget, to_datetime


class Source(Struct, frozen=True, gc=False):
    """A stored message: at a `seq` and a revision or, with no revision, at a draft's position."""

    position: int
    revision: int | None
    body: str


class Sent(Struct, frozen=True, gc=False):
    """Every call makes one for each message, and a struct costs a fraction of a named tuple."""

    body: str
    source: Source | None


class Start(NamedTuple):
    read: SessionTarget
    nonce: int
    advancement_key: str
    engine: str
    model: str | None
    tokens: int
    budget: int
    system_prompt: str | None  # like `tools`, the JSON of an object that holds it as "value"
    tools: str | None
    messages: Sequence[Sent]


class Base(NamedTuple):
    number: int
    nonce: int
    shared: int


class End(NamedTuple):
    model: str | None
    input_tokens: int | None
    output_tokens: int | None
    cache_read_tokens: int | None
    cache_write_tokens: int | None
    error: str | None


_c, _t = schema.calls.c, schema.texts.c
_ours = _c.conversation_id == bindparam("conversation")
_one = _ours & (_c.number == bindparam("call"))
_DESCRIBED = _c[tuple(ModelCall.__dataclass_fields__)]
_LAST = Query(
    select(_c.number, _c.nonce).where(_ours).order_by(_c.number.desc()).limit(literal_column("1"))
)
_NONCE = Query(select(_c.nonce).where(_one))
_REQUEST = Query(select(_c.request).where(_one))
_INSERT = Query(insert(schema.calls))
_END = Query(
    update(schema.calls)
    .values({name: bindparam(name) for name in ("ended_at", *End._fields[:-1])})
    .values(error=case((_c.nonce > 0, bindparam("failure")), else_=bindparam("withheld")))
    .where(
        _c.conversation_id == heads.ID_OF_KEY.scalar_subquery(),
        _c.number == bindparam("call"),
        func.abs(_c.nonce) == bindparam("same"),
    )
)
_KEEP_TEXT = Query(
    text(
        "INSERT INTO transcript_texts (conversation_id, digest, body)"
        " VALUES (:conversation, :digest, :body) ON CONFLICT DO NOTHING"
    )
)
_TEXT = Query(
    select(_t.body).where(
        _t.conversation_id == bindparam("conversation"), _t.digest == bindparam("digest")
    )
)


def start(connection: Connection, call: Start, base: Base | None) -> tuple[int, bool]:
    """Returns the call's number, and whether it could build on `base`."""
    head = heads.lock(connection, call.read.session_key, call.read.session_id)
    if call.read.head is not None and call.read.head != head.target.head:
        heads.check_read(connection, head, call.read)
        heads.check_not_erased(connection, head, call.read)
    last = found = _LAST.first(connection, conversation=head.id)
    if base and last and last[0] != base.number:  # another process has called since
        found = _NONCE.first(connection, conversation=head.id, call=base.number)
    request: Json = {}
    if base and found and found[-1] == base.nonce:
        request = {"base": base.number, "shared": base.shared}
    texts: dict[str, str] = {}
    for name, body in (("system_prompt", call.system_prompt), ("tools", call.tools)):
        if body is not None:
            request[name] = _keep(texts, body)
    request["parts"] = _parts(
        call.messages[request.get("shared", 0) :], call.advancement_key, texts
    )
    _store_texts(connection, head, texts)
    number: int = last[0] + 1 if last else 1
    session_id = call.read.session_id or head.session_id
    known = (head.id, number, call.nonce, call.advancement_key, session_id, call.engine)
    counted = (call.tokens, call.budget, now(), None, call.model, None, None, None, None, None)
    _INSERT.many(connection, [(*known, *counted, encode(request)[0])])
    return number, "base" in request


def end(connection: Connection, session_key: str, number: int, nonce: int, how: End) -> None:
    """An erasure negates the nonce of a call under way, whose error might quote what it sent."""
    errors = {"failure": how.error, "withheld": how.error and MARKER}
    which = {"key": session_key, "call": number, "same": nonce}
    _END.run(connection, ended_at=now(), **which, **errors, **how._asdict())


def listing(connection: Connection, session_key: str, before: int, limit: int) -> list[ModelCall]:
    head = heads.find(connection, session_key)
    if head is None:
        return []
    query = select(*_DESCRIBED).where(_c.conversation_id == head.id, _c.number < before)
    rows = connection.execute(query.order_by(_c.number.desc()).limit(limit))
    return [_describe(row) for row in rows]


def request(connection: Connection, session_key: str, number: int) -> ModelRequest:
    head = heads.get(connection, session_key)
    found = listing(connection, session_key, number + 1, 1)
    if not found or found[0].number != number:
        raise NotFound(f"{session_key!r} has no model call {number}. List its calls for a number.")
    chain = [_request(connection, head, number)]
    while "base" in chain[-1]:
        chain.append(_request(connection, head, chain[-1]["base"]))
    seen: list[tuple[int | None, Message]] = []
    for link in reversed(chain):
        del seen[link.get("shared", 0) :]
        for part in link["parts"]:
            seen += _messages(connection, head, part)

    def value(name: str) -> Any:
        return _text(connection, head, chain[0][name])["value"] if name in chain[0] else None

    messages, sources = [message for _, message in seen], [seq for seq, _ in seen]
    return ModelRequest(found[0], value("system_prompt"), value("tools") or [], messages, sources)


def detach(connection: Connection, head: Head, key: str) -> None:
    """Copy what calls saw of a draft that is about to be discarded."""
    recent = select(*_c["number", "request"]).where(
        _c.conversation_id == head.id, _c.advancement_key == key
    )
    texts: dict[str, str] = {}
    for number, body in connection.execute(recent).all():
        stored, parts = decode(body), []
        for part in stored["parts"]:
            if "turn" not in part:
                parts.append(part)
                continue
            for _, message in _messages(connection, head, part):
                parts.append({"text": _keep(texts, encode(message)[0])})
        changed = update(schema.calls).values(request=encode(stored | {"parts": parts})[0])
        connection.execute(changed.where(_c.conversation_id == head.id, _c.number == number))
    _store_texts(connection, head, texts)


def keep_text(connection: Connection, head: Head, body: str) -> str:
    """Store a text for requests to name. Returns its digest."""
    texts: dict[str, str] = {}
    digest = _keep(texts, body)
    _store_texts(connection, head, texts)
    return digest


def _parts(messages: Sequence[Sent], key: str, texts: dict[str, str]) -> list[Json]:
    parts: list[Json] = []
    for message in messages:
        body, source = message.body, message.source
        if source is None:
            parts.append({"text": _keep(texts, body)})
            continue
        part: Json = {"turn": key} if source.revision is None else {"revision": source.revision}
        if body != source.body:
            stored, sent = decode(source.body), decode(body)
            if encode({name: stored[name] for name in stored if name in sent})[0] == body:
                part["without"] = [name for name in stored if name not in sent]
            else:
                part["text"] = _keep(texts, body)
        last = parts[-1] if parts else {}
        if "text" not in part and last == part | {
            "from": last.get("from"),
            "to": source.position - 1,
        }:
            last["to"] = source.position
        else:
            parts.append(part | {"from": source.position, "to": source.position})
    return parts


def _messages(
    connection: Connection, head: Head, part: Json
) -> Iterator[tuple[int | None, Message]]:
    first, last = part.get("from"), part.get("to")
    if "turn" in part and (span := turns.span(connection, head, part["turn"])):
        first, last = span.first_seq + part["from"], span.first_seq + part["to"]
    elif "turn" in part:
        first = last = None
    if "text" in part:
        yield first, _text(connection, head, part["text"])
        return
    if first is None or last is None:
        steps = turns.DRAFT_RECORDS.rows(connection, conversation=head.id)
        bodies = [row[-1] for row in steps[part["from"] : part["to"] + 1]]
    else:
        bodies = entries.bodies(connection, head.id, first, last, part.get("revision", 1))
    without = part.get("without", ())
    for offset, body in enumerate(bodies):
        message = {name: value for name, value in decode(body).items() if name not in without}
        yield None if first is None else first + offset, message


def _request(connection: Connection, head: Head, number: int) -> Json:
    return decode(_REQUEST.rows(connection, conversation=head.id, call=number)[0][0])


def _keep(texts: dict[str, str], body: str) -> str:
    digest = blake2b(body.encode(), digest_size=12).hexdigest()
    texts[digest] = body
    return digest


def _store_texts(connection: Connection, head: Head, texts: dict[str, str]) -> None:
    if texts:
        _KEEP_TEXT.many(connection, [(head.id, *each) for each in texts.items()])


def _text(connection: Connection, head: Head, digest: str) -> Json:
    return decode(_TEXT.rows(connection, conversation=head.id, digest=digest)[0][0])


def _describe(row: Row) -> ModelCall:
    values = dict(zip(ModelCall.__dataclass_fields__, row, strict=True))
    for name in ("started_at", "ended_at"):
        values[name] = values[name] and to_datetime(values[name])
    return ModelCall(**values)
