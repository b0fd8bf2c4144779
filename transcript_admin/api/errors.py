"""One shape for every failure: OpenAI's, with the error's own name and whether to retry."""

import logging
from typing import NamedTuple

from starlette.datastructures import Headers
from starlette.types import Scope

from engines import ContextOverflow, TurnStalled
from transcript import (
    Conflict,
    DraftBusy,
    InvalidInput,
    Json,
    LeaseLost,
    LimitExceeded,
    NotFound,
    ReadOnly,
    RewriteRefused,
    TranscriptError,
    TurnAborted,
    Unavailable,
)

log = logging.getLogger("transcript.api")


class Unauthorized(TranscriptError):
    """The request has no token, or one that is unknown or revoked."""


class Unsupported(InvalidInput):
    """A feature of OpenAI's API that is not served. `param` names it."""

    def __init__(self, param: str, remedy: str) -> None:
        super().__init__(param, remedy)
        self.param = param

    def __str__(self) -> str:
        return "`{}` is not supported here. {}".format(*self.args)


class TooManyStreams(TranscriptError):
    """A token or the replica has as many streams open as it may."""

    retryable = True


class UpstreamError(TranscriptError):
    """The model's server failed or refused. The host reads `status_code` and `code` to recover."""

    def __init__(
        self, message: str, status_code: int = 502, code: object = None, wait: str | None = None
    ) -> None:
        super().__init__(message)
        self.status_code, self.code, self.wait = status_code, code, wait


class Failure(NamedTuple):
    status: int
    error: Json
    headers: dict[str, str]


_STATUSES: dict[type[Exception], int] = {
    Unauthorized: 401,
    ReadOnly: 403,
    NotFound: 404,
    LimitExceeded: 413,
    InvalidInput: 400,
    ContextOverflow: 400,
    Conflict: 409,
    TurnAborted: 409,
    RewriteRefused: 422,
    TooManyStreams: 429,
    TurnStalled: 502,
    Unavailable: 503,
}


def failure_of(error: Exception, scope: Scope) -> Failure:
    status = next((each for kind, each in _STATUSES.items() if isinstance(error, kind)), 500)
    name = type(error).__name__ if isinstance(error, TranscriptError) else "InternalError"
    message, retryable = str(error), isinstance(error, TranscriptError) and error.retryable
    code: object = None
    headers = {"www-authenticate": "Bearer"} if status == 401 else {}
    if isinstance(error, UpstreamError):
        status, code = error.status_code, error.code
        retryable = status in (408, 409, 429) or status >= 500
        headers = {"retry-after": error.wait} if error.wait else {}
    elif isinstance(error, ContextOverflow):
        code = "context_length_exceeded"
    elif isinstance(error, DraftBusy) and scope["path"].startswith("/v1/"):
        status, code = 400, "conversation_locked"
    elif type(error) is LeaseLost and "idempotency-key" in Headers(scope=scope):
        # Most often to its own retry. This holder must stop, but its client may ask again.
        message, retryable = "This try has lost its turn. Retry, under the same key.", True
    elif status in (500, 503):  # its text may name the database, or another tenant
        log.error("%s failed: %r", name, error, exc_info=error if status == 500 else None)
        next_step = "Retry, under the same key." if retryable else "Its log has the cause."
        message = f"The service could not do this. {next_step}"
    body = {"message": message, "type": name, "param": getattr(error, "param", None)}
    body |= {"code": None if code is None else str(code), "retryable": retryable}
    # OpenAI's SDKs obey this header. Without it they would retry every 409.
    return Failure(status, body, headers | {"x-should-retry": str(retryable).lower()})
