"""Who may ask, and what a browser may do with the answer."""

from hashlib import blake2b
from secrets import compare_digest

from starlette.middleware.base import BaseHTTPMiddleware, RequestResponseEndpoint
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.types import ASGIApp

from transcript_admin.web.rendering import problem

HOSTS = ["127.0.0.1", "localhost"]  # on any port, for a tunnel; other names may have been rebound
HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "img-src 'self'; connect-src 'self'; form-action 'self'; base-uri 'none'; "
    "frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "X-DNS-Prefetch-Control": "off",
    "Referrer-Policy": "no-referrer",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cache-Control": "no-store",  # or erased text would live on in the browser's cache
}


class Guard(BaseHTTPMiddleware):
    """The token comes once in a link and then in a cookie, so that no later link holds it."""

    def __init__(self, app: ASGIApp, token: str) -> None:
        super().__init__(app)
        self._token = token

    async def dispatch(self, request: Request, call_next: RequestResponseEndpoint) -> Response:
        # Cookies ignore ports, so each inspector names its own.
        cookie = "inspector-" + blake2b(request.url.netloc.encode(), digest_size=4).hexdigest()
        bearer = request.headers.get("authorization", "").removeprefix("Bearer ")
        response: Response
        if self._is_token(request.query_params.get("token", "")):
            response = RedirectResponse(request.url.remove_query_params("token"), 303)
            response.set_cookie(cookie, self._token, httponly=True, samesite="lax")
        elif (
            self._is_token(request.cookies.get(cookie, ""))
            or self._is_token(bearer)
            or request.scope["path"].startswith("/static/")
        ):
            response = await call_next(request)
        else:
            response = problem(403, "Open the link that `transcript serve` printed, token and all.")
        response.headers.update(HEADERS)
        return response

    def _is_token(self, given: str) -> bool:
        return compare_digest(given.encode(), self._token.encode())
