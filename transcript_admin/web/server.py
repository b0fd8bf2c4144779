"""Running the inspector, on loopback only."""

import secrets
import socket
from collections.abc import Callable

import uvicorn

from transcript import Store
from transcript_admin.web.app import inspector


async def serve(store: Store, port: int, announce: Callable[[str], None]) -> None:
    """Serve until a signal ends it. `announce` gets the link, once connections are accepted."""
    token = secrets.token_urlsafe(24)
    # No access log: its first line would hold the token.
    config = uvicorn.Config(
        inspector(store, token), access_log=False, log_level="warning", lifespan="off", ws="none"
    )
    with socket.create_server(("127.0.0.1", port)) as listener:
        announce(f"http://127.0.0.1:{listener.getsockname()[1]}/?token={token}")
        await uvicorn.Server(config).serve([listener])
