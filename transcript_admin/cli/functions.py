"""Options that name the user's own code: jobs, feeds and the summariser."""

import pkgutil
import sys
from typing import Any

import click

from transcript_admin.cli.errors import Exit, Failure
from transcript_admin.cli.options import F


def summary_options(command: F) -> F:
    own = click.option(
        "--summariser", metavar="MODULE:FUNCTION", help="Default: extractive summaries."
    )
    model = click.option(
        "--summary-model", metavar="PROVIDER:MODEL", help="Instead of --summariser."
    )
    return own(model(command))


def summariser_of(options: dict[str, Any]) -> Any:
    """Takes both of `summary_options` out."""
    own, model = options.pop("summariser"), options.pop("summary_model")
    if own and model:
        raise click.UsageError("Give --summariser or --summary-model, not both.")
    return function(own) if own else model


def function(name: str) -> Any:
    if "" not in sys.path:
        sys.path.append("")  # as `python -m` would find it
    try:
        found = pkgutil.resolve_name(name)
    except Exception as error:
        raise Failure(
            f"Cannot load {name}: {error}. Name it as module:function.", Exit.USAGE
        ) from error
    if not callable(found):
        raise Failure(f"{name} is not a function. Name it as module:function.", Exit.USAGE)
    return found
