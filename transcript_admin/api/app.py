"""The routes put together, behind the guard."""

from importlib.metadata import version

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from engines import Host
from transcript import InvalidInput, Json, LimitExceeded, NotFound
from transcript_admin.api import shapes, verbs
from transcript_admin.api.errors import Unsupported
from transcript_admin.api.guard import TOO_LARGE, Guard
from transcript_admin.api.openai import conversations, responses
from transcript_admin.api.openai.upstream import Upstream
from transcript_admin.api.shortcut import Shortcut
from transcript_admin.api.wire import Streams, answer, refusal


class _Service(FastAPI):
    def openapi(self) -> Json:
        """The guard asks for the token, so no route declares it."""
        document = super().openapi()
        schemes = {"token": {"type": "http", "scheme": "bearer"}}
        document["components"]["securitySchemes"] = schemes
        return document | {"security": [{"token": []}]}


def application(host: Host, upstream: Upstream | None = None) -> FastAPI:
    """The service as an ASGI application. The caller opens and closes the host and the upstream."""
    app = _Service(
        title="transcript-store",
        version=version("transcript-store"),
        docs_url=None,  # those pages load their scripts from elsewhere
        redoc_url=None,
        redirect_slashes=False,
        generate_unique_id_function=lambda route: route.name,
        responses={"default": {"model": shapes.Refusal, "description": "An error."}},
        exception_handlers={RequestValidationError: _malformed, HTTPException: _unserved},
    )
    app.state.streams, app.state.upstream = Streams(), upstream
    app.add_middleware(Shortcut)  # the last added is the first to run
    app.add_middleware(Guard, host=host, streams=app.state.streams)
    for routes in (verbs, responses, conversations):
        app.include_router(routes.router)

    @app.get("/health", response_model=shapes.Health, openapi_extra={"security": []})
    async def health() -> Response:
        """Whether this replica can reach the database. It needs no token."""
        await host.store.tokens.check("")  # however many ask at once, it is one query
        return answer({"status": "ok"})

    return app


async def _malformed(request: Request, error: RequestValidationError) -> Response:
    """It names the field, and never repeats a value."""
    first = error.errors()[0]
    if first["type"] == "json_invalid" or isinstance(error.body, bytes):
        fault = "The body is not JSON. Send an object, with `Content-Type: application/json`."
    else:
        where = ".".join(map(str, first["loc"][1:] or first["loc"]))
        fault = f"{where[:200]}: {first['msg']}. /openapi.json describes the request."
    return refusal(InvalidInput(fault), request.scope)


async def _unserved(request: Request, error: HTTPException) -> Response:
    route = f"{request.method} {request.scope['path'][:200]}"
    cause: Exception = NotFound(f"There is no route {route}. /openapi.json lists them.")
    if error.status_code == 413:
        cause = LimitExceeded(TOO_LARGE)
    elif error.status_code == 400:
        cause = InvalidInput("The body cannot be read. Send JSON in UTF-8, nested less deeply.")
    elif request.scope["path"].startswith("/v1/"):
        cause = Unsupported(route, "Only Conversations and POST /v1/responses are.")
    return refusal(cause, request.scope)
