"""Putting an engine into an OpenClaw gateway."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

import click

from transcript_admin.cli.hosting import config_options, given_config, running_plugins
from transcript_admin.cli.plumbing import (
    Exit,
    Failure,
    given_location,
    print_json,
    safe_line,
    wants_json,
)

if TYPE_CHECKING:
    from engines import EngineTool
    from transcript import Store


@click.group()
def openclaw() -> None:
    """Run an engine inside an OpenClaw gateway."""


@openclaw.command()
@click.option("--engine", metavar="ID", help="Default: the configuration's, or else lossless.")
@click.option("--openclaw", "program", default="openclaw", help="OpenClaw's command.")
@click.option("--python", default=sys.executable, help="Runs the engine. Default: this one.")
@click.option("--pass-env", metavar="NAME", multiple=True, help="A variable the engine may see.")
@click.option(
    "--output",
    type=click.Path(file_okay=False, path_type=Path),
    help="Only write the plugin, to this folder.",
)
@config_options
def install(
    engine: str | None, program: str, python: str, pass_env: tuple[str, ...], output: Path | None
) -> None:
    """Install the plugin, and select it as the gateway's context engine."""
    from engines import Host
    from engines.adapters.openclaw.package import write_plugin
    from engines.runtime.config import VARIABLE, file_in_use, load_config
    from transcript.db.sqlite import SQLite

    if output is None and shutil.which(program) is None:
        raise Failure(f"There is no command {program!r}. Name it with --openclaw.", Exit.NOT_FOUND)
    if (interpreter := shutil.which(python)) is None:
        raise Failure(f"There is no command {python!r}. Name it with --python.", Exit.NOT_FOUND)

    async def examine(store: "Store") -> tuple[str, list["EngineTool"], Path | None, str]:
        # The gateway runs from another folder, and perhaps as a service with no variables of ours.
        db = str(store.backend.path) if isinstance(store.backend, SQLite) else given_location()
        config = load_config(given_config())
        chosen = engine or config.slot("engine") or "lossless"
        async with Host(store, chosen, config=config, strict=True, background=False) as host:
            status = await host.status()
            if status.active != status.selected:
                raise Failure(f"Engine {chosen!r} would not serve: {status.reason}")
            return chosen, await host.tools(), file_in_use(given_config()), db

    chosen, tools, file, location = running_plugins(examine, writes=True)
    with tempfile.TemporaryDirectory() as scratch:
        folder = output or Path(scratch, "plugin")
        try:
            write_plugin(
                folder,
                python=str(Path(interpreter).absolute()),
                engine=chosen,
                tools=tools,
                variables={"TRANSCRIPT_DB": location} | ({VARIABLE: str(file)} if file else {}),
                pass_variables=pass_env,
            )
        except OSError as error:
            raise Failure(str(error)) from error
        if output is None:
            unattended = ["--force", "--accept-capabilities"]
            command = [program, "plugins", "install", str(folder), *unattended]
            done = subprocess.run(command, stdout=subprocess.PIPE, text=True, errors="replace")
            click.echo(done.stdout, err=True, nl=False)
            if done.returncode:
                raise Failure("OpenClaw did not install the plugin. Its own words are above.")
    if wants_json():
        print_json({"engine": chosen, "tools": [tool.name for tool in tools]})
    elif output is None:
        click.echo(safe_line(f"Installed with engine {chosen}. Restart the gateway to use it."))
    else:
        click.echo(safe_line(f"Wrote the plugin for engine {chosen} to {output}."))
