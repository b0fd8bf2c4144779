"""What an operator's commands and pages cost in a large store, against a small one."""

import asyncio
import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial

import httpx
from click.testing import CliRunner

from benchmarks.bench import Bench
from benchmarks.lines import Line, growth
from benchmarks.measure import interleave, timed
from benchmarks.workload import make_turns, record_call
from engines import Host
from engines.testing import ScriptedModel
from transcript import Store
from transcript_admin.cli import main
from transcript_admin.web import inspector
from transcript_admin.web.query import link

_FILLER = 100  # short messages in each turn of the past; ordinary turns would take an hour
_RECENT = 50  # ordinary turns, through a host, with which both stores end
_NEEDLE = "zanzibar"


@dataclass
class _Site:
    location: str
    client: httpx.AsyncClient
    pages: dict[str, str]


async def operating(bench: Bench) -> list[Line]:
    sizes = bench.size((10_000, 1_000_000), quick=(6_000, 18_000))

    async def command(arguments: list[str], site: _Site) -> None:
        result = await asyncio.to_thread(
            CliRunner().invoke, main, [*arguments, "--db", site.location], catch_exceptions=False
        )
        if result.exit_code or "chat" not in result.stdout:
            raise RuntimeError(f"{arguments[0]} printed: {result.output}")

    async def page(name: str, site: _Site) -> None:
        (await site.client.get(site.pages[name])).raise_for_status()

    async def sample(job: Callable[[_Site], Awaitable[None]], site: _Site, _: int) -> list[float]:
        return [(await timed(job(site)))[0] for _ in range(bench.size(3, quick=1))]

    async with bench.location() as here, bench.location() as there:
        pages = [await _fill(here, sizes[0]), await _fill(there, sizes[1])]
        async with (
            Store.open(here, read_only=True) as small,
            Store.open(there, read_only=True) as large,
            _client(small) as near,
            _client(large) as far,
        ):
            sites = {"small": _Site(here, near, pages[0]), "large": _Site(there, far, pages[1])}
            jobs = {
                "transcript list": partial(command, ["list", "--limit", "30"]),
                "transcript show": partial(command, ["show", "chat"]),
                **{f"page: {name}": partial(page, name) for name in pages[0]},
            }
            lines = []
            for name, job in jobs.items():
                await job(sites["small"])  # which compiles its templates
                rounds = bench.size(7, quick=3)
                ms = await interleave(sites, rounds, partial(sample, job), patience=math.inf)
                title = f"at {sizes[1]:,}: {name}"
                lines.append(growth(title, ms["large"], ms["small"], f"at {sizes[0]:,}", 2))
    return lines


def _client(store: Store) -> httpx.AsyncClient:
    return httpx.AsyncClient(
        transport=httpx.ASGITransport(inspector(store, "token")),
        base_url="http://localhost",
        headers={"Authorization": "Bearer token"},
        follow_redirects=True,
    )


async def _fill(location: str, entries: int) -> dict[str, str]:
    """Half go in one conversation, with calls and compactions, and half in many. Returns pages."""
    roles = ("user", "assistant")
    filler = [{"role": roles[n % 2], "content": f"Step {n}."} for n in range(_FILLER)]
    async with Store.open(location) as store:
        for number in range(entries // _FILLER // 2):
            key = f"old-{number}"
            result, _ = await asyncio.gather(
                store.commit_turn("chat", filler, advancement_key=key),
                store.commit_turn(f"other/{number}", filler, advancement_key=key),
            )
            await record_call(store, "chat", budget=8000)
            if number % 2:
                await store.create_successor(result.target, summary="Steps were taken.")
        lately = datetime.now(UTC).isoformat()
        async with Host(store, "lossless", token_budget=8_000) as host:
            for number, (ask, call, output, reply) in enumerate(make_turns(_RECENT)):
                model = ScriptedModel(call, reply)
                text = f"{_NEEDLE} {ask['content']}"
                async with host.turn("chat", text, advancement_key=f"new-{number}") as turn:
                    await turn.call_model(model)
                    await turn.add(output)
                    await turn.call_model(model)
                await host.idle()
        await store.index()
        [last] = (await store.read("chat", newest_first=True, limit=1)).entries
        [newest] = await store.calls.list("chat", limit=1)
        [hit] = await store.search(_NEEDLE, conversation="chat", limit=1)
        middle = await store.entry("chat", last.seq // 2)
    chat = partial(link, key="chat")
    return {
        "list": "/",
        "search": link("/", q=_NEEDLE),
        "newest entries": chat("/chat"),
        "a date": chat("/chat", date=middle.created_at.isoformat()),
        "a hit": chat("/chat", at=hit.entry.id, q=_NEEDLE),
        "side panel": chat("/about"),
        "new turns": chat("/live", after=last.id),
        "entry": chat("/entry", at=last.id),
        "calls": chat("/calls"),
        "one call": chat("/call", call=newest.number),
        "summaries": chat("/summaries"),
        "usage of a period": link("/usage", since=lately),
        "one conversation's usage": chat("/usage", since=lately),
        "health": "/health",
    }
