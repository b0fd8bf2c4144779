"""What the commands that read the configuration, or run a host, share."""

import sys
from collections.abc import Awaitable, Callable
from contextlib import redirect_stdout
from typing import TYPE_CHECKING

import click

from transcript_admin.cli.plumbing import F, T, shared_options, with_store

if TYPE_CHECKING:
    from transcript import Store


def config_options(command: F) -> F:
    def keep(context: click.Context, _: click.Parameter, value: str | None) -> None:
        if value:
            context.meta["config"] = value

    where = "Default: TRANSCRIPT_CONFIG, or ~/.config/transcript/config.toml."
    option = click.option("--config", metavar="FILE", expose_value=False, callback=keep, help=where)
    return option(shared_options(command))


def host_options(command: F) -> F:
    for name in ("--workspace-dir", "--agent-dir"):
        command = click.option(name, metavar="FOLDER", help="Given to plugins.")(command)
    return config_options(command)


def given_config() -> str | None:
    return click.get_current_context().meta.get("config")


def running_plugins(job: Callable[["Store"], Awaitable[T]], *, writes: bool = False) -> T:
    """Whatever a plugin prints stays out of the command's own output."""
    with redirect_stdout(sys.stderr):
        return with_store(job, writes=writes)
