"""`transcript api` as a real process: what its proxy adds, its rate of commits, and each route."""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from itertools import count, cycle
from statistics import median
from time import process_time
from typing import Any

from benchmarks.bench import Bench
from benchmarks.lines import Line, growth, share
from benchmarks.measure import interleave, timed, within
from benchmarks.serving import Connection, connected, request, running
from benchmarks.workload import WINDOW, Turn, fresh_turns, make_turns
from transcript import Store

CLIENTS = 64
_BARE, _DIRECT = "a bare route", "the upstream itself"
_serial = count()


@dataclass
class Served:
    store: Store
    url: str
    baseline: str
    token: str

    async def conversation(self, turns: int) -> str:
        id = f"conv_{next(_serial)}"
        for number, turn in enumerate(fresh_turns(turns)):
            await self.store.commit_turn(f"u/{id}", _items(turn), advancement_key=f"t{number}")
        await self.store.index()
        return id


async def over_http(bench: Bench) -> list[Line]:
    lines = []
    for part in (first_token, commits, routes):
        async with _served(bench) as served:
            lines += await part(bench, served)
    return lines


@asynccontextmanager
async def _served(bench: Bench) -> AsyncIterator[Served]:
    async with bench.location() as location, Store.open(location) as store:
        token = await store.tokens.create(prefix="u/")
        command = "transcript_admin", "api", "--db", location, "--port", "0", "--upstream"
        async with running("benchmarks.serving") as baseline, running(*command, baseline) as url:
            yield Served(store, url, baseline, token)


