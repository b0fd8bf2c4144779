"""Finding the credentials that a store holds already, wherever an erasure would reach them."""

import asyncio
import json
from contextlib import suppress

from sqlalchemy import Connection, select

from transcript import limits
from transcript.db import schema
from transcript.db.backend import Backend
from transcript.errors import NotFound
from transcript.log import scopes
from transcript.log.scopes import EVERYWHERE, Scope, pages
from transcript.maintenance.erasable_columns import COLUMNS, START, Cell, walk
from transcript.messages.codec import decode
from transcript.messages.redactor import Redactor
from transcript.messages.walk import files_of
from transcript.models import Secret
from transcript.redaction import scanner

_BATCH = 2 * limits.MIB
_DISTINCT = 16  # characters; a shorter password may be an everyday word
_SHOWN = 4  # characters of a secret that is five times as long

Stored = list[tuple[str, str]]  # what kind of record, and its text


async def scan(backend: Backend, scope: Scope) -> list[Secret]:
    if scope.session_key is not None and not await backend.read(scopes.page, scope):
        raise NotFound(f"There is no conversation {scope.session_key!r}. Check the session key.")
    await asyncio.to_thread(scanner.load)
    secrets: dict[str, Secret] = {}
    async for page in pages(backend, scope):
        for member in page:
            after: Cell | None = START
            while after is not None:
                stored, after = await backend.read(_some, member.id, after)
                await asyncio.to_thread(_count, secrets, member.session_key, stored)
    if scope == EVERYWHERE:
        await asyncio.to_thread(_count, secrets, None, await backend.read(_notices))
    for each in secrets.values():
        each.conversations = [*map(scanner.redact_secrets, each.conversations)]
    return [*secrets.values()]


def _some(connection: Connection, conversation: int, after: Cell) -> tuple[Stored, Cell | None]:
    stored, read = Stored(), 0
    for cell, _, _, size, value in walk(connection, conversation, after):
        column = COLUMNS[cell.column]
        if size and (value := value or column.get(connection, conversation, cell.key)):
            stored.append((column.what, value))
        if (read := read + 500 + (size or 0)) >= _BATCH:
            return stored, cell
    return stored, None


def _notices(connection: Connection) -> Stored:
    return [("notices", body) for body in connection.scalars(select(schema.notices.c.body))]


def _count(secrets: dict[str, Secret], session_key: str | None, stored: Stored) -> None:
    for what, body in stored:
        for text, kind in _kinds_in(body).items():
            masked = text[: _SHOWN * (len(text) >= 5 * _SHOWN)] + "…"
            secret = secrets.setdefault(text, Secret(kind, masked, [], {}, text))
            secret.records[what] = secret.records.get(what, 0) + 1
            if session_key is not None and session_key not in secret.conversations[-1:]:
                secret.conversations.append(session_key)


def _kinds_in(body: str) -> dict[str, str]:
    """By each secret's text. It looks in signed blocks and ids too, which redaction spares."""
    found: dict[str, str] = {}

    def note(text: str) -> str:
        for start, end, kind in scanner.matches(text):
            in_url = end - start < _DISTINCT and text[start - 1 : start] + text[end:][:1] == ":@"
            found[text[start - in_url : end + in_url]] = kind
        return text

    try:
        value = decode(body)
    except ValueError:  # an error's text, or damaged
        Redactor(note).text(body)
    else:
        Redactor(note).value(value, spared=files_of(value))
    found = {text: kind for text, kind in found.items() if _unescaped(text) not in found}
    return {each: kind for text, kind in found.items() for each in _as_stored(text, body)}


def _as_stored(text: str, body: str) -> list[str]:
    """What an erasure can match: a secret that lies across a list of lines, a line at a time."""
    bare = json.dumps(text, ensure_ascii=False)[1:-1].replace("\\", "")  # however deep in JSON
    if "\n" not in text or text in body or bare in body.replace("\\", ""):
        return [text]
    return [line for line in map(str.strip, text.split("\n")) if len(line) >= _DISTINCT]


def _unescaped(text: str) -> str | None:
    """JSON inside a string shows a secret twice: as it is written, and as it reads."""
    with suppress(ValueError):
        return str(json.loads(f'"{text}"')) if "\\" in text else None
    return None
