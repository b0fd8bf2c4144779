"""Installing and selecting plugins. These commands change the configuration, and never a store."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import click

from transcript_admin.cli.errors import explained
from transcript_admin.cli.options import config_options, given_config
from transcript_admin.cli.output import answer, print_json, table, wants_json

if TYPE_CHECKING:
    from engines.plugins.installation import Installation
    from transcript_admin.reports.plugins import PluginRow

_force = click.option(
    "--force", is_flag=True, help="Accept an id that only your application registers."
)


@click.group()
@config_options
def plugins() -> None:
    """Install and select engines and memory plugins."""


@plugins.command("list")
@config_options
def list_() -> None:
    """List plugins, without running any."""
    from engines.plugins.config import load_config
    from transcript_admin.reports.plugins import listing

    with explained():
        rows = listing(load_config(given_config()))
    if wants_json():
        print_json({"plugins": [row.to_json() for row in rows]})
    else:
        table(["Id", "Kind", "State", "From"], map(_row, rows))


def _row(row: "PluginRow") -> list[str | None]:
    marks = {"selected": row.selected, "disabled": not row.enabled, "unusable": row.problem}
    state = ", ".join(mark for mark, holds in marks.items() if holds) or "available"
    origin = row.origin if row.origin == "built-in" else f"{row.origin} {row.location}"
    return [row.id, row.kind, state, row.problem or origin]


@plugins.command()
@click.argument("path", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("-l", "--link", is_flag=True, help="Use the folder where it is, instead of a copy.")
@config_options
def install(path: Path, link: bool) -> None:
    """Install the plugin in a folder that has a plugin.toml."""
    with _installation() as installation:
        manifest = installation.install(path, link=link)
    id = manifest.id
    text = f"{'Linked' if link else 'Installed'} {id}. To use it: transcript plugins select {id}"
    _done(installation, text, id=id, kinds=list(manifest.targets), linked=link)


@plugins.command()
@click.argument("id")
@_force
@config_options
def enable(id: str, force: bool) -> None:
    """Let a plugin run when it is selected."""
    with _installation() as installation:
        installation.set_enabled(id, True, force=force)
    _done(installation, f"Enabled {id}.", id=id, enabled=True)


@plugins.command()
@click.argument("id")
@_force
@config_options
def disable(id: str, force: bool) -> None:
    """Keep a plugin from running. It keeps its slot and its settings."""
    with _installation() as installation:
        installation.set_enabled(id, False, force=force)
    _done(installation, f"Disabled {id}.", id=id, enabled=False)


@plugins.command()
@click.argument("id")
@click.option("--memory", is_flag=True, help="Fill the memory slot. `none` empties it.")
@_force
@config_options
def select(id: str, memory: bool, force: bool) -> None:
    """Choose the engine, or the memory plugin, for hosts that start from now on."""
    from engines.plugins.choice import Plugins
    from engines.plugins.config import load_config
    from engines.plugins.registry import NOUN

    with _installation() as installation:
        kind = installation.select(id, "memory" if memory else None, force=force)
        off = Plugins(load_config(installation.file)).why_off(kind, id)
    text = f"Selected {id} as the {NOUN[kind]}." + (f" But {off}." if off else "")
    _done(installation, text, id=id, kind=kind, enabled=off is None)


@plugins.command()
@click.argument("id")
@config_options
def uninstall(id: str) -> None:
    """Remove a plugin and reset its slot. A linked folder is left as it is."""
    from engines.plugins.registry import NOUN, UNSELECTED

    with _installation() as installation:
        reset, deleted, kept, package = installation.uninstall(id)
    said = [f"To remove {id}, uninstall the package {package}." if package else f"Removed {id}."]
    said += [f"Its folder {kept} is untouched."] if kept else []
    said += [f"The {NOUN[kind]} is now {UNSELECTED[kind]}." for kind in reset]
    folders = {"deleted": deleted and str(deleted), "kept": kept and str(kept)}
    _done(installation, " ".join(said), id=id, reset=reset, package=package, **folders)


@contextmanager
def _installation() -> Iterator["Installation"]:
    from engines.plugins.config import config_file
    from engines.plugins.installation import Installation

    with explained():
        yield Installation(config_file(given_config()))


def _done(installation: "Installation", text: str, **facts: object) -> None:
    answer({**facts, "config": str(installation.file)}, text)
