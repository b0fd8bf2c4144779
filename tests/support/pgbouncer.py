"""A throwaway PgBouncer in transaction mode, before one of the tests' servers."""

import shutil
import socket
import subprocess
import time
from contextlib import suppress
from urllib.parse import unquote, urlsplit

from tests.conftest import unavailable
from tests.support import postgres


class PgBouncer:
    """It changes server connection with every transaction, so that state left on one shows."""

    def __init__(self, url, **settings):
        self.program = shutil.which("pgbouncer") or shutil.which("pgbouncer", path="/usr/sbin")
        if self.program is None:
            unavailable("no PgBouncer: install it")
        self.server, self.port = urlsplit(url), postgres.free_port()
        self.url = postgres.at_port(url, self.port)
        self.settings = {
            "listen_addr": "127.0.0.1",
            "listen_port": self.port,
            "unix_socket_dir": "",
            "auth_type": "any",
            "pool_mode": "transaction",
            "server_round_robin": 1,
            "max_client_conn": 500,
            **settings,
        }

    def __enter__(self):
        self.folder, self.owner = postgres.own_folder()
        to = self.server
        login = f"user={to.username}" + (
            f" password='{unquote(to.password)}'" if to.password else ""
        )
        lines = ["[databases]", f"* = host={to.hostname} port={to.port or 5432} {login}"]
        lines += ["[pgbouncer]", *(f"{name} = {value}" for name, value in self.settings.items())]
        (self.folder / "ini").write_text("\n".join(lines))
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self.folder)

    def start(self):
        self.process = subprocess.Popen([self.program, "-q", "ini"], cwd=self.folder, **self.owner)
        while self.process.poll() is None:
            with suppress(ConnectionError), socket.create_connection(("127.0.0.1", self.port)):
                return
            time.sleep(0.01)
        raise RuntimeError("PgBouncer did not start")

    def stop(self):
        self.process.kill()
        self.process.wait()
