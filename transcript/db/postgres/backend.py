"""PostgreSQL: operations run on the event loop, each on a connection of its own."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from math import ceil
from pathlib import Path
from typing import Any

from sqlalchemy import Connection, NullPool
from sqlalchemy.ext.asyncio import AsyncConnection, create_async_engine
from sqlalchemy.util import await_

from transcript.db.backend import Args, Backend, Job, T
from transcript.db.encryption import Keys, give_keys
from transcript.db.postgres import upkeep
from transcript.db.postgres.batch import Batcher
from transcript.db.postgres.driver import Dialler, Driver
from transcript.db.postgres.errors import is_outage, translate
from transcript.db.postgres.listener import Listener
from transcript.db.postgres.pool import Pool, Pooled
from transcript.db.postgres.steps import statement
from transcript.db.postgres.url import Url, without_secrets
from transcript.db.postgres.watchdog import END_FROZEN_WRITERS, Watch, writer_mark
from transcript.db.query import Row
from transcript.db.signals import COMMITS
from transcript.db.steps import Step
from transcript.errors import Busy, StoreError, TranscriptError, WrongEncryptionKey

# Seconds:
_LEAST_PATIENCE = 10  # for an answer, however briefly the caller would wait for a lock
_MOST_PATIENCE = 2_000_000  # about the most that the server's limits can be set to
_FROZEN_AFTER = 60  # of a writer's silence in mid-transaction, at the least
_ANNOUNCE_AFTER = 0.025  # so that one notification stands for many commits
_LONGEST_WAIT = 0.25  # on a lock, before a write lets others use its connection

_SETTINGS = {
    # Statistics describe the average conversation, and would have a long one read whole and
    # sorted. Every query here has an index that gives its order.
    "enable_seqscan": "off",
    "enable_bitmapscan": "off",
    "jit_above_cost": "-1",  # not `jit`, whose local value the driver would make the session's
    "default_transaction_isolation": "read committed",
    "client_min_messages": "warning",
    "tcp_keepalives_idle": "60",  # or a firewall forgets an idle connection, and tells neither end
}
_BEGIN_SNAPSHOT = "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY"
_BEGIN = "BEGIN ISOLATION LEVEL READ COMMITTED"

_Use = Callable[[AsyncConnection, Driver], Awaitable[T]]


class Postgres(Backend):
    name = "postgresql"
    overlap = 4  # so that round trips are waited for together, and connections are left for others

    def __init__(
        self, url: str, *, read_only: bool, timeout: float, pool_size: int, keys: Keys
    ) -> None:
        super().__init__(without_secrets(url), read_only=read_only, timeout=timeout, keys=keys)
        self.url = Url(url, writing=not read_only)
        self.direct = False  # as opposed to through a pooler
        self._patience = min(max(timeout, _LEAST_PATIENCE), _MOST_PATIENCE)
        settings = {**_SETTINGS, "lock_timeout": f"{ceil(self._patience)}s"}
        self._dial = Dialler(self.url, settings, self._patience, self.spawn)
        self._engine = create_async_engine(
            "postgresql+asyncpg://",
            # The driver has the one cache of statements.
            connect_args={"async_creator_fn": self._dial, "prepared_statement_cache_size": 0},
            poolclass=NullPool,
            isolation_level="AUTOCOMMIT",
            hide_parameters=True,
            execution_options={"compute": _in_a_thread, "step": self._apply},
        )
        give_keys(self._engine.dialect, keys)
        self._pool = Pool(pool_size, self._open, self.spawn)
        self._was_writable = self._announcing = False
        self._listener = Listener(self._dial_to_listen if pool_size > 2 else None, self._patience)
        self._next_thaw = 0.0
        wait = min(timeout, _MOST_PATIENCE)
        self._terms = {synced: _terms_of_a_write(wait, synced) for synced in (True, False)}
        self._batcher = Batcher(self._run, self._locking, self._finish, self.spawn)

    async def connect(self) -> None:
        async def check(_: AsyncConnection, driver: Driver) -> None:
            self.direct, self._was_writable = driver.direct, driver.writable
            version = driver.get_server_version().major
            encoding = driver.get_settings().server_encoding
            if version < 14 or encoding != "UTF8":
                raise StoreError(
                    f"{self.location} is PostgreSQL {version} with encoding {encoding}. "
                    "Use version 14 or later, and a database created with ENCODING 'UTF8'."
                )

        await self._borrow(check)

    def fence(self, condition: str) -> None:
        self._terms = {synced: f"{sql} WHERE {condition}" for synced, sql in self._terms.items()}

    async def _read(self, operation: Callable[..., Any], args: Any, snapshot: bool) -> Any:
        try:
            return await self._transact(
                _BEGIN_SNAPSHOT if snapshot else None, _call(operation, args)
            )
        finally:
            self.reading.leave()

    async def _write(self, operation: Callable[..., Any], args: Any, size: int) -> Any:
        try:
            return await self._locking(operation, *args)
        finally:
            self.writing.leave(size)

    async def _locking(self, operation: Callable[[Connection, *Args], T], *args: *Args) -> T:
        """A `duplicate` waits for a synchronous standby too, since its row lock is a write."""
        deadline = self._loop.time() + self.timeout
        while True:
            self.check(writing=True)
            try:
                return await self._transact(_BEGIN, _call(operation, args), self._terms[True])
            except Busy:
                await self._end_frozen_writers()
                if self._loop.time() >= deadline:
                    raise

    def _queue(self, job: Job) -> None:
        self._batcher.add(job)

    async def _run(self, step: Step[Any, Any], requests: list[Any]) -> list[Row | None]:
        ready = statement(step, self._terms[step.synced])
        return await self._transact(None, lambda _, driver: ready.run(driver, requests))

    def _apply(self, connection: Connection, step: Step[Any, Any], request: Any) -> Row | None:
        ready = statement(step, self._terms[step.synced])
        driver: Any = connection.connection.driver_connection
        return await_(ready.run(driver, [request]))[0]

    def _finish(self, job: Job, result: Any, error: BaseException | None) -> None:
        job.finish(self.writing, result, error)
        appended = job.step is not None and job.step.appends and error is None
        if appended and not self._announcing and self._closing is None:
            self._announcing = True
            self.spawn(self._announce())

    async def _announce(self) -> None:
        """Apart from the commit, since transactions that notify all queue behind one lock."""
        await asyncio.sleep(_ANNOUNCE_AFTER)
        self._announcing = False
        await self._try(f"NOTIFY {COMMITS}")

    async def listen(self, channel: str, hear: Callable[[str], object]) -> bool:
        return self.direct and await self._listener.listen(channel, hear)

    async def _dial_to_listen(self) -> Driver:
        # The pool goes first, or the listener could keep the only connection that is allowed.
        await self._borrow(lambda _, driver: driver.execute("SELECT"))
        await self._pool.spare_one()
        return await self._dial()

    def drop_idle(self) -> None:
        self._pool.drop_idle()

    async def vacuum(self, *, full: bool = False) -> bool:
        self.check(writing=True)
        statement = upkeep.vacuum_statement(await self.read(upkeep.schema_name), full=full)
        await self._borrow(_call(Connection.exec_driver_sql, (statement,)))
        return True

    async def copy(self, destination: Path) -> None:
        if not self.direct:
            raise StoreError(
                f"{self.location} is a pooler, where pg_dump would leave its settings to other "
                "clients. Back up through the server's own URL."
            )
        await upkeep.dump(self.url, await self.read(upkeep.schema_name), destination)

    async def _end_frozen_writers(self) -> None:
        if self._loop.time() >= self._next_thaw:
            self._next_thaw = self._loop.time() + 1
            await self._try(END_FROZEN_WRITERS)

    async def _try(self, sql: str) -> None:
        with suppress(TranscriptError):
            await self._borrow(lambda _, driver: driver.execute(sql))

    async def _transact(self, begin: str | None, use: _Use[T], terms: str = "") -> T:
        """Without `begin`, there is a transaction only where a pooler needs one."""

        async def transact(connection: AsyncConnection, driver: Driver) -> T:
            if begin is None and driver.direct:
                return await use(connection, driver)
            status = await driver.execute(f"{begin or _BEGIN}; {driver.settings}; {terms}")
            try:
                if terms and status == "SELECT 0":
                    raise WrongEncryptionKey.outdated()
                result = await use(connection, driver)
            except Exception as error:
                failure = self._translate(error)
                if not isinstance(error, TranscriptError) and not isinstance(failure, Busy):
                    raise
                await driver.execute("ROLLBACK")
                raise failure  # noqa: B904
            if await driver.execute("COMMIT") != "COMMIT":
                raise StoreError(f"{self.location} undid a transaction in which a step had failed.")
            return result

        return await self._borrow(transact)

    async def _borrow(self, use: _Use[T]) -> T:
        """Lend a connection. After anything but a refusal of our own, it is not trusted again."""
        try:
            connection, driver = pooled = await self._pool.take()
            trusted = False
            try:
                with Watch(driver, self._dial, self._patience):
                    result = await use(connection, driver)
                if driver.unconfirmed:
                    raise ConnectionError("the standby did not confirm a commit")
                trusted = True
            except TranscriptError:
                trusted = True
                raise
            finally:
                self._pool.give_back(pooled, trusted=trusted)
        except Exception as error:
            failure = self._translate(error)
            if is_outage(failure):  # the others lead to the same server
                self._pool.drop_idle()
            raise failure  # noqa: B904
        return result

    async def _open(self) -> Pooled:
        async with asyncio.timeout(self._dial.longest + self._patience):
            connection = await self._engine.connect()
        driver = (await connection.get_raw_connection()).driver_connection
        assert isinstance(driver, Driver)
        driver.keys = self.keys
        return Pooled(connection, driver)

    async def _disconnect(self) -> None:
        await self._pool.close()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        self._listener.close()

    def _translate(self, error: Exception) -> BaseException:
        return translate(error, self.location, was_writable=self._was_writable)


def _terms_of_a_write(timeout: float, synced: bool) -> str:
    """A query to run in each write, before it takes a row. Any level of sync but `off` is kept."""
    lock_wait = max(1, round(min(timeout, _LONGEST_WAIT) * 1000))
    frozen = ceil(max(timeout, _FROZEN_AFTER))
    level = "coalesce(nullif(current_setting('synchronous_commit'), 'off'), 'on')"
    return (
        f"SELECT set_config('lock_timeout', '{lock_wait}', true),"
        f" set_config('idle_in_transaction_session_timeout', '{frozen}s', true),"
        f" set_config('synchronous_commit', {level if synced else repr('off')}, true),"
        f" {writer_mark(frozen)}"
    )


def _in_a_thread(work: Callable[..., T], *args: Any) -> T:
    return await_(asyncio.to_thread(work, *args))


def _call(operation: Callable[..., T], args: Any) -> _Use[T]:
    return lambda connection, _: connection.run_sync(operation, *args)
