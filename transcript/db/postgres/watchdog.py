"""When one end of a connection goes quiet without closing it: a lost server, or a frozen writer."""

import asyncio
from typing import Self

import asyncpg

from transcript.db.postgres.driver import Dialler, Driver

_WRITING = 0x5452_5752  # an advisory lock, shared by our writers, which tells them from others

# Behind a pooler we do not know our process, so any of the role's that began long ago will do.
_AT_WORK = """
SELECT 1 FROM pg_stat_activity
WHERE usename = session_user AND datname = current_database()
  AND coalesce(pid = $1, least(xact_start, query_start) < now() - $2 * interval '1 s')
  AND (state = 'disabled'
       OR state = 'active' AND coalesce(wait_event, '') !~ '^(Client|SyncRep)'
       OR state <> 'idle' AND state_change > now() - $2 * interval '1 s')
"""

# The server's own limit on idle transactions does not run in the middle of a statement's messages.
END_FROZEN_WRITERS = f"""
SELECT pg_terminate_backend(pid) FROM pg_locks JOIN pg_stat_activity USING (pid)
WHERE locktype = 'advisory' AND classid = {_WRITING} AND objsubid = 2
  AND usename = session_user AND datname = current_database() AND wait_event_type = 'Client'
  AND state_change < now() - objid::bigint * interval '1 s'
"""


def writer_mark(seconds: int) -> str:
    """An SQL expression, by which a transaction may be ended once it is quiet for this long."""
    return f"pg_advisory_xact_lock_shared({_WRITING}, {seconds})"


class Watch:
    """Cuts a connection whose answer is overdue, unless the server says that it is at work on it.

    No fixed limit would do: an honest statement can take an hour, and a lost server for ever.
    """

    def __init__(self, driver: Driver, dial: Dialler, patience: float) -> None:
        self._driver, self._dial, self._patience = driver, dial, patience
        self._pending: asyncio.TimerHandle | asyncio.Task[None]
        self._gave_up = False

    def __enter__(self) -> Self:
        self._pending = asyncio.get_running_loop().call_later(self._patience, self._suspect)
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self._pending.cancel()
        if self._gave_up and isinstance(error, Exception):
            raise TimeoutError from error

    def _suspect(self) -> None:
        self._pending = asyncio.create_task(self._watch())

    async def _watch(self) -> None:
        while await self._at_work():
            await asyncio.sleep(self._patience)
        self._gave_up = True
        self._driver.terminate()

    async def _at_work(self) -> bool:
        process = self._driver.get_server_pid() if self._driver.direct else None
        try:
            async with asyncio.timeout(self._patience / 2):
                witness = await self._dial()
                try:
                    return bool(await witness.fetch(_AT_WORK, process, self._patience / 2))
                finally:
                    witness.terminate()
        except Exception as error:
            return isinstance(error, asyncpg.TooManyConnectionsError)
