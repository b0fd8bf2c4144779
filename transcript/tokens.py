"""Bearer tokens, of which only hashes are stored."""

import asyncio
import secrets
from hashlib import sha256

from sqlalchemy import Connection, bindparam, delete, insert, select

from transcript import validation
from transcript.db.backend import Backend
from transcript.db.expressions import Among, array_of
from transcript.db.query import Query, Row
from transcript.db.schema import tokens
from transcript.errors import NotFound
from transcript.ids import now
from transcript.messages.quoting import brief
from transcript.models import Token, to_datetime

_t = tokens.c
_ALL = select(*_t["id", "name", "prefix", "read_only", "created_at", "digest"])
_FIND = Query(_ALL.where(Among(_t.digest, bindparam("digests"))))


class Tokens:
    """`store.tokens`: who may use the HTTP service, and under which prefix."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._asked: set[str] = set()
        self._next: asyncio.Task[dict[str, Token]] | None = None
        self._reading = asyncio.Lock()

    async def create(self, *, prefix: str, read_only: bool = False, name: str = "") -> str:
        """A new token, which cannot be shown again. The empty prefix reaches the whole store."""
        id = secrets.token_hex(6)
        secret = f"tsk_{id}_{secrets.token_urlsafe(32)}"
        row = insert(tokens).values(
            id=id,
            name=validation.key(name, "name", may_be_empty=True),
            prefix=validation.closed_prefix(prefix),
            read_only=bool(read_only),
            created_at=now(),
            digest=_digest(secret),
        )
        await self._backend.write(lambda connection: connection.execute(row).close())
        return secret

    async def check(self, secret: str) -> Token | None:
        """What a token may do, or None if it is unknown or revoked.

        Checks that wait together share one query. It begins after each was asked, so no answer
        is older than its question.
        """
        self._asked.add(digest := _digest(secret))
        self._next = self._next or self._backend.spawn(self._read())
        return (await asyncio.shield(self._next)).get(digest)

    async def _read(self) -> dict[str, Token]:
        async with self._reading:
            asked, self._asked, self._next = self._asked, set(), None
            return await self._backend.read(_find, [*asked], snapshot=False)

    async def revoke(self, id: str) -> None:
        """Refuse the token with this id from now on, in every process."""
        row = delete(tokens).where(_t.id == validation.key(id, "token's id"))
        if not await self._backend.write(lambda connection: connection.execute(row).rowcount):
            raise NotFound(f"No token has the id {brief(id[:12])}. Give one that is listed.")

    async def list(self) -> list[Token]:
        """Every token, oldest first."""
        ordered = _ALL.order_by(_t.created_at, _t.id)
        rows = await self._backend.read(lambda connection: connection.execute(ordered).all())
        return [*map(_token, rows)]


def _digest(secret: str) -> str:
    """A token has 256 random bits, so it needs neither a salt nor a slow hash."""
    return sha256(secret.encode(errors="replace")).hexdigest()


def _find(connection: Connection, digests: list[str]) -> dict[str, Token]:
    rows = _FIND.rows(connection, digests=array_of(connection, digests))
    return {row[-1]: _token(row) for row in rows}


def _token(row: Row) -> Token:
    id, name, prefix, read_only, created_at, _ = row
    return Token(id, name, prefix, bool(read_only), to_datetime(created_at))
