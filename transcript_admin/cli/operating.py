"""What the operators' commands share: naming a conversation, and asking before a change."""

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any

import click

from transcript_admin.cli.plumbing import Exit, F, Failure, T, not_empty, safe_line, with_store

if TYPE_CHECKING:
    from transcript import Store

prefix_option = click.option(
    "--prefix", default="", callback=not_empty, help="Only keys that begin with this."
)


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


def one_scope(key: str | None, prefix: str) -> None:
    if key is not None and prefix:
        raise Failure("Give a key or --prefix, not both.", Exit.USAGE)


def destructive(command: F) -> F:
    yes = click.option("--yes", is_flag=True, help="Do it. Without this, nothing is changed.")
    dry_run = click.option("--dry-run", is_flag=True, help="Only show what would be done.")
    return yes(dry_run(command))


def unconfirmed() -> Failure:
    return Failure("Nothing was changed. Add --yes to go ahead.", Exit.USAGE)


def changing(job: Callable[["Store"], Awaitable[T]], *, really: bool = True) -> T:
    """Run on a store that exists: opening to write would create one at a mistyped path."""

    async def nothing(_: "Store") -> None:
        pass

    if really:
        with_store(nothing)
    return with_store(job, writes=really)