async def first_token(bench: Bench, served: Served) -> list[Line]:
    """The upstream itself is sent the whole request that the proxy made, ready as bytes."""
    lines = []
    async with connected(served.url) as proxy, connected(served.baseline) as upstream:

        def ask(id: str) -> bytes:
            body = {"conversation": id, "model": "m", "input": "And next?", "stream": True}
            return request(served.token, "POST /v1/responses", body, f"k{next(_serial)}")

        async def sample(entrant: tuple[Connection, list[list[bytes]]], number: int) -> list[float]:
            connection, rounds = entrant
            return [await _until_the_first(connection, each) for each in rounds[number]]

        for turns in (2, bench.size(WINDOW // 4, quick=10)):
            proxied, direct, each = [], [], bench.size(10, quick=3)
            for _ in range(bench.rounds):
                id = await served.conversation(turns)
                await proxy.ask(ask(id))  # the first fills the replica's cache
                whole = json.loads((await upstream.ask(request("", "GET /last"))).body)
                proxied.append([ask(id) for _ in range(each)])
                direct.append([request("", "POST /v1/responses", whole)] * each)
            entrants = {"ours": (proxy, proxied), _DIRECT: (upstream, direct)}
            figures = await interleave(entrants, bench.rounds, sample, patience=60)
            size = f"{len(whole['input'])} items, {len(direct[0][0]) / 1000:.0f} KB"
            note = f"{figures['ours']:.2f} ms, against {figures[_DIRECT]:.2f} from {_DIRECT}"
            added = figures["ours"] - figures[_DIRECT]
            lines.append(Line(f"added to the first token: {size}", "ms", added, 10, notes=(note,)))
    return lines


async def _until_the_first(connection: Connection, asked: bytes) -> float:
    answer = await connection.ask(asked)
    if answer.first_token is None or b"response.completed" not in answer.body:
        raise RuntimeError(f"The stream is not whole: {answer.body[-300:]!r}")
    return answer.first_token


async def commits(bench: Bench, served: Served) -> list[Line]:
    """Both get the same bytes. A round lasts long enough for the replica to be indexing in it."""
    turns, done, busy = make_turns(CLIENTS * 5), dict[str, int](), list[float]()

    def halves(n: int) -> tuple[bytes, bytes]:
        body = {"conversation": f"u/{n % CLIENTS}", "messages": turns[n]}
        before, _, after = request(served.token, "POST /api/commit", body, "{}").partition(b"{}")
        return before, after

    ready = [*map(halves, range(len(turns)))]

    async def client(url: str, connection: Connection, n: int, seconds: float) -> None:
        for before, after in within(seconds, cycle(ready[n::CLIENTS])):
            await connection.ask(b"%bk%d%b" % (before, next(_serial), after))
            done[url] = done.get(url, 0) + 1

    async def sample(url: str, _: int) -> list[float]:
        async with AsyncExitStack() as stack:
            opened = [await stack.enter_async_context(connected(url)) for _ in range(CLIENTS)]
            for seconds in (0, bench.size(3, quick=0.1)):  # the first sets up conversations
                before, spent = done.get(url, 0), process_time()
                clients = (client(url, each, n, seconds) for n, each in enumerate(opened))
                elapsed, _all = await timed(asyncio.gather(*clients))
            if url == served.baseline:
                busy.append((process_time() - spent) * 1000 / elapsed)
        await served.store.index()  # or the replica would catch up on the bare route's time
        return [(done[url] - before) / elapsed * 1000]

    entrants = {"ours": served.url, _BARE: served.baseline}
    figures = await interleave(entrants, bench.size(5, quick=2), sample, patience=60)
    listed = await served.store.conversations(limit=CLIENTS)
    if sum(each.turns for each in listed.items) != done[served.url]:
        raise RuntimeError("The store does not hold the turns that were acknowledged.")
    return [
        share(f"commits from {CLIENTS} clients", figures["ours"], figures[_BARE], _BARE, 0.5),
        Line(f"the clients' share of a core, at {_BARE}", "%", median(busy) * 100, 80),
    ]


async def routes(bench: Bench, served: Served) -> list[Line]:
    """Each is asked once. An earlier round has paid for imports and prepared statements."""
    many = bench.size(2_500, quick=25)
    async with connected(served.url) as connection:
        _, small, large = [await _each_route(served, connection, each) for each in (2, 2, many)]
    return [
        growth(f"{name}, {many * 4:,} messages", large[name], small[name], "8 messages", None)
        for name in small
    ]


async def _each_route(served: Served, connection: Connection, turns: int) -> dict[str, float]:
    id, times = await served.conversation(turns), {}
    about, query = {"conversation": f"u/{id}"}, f"?conversation=u/{id}"
    path, said = f"/v1/conversations/{id}", {"role": "user", "content": "Thank you."}

    async def ask(name: str, route: str, body: Any = None) -> Any:
        asked = request(served.token, route, body, f"k{next(_serial)}")
        times[name], answer = await timed(connection.ask(asked))
        return json.loads(answer.body)

    await ask("health", "GET /health")
    await ask("list", "GET /api/list")
    first = (await ask("read", f"GET /api/read{query}"))["entries"][0]
    await ask("window", f"GET /api/window{query}")
    await ask("search", f"GET /api/search{query}&query=object")
    await ask("assemble", "POST /api/assemble", about | {"prompt": "And next?"})
    change = {"entry_id": first["id"], "message": first["message"] | said}
    await ask("rewrite", "POST /api/rewrite", about | {"replacements": [change]})
    await ask("commit", "POST /api/commit", about | {"messages": _items(fresh_turns(1)[0])})
    await ask("compact", "POST /api/compact", about | {"force": True})
    await ask("create conversation", "POST /v1/conversations", {"items": [said]})
    await ask("get conversation", f"GET {path}")
    await ask("update conversation", f"POST {path}", {"metadata": {"topic": "files"}})
    await ask("create items", f"POST {path}/items", {"items": [said]})
    oldest = (await ask("list items", f"GET {path}/items?order=asc"))["data"]
    await ask("get item, by its place", f"GET {path}/items/{oldest[0]['id']}")
    await ask("get the oldest item, by its own id", f"GET {path}/items/{oldest[1]['id']}")
    await ask("delete item", f"DELETE {path}/items/{oldest[0]['id']}")
    await ask("delete conversation", f"DELETE {path}")
    other = await served.conversation(turns)
    await ask("delete", "POST /api/delete", {"conversation": f"u/{other}"})
    return times


def _items(turn: Turn) -> Turn:
    """As OpenAI's Responses has it."""
    question, asking, result, reply = turn
    [call] = asking["tool_calls"]
    link, text = {"call_id": call["id"]}, {"text": reply["content"], "annotations": []}
    return [
        {"type": "message", **question},
        {"type": "function_call", "id": f"fc_{call['id']}", **link, **call["function"]},
        {"type": "function_call_output", "output": result["content"], **link},
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", **text}]},
    ]
