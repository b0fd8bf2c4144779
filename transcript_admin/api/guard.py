"""What every request passes first: its token, what that may do, and the size of its body."""

from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, Header, Request
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from engines import Host
from transcript import LimitExceeded, NotFound, ReadOnly, Store, Token, limits, validation
from transcript_admin.api.errors import Unauthorized
from transcript_admin.api.wire import Streams, refusal

BODY_BYTES = 64 * limits.MIB
TOO_LARGE = f"The body is over {BODY_BYTES // limits.MIB} MiB, which is the limit. Send less."
_READING = ("/api/assemble",)  # of the routes that take a body; every GET only reads


@dataclass(slots=True)
class Caller:
    """Routes reach a conversation only through `own`, and several only through `under`."""

    host: Host
    store: Store
    streams: Streams
    token: Token
    secret: str

    def sees(self, session_key: str) -> bool:
        return session_key.startswith(self.token.prefix)

    def own(self, session_key: str) -> str:
        if not self.sees(validation.session_key(session_key)):
            raise NotFound(
                f"There is no conversation {session_key!r}. "
                f"Use a key that begins with {self.token.prefix!r}."
            )
        return session_key

    def under(self, prefix: str) -> str:
        return self.token.prefix if self.token.prefix.startswith(prefix) else self.own(prefix)

    async def check_again(self) -> None:
        await _token(self.store, self.secret)


async def _caller(request: Request) -> Caller:
    caller: Caller = request.scope["caller"]
    return caller


Calling = Annotated[Caller, Depends(_caller)]
_ONCE = "A retry under the same key has no further effect."
Key = Annotated[str | None, Header(alias="Idempotency-Key", min_length=1, description=_ONCE)]


class Guard:
    def __init__(self, app: ASGIApp, host: Host, streams: Streams) -> None:
        self._app, self._host, self._streams = app, host, streams

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        try:
            if scope["path"] != "/health":
                scope["caller"] = await self._admit(scope)
            await self._app(scope, _limited(receive), send)
        except Exception as error:
            await refusal(error, scope)(scope, receive, send)

    async def _admit(self, scope: Scope) -> Caller:
        headers, store = Headers(scope=scope), self._host.store
        scheme, _, secret = headers.get("authorization", "").partition(" ")
        secret = secret.strip() if scheme.lower() == "bearer" else ""
        token = await _token(store, secret)
        if token.read_only and scope["method"] != "GET" and scope["path"] not in _READING:
            raise ReadOnly("This token may only read. Use one that was made without --read-only.")
        if int(headers.get("content-length", 0)) > BODY_BYTES:
            raise LimitExceeded(TOO_LARGE)
        return Caller(self._host, store, self._streams, token, secret)


async def _token(store: Store, secret: str) -> Token:
    if not secret or (token := await store.tokens.check(secret)) is None:
        raise Unauthorized(
            "The token is missing, unknown or revoked. Send `Authorization: Bearer TOKEN`, "
            "with one from `transcript token create`."
        )
    return token


def _limited(receive: Receive) -> Receive:
    """For a body that comes in chunks, and states no length."""
    size = 0

    async def counting() -> Message:
        nonlocal size
        message = await receive()
        if (size := size + len(message.get("body", b""))) > BODY_BYTES:
            raise HTTPException(413)  # FastAPI turns any other error into a 400
        return message

    return counting
