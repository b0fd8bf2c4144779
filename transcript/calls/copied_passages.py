"""Format 1 copied passages of other conversations into call records. They become references.

A migration runs this, so its SQL names only the columns of that format.
"""

import re
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache, partial

from sqlalchemy import Connection, text

from transcript.calls import quotes
from transcript.calls.quotes import CLOSING, OPENING, Source
from transcript.calls.requests import text_of
from transcript.ids import entry_id
from transcript.messages import decode, encode, said
from transcript.messages.eraser import MARKER
from transcript.messages.parts import strings
from transcript.models import Json, to_datetime

_HEADING = re.compile(r"^(\[(\d{4}-\d\d-\d\d)(?: in (.+))?\])(?=\n)", re.MULTILINE)
_SPEAKER = re.compile(r"(…?\n(?:…\n)?(?:user|assistant|tool|other): …?|…?\n\Z)")
_COPIES = "SELECT conversation_id, digest FROM transcript_texts WHERE body LIKE '%<recalled>%'"
_OF_KEY = " AND conversation_id=(SELECT id FROM transcript_conversations WHERE session_key=:key)"
_ONE_TEXT = "FROM transcript_texts WHERE conversation_id = :id AND digest = :digest"
_KEEP = (
    "INSERT INTO transcript_texts (conversation_id, digest, body) VALUES (:id, :digest, :body)"
    " ON CONFLICT DO NOTHING"
)
_REQUESTS = "SELECT number, request FROM transcript_calls WHERE conversation_id = :id"
_MEND = (
    "UPDATE transcript_calls SET request = :request"
    " WHERE conversation_id = :id AND number = :number"
)
_REVISIONS = """
SELECT e.seq, e.nonce, e.created_at, e.revision, e.body, r.revision, r.body
FROM transcript_conversations c JOIN transcript_entries e ON e.conversation_id = c.id
LEFT JOIN transcript_revisions r ON r.conversation_id = c.id AND r.seq = e.seq
WHERE c.session_key = :key AND e.kind = 'message'
"""

Days = dict[str, dict[str, tuple[str, int]]]  # by day and by what it says, an entry and a revision


def refer(connection: Connection, session_key: str | None = None) -> None:
    """A passage whose source is gone, or no longer says it, is erased."""
    days_of = lru_cache(maxsize=64)(partial(_days, connection))
    copies = text(_COPIES) if session_key is None else text(_COPIES + _OF_KEY)
    changed: dict[int, dict[str, Json]] = defaultdict(dict)
    for owner, digest in connection.execute(copies, {"key": session_key}).all():
        place = {"id": owner, "digest": digest}
        body = connection.execute(text(f"SELECT body {_ONE_TEXT}"), place).scalar_one()
        with suppress(ValueError, AttributeError):  # `verify` reports damage
            new, taken = _referring(body, days_of)
            if new != body:
                connection.execute(text(f"DELETE {_ONE_TEXT}"), place)
                connection.execute(text(_KEEP), {"id": owner, **text_of(new)._asdict()})
                changed[owner][digest] = {"text": text_of(new).digest, "quotes": taken}
    for owner, parts in changed.items():
        for number, body in connection.execute(text(_REQUESTS), {"id": owner}).all():
            with suppress(ValueError, LookupError, TypeError, AttributeError):
                request = decode(body)
                mended = [part | parts.get(part.get("text"), {}) for part in request["parts"]]
                if mended != request["parts"]:
                    body = encode(request | {"parts": mended})[0]
                    connection.execute(
                        text(_MEND), {"id": owner, "number": number, "request": body}
                    )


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
    for seq, nonce, at, *revisions in connection.execute(text(_REVISIONS), {"key": key}):
        those = days[f"{to_datetime(at):%Y-%m-%d}"]
        for revision, body in (revisions[:2], revisions[2:]):
            with suppress(ValueError, TypeError):  # there is no older revision, or it is damaged
                those[said(decode(body))] = entry_id(seq, nonce), revision
    return days
