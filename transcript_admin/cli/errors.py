"""How a command fails: one line on standard error, and an exit code that tells the kind."""

import errno
import json
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum

import click

from transcript_admin.text import safe_line


class Exit(IntEnum):
    FAILED = 1
    USAGE = 2
    NOT_FOUND = 3
    CONFLICT = 4
    OUTAGE = 5
    PROBLEMS = 6


class Failure(click.ClickException):
    def __init__(self, message: str, code: Exit = Exit.FAILED) -> None:
        super().__init__(safe_line(message))
        self.exit_code = code  # type: ignore[misc]  # click reads it from the instance


def unconfirmed() -> Failure:
    return Failure("Nothing was changed. Add --yes to go ahead.", Exit.USAGE)


@contextmanager
def port_in_use(port: int) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            raise
        raise Failure(f"Port {port} is in use. Pass another, or --port 0 for any.") from error


@contextmanager
def explained() -> Iterator[None]:
    """Turn the errors that an operator can act on into failures."""
    from transcript import Conflict, InvalidInput, NotFound, TranscriptError, Unavailable

    codes = {
        InvalidInput: Exit.USAGE,
        NotFound: Exit.NOT_FOUND,
        FileNotFoundError: Exit.NOT_FOUND,
        Conflict: Exit.CONFLICT,
        Unavailable: Exit.OUTAGE,
    }
    try:
        yield
    except BrokenPipeError:
        raise  # click ends quietly
    except (TranscriptError, OSError, UnicodeError) as error:
        code = next((code for kind, code in codes.items() if isinstance(error, kind)), Exit.FAILED)
        raise Failure(str(error), code) from error
    except json.JSONDecodeError as error:
        raise Failure(f"A record is not JSON: {error}. Run `transcript verify`.") from error
