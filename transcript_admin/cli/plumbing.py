"""What every command shares: options, the store, errors and safe output."""

import asyncio
import json
import os
from collections.abc import Awaitable, Callable
from enum import IntEnum
from typing import TYPE_CHECKING, Any, TypeVar

import click
from click.core import ParameterSource

from transcript_admin.text import safe

if TYPE_CHECKING:
    from transcript import Store

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])


class Exit(IntEnum):
    FAILED = 1
    USAGE = 2
    NOT_FOUND = 3
    CONFLICT = 4
    OUTAGE = 5
    PROBLEMS = 6


class Failure(click.ClickException):
    """One line on standard error, and an exit code that says what kind of failure it was."""

    def __init__(self, message: str, code: Exit = Exit.FAILED) -> None:
        super().__init__(safe_line(message))
        self.exit_code = code  # type: ignore[misc]  # click reads it from the instance


def safe_line(text: str) -> str:
    return safe(text).replace("\n", "\\n")


def not_empty(context: click.Context, option: click.Parameter, value: T) -> T:
    """An unset shell variable must not come to mean the default store, or every conversation."""
    given = context.get_parameter_source(str(option.name)) is ParameterSource.COMMANDLINE
    if given and value == "":
        raise Failure(f"{option.opts[0]} is empty. Give it a value, or leave it out.", Exit.USAGE)
    return value


def shared_options(command: F) -> F:
    def keep(context: click.Context, option: click.Parameter, value: object) -> None:
        if not_empty(context, option, value):
            context.meta[str(option.name)] = value

    where = "A path or PostgreSQL URL. Default: TRANSCRIPT_DB, or transcript.db."
    db = click.option("--db", expose_value=False, callback=keep, help=where)
    js = click.option("--json", is_flag=True, expose_value=False, callback=keep, help="Print JSON.")
    return db(js(command))


def wants_json() -> bool:
    return bool(click.get_current_context().meta.get("json"))


def print_json(value: object) -> None:
    click.echo(json.dumps(value))


def given_location() -> str:
    given: str | None = click.get_current_context().meta.get("db")
    return given or os.environ.get("TRANSCRIPT_DB") or "transcript.db"


def with_store(job: Callable[["Store"], Awaitable[T]], *, writes: bool = False) -> T:
    from transcript import Store, TranscriptError

    async def run() -> T:
        async with Store.open(given_location(), read_only=not writes) as store:
            return await job(store)

    try:
        return asyncio.run(run())
    except BrokenPipeError:
        raise  # click ends quietly
    except (TranscriptError, OSError) as error:
        raise Failure(str(error), _exit_for(error)) from error
    except json.JSONDecodeError as error:
        raise Failure(f"A record is not JSON: {error}. Run `transcript verify`.") from error


def _exit_for(error: Exception) -> Exit:
    from transcript import errors

    codes = {
        errors.InvalidInput: Exit.USAGE,
        errors.NotFound: Exit.NOT_FOUND,
        FileNotFoundError: Exit.NOT_FOUND,
        errors.Conflict: Exit.CONFLICT,
        errors.Unavailable: Exit.OUTAGE,
    }
    return next((code for kind, code in codes.items() if isinstance(error, kind)), Exit.FAILED)
