"""Running a command's job on the store, and completing the keys that it holds."""

import asyncio
import sys
from collections.abc import Awaitable, Callable
from contextlib import redirect_stdout
from typing import TYPE_CHECKING, Any

import click

from transcript_admin.cli.errors import Failure, explained
from transcript_admin.cli.options import F, T, given_location
from transcript_admin.text import safe_line

if TYPE_CHECKING:
    from transcript import Store

Job = Callable[["Store"], Awaitable[T]]


def with_store(job: Job[T], *, writes: bool = False) -> T:
    from transcript import Store

    async def run() -> T:
        async with Store.open(given_location(), read_only=not writes) as store:
            return await job(store)

    with explained():
        return asyncio.run(run())


def changing(job: Job[T], *, really: bool = True) -> T:
    """Run on a store that exists: opening to write would create one at a mistyped path."""

    async def nothing(_: "Store") -> None:
        pass

    if really:
        with_store(nothing)
    return with_store(job, writes=really)


def running_plugins(job: Job[T], *, writes: bool = False) -> T:
    """Whatever a plugin prints stays out of the command's own output."""
    with redirect_stdout(sys.stderr):
        return with_store(job, writes=writes)


def complete_key(context: click.Context, _: click.Parameter, begun: str) -> list[str]:
    try:
        with context.scope(cleanup=False):
            page = with_store(lambda store: store.conversations(prefix=begun))
    except Failure:
        return []
    keys = (item.session_key for item in page.items)
    return [key for key in keys if safe_line(key) == key]


def key_argument(**options: Any) -> Callable[[F], F]:
    return click.argument("key", shell_complete=complete_key, **options)
