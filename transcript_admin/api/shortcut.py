"""A short way to the busiest route, since FastAPI's own takes longer than the commit does."""

from contextlib import suppress

import msgspec
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from transcript_admin.api import shapes, verbs


class Shortcut:
    """Only for a valid commit that came in one piece. FastAPI words every complaint."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_commit = (scope.get("method"), scope.get("path")) == ("POST", "/api/commit")
        if not is_commit or not _is_usual(headers := Headers(scope=scope)):
            return await self._app(scope, receive, send)
        unread, key = [await receive()], headers.get("idempotency-key")
        if asked := _commit(unread[0]):
            return await (await verbs.commit(scope["caller"], asked, key))(scope, receive, send)

        async def again() -> Message:
            return unread.pop() if unread else await receive()

        return await self._app(scope, again, send)


def _is_usual(headers: Headers) -> bool:
    is_json = headers.get("content-type") == "application/json"
    return is_json and "content-length" in headers and headers.get("idempotency-key") != ""


def _commit(message: Message) -> shapes.Commit | None:
    with suppress(msgspec.DecodeError, ValueError, RecursionError):
        if not message.get("more_body"):
            return shapes.Commit.model_validate(msgspec.json.decode(message.get("body", b"")))
    return None
