"""The child of a gateway. It takes an engine's id, and the store in TRANSCRIPT_DB."""

import asyncio
import os
import signal
import sys

from engines.adapters.openclaw.bridge import Bridge, gateway_summariser
from engines.adapters.openclaw.wire import Wire
from engines.runtime.host import Host
from transcript import Store, TranscriptError


async def serve(location: str, engine: str) -> None:
    # The frames get descriptors of their own, so that nothing an engine prints can land among them.
    incoming, outgoing = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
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


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the gateway's, which closes the pipe
    try:
        asyncio.run(serve(os.environ["TRANSCRIPT_DB"], sys.argv[1]))
    except TranscriptError as error:
        sys.exit(str(error))
