"""Who may ask, and what a browser may do with the answer."""

from base64 import b64encode
from secrets import compare_digest

from starlette.middleware.base import BaseHTTPMiddleware, RequestResponseEndpoint
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.types import ASGIApp

from transcript_admin.web.rendering import problem, render

USER = "inspector"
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
_SIGN_IN = "Open the link that `transcript serve` printed, token and all."


class Guard(BaseHTTPMiddleware):
    """The token comes once in a link and then as a password, so that no later link holds it.

    A browser keeps a password for one port. A cookie would go to every server on this host.
    The link's page hands the password over in a request of its own, so no address ever holds it.
    """

    def __init__(self, app: ASGIApp, token: str) -> None:
        super().__init__(app)
        self._token = token
        self._proofs = f"Bearer {token}", f"Basic {b64encode(f'{USER}:{token}'.encode()).decode()}"

    async def dispatch(self, request: Request, call_next: RequestResponseEndpoint) -> Response:
        asked = request.query_params
        response: Response
        if _same(asked.get("token", ""), self._token):
            if "text/html" in request.headers.get("accept", ""):
                onward = request.url.remove_query_params("token")
                response = render("sign_in", user=USER, onward=onward.include_query_params(enter=1))
            else:  # no browser
                response = await call_next(request)
        elif self._may_read(request):
            onward = request.url.remove_query_params(["token", "enter"])
            entering = "enter" in asked
            response = RedirectResponse(onward, 303) if entering else await call_next(request)
        elif "enter" in asked:  # a browser offers a password only when challenged
            response = problem(401, _SIGN_IN)
            response.headers["WWW-Authenticate"] = 'Basic realm="inspector"'
        else:
            response = problem(403, _SIGN_IN)
        response.headers.update(HEADERS)
        return response

    def _may_read(self, request: Request) -> bool:
        header = request.headers.get
        # Another site may link here, but not probe with requests that carry the password.
        foreign = header("sec-fetch-site", "none") not in ("none", "same-origin")
        if foreign and header("sec-fetch-dest") != "document":
            return False
        proven = any(_same(header("authorization", ""), proof) for proof in self._proofs)
        return proven or request.scope["path"].startswith("/static/")


def _same(given: str, secret: str) -> bool:
    return compare_digest(given.encode(), secret.encode())
