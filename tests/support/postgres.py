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
    found = shutil.which("initdb") or newest
    return found and Path(found).resolve().parent


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def own_folder():
    """A new folder, and the arguments that run a program as its owner. Servers refuse root."""
    folder = Path(tempfile.mkdtemp(prefix="transcript-postgres-"))
    if os.geteuid() != 0:
        return folder, {}
    nobody = pwd.getpwnam("nobody")
    os.chown(folder, nobody.pw_uid, nobody.pw_gid)
    return folder, {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}


class Server:
    """With `durable=False` it never syncs, which only a crash of the machine could tell.

    Given a `primary`, it starts as a standby of that server. Other arguments are its settings.
    """

    def __init__(self, binaries, *, durable=False, primary=None, port=None, **settings):
        self.binaries, self.primary = binaries, primary
        self.folder, self.owner = own_folder()
        self.port = port or free_port()
        self.url = f"postgresql://postgres@127.0.0.1:{self.port}/postgres"
        self.settings = {
            "port": self.port,
            "listen_addresses": "127.0.0.1",
            "unix_socket_directories": "",
            "max_connections": 200,
            "fsync": "on" if durable else "off",
            **settings,
        }
        self.running = False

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
        settings = " ".join(f"-c {name}='{value}'" for name, value in self.settings.items())
        self.run("pg_ctl", "start", "-w", "-l", self.folder / "log", "-o", settings)
        self.running = True

    def stop(self):
        """As in a crash: what it had not written to its WAL is lost."""
        self.run("pg_ctl", "stop", "-w", "-m", "immediate")
        self.running = False

    def promote(self):
        self.run("pg_ctl", "promote", "-w")

    def __enter__(self):
        if self.primary:
            self.run("pg_basebackup", "-d", self.primary.url, "-R", "-N", "-c", "fast")
        else:
            self.run("initdb", "-U", "postgres", "-A", "trust", "-E", "UTF8", "--no-locale", "-N")
        self.start()
        return self

    def __exit__(self, *_):
        try:
            if self.running:
                self.stop()
        finally:
            shutil.rmtree(self.folder)


def at_port(url, *ports):
    """The same login and database, at other ports of loopback."""
    parts = urlsplit(url)
    hosts = ",".join(f"127.0.0.1:{port}" for port in ports)
    return parts._replace(netloc=f"{parts.netloc.rpartition('@')[0]}@{hosts}").geturl()


def with_options(url, options):
    return f"{url}{'&' if '?' in url else '?'}{options}"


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
    return with_options(url, f"search_path={name}")


@contextmanager
def scratch_database(url):
    name = f"transcript_{uuid.uuid4().hex}"
    asyncio.run(execute(url, f"CREATE DATABASE {name}"))
    try:
        yield urlsplit(url)._replace(path=f"/{name}").geturl()
    finally:
        asyncio.run(execute(url, f"DROP DATABASE {name} WITH (FORCE)"))


async def make_synchronous(primary):
    """Returns once commits on `primary` wait for its standby."""
    await execute(primary.url, "ALTER SYSTEM SET synchronous_standby_names = '*'")
    await execute(primary.url, "SELECT pg_reload_conf()")
    # Processes learn of it one by one. The checkpointer, which tells writers, does so first thing.
    await execute(primary.url, "CHECKPOINT")
    async with asyncio.timeout(30):
        while not await execute(
            primary.url, "SELECT FROM pg_stat_replication WHERE sync_state = 'sync'"
        ):
            await asyncio.sleep(0.01)
