"""One connection to PostgreSQL, which finds out for itself whether a pooler stands in between.

A direct one keeps its settings and prepared statements on the server. A pooled one keeps nothing
there: it repeats its settings in each transaction, and sends each statement's text with its values.
"""

import asyncio
from collections import OrderedDict
from collections.abc import Callable, Coroutine, Iterable, Mapping
from itertools import count
from typing import Any

import asyncpg

from transcript.db.encryption import NO_KEYS
from transcript.db.postgres.errors import NAME_AN_AUTHORITY
from transcript.db.postgres.url import UNREADABLE, Url
from transcript.errors import InvalidInput

_STATEMENTS = 256
_PARAMETERS = 64  # more are a list, whose length will not recur and whose plan is large
# asyncio allocates this much for each read, and the driver keeps the part that was filled. At the
# default of 256 KiB, the holes that this leaves make a process's heap grow for many minutes.
_READ_BYTES = 1 << 16
_PER_HOST = 10  # seconds for one of several hosts to answer
_GRACE = 1  # second, for a connection that nobody waits for any more
_numbers = count()


class Driver(asyncpg.Connection):
    direct = False
    keys = NO_KEYS
    settings = ""  # SQL that a transaction must begin with
    unconfirmed = False  # a commit was reported without the standby's word

    def __init__(self, protocol: Any, transport: Any, *args: Any, **options: Any) -> None:
        super().__init__(protocol, transport, *args, **options)
        if hasattr(transport, "max_size"):  # asyncio's own, on a plain socket
            transport.max_size = _READ_BYTES
        self.statements: OrderedDict[str, Any] = OrderedDict()

    async def settle(self, settings: Mapping[str, str]) -> None:
        # A pooler hands out a process id of its own making.
        if_direct = f"WHERE pg_backend_pid() = {self.get_server_pid()}"
        status = await self.execute(f"{_setting(settings, local=False)} {if_direct}")
        self.direct = status == "SELECT 1"
        self.settings = "" if self.direct else _setting(settings, local=True)
        self.add_log_listener(self._hear)

    @property
    def writable(self) -> bool:
        told = self.get_settings()
        flags = ("in_hot_standby", "default_transaction_read_only")
        return all(getattr(told, name, "off") == "off" for name in flags)

    async def prepare(self, query: str, **_: Any) -> Any:
        """With its own cache off, the driver parses an unnamed statement anew on each use."""
        if (statement := self.statements.get(query)) is not None:
            self.statements.move_to_end(query)
            return statement
        name = f"transcript_{next(_numbers)}" if self.direct else ""
        statement = await super().prepare(query, name=name)
        if len(statement.get_parameters()) <= _PARAMETERS:
            self.statements[query] = statement
        if len(self.statements) > _STATEMENTS:
            self.statements.popitem(last=False)
        return statement

    async def fetch(self, query: str, *args: Any, **_: Any) -> Any:
        return await (await self.prepare(query)).fetch(*args)

    async def executemany(self, command: str, args: Iterable[Any], **_: Any) -> None:
        await (await self.prepare(command)).executemany(args)

    def _hear(self, _: object, message: Any) -> None:
        """A wait for the standby that someone cancels ends in success, with only a warning."""
        if message.server_source_function == "SyncRepWaitForLSN":
            self.unconfirmed = True


class Dialler:
    """Opens connections, beginning with the host that answered last."""

    def __init__(
        self,
        url: Url,
        settings: Mapping[str, str],
        patience: float,
        spawn: Callable[[Coroutine[Any, Any, Driver]], asyncio.Task[Driver]],
    ) -> None:
        self._url, self._settings, self._spawn = url, {**url.settings, **settings}, spawn
        self._timeout = url.connect_timeout or (_PER_HOST if len(url.hosts) > 1 else patience)
        self.longest = self._timeout * len(url.hosts)
        self._first = 0

    async def __call__(self) -> Driver:
        """Cancelled just as its socket opens, the driver logs an error. So it may finish first."""
        dialling = self._spawn(self._find())
        try:
            return await asyncio.shield(dialling)
        except asyncio.CancelledError:
            dialling.add_done_callback(_hang_up)
            asyncio.get_running_loop().call_later(_GRACE, dialling.cancel)
            raise

    async def _find(self) -> Driver:
        # The driver passes over a host that refuses, but spends all its time on a silent one.
        hosts, start = len(self._url.hosts), self._first
        for passed in range(hosts):
            first = (start + passed) % hosts
            try:
                async with asyncio.timeout(self._timeout):
                    driver = await self._dial(first)
            except TimeoutError:
                continue
            self._first = first
            return driver
        raise TimeoutError

    async def _dial(self, first_host: int) -> Driver:
        try:
            driver: Driver = await asyncpg.connect(
                self._url.dsn(first_host),
                password=self._url.password,
                connection_class=Driver,
                statement_cache_size=0,
                timeout=self.longest + 1,
            )
        except OSError:
            raise  # a refused certificate is a ValueError too
        except asyncpg.ClientConfigurationError as error:
            reason = str(error)
            if reason.startswith("root certificate file"):
                reason = f"it names no certificate authority. {NAME_AN_AUTHORITY}"
            raise InvalidInput(f"The PostgreSQL URL cannot be used: {reason}") from None
        except (ValueError, OverflowError, IndexError):
            raise InvalidInput(UNREADABLE) from None  # the message may quote the password
        try:
            await driver.settle(self._settings)
        except BaseException:
            driver.terminate()
            raise
        return driver


def _hang_up(dialling: asyncio.Task[Driver]) -> None:
    if not dialling.cancelled() and dialling.exception() is None:
        dialling.result().terminate()


def _setting(settings: Mapping[str, str], *, local: bool) -> str:
    calls = (f"set_config({_literal(k)}, {_literal(v)}, {local})" for k, v in settings.items())
    return f"SELECT {', '.join(calls)}"


def _literal(text: str) -> str:
    return "E'" + text.replace("\\", "\\\\").replace("'", "''") + "'"
