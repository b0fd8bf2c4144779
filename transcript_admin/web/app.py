"""The routes, and the answer to each kind of error."""

from collections.abc import Awaitable, Callable

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from transcript import InvalidInput, NotFound, StaleCursor, Store, TranscriptError, Unavailable
from transcript_admin.web.guard import HOSTS, Guard
from transcript_admin.web.pages import calls, chat, contents, health, home, summaries, usage
from transcript_admin.web.query import Query
from transcript_admin.web.rendering import problem

Page = Callable[[Store, Query], Awaitable[Response]]

# A session key goes in the query: browsers rewrite a path that has dots or slashes.
PAGES: dict[str, Page] = {
    "/": home.home,
    "/chat": chat.chat,
    "/live": chat.live,
    "/about": chat.about,
    "/entry": chat.entry,
    "/calls": calls.calls,
    "/call": calls.call,
    "/summaries": summaries.summaries,
    "/usage": usage.usage,
    "/health": health.health,
    "/text": contents.text,
    "/json": contents.json,
    "/image": contents.image,
}
_STATUSES = {StaleCursor: 410, NotFound: 404, InvalidInput: 400, Unavailable: 503}


def inspector(store: Store, token: str) -> Starlette:
    """An ASGI application, to be run on the store's own event loop."""
    if not token:
        raise InvalidInput("The token is empty. Pass one from secrets.token_urlsafe().")

    def route(path: str, page: Page) -> Route:
        async def endpoint(request: Request) -> Response:
            return await page(store, Query(request.query_params))

        return Route(path, endpoint)

    static = Mount("/static", StaticFiles(packages=[(__package__, "static")]))
    return Starlette(
        routes=[*(route(*each) for each in PAGES.items()), static],
        middleware=[Middleware(TrustedHostMiddleware, HOSTS), Middleware(Guard, token)],
        exception_handlers={TranscriptError: _refused, HTTPException: _refused},
    )


def _refused(_: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return problem(error.status_code, "The inspector has no such page, and changes nothing.")
    status = next((code for kind, code in _STATUSES.items() if isinstance(error, kind)), 500)
    return problem(status, str(error))
