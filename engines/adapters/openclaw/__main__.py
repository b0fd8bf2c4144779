"""The child of a gateway. It takes an engine's id, and the store in TRANSCRIPT_DB.

With `--describe` after the id, it checks that the engine would serve, prints its tools and ends.
"""

import asyncio
import json
import os
import signal
import sys
from typing import BinaryIO

from engines.adapters.openclaw.bridge import Bridge, gateway_summariser
from engines.adapters.openclaw.wire import Wire
from engines.host.host import Host
from transcript import Store, TranscriptError


async def serve(location: str, engine: str) -> None:
    incoming, outgoing = _take_pipes()
    loop, reader = asyncio.get_running_loop(), asyncio.StreamReader()
    await loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(reader), incoming)
    pipe, _ = await loop.connect_write_pipe(asyncio.Protocol, outgoing)
    wire = Wire(reader, pipe.write)
    async with Store.open(location) as store:
        # Work of its own accord would belong to no call, and so would have no model.
        host = Host(store, engine, summariser=gateway_summariser(wire.ask), background=False)
        try:
            await wire.serve(Bridge(host, wire.ask).handle)
        finally:
            await host.close(wait=False)


async def describe(location: str, engine: str) -> None:
    incoming, outgoing = _take_pipes()
    async with (
        Store.open(location) as store,
        Host(store, engine, strict=True, background=False) as host,
    ):
        status, tools = await host.status(), await host.tools()
    if status.active != status.selected:
        sys.exit(status.reason)
    with incoming, outgoing:
        described = {"tools": [tool.model_dump(mode="json") for tool in tools]}
        outgoing.write(json.dumps(described).encode() + b"\n")


def _take_pipes() -> tuple[BinaryIO, BinaryIO]:
    """Descriptors for the frames alone, so that nothing an engine prints can land among them."""
    incoming, outgoing = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    return incoming, outgoing


if __name__ == "__main__":
    describing = sys.argv[2:] == ["--describe"]
    if not describing:  # Ctrl-C is the gateway's, which closes the pipe
        signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        asyncio.run((describe if describing else serve)(os.environ["TRANSCRIPT_DB"], sys.argv[1]))
    except TranscriptError as error:
        sys.exit(str(error))
