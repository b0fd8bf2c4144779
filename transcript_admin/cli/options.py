"""Options that several commands take. `--db` and `--json` may precede the command."""

import os
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from typing import Any, TypeVar

import click
from click.core import ParameterSource

from transcript_admin.cli.errors import Exit, Failure

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])


def not_empty(context: click.Context, option: click.Parameter, value: T) -> T:
    """An unset shell variable must not come to mean the default store, or every conversation."""
    given = context.get_parameter_source(str(option.name)) is ParameterSource.COMMANDLINE
    if given and value == "":
        raise Failure(f"{option.opts[0]} is empty. Give it a value, or leave it out.", Exit.USAGE)
    return value


def _kept(name: str, **settings: Any) -> Callable[[F], F]:
    """An option whose value goes into the context, wherever on the line it was given."""

    def keep(context: click.Context, option: click.Parameter, value: object) -> None:
        if not_empty(context, option, value):
            context.meta[str(option.name)] = value

    return click.option(name, expose_value=False, callback=keep, **settings)


def shared_options(command: F) -> F:
    command = _kept("--json", is_flag=True, help="Print JSON.")(command)
    where = "A path or PostgreSQL URL. Default: TRANSCRIPT_DB, or transcript.db."
    return _kept("--db", help=where)(command)


def config_options(command: F) -> F:
    where = "Default: TRANSCRIPT_CONFIG, or ~/.config/transcript/config.toml."
    return _kept("--config", metavar="FILE", help=where)(shared_options(command))


def host_options(command: F) -> F:
    for name in ("--workspace-dir", "--agent-dir"):
        command = click.option(name, metavar="FOLDER", help="Given to plugins.")(command)
    return config_options(command)


def destructive(command: F) -> F:
    yes = click.option("--yes", is_flag=True, help="Do it. Without this, nothing is changed.")
    dry_run = click.option("--dry-run", is_flag=True, help="Only show what would be done.")
    return yes(dry_run(command))


def _moment(text: str) -> datetime:
    if (days := {"today": 0, "yesterday": 1}.get(text)) is not None:
        text = f"{datetime.now(UTC) - timedelta(days):%F}"
    moment = datetime.fromisoformat(text)
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


def period_options(command: F) -> F:
    for name, side in (("--until", "Before"), ("--since", "From")):
        meaning = f"{side} this ISO date or time (UTC), or the start of today or yesterday."
        command = click.option(name, type=_moment, metavar="TIME", help=meaning)(command)
    return command


def descendant_options(command: F) -> F:
    for kind in ("subagents", "forks"):
        meaning = f"Take their {kind} too, at any distance. Otherwise they are only named."
        command = click.option(f"--{kind}", is_flag=True, help=meaning)(command)
    return command


prefix_option = click.option(
    "--prefix", default="", callback=not_empty, help="Only keys that begin with this."
)
full_option = click.option("--full", is_flag=True, help="Fold nothing.")
notes_option = click.option("--notes", is_flag=True, help="Print notes too.")


def one_scope(key: str | None, prefix: str) -> None:
    if key is not None and prefix:
        raise Failure("Give a key or --prefix, not both.", Exit.USAGE)


def given_location() -> str:
    given: str | None = click.get_current_context().meta.get("db")
    return given or os.environ.get("TRANSCRIPT_DB") or "transcript.db"


def given_config() -> str | None:
    return click.get_current_context().meta.get("config")
