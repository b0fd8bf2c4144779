"""The host with each engine, and workers."""

# ruff: noqa: E501

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from hashlib import shake_128
from typing import Any

from benchmarks.survey import floors as f
from benchmarks.survey.inputs import ENGINES, KEY, NEEDLE
from benchmarks.survey.operations.common import ALL, HISTORY, committed, staged
from benchmarks.survey.operations.store import drafted, forked
from benchmarks.survey.site import Interface, Site, Stage, fresh
from benchmarks.survey.site import Operation as Op
from engines import Host, Worker
from engines.builtin.jobs import shrink
from engines.builtin.retrieval import Retrieval
from engines.testing import ScriptedModel
from transcript.messages import dialect_of, role_of

PROMPT = "What did we decide about the return value of the function?"


def hosted(engine: Any, **options: Any) -> Interface:
    @asynccontextmanager
    async def host(s: Site) -> AsyncIterator[Host]:
        async with Host(s.store, engine, dialect=dialect_of(s.turn[-1]), **options) as opened:
            yield opened

    return host


async def _summarise(_: object) -> str:
    return "They talked."


def _embed(texts: list[str]) -> list[list[int]]:
    return [[byte - 128 for byte in shake_128(text.encode()).digest(256)] for text in texts]


async def _embedded(s: Site) -> None:
    await s.via.compact(KEY)
    await s.via.catch_up(KEY)
    await s.via.idle()


async def _start(s: Site) -> None:
    host = Host(s.store, "lossless")
    await host.__aenter__()
    await host.engine(), await host.tools(), await host.status(), await host.sweep()
    await host.idle()
    await host.close()


async def _play(s: Site) -> None:
    async with s.via.turn(s.sink(), s.turn[0], advancement_key=fresh()) as turn:
        for message in s.turn[1:]:
            if role_of(message) == "assistant":
                await turn.call_model(ScriptedModel(message))
                pending = iter(turn.pending_calls)
            else:
                await turn.add_result(next(pending), message)
        turn.finish()


async def _own_loop(s: Site) -> None:
    async with s.via.turn(KEY, PROMPT, advancement_key=fresh()) as turn:
        await turn.assemble()
        await turn.add(s.turn[-1])


async def _overflow(s: Site) -> None:
    async with s.via.turn(KEY, PROMPT, advancement_key=fresh()) as turn:
        size = (await turn.assemble()).estimated_tokens
        await turn.recover(RuntimeError(f"prompt is too long: {size} tokens > {size - 1} maximum"))
        await turn.discard()


async def _resume(s: Site) -> None:
    async with s.via.resume(s.ready) as turn:
        await turn.abort()


async def _subagent(s: Site) -> None:
    await s.via.spawn(KEY, child := fresh())
    await s.via.end_subagent(child)


async def _recall(name: str, s: Site) -> None:
    call_id = s.turn[2]["tool_call_id"] if name == "history_result" else ""
    given = {"query": NEEDLE, "id": f"m{s.entry.seq}", "turn": s.turn_key, "call_id": call_id}
    if (answer := await s.via.use_tool(KEY, name, given)).startswith("Error"):
        raise RuntimeError(answer)


async def refill(s: Site) -> None:
    """A fresh session of the input's last turns, so that there is as much to compact each time."""
    await s.store.reset(KEY)
    for turn in s.turns[-100:]:
        await s.store.commit_turn(KEY, turn, advancement_key=fresh())


async def _catch_up(s: Site) -> None:
    await s.via.catch_up(s.ready)
    await s.via.idle()


async def _work(s: Site, engine: str = "legacy", **options: Any) -> None:
    worker = await Worker(s.store, engine, **options).__aenter__()
    await worker.run_once()
    await worker.close()
    if worker.failed:
        raise RuntimeError("The worker failed.")


async def _copied(s: Site) -> str:
    """A copy that is indexed, so that only the job is due."""
    await s.store.index([key := await forked(s)])
    return key


# fmt: off
def _with_engine(engine: str) -> list[Op]:
    op = partial(Op, through=hosted(engine))
    return [
        op(f"host.assemble ({engine})", ALL, f.COUNTED, lambda s: s.via.assemble(KEY, prompt=PROMPT, compact=False)),
        op(f"host.turn + turn.call_model + turn.add_result + turn.finish ({engine})", ALL, f.SYNC_STEPS, _play, stage=Stage.ADDS),
        op(f"host.compact ({engine})", "long chinese samples result steps", f.COUNTED, lambda s: s.via.compact(KEY, force=True), refill, stage=Stage.HIDES),
        op(f"host.catch_up + host.idle ({engine}, from the start)", "chinese samples", f.ALL_COUNTED, _catch_up, forked, whole=True, stage=Stage.ADDS),
        Op(f"worker.run_once + worker.close ({engine}, one turn)", HISTORY, f.SYNC_STEPS, partial(_work, engine=engine, prefix=KEY), committed, stage=Stage.ADDS),
    ]


_Legacy, _Lossless = partial(Op, through=hosted("legacy")), partial(Op, through=hosted("lossless"))
TABLE = [
    Op("host.engine + host.tools + host.status + host.sweep + host.close", HISTORY, f.ROW, _start),
    _Lossless("host.use_tool (history_search)", "long", f.newest(1), partial(_recall, "history_search")),
    _Lossless("host.use_tool (history_describe)", "long", f.MESSAGE, partial(_recall, "history_describe")),
    _Lossless("host.use_tool (history_expand)", "long result", f.MESSAGE, partial(_recall, "history_expand")),
    _Lossless("host.use_tool (history_result)", "long result", f.MESSAGE, partial(_recall, "history_result")),
    *(each for engine in ENGINES for each in _with_engine(engine)),
    *staged(
        Stage.ADDS,
        _Legacy("turn.assemble + turn.add", HISTORY, f.SYNC_STEPS, _own_loop),
        _Legacy("host.resume + turn.abort", "many result steps", f.SYNC_TURN, _resume, drafted),
        _Legacy("host.spawn + host.end_subagent", HISTORY, f.SYNC, _subagent),
        Op("worker.run_once (the shrink job, from the start)", "result steps", f.EVERYTHING, lambda s: _work(s, jobs=[shrink], prefix=s.ready), _copied, whole=True),
    ),
    Op("host.assemble (retrieval, with vectors)", "plain", f.newest(20), lambda s: s.via.assemble(KEY, prompt=PROMPT), _embedded, hosted(partial(Retrieval, embed=_embed)), stage=Stage.HIDES),
    Op("host.compact (with a summariser)", "long", f.COUNTED, lambda s: s.via.compact(KEY, force=True), refill, hosted("legacy", summariser=_summarise), stage=Stage.HIDES),
    _Legacy("turn.recover + turn.discard", "long", f.COUNTED, _overflow, refill, stage=Stage.HIDES),
]
# fmt: on
