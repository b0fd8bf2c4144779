"""Putting an engine into an OpenClaw gateway."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import click

from transcript_admin.cli.errors import Exit, Failure, explained
from transcript_admin.cli.options import config_options, given_config, given_location
from transcript_admin.cli.output import answer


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
    from engines.adapters.openclaw.package import Child, write_plugin
    from engines.plugins.config import VARIABLE, file_in_use, load_config
    from transcript import absolute_location

    if output is None and shutil.which(program) is None:
        raise Failure(f"There is no command {program!r}. Name it with --openclaw.", Exit.NOT_FOUND)
    if (interpreter := shutil.which(python)) is None:
        raise Failure(f"There is no command {python!r}. Name it with --python.", Exit.NOT_FOUND)

    with explained():
        engine = engine or load_config(given_config()).slot("engine") or "lossless"
        # The gateway runs from another folder, and perhaps as a service with no variables of ours.
        variables = {"TRANSCRIPT_DB": absolute_location(given_location())}
        if file := file_in_use(given_config()):
            variables[VARIABLE] = str(file)
        child = Child(str(Path(interpreter).absolute()), engine, variables, pass_env)
        tools = child.tools()
    with tempfile.TemporaryDirectory() as scratch:
        folder = output or Path(scratch, "plugin")
        with explained():
            write_plugin(folder, child, tools)
        if output is None:
            unattended = ["--force", "--accept-capabilities"]
            command = [program, "plugins", "install", str(folder), *unattended]
            done = subprocess.run(command, stdout=subprocess.PIPE, text=True, errors="replace")
            click.echo(done.stdout, err=True, nl=False)
            if done.returncode:
                raise Failure("OpenClaw did not install the plugin. Its own words are above.")
    installed = f"Installed with engine {engine}. Restart the gateway to use it."
    line = f"Wrote the plugin for engine {engine} to {output}." if output else installed
    answer({"engine": engine, "tools": [tool.name for tool in tools]}, line)
