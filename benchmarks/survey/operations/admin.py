"""The commands, the inspector's pages and the MCP tools."""

# ruff: noqa: E501

import asyncio
import shlex
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib import import_module
from typing import Any

import httpx
from click.testing import CliRunner

from benchmarks.survey import floors as f
from benchmarks.survey.inputs import KEY, NEEDLE, PREFIX
from benchmarks.survey.operations.common import ALL, HISTORY, staged
from benchmarks.survey.operations.hosts import refill
from benchmarks.survey.operations.store import forked, newest_call, rewrite, secret
from benchmarks.survey.site import Job, Operation, Site, Stage, Step, fresh
from benchmarks.workload import WINDOW
from transcript_admin.cli import main
from transcript_admin.web import inspector


def _filled(text: str, s: Site) -> str:
    return text.format(s=s, key=KEY, rare=NEEDLE, prefix=PREFIX, new=fresh(), file=s.new_file())


def command(
    line: str, inputs: str, floor: Job, before: Step | None = None, **rest: Any
) -> Operation:
    """In this process, so without the interpreter's start. Each run opens the store."""

    async def run(s: Site) -> None:
        arguments = _arguments(line, s)
        result = await asyncio.to_thread(
            CliRunner().invoke, main, arguments, catch_exceptions=False
        )
        if result.exit_code:
            raise RuntimeError(result.output[-300:])

    return Operation(_name(line), inputs, floor, run, before, **rest)


def process(line: str, inputs: str) -> Operation:
    async def run(s: Site) -> None:
        await f.python("-m", "transcript_admin", *_arguments(line, s))

    return Operation(f"{_name(line)[:-1]}, as a process)", inputs, f.INTERPRETER, run)


def _arguments(line: str, s: Site) -> list[str]:
    return [*shlex.split(_filled(line, s)), "--db", s.location]


def _name(line: str) -> str:
    name, *words = line.split()
    options = " ".join(word for word in words if "{" not in word)
    return f"transcript {name}{options and f' ({options})'}"


@asynccontextmanager
async def browser(s: Site) -> AsyncIterator[httpx.AsyncClient]:
    async with httpx.AsyncClient(
        transport=httpx.ASGITransport(inspector(s.store, "token")),
        base_url="http://localhost",
        headers={"Authorization": "Bearer token"},
        follow_redirects=True,
    ) as client:
        await client.get("/absent")  # which compiles the templates that all pages share
        yield client


def page(name: str, query: str, inputs: str, floor: Job, before: Step | None = None) -> Operation:
    async def run(s: Site) -> None:
        (await s.via.get(f"{name.split()[0]}?{_filled(query, s)}")).raise_for_status()

    return Operation(f"page {name}", inputs, floor, run, before, browser)


@asynccontextmanager
async def _mcp(s: Site) -> AsyncIterator[Any]:
    server = import_module("transcript_admin.mcp").server(s.store)
    async with import_module("mcp").Client(server) as client:
        await client.list_tools()
        yield client


def tool(name: str, inputs: str, floor: Job, **given: Any) -> Operation:
    async def run(s: Site) -> None:
        filled = {k: _filled(v, s) if isinstance(v, str) else v for k, v in given.items()}
        if (result := await s.via.call_tool(name.split()[0], filled)).is_error:
            raise RuntimeError(result.content)

    return Operation(f"mcp {name}", inputs, floor, run, through=_mcp)


_AT = "key={key}&at={s.entry.seq}"

# fmt: off
TABLE = [
    process("list --json", "many"),
    command("list", HISTORY, f.CONNECT),
    command("show {key}", ALL, f.newest(40)),
    command("show {key} --all", "chinese samples steps", f.EVERYTHING, whole=True),
    command("tail {key}", "long result", f.newest(10)),
    command("search {rare}", HISTORY, f.CONNECT),
    command("search {s.input.query} --any", "long chinese result", f.newest(20)),
    command("history {key} {s.entry.seq}", "long result", f.MESSAGE),
    command("calls {key}", "long", f.CONNECT),
    command("calls {key} {s.ready.number} --json", "long images steps", f.newest(WINDOW), newest_call),
    command("drafts", "many", f.CONNECT),
    command("context {key}", "long chinese samples result", f.COUNTED),
    command("doctor", HISTORY, f.CONNECT),
    command("jobs", "many", f.CONNECT),
    command("migrate", HISTORY, f.CONNECT),
    command("stats", HISTORY, f.SCAN, whole=True),
    command("verify", "chinese", f.FULL_TEXT, whole=True),
    command("backup {file}", "chinese", f.COPY, whole=True),
    *(command(f"export {{key}} -o {{file}} --format {kind}", "chinese samples images result", f.EVERYTHING, whole=True) for kind in ("jsonl", "messages", "markdown", "html")),
    command("prune --older-than 365d --dry-run", "many", f.CONNECT),
    *staged(
        Stage.ADDS,
        command("restore {key} {s.entry.seq}", "long", f.CONNECT, rewrite),
        process("worker --once --prefix {key}", HISTORY),
    ),
    command("compact {key}", "long", f.COUNTED, refill, stage=Stage.HIDES),
    *staged(
        Stage.REMOVES,
        command("erase --conversation {key} --text {s.ready} --yes", "chinese", f.COPY, secret, whole=True),
        command("vacuum", "chinese", f.COPY, whole=True),
        command("fork {key} {new}", "many", f.COPY),
        command("delete {s.ready} --yes", "many", f.COPY, forked),
        command("import {s.source} --key {new}", "chinese samples", f.IMPORT, whole=True),
    ),
    page("/", "", f"{HISTORY} images", f.LISTING),
    page("/ (prefix)", "prefix=user-", "many", f.LISTING),
    page("/ (search)", "q={s.input.query}", "many chinese result", f.newest(20)),
    page("/chat", "key={key}", ALL, f.newest(100)),
    page("/chat (a date)", "key={key}&date={s.entry.created_at:%FT%T.%f}", "long", f.newest(100)),
    page("/chat (a hit)", _AT + "&q={s.input.query}", "long result", f.newest(100)),
    page("/about", "key={key}", "long", f.LISTING),
    page("/live", "key={key}&after={s.entry.id}", "long steps", f.newest(4)),
    page("/entry", _AT, "long images result fanout", f.MESSAGE),
    page("/calls", "key={key}", "long", f.LISTING),
    page("/call", "key={key}&call={s.ready.number}", "long chinese images steps", f.newest(WINDOW), newest_call),
    page("/summaries", "key={key}", "long", f.newest(20)),
    page("/health", "", HISTORY, f.ROW),
    page("/text", _AT, "long result", f.MESSAGE),
    page("/json", _AT, "long images result", f.MESSAGE),
    page("/image", f"{_AT}&n=1", "images", f.MESSAGE),
    tool("list_conversations", "many", f.LISTING),
    tool("read", ALL, f.newest(20), key=KEY, newest_first=True),
    tool("search", f"{HISTORY} chinese result", f.newest(20), query="{s.input.query}"),
    tool("expand", "long images result", f.MESSAGE, key=KEY, id="m{s.entry.seq}"),
]
# fmt: on
