"""Bringing transcripts in, and taking them out."""

import os
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, TYPE_CHECKING

import click

from transcript_admin.cli.errors import Exit, Failure
from transcript_admin.cli.options import descendant_options, not_empty, shared_options
from transcript_admin.cli.output import answer, print_json, wants_json
from transcript_admin.cli.stores import complete_key, with_store
from transcript_admin.text import counted, safe_line

if TYPE_CHECKING:
    from transcript import Store
    from transcript.exchange import Imported

_PROBLEMS_SHOWN = 20
_FORMATS = {".jsonl": "jsonl", ".json": "messages", ".md": "markdown", ".html": "html"}


@click.command("import")
@click.argument("paths", nargs=-1, required=True, type=click.Path(path_type=Path))
@click.option("--key", help="The session key for one file. Default: the file's name.")
@click.option("--prefix", default="", callback=not_empty, help="Put this before every session key.")
@shared_options
def import_(paths: tuple[Path, ...], key: str | None, prefix: str) -> None:
    """Import files and folders. A repeat adds only what is new.

    It reads the logs of Claude Code, Codex, Gemini CLI, pi and OpenClaw; the data exports of
    ChatGPT and Claude.ai; lists of OpenAI, Anthropic, Gemini, LangChain or ShareGPT messages in
    JSON or JSONL; openai-agents session databases; and `transcript export` files.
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
                if wants_json():
                    print_json(done.to_json())
                else:
                    _print(done)
                bar.update(task, visible=True)
        return seen

    seen = with_store(job, writes=True)
    if seen.total() - seen["problems"] > 1 and not wants_json():
        click.echo(_totals(seen))
    if seen["conflict"]:
        raise SystemExit(Exit.CONFLICT)
    if seen["refused"] and not seen["imported"]:
        raise SystemExit(Exit.USAGE)
    if not seen["imported"]:
        raise Failure("No transcript was found there. Check the path.", Exit.NOT_FOUND)
    if seen["problems"] or seen["refused"]:
        raise SystemExit(Exit.PROBLEMS)


def _totals(seen: Counter[str]) -> str:
    """The line that explains the exit code, once the reasons have scrolled away."""
    parts = [f"{counted(seen['imported'], 'conversation')} imported"]
    parts += [f"{seen[status]:,} {status}" for status in ("skipped", "refused") if seen[status]]
    parts += [counted(seen["conflict"], "conflict")] if seen["conflict"] else []
    parts += [counted(seen["problems"], "problem")] if seen["problems"] else []
    return f"In all: {', '.join(parts)}."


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
        "draft": done.drafts,
    }
    added = ", ".join(counted(count, noun) for noun, count in counts.items() if count)
    if added or not done.reason:
        parts = [f"added {added}" if added else "nothing new"]
        if done.retracted:
            parts.append(f"{counted(done.retracted, 'message')} retracted")
        if done.problem_count:
            parts.append(counted(done.problem_count, "problem"))
        click.echo(f"{safe_line(done.session_key or '')}: {'; '.join(parts)}")


@click.command()
@click.argument("keys", nargs=-1, shell_complete=complete_key)
@click.option("--prefix", callback=not_empty, help="Every conversation whose key begins with this.")
@click.option("--all", "everything", is_flag=True, help="Every conversation.")
@descendant_options
@click.option(
    "--format",
    "form",
    type=click.Choice(list(_FORMATS.values())),
    help="Default: by the output's suffix, or jsonl, which alone imports back whole.",
)
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    help="A new file. Default: standard output.",
)
@shared_options
def export(
    keys: tuple[str, ...],
    prefix: str | None,
    everything: bool,
    forks: bool,
    subagents: bool,
    form: str | None,
    output: Path | None,
) -> None:
    """Write conversations as JSONL, a message list, Markdown or HTML."""
    form = form or _FORMATS.get(output.suffix.lower() if output else "", "jsonl")
    if [bool(keys), prefix is not None, everything].count(True) != 1:
        raise click.UsageError("Say what to export: session keys, --prefix or --all.")
    if form == "messages" and (len(keys) != 1 or forks or subagents):
        raise click.UsageError("A message list holds one conversation. Give its key alone.")

    async def job(store: "Store") -> int:
        from transcript import DamagedExport, exchange
        from transcript_admin.cli.documents import FORMATS
        from transcript_admin.reports.entries import require

        for key in keys:
            if form != "jsonl" or await store.drafts.get(key) is None:  # which holds drafts too
                await require(store, key)
        select = partial(store.selection, forks=forks, subagents=subagents)
        chosen = [await select(prefix=prefix)] if prefix else [await select(key) for key in keys]
        wanted = list(dict.fromkeys(key for each in chosen for key in each.keys))
        if everything:
            wanted = await exchange.session_keys(store)
        elif prefix:
            _name_left_out("forks", chosen[0].other_forks)
            _name_left_out("subagents", chosen[0].other_subagents)
        if not wanted:
            raise Failure("No conversation matches. See `transcript list`.", Exit.NOT_FOUND)
        with _opened(output) as out:
            if form != "jsonl":
                async for text in FORMATS[form](store, wanted):
                    out.write(text.encode())
                return len(wanted)
            try:
                return await exchange.export(store, wanted, out)
            except DamagedExport as error:  # the file stays, since it holds all the rest
                damage = str(error)
        raise Failure(damage, Exit.PROBLEMS)

    count = with_store(job)
    if output:
        written = {"path": str(output), "format": form, "conversations": count}
        answer(written, f"Wrote {counted(count, 'conversation')} to {output}.")


def _name_left_out(kind: str, keys: list[str]) -> None:
    if keys:
        title = f"These {kind} are outside the prefix, and left out (--{kind} takes them too):"
        click.echo("\n  ".join([title, *map(safe_line, keys)]), err=True)


@contextmanager
def _opened(path: Path | None) -> Iterator[IO[bytes]]:
    """A file is private like the store, replaces nothing, and is removed unless it is whole."""
    if path is None:
        yield sys.stdout.buffer
        sys.stdout.buffer.flush()
        return
    try:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    except FileExistsError:
        raise Failure(f"{path} exists already. Name a new file.", Exit.CONFLICT) from None
    try:
        with os.fdopen(descriptor, "wb") as file:
            yield file
    except BaseException:
        path.unlink()
        raise
