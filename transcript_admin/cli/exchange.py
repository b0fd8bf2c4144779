"""Bringing transcripts in, and taking them out."""

from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING

import click

from transcript_admin.cli.plumbing import (
    Exit,
    Failure,
    counted,
    print_json,
    safe_line,
    shared_options,
    wants_json,
    with_store,
)

if TYPE_CHECKING:
    from transcript import Store
    from transcript.exchange import Imported

_PROBLEMS_SHOWN = 20


@click.command("import")
@click.argument("paths", nargs=-1, required=True, type=click.Path(path_type=Path))
@click.option("--key", help="The session key for one file. Default: the file's name.")
@click.option("--prefix", default="", help="Put this before every session key.")
@shared_options
def import_(paths: tuple[Path, ...], key: str | None, prefix: str) -> None:
    """Import files and folders. A repeat adds only what is new.

    It reads OpenClaw (SQLite and JSONL), pi, Claude Code, Codex, lists of OpenAI or Anthropic
    messages in JSON or JSONL, openai-agents session databases, and `transcript export` files.
    """
    for path in paths:
        if not path.exists():  # before a store is made for nothing
            raise Failure(f"There is no file or folder {path}. Check the path.", Exit.NOT_FOUND)

    async def job(store: "Store") -> Counter[str]:
        from rich.console import Console
        from rich.progress import Progress

        from transcript.exchange import import_paths

        seen: Counter[str] = Counter()
        console = Console(stderr=True)
        quiet = not console.is_terminal
        with Progress(console=console, transient=True, disable=quiet, redirect_stdout=False) as bar:
            task = bar.add_task("Importing", total=None)

            def advance(done: int, total: int) -> None:
                bar.update(task, completed=done, total=total)

            async for done in import_paths(store, paths, key=key, prefix=prefix, progress=advance):
                seen.update({done.status: 1, "problems": done.problem_count})
                bar.update(task, visible=False, refresh=True)
                print_json(done.to_json()) if wants_json() else _print(done)
                bar.update(task, visible=True)
        return seen

    seen = with_store(job, writes=True)
    if seen["conflict"]:
        raise SystemExit(Exit.CONFLICT)
    if not seen["imported"]:
        raise Failure("Nothing was imported.", Exit.USAGE if seen["refused"] else Exit.NOT_FOUND)
    if seen["problems"] or seen["refused"]:
        raise SystemExit(Exit.PROBLEMS)


def _print(done: "Imported") -> None:
    def warn(text: str) -> None:
        click.echo(safe_line(text), err=True)

    for problem in sorted(done.problems, key=lambda each: each["line"])[:_PROBLEMS_SHOWN]:
        warn(f"{done.path}:{problem['line']}: {problem['reason']}")
    if (more := done.problem_count - _PROBLEMS_SHOWN) > 0:
        warn(f"{done.path}: {counted(more, 'more problem')}; --json lists up to 1,000")
    if done.reason:
        warn(f"{done.path}: {done.status}: {done.reason}")
    counts = {
        "message": done.messages,
        "compaction": done.compactions,
        "reset": done.resets,
        "note": done.notes,
    }
    added = ", ".join(counted(count, noun) for noun, count in counts.items() if count)
    if added or not done.reason:
        parts = [f"added {added}" if added else "nothing new"]
        if done.retracted:
            parts.append(f"{counted(done.retracted, 'message')} retracted")
        if done.problem_count:
            parts.append(counted(done.problem_count, "problem"))
        click.echo(f"{safe_line(done.session_key or '')}: {'; '.join(parts)}")
