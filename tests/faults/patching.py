"""Changing the product for the rest of a process's life."""

from transcript.db.postgres import steps as postgres_steps
from transcript.db.sqlite import steps as sqlite_steps


def patch(owner, name, value):
    """It fails if the name is gone, where an assignment would quietly change nothing."""
    getattr(owner, name)
    setattr(owner, name, value)
    # A step's SQL is made once, perhaps before this process was forked.
    sqlite_steps._statements.cache_clear()
    postgres_steps.statement.cache_clear()


def after_steps(see):
    """Call `see(step, requests, found, locked)` once steps have run, on either backend.

    `locked` says that their transaction is still open.
    """
    run, send = sqlite_steps.run, postgres_steps.Statement.run

    def running(driver, step, requests):
        see(step, requests, found := run(driver, step, requests), True)
        return found

    async def sending(statement, driver, requests):
        found = await send(statement, driver, requests)
        see(statement._step, requests, found, driver.is_in_transaction())
        return found

    sqlite_steps.run, postgres_steps.Statement.run = running, sending
