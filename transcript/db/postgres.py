"""PostgreSQL: operations run on the event loop, each on a connection of its own.

Nothing relies on the state of a connection, so a transaction pooler may stand in between.
"""

import asyncio
import re
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

import asyncpg
from sqlalchemy import Connection, NullPool
from sqlalchemy.exc import DBAPIError
from sqlalchemy.ext.asyncio import AsyncConnection, AsyncEngine, create_async_engine

from transcript.db.backend import Appended, Args, Backend, NewTurn, T
from transcript.db.postgres_batch import Batcher
from transcript.errors import Busy, InvalidInput, ReadOnly, StoreError, TranscriptError, Unavailable

_CONNECTIONS = 10
_LONGEST_STATEMENT = 600  # seconds; past this the server is taken to be gone
_LEAST_PATIENCE = 10  # seconds for an answer, however briefly the caller would wait for a lock
_CHANNEL = "transcript"
_ANNOUNCE_AFTER = 0.025  # seconds, so that one notification stands for many commits
_LONGEST_WAIT = 0.25  # seconds on a lock, before a write lets others use its connection

# Statistics describe the average conversation, and would have a long one read whole and sorted.
# Every query here has an index that gives its order.
_BY_INDEX = "SET LOCAL enable_seqscan = off; SET LOCAL enable_bitmapscan = off; SET LOCAL jit = off"
_BEGIN_READ = f"BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; {_BY_INDEX}"

_Driver = Any  # asyncpg.Connection, which is generic only in its stubs


