"""Processes that open a database which needs migrating."""

import itertools
import os
import signal

from sqlalchemy import Engine, event

from transcript import Store


async def die_at_statement(pipe, location, fatal):
    numbers = itertools.count()

    @event.listens_for(Engine, "after_cursor_execute")
    def count(_connection, _cursor, statement, *_):
        migrating = "FROM transcript_keys" not in statement  # opening reads them after the commit
        if migrating and next(numbers) == fatal:
            os.kill(os.getpid(), signal.SIGKILL)

    async with Store.open(location):
        pipe.send(next(numbers))
