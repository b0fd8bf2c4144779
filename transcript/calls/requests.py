"""Exactly what a model call sent, in a few hundred bytes.

A request is stored as JSON that names its parts:

- `base` and `shared`: it begins with that many messages of that earlier call;
- `parts`: runs of messages, `from` one position `to` another, either in the log at one
  `revision` or in a `turn` that was then a draft, each `without` some top-level fields;
- a part with `text`, `system_prompt` and `tools`: the digest of JSON that is stored once;
- a text's `fills`: its long strings that a stored message holds, such as a translated image. Each
  is the string's place among the text's, the part that holds it, and its place there;
- a text's `quotes`: the recalled passages that were taken out of it. See `quotes`.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from hashlib import blake2b
from typing import Any, NamedTuple

from sqlalchemy import Connection, bindparam, delete, select, update

from transcript.calls import quotes
from transcript.db import schema
from transcript.db.encryption import keys_of
from transcript.db.expressions import Upsert
from transcript.db.paging import Paged
from transcript.db.query import Query
from transcript.errors import Damaged
from transcript.log import entries, turns
from transcript.log.heads import Head
from transcript.messages.codec import decode, encode
from transcript.messages.parts import strings
from transcript.models import (
    Json,
    Message,
    ModelCall,
    ModelRequest,
    Passage,
    Quote,
    StoredEntry,
    StoredMessage,
)
from transcript.redaction.gate import Gate

_LONG = 1_000  # characters of a string that is worth a reference
_BASE64 = ";base64,"
_DIGEST = re.compile(r'(?<=")[0-9a-f]{24}(?=")')

Stored = StoredEntry | StoredMessage


class Text(NamedTuple):
    digest: str
    body: str


Described = tuple[str, list[Text]]  # a request, and the texts that it names


class Sent(NamedTuple):
    """A request. Each of its `sources` is an index into the window and then the draft, or None."""

    messages: Sequence[str]
    sources: Sequence[int | None]
    window: Sequence[StoredEntry]
    draft: Sequence[StoredMessage]
    key: str
    settings: dict[str, Text]  # the system prompt and the tools, by name
    session_key: str
    quotes: Sequence[Quote]
    secret: bytes  # of digests
    gate: Gate

    def size(self, shared: int) -> int:
        """The characters that `describe` reads. A short message may be cut from a long one."""
        originals = [self._at(each)[1] for each in self.sources[shared:] if each is not None]
        return max(sum(map(len, self.messages[shared:])), sum(map(len, originals)))

    def describe(self, base: int | None = None, shared: int = 0) -> Described:
        texts = dict[str, str]()
        request: Json = {} if base is None else {"base": base, "shared": shared}
        request |= {name: each.digest for name, each in self.settings.items()}
        parts = request["parts"] = list[Json]()
        for body, source in zip(self.messages[shared:], self.sources[shared:], strict=True):
            part, last = self._part(body, source, texts), parts[-1] if parts else {}
            follows = "text" not in part and last.get("to") == part["from"] - 1
            if follows and last | {"from": part["from"], "to": part["to"]} == part:
                last["to"] += 1
            else:
                parts.append(part)
        return encode(request)[0], [*map(Text._make, texts.items())]

    def _part(self, body: str, source: int | None, texts: dict[str, str]) -> Json:
        part, original = ({}, "") if source is None else self._at(source)
        if body == original:
            return part
        sent, stored = decode(body), decode(original or "{}")
        if original and encode({name: stored[name] for name in stored if name in sent})[0] == body:
            return part | {"without": [name for name in stored if name not in sent]}
        if (redacted := self.gate.message(sent)) != sent:
            sent, body = redacted, encode(redacted)[0]
        passages = quotes.located(self.quotes, self.session_key)
        if self.quotes and (taken := quotes.take_out(sent, passages)):
            part["quotes"], body = taken, encode(sent)[0]
        if len(body) > _LONG and (fills := self._emptied(sent, source)):
            part["fills"], body = fills, encode(sent)[0]
        return part | {"text": _keep(texts, text_of(body, self.secret))}

    def _at(self, source: int) -> tuple[Json, str]:
        if (position := source - len(self.window)) >= 0:
            return {"turn": self.key, "from": position, "to": position}, self.draft[position].body
        row = self.window[source]
        return {"revision": row.revision, "from": row.seq, "to": row.seq}, row.body

    def _emptied(self, sent: Message, source: int | None) -> list[Any]:
        """Take out the long strings that are stored already. Returns the fills."""
        fills, count = [], len(self.window) + len(self.draft)
        for place, (holder, name) in enumerate(strings(sent)):
            prefix, content = _split(holder[name])
            if len(content) < _LONG:
                continue
            # Media may come from any message, as where several are joined into the first.
            reach = count if " " not in content else int(source is not None)
            for index in range(source or 0, (source or 0) + reach):
                part, body = self._at(index % count)
                if index != source and (len(body) < len(content) or content[-64:] not in body):
                    continue
                contents = [_split(there[at])[1] for there, at in strings(decode(body))]
                if content in contents:
                    fills.append([place, part, contents.index(content)])
                    holder[name] = prefix
                    break
        return fills


_c, _t = schema.calls.c, schema.texts.c
_REQUEST = Query(
    select(_c.request).where(
        _c.conversation_id == bindparam("conversation"), _c.number == bindparam("call")
    )
)
_KEEP_TEXT = Query(Upsert(schema.texts))
_TEXTS = Paged(select(_t.digest, _t.body).where(_t.conversation_id == bindparam("conversation")), 8)
_REQUESTS = Paged(
    select(_c.number, _c.request).where(_c.conversation_id == bindparam("conversation")), 500
)
_TEXT = Query(
    select(_t.body).where(
        _t.conversation_id == bindparam("conversation"), _t.digest == bindparam("digest")
    )
)


class _Seen(NamedTuple):
    seq: int | None
    message: Message
    passages: Sequence[Passage] = ()


def read(connection: Connection, head: Head, call: ModelCall) -> ModelRequest:
    number = call.number
    chain = [_request(connection, head, number)]
    while "base" in chain[-1]:
        if not 0 < chain[-1]["base"] < number:  # or the chain might never end
            raise Damaged(f"The request of call {number}")
        chain.append(_request(connection, head, number := chain[-1]["base"]))
    seen: list[_Seen] = []
    for link in reversed(chain):
        del seen[link.get("shared", 0) :]
        for part in link["parts"]:
            seen += _messages(connection, head, part)

    def value(name: str) -> Any:
        return _text(connection, head, chain[0][name])["value"] if name in chain[0] else None

    return ModelRequest(
        call,
        value("system_prompt"),
        value("tools") or [],
        [each.message for each in seen],
        [each.seq for each in seen],
        [replace(one, index=index) for index, each in enumerate(seen) for one in each.passages],
    )


def with_fills(part: Json) -> list[Json]:
    """A part, and those that it draws on."""
    return [part, *(holder for _, holder, _ in part.get("fills", ()))]


def detach(connection: Connection, head: Head, key: str) -> None:
    """Copy what calls saw of a draft that is about to be discarded. Its calls are the newest."""
    ours = _c.conversation_id == head.id
    others = select(_c.number).where(ours, _c.advancement_key != key).order_by(_c.number.desc())
    before = connection.scalar(others.limit(1)) or 0
    recent = select(*_c["number", "request"]).where(ours, _c.number > before)
    for number, body in connection.execute(recent).all():
        stored, parts = decode(body), []
        for part in stored["parts"]:
            if not any("turn" in each for each in with_fills(part)):
                parts.append(part)
                continue
            quoted = {"quotes": part.pop("quotes")} if "quotes" in part else {}  # which stay out
            for _, message, _ in _messages(connection, head, part):
                parts.append({"text": keep_text(connection, head, encode(message)[0])} | quoted)
        changed = update(schema.calls).values(request=encode(stored | {"parts": parts})[0])
        connection.execute(changed.where(ours, _c.number == number))


def text_of(body: str, secret: bytes = b"") -> Text:
    data = body.encode(errors="surrogatepass")
    return Text(blake2b(data, key=secret, digest_size=12).hexdigest(), body)


def keep_text(connection: Connection, head: Head, body: str) -> str:
    """Store a text for requests to name. Returns its digest."""
    kept = text_of(body, keys_of(connection).secret)
    _KEEP_TEXT.many(connection, [(head.id, *kept)])
    return kept.digest


def rehash(connection: Connection, head: Head) -> None:
    """Name each text by the digest that our key gives it. One made with none confirms a guess."""
    secret, digests = keys_of(connection).secret, dict[str, str]()
    for digest, body in _TEXTS.rows(connection, conversation=head.id):
        if digest != text_of(body, secret).digest:
            old = delete(schema.texts).where(_t.conversation_id == head.id, _t.digest == digest)
            connection.execute(old)
            digests[digest] = keep_text(connection, head, body)
    rename(connection, head, digests)


def rename(connection: Connection, head: Head, digests: Mapping[str, str]) -> None:
    """Have requests name some texts by new digests."""
    ours = update(schema.calls).where(_c.conversation_id == head.id)
    for number, request in _REQUESTS.rows(connection, conversation=head.id) if digests else ():
        mended = _DIGEST.sub(lambda old: digests.get(old[0], old[0]), request)
        if mended != request:
            connection.execute(ours.where(_c.number == number).values(request=mended))


def _keep(texts: dict[str, str], text: Text) -> str:
    texts[text.digest] = text.body
    return text.digest


def _messages(connection: Connection, head: Head, part: Json) -> Iterator[_Seen]:
    first, last = part.get("from"), part.get("to")
    if "turn" in part and (span := turns.span(connection, head, part["turn"])):
        first, last = span.first_seq + part["from"], span.first_seq + part["to"]
    elif "turn" in part:
        first = last = None
    if "text" in part:
        yield _Seen(first, *_filled(connection, head, part))
        return
    if first is None or last is None:
        steps = turns.draft_records(connection, head)[part["from"] : part["to"] + 1]
        bodies = [step.body for step in steps]
    else:
        bodies = entries.bodies(connection, head.id, first, last, part.get("revision", 1))
    without = part.get("without", ())
    for offset, body in enumerate(bodies):
        message = {name: value for name, value in decode(body).items() if name not in without}
        yield _Seen(None if first is None else first + offset, message)


def _filled(connection: Connection, head: Head, part: Json) -> tuple[Message, list[Passage]]:
    message = _text(connection, head, part["text"])
    passages = quotes.put_back(connection, head, message, part.get("quotes", {}))
    gaps = [*strings(message)] if "fills" in part else []
    for place, source, place_there in part.get("fills", ()):
        [(_, original, _)] = _messages(connection, head, source)
        (holder, name), (there, at) = gaps[place], [*strings(original)][place_there]
        holder[name] += _split(there[at])[1]
    return message, passages


def _split(string: str) -> tuple[str, str]:
    """The header of a data URL, if it is one, and the content."""
    at = string.find(_BASE64, 0, 200) if string.startswith("data:") else -1
    return ("", string) if at < 0 else (string[: at + len(_BASE64)], string[at + len(_BASE64) :])


def _request(connection: Connection, head: Head, number: int) -> Json:
    return decode(_REQUEST.rows(connection, conversation=head.id, call=number)[0][0])


def _text(connection: Connection, head: Head, digest: str) -> Json:
    return decode(_TEXT.rows(connection, conversation=head.id, digest=digest)[0][0])