class Postgres(Backend):
    name = "postgresql"

    def __init__(self, url: str, *, read_only: bool, timeout: float) -> None:
        # A password is before an @ or after a ?. Where a ? comes first, it could be anywhere.
        public = re.sub(r"(?<=://)(.*\?.*@.*|.*@)|\?.*", "", url, flags=re.DOTALL)
        super().__init__(public, read_only=read_only, timeout=timeout)
        self.url = url  # with its password
        self._patience = max(timeout, _LEAST_PATIENCE)
        self._engine: AsyncEngine
        self._idle: list[tuple[AsyncConnection, _Driver]] = []
        self._direct = self._announcing = False
        self._listener: _Driver | None = None
        self._slots = asyncio.Semaphore(_CONNECTIONS)
        self._batcher = Batcher(self._fetch, self.spawn)
        # The second limit frees the rows of a writer that froze in mid-transaction.
        self._begin_write = (
            f"BEGIN ISOLATION LEVEL READ COMMITTED; {_BY_INDEX};"
            f"SET LOCAL lock_timeout = {max(1, round(min(timeout, _LONGEST_WAIT) * 1000))};"
            f"SET LOCAL idle_in_transaction_session_timeout = {round(max(timeout, 60) * 1000)}"
        )

    async def connect(self) -> None:
        try:
            probe = await asyncpg.connect(self.url, statement_cache_size=0, timeout=self._patience)
            try:
                # A pooler hands out a process id of its own making.
                direct = await probe.fetchval("SELECT pg_backend_pid()") == probe.get_server_pid()
                encoding = await probe.fetchval("SHOW server_encoding")
                version = probe.get_server_version().major
            finally:
                await probe.close()
        except ValueError:
            raise InvalidInput(
                "The PostgreSQL URL cannot be read. Write it as postgresql://user:password@host:"
                "port/database, with special characters in the password percent-encoded."
            ) from None  # the parser's message may quote the password
        except Exception as error:
            raise self._translate(error)  # noqa: B904
        self._direct = direct
        if version < 14 or encoding != "UTF8":
            raise StoreError(
                f"{self.location} is PostgreSQL {version} with encoding {encoding}. "
                "Use version 14 or later, and a database created with ENCODING 'UTF8'."
            )
        self._engine = create_async_engine(
            "postgresql+asyncpg://",
            poolclass=NullPool,
            isolation_level="AUTOCOMMIT",
            hide_parameters=True,
            connect_args={
                "dsn": self.url,
                "timeout": self._patience,
                "command_timeout": max(self.timeout, _LONGEST_STATEMENT),
                "statement_cache_size": 256 if direct else 0,
                "prepared_statement_cache_size": 0,
            },
        )

    async def read(
        self, operation: Callable[[Connection, *Args], T], *args: *Args, snapshot: bool = True
    ) -> T:
        self.check(writing=False)
        return await self._run(_BEGIN_READ if snapshot else None, operation, args)

    async def write(self, operation: Callable[[Connection, *Args], T], *args: *Args) -> T:
        deadline = self._loop.time() + self.timeout
        while True:
            self.check(writing=True)
            try:
                return await self._run(self._begin_write, operation, args)
            except Busy:
                if self._loop.time() >= deadline:
                    raise

    async def maintain(self, operation: Callable[[Connection, *Args], T], *args: *Args) -> T:
        self.check(writing=True)
        return await self._run(None, operation, args)

    async def commit(
        self, turn: NewTurn, operation: Callable[[Connection, NewTurn], T]
    ) -> T | Appended:
        self.check(writing=True)
        outcome: T | Appended = await self._batcher.commit(
            turn, lambda: self.write(operation, turn)
        )
        if not self._announcing and self._closing is None:
            self._announcing = True
            self.spawn(self._announce())
        return outcome

    async def _announce(self) -> None:
        """Apart from the commit, since transactions that notify all queue behind one lock."""
        await asyncio.sleep(_ANNOUNCE_AFTER)
        self._announcing = False
        with suppress(TranscriptError):
            await self._fetch(f"NOTIFY {_CHANNEL}")

    async def listen(self, wake: Callable[[], object]) -> None:
        if not self._direct or (self._listener is not None and not self._listener.is_closed()):
            return
        try:
            listener: _Driver = await asyncpg.connect(self.url, timeout=max(self.timeout, 10))
            self._listener = listener
            await listener.add_listener(_CHANNEL, lambda *_: wake())
        except Exception as error:
            raise self._translate(error)  # noqa: B904

    async def _run(self, begin: str | None, operation: Callable[..., T], args: Any) -> T:
        async def transact(connection: AsyncConnection, driver: _Driver) -> T:
            if begin is None:
                return await connection.run_sync(operation, *args)
            await driver.execute(begin)
            try:
                result = await connection.run_sync(operation, *args)
            except Exception as error:
                failure = self._translate(error)
                if not isinstance(error, TranscriptError) and not isinstance(failure, Busy):
                    raise
                await driver.execute("ROLLBACK")
                raise failure  # noqa: B904
            await driver.execute("COMMIT")
            return result

        return await self._borrow(transact)

    async def _fetch(self, sql: str, *args: Any) -> Any:
        return await self._borrow(
            lambda _, driver: driver.fetch(sql, *args, timeout=self._patience)
        )

    async def _borrow(self, use: Callable[[AsyncConnection, _Driver], Awaitable[T]]) -> T:
        """Lend a connection. After anything but a refusal of our own, it is not trusted again."""
        async with self._slots:
            try:
                connection, driver = await self._take()
                try:
                    result = await use(connection, driver)
                except TranscriptError:
                    self._idle.append((connection, driver))
                    raise
                except BaseException:
                    driver.terminate()
                    self.spawn(_discard(connection))
                    raise
            except Exception as error:
                raise self._translate(error)  # noqa: B904
            self._idle.append((connection, driver))
            return result

    async def _take(self) -> tuple[AsyncConnection, _Driver]:
        while self._idle:
            connection, driver = self._idle.pop()
            if not driver.is_closed():
                return connection, driver
            self.spawn(_discard(connection))
        connection = await self._engine.connect()
        return connection, (await connection.get_raw_connection()).driver_connection

    async def _disconnect(self) -> None:
        for _ in range(_CONNECTIONS):
            await self._slots.acquire()
        await asyncio.gather(*self._tasks, *(_discard(each) for each, _ in self._idle))
        self._idle.clear()
        if self._listener is not None:
            self._listener.terminate()

    def _translate(self, error: Exception) -> BaseException:
        cause: BaseException = error
        if isinstance(error, DBAPIError) and error.orig:
            cause = error.orig.__cause__ or error.orig
        state = getattr(cause, "sqlstate", None) or ""
        kind: type[StoreError]
        if state in ("55P03", "40001", "40P01"):
            kind, advice = Busy, "Another writer holds the conversation; try again."
        elif state == "25006":
            kind, advice = ReadOnly, "Connect to the primary, as a role that may write."
        elif state.startswith(("08", "25P03", "53", "57", "58")) or isinstance(
            cause, OSError | asyncpg.InterfaceError | asyncpg.InternalClientError
        ):
            kind, advice = Unavailable, "Check that the server is up, then retry."
        elif state:
            kind, advice = StoreError, "Check the URL, and the role's rights in that database."
        else:
            return error
        reason = getattr(cause, "message", None) or str(cause) or "no answer in time"
        failure = kind(f"Cannot use {self.location}: {reason}. {advice}")
        failure.__cause__ = cause
        return failure


async def _discard(connection: AsyncConnection) -> None:
    with suppress(Exception):
        await connection.invalidate()
        await connection.close()
