"""Bringing transcripts in."""

from pathlib import Path

import click

from transcript_admin.cli.plumbing import (
    print_json,
    safe_line,
    shared_options,
    wants_json,
    with_store,
)


@click.command("import")
@click.argument("path", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--key", help="The session key. Default: the file's name.")
@shared_options
def import_(path: Path, key: str | None) -> None:
    """Import a pi or OpenClaw JSONL file. A repeat adds only what is new."""
    from transcript.exchange import pi, writer

    name = path.stem if key is None else key
    done = with_store(lambda store: writer.write(store, name, pi.read(path)), writes=True)
    if wants_json():
        print_json(done.to_json())
        return
    for problem in done.problems:
        click.echo(safe_line(f"Line {problem['line']}: {problem['reason']}"), err=True)
    click.echo(
        f"{safe_line(name)}: added {done.messages:,} messages, {done.compactions} compactions, "
        f"{done.resets} resets and {done.notes} notes; {done.problem_count} problems."
    )
