"""A PostgreSQL server on this machine: what it has spent, and harder ways to it."""

import os
import socket
import threading
import time
import uuid
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from ctypes import c_int64
from pathlib import Path
from statistics import median
from urllib.parse import urlsplit

from benchmarks.bench import Bench, postgres
from benchmarks.measure import PROCESSES, timed


def is_local(url: str) -> bool:
    return urlsplit(url).hostname in ("127.0.0.1", "localhost")


async def cpu_seconds(url: str) -> float | None:
    """Of all its processes, ended ones too, where Linux shows them."""
    [[pid]] = await postgres.execute(
        url, "SELECT max(pid) FROM pg_stat_activity WHERE backend_type = 'checkpointer'"
    )
    stats = {}
    for path in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            name, _, fields = path.read_text().rpartition(")")
            if name.endswith("(postgres"):
                stats[int(path.parent.name)] = fields.split()
    if pid not in stats or not is_local(url):
        return None
    master = stats[pid][1]
    ours = [fields for each, fields in stats.items() if master in (str(each), fields[1])]
    return sum(int(ticks) for fields in ours for ticks in fields[11:15]) / os.sysconf("SC_CLK_TCK")


async def wal_bytes(url: str) -> int:
    [[written]] = await postgres.execute(url, "SELECT pg_current_wal_insert_lsn() - '0/0'")
    return int(written)


async def round_trip(url: str) -> float:
    """Milliseconds, for a statement that does nothing."""
    import asyncpg

    connection = await asyncpg.connect(url)
    try:
        return median([(await timed(connection.execute("SELECT")))[0] for _ in range(200)])
    finally:
        await connection.close()


@asynccontextmanager
async def rationed(bench: Bench, connections: int) -> AsyncIterator[str]:
    """An empty database, as a role of its own that may hold only so many connections."""
    role, password = f"bench_{uuid.uuid4().hex}", uuid.uuid4().hex
    options = f"LOGIN PASSWORD '{password}' CONNECTION LIMIT {connections}"
    await postgres.execute(bench.server, f"CREATE ROLE {role} {options}")
    try:
        async with bench.location() as location:
            url = urlsplit(location)
            await postgres.execute(location, f"ALTER DATABASE {url.path[1:]} OWNER TO {role}")
            yield url._replace(netloc=f"{role}:{password}@{url.netloc.rpartition('@')[2]}").geturl()
    finally:
        await postgres.execute(bench.server, f"DROP ROLE {role}")


class Detour:
    def __init__(self, port: int, count: c_int64) -> None:
        self._port, self._count = port, count

    @property
    def round_trips(self) -> int:
        return self._count.value

    def to(self, url: str) -> str:
        return str(postgres.at_port(url, self._port))


@contextmanager
def detour(url: str, seconds: float) -> Iterator[Detour]:
    """A proxy on loopback, in a process of its own, that lengthens and counts round trips."""
    server, count = urlsplit(url), PROCESSES.RawValue(c_int64)
    address = server.hostname, server.port or 5432
    with socket.create_server(("127.0.0.1", 0), backlog=128) as listener:
        process = PROCESSES.Process(
            target=_serve, args=(listener, address, seconds, count), daemon=True
        )
        process.start()
        try:
            yield Detour(listener.getsockname()[1], count)
        finally:
            process.kill()
            process.join()


def _serve(listener: socket.socket, to: tuple[str, int], seconds: float, count: c_int64) -> None:
    """With threads, since an event loop rounds each wait up to a whole millisecond."""

    def carry(source: socket.socket, sink: socket.socket, answered: list[bool], up: bool) -> None:
        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with suppress(OSError):
            while data := source.recv(1 << 18):
                asks_anew, answered[0] = up and answered[0], not up
                if asks_anew:
                    count.value += 1
                    time.sleep(seconds)
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)

    while True:
        client, server, answered = listener.accept()[0], socket.create_connection(to), [True]
        for ends in ((client, server, answered, True), (server, client, answered, False)):
            threading.Thread(target=carry, args=ends).start()
