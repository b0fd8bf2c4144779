"""A throwaway PostgreSQL server, from the installed binaries."""

import asyncio
import os
import pwd
import shutil
import socket
import subprocess
import tempfile
import uuid
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

URL_VARIABLE = "TRANSCRIPT_TEST_POSTGRES"


def find_binaries():
    """The folder that holds `initdb`, or None. Debian keeps it off the PATH."""
    debian = Path("/usr/lib/postgresql").glob("*/bin/initdb")
    newest = max(debian, key=lambda path: float(path.parts[-3]), default=None)
    found = newest or shutil.which("initdb")
    return found and Path(found).resolve().parent


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Server:
    """With `durable=False` it never syncs, which only a crash of the machine could tell."""

    def __init__(self, binaries, *, durable=False):
        self.binaries = binaries
        self.folder = Path(tempfile.mkdtemp(prefix="transcript-postgres-"))
        self.port = free_port()
        self.url = f"postgresql://postgres@127.0.0.1:{self.port}/postgres"
        self.settings = (
            f"-p {self.port} -c listen_addresses=127.0.0.1 -c unix_socket_directories='' "
            f"-c max_connections=200 -c fsync={'on' if durable else 'off'}"
        )
        self.owner = {}
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root
            nobody = pwd.getpwnam("nobody")
            self.owner = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
            os.chown(self.folder, nobody.pw_uid, nobody.pw_gid)

    def run(self, program, *arguments):
        done = subprocess.run(
            [self.binaries / program, "-D", self.folder / "data", *arguments],
            cwd=self.folder,
            capture_output=True,
            text=True,
            **self.owner,
        )
        if done.returncode:
            raise RuntimeError(f"{program} failed:\n{done.stdout}{done.stderr}")

    def start(self):
        self.run("pg_ctl", "start", "-w", "-l", self.folder / "log", "-o", self.settings)

    def stop(self):
        self.run("pg_ctl", "stop", "-w", "-m", "immediate")

    def __enter__(self):
        self.run("initdb", "-U", "postgres", "-A", "trust", "-E", "UTF8", "--no-locale", "-N")
        self.start()
        return self

    def __exit__(self, *_):
        try:
            self.stop()
        finally:
            shutil.rmtree(self.folder)


@contextmanager
def server_url(*, durable=False):
    """The URL in the environment, or that of a new server, or None if neither can be had."""
    if url := os.environ.get(URL_VARIABLE):
        yield url
    elif binaries := find_binaries():
        with Server(binaries, durable=durable) as server:
            yield server.url
    else:
        yield None


async def execute(url, sql, *arguments):
    import asyncpg

    connection = await asyncpg.connect(url)
    try:
        return await connection.fetch(sql, *arguments)
    finally:
        await connection.close()


async def new_schema(url):
    """The URL of an empty schema, which is much quicker to make than a database."""
    name = f"test_{uuid.uuid4().hex}"
    await execute(url, f"CREATE SCHEMA {name}")
    return f"{url}{'&' if '?' in url else '?'}search_path={name}"


@contextmanager
def scratch_database(url):
    name = f"transcript_{uuid.uuid4().hex}"
    asyncio.run(execute(url, f"CREATE DATABASE {name}"))
    try:
        yield urlsplit(url)._replace(path=f"/{name}").geturl()
    finally:
        asyncio.run(execute(url, f"DROP DATABASE {name} WITH (FORCE)"))
