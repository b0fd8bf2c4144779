"""Running the service until a signal, and then draining it."""

import asyncio
import gc
import signal
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import uvicorn
from fastapi import FastAPI

DRAIN = 25  # seconds; Kubernetes kills a pod after 30
_IDLE = 75  # seconds; longer than the 60 for which load balancers keep a connection
_YOUNG_OBJECTS = 50_000


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """uvicorn's own raises the signal again, which would leave the host and the store open."""
        yield


async def serve(app: FastAPI, address: str, port: int, announce: Callable[[str], None]) -> None:
    """`announce` gets the URL, once connections are accepted."""
    server = _Server(
        uvicorn.Config(
            app,
            access_log=False,
            log_level="warning",
            lifespan="off",
            ws="none",
            timeout_keep_alive=_IDLE,
            timeout_graceful_shutdown=DRAIN,
        )
    )

    def drain() -> None:
        server.should_exit = True
        app.state.streams.closing.set()

    # Each request under way holds hundreds of objects, which a collection would walk in vain.
    gc.freeze()
    gc.set_threshold(_YOUNG_OBJECTS)
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, drain)
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    with socket.create_server((address, port), family=family) as listener:
        # asyncio leaves Nagle's algorithm on for a socket made so, which delays each event 40 ms.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        name = f"[{address}]" if ":" in address else address
        announce(f"http://{name}:{listener.getsockname()[1]}")
        await server.serve([listener])
    if cancelled := server.server_state.tasks:  # they still have their turns to give up
        await asyncio.wait(cancelled)
