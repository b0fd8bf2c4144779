"""The adapters. Each framework is imported by name, and runs its own scripted model."""

# ruff: noqa: E501

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from importlib import import_module
from typing import Any

from benchmarks.contenders.base import WrongAnswer
from benchmarks.contenders.openai_agents import Transcript
from benchmarks.survey import floors as f
from benchmarks.survey.inputs import KEY
from benchmarks.survey.operations.common import ALL, HISTORY, committed
from benchmarks.survey.operations.hosts import PROMPT
from benchmarks.survey.site import Job, Site, Stage, fresh
from benchmarks.survey.site import Operation as Op
from benchmarks.workload import BUDGET, WINDOW
from engines import Host
from engines.adapters.blocking import Blocking
from engines.adapters.openclaw.bridge import Bridge
from transcript.messages import DIALECTS
from transcript.models import Json

_OPENCLAW = DIALECTS["openclaw"]


@asynccontextmanager
async def _sessions(s: Site) -> AsyncIterator[Transcript]:
    async with Transcript(s.location) as sessions:
        yield sessions


@asynccontextmanager
async def _host(s: Site) -> AsyncIterator[Host]:
    async with Host(s.store) as host:
        yield host


@asynccontextmanager
async def _blocking(s: Site) -> AsyncIterator[Blocking]:
    blocking = Blocking(s.location)
    try:
        yield blocking
    finally:
        await asyncio.to_thread(blocking.close)


def _sdk_agent(**options: Any) -> Any:
    testing = import_module("agents.testing")
    model = testing.ScriptedModel([[testing.assistant_message("Nothing.")]])
    return import_module("agents").Agent(name="Assistant", model=model, **options)


async def _sdk_turn(s: Site) -> None:
    session = import_module("engines.adapters.openai_agents").TranscriptSession("sdk", s.via)
    agent, config = _sdk_agent(tools=await session.tools()), session.run_config()
    async with session.turn(PROMPT, advancement_key=fresh()):
        await import_module("agents").Runner.run(agent, PROMPT, session=session, run_config=config)


async def _sdk_peer(s: Site) -> None:
    await import_module("agents").Runner.run(_sdk_agent(), PROMPT, session=s.via.session("sdk"))


async def _pydantic_run(s: Site) -> None:
    ours = [import_module("engines.adapters.pydantic_ai").Transcripts(s.via)] if s.via else []
    model = import_module("pydantic_ai.models.test").TestModel()
    agent = import_module("pydantic_ai").Agent(model, capabilities=ours)
    await agent.run(PROMPT, conversation_id="pydantic", run_id=fresh())


class _Gateway:
    """OpenClaw's side of the bridge, in this process: a session that pages by position."""

    def __init__(self, host: Host) -> None:
        self._said: list[Json] = []
        self._key, self._bridge = fresh(), Bridge(host, self._page)

    async def turn(self, request: str, reply: str) -> None:
        await self._call("assemble", tokenBudget=BUDGET, prompt=request)
        first = len(self._said)
        for message in (_OPENCLAW.user_message(request), _OPENCLAW.assistant_message(reply)):
            at = len(self._said)
            place = {"id": f"e{at}", "entryId": f"e{at}", "parentId": f"e{at - 1}", "seq": at + 1}
            self._said.append(place | {"type": "message", "message": message})
        turn = {"advancementKey": fresh(), "firstEntryId": f"e{first}", "lastPosition": first + 1}
        if await self._call("commitTurn", **turn, current=True) != {"status": "committed"}:
            raise WrongAnswer("The bridge did not store the turn.")
        await self._call("maintain")

    async def _call(self, method: str, **params: Any) -> Any:
        shared = {"conversation": self._key, "sessionId": "one"}
        return await self._bridge.handle(method, shared | params)

    async def _page(self, what: str, params: Json) -> Json:
        rows = self._said[int(params["cursor"] or 0) :]
        listed = "entries" if what == "messages" else what
        return {"kind": "page", "cursor": str(len(self._said)), listed: rows}


@asynccontextmanager
async def _gateway(s: Site) -> AsyncIterator[_Gateway]:
    async with Host(s.store, background=False) as host:
        gateway = _Gateway(host)
        for turn in s.turns:
            await gateway.turn(turn[0]["content"], turn[-1]["content"])
        yield gateway


def _blocking_read(s: Site) -> None:
    s.via.run(lambda host: host.store.window(KEY, last=WINDOW))


_SDK_RUN = Job("peer: a run with its session", _sdk_peer, through=f.PEER_COMMIT.through)
_BARE_RUN = Job("a run that stores nothing", _pydantic_run)
_Session = partial(Op, through=_sessions)

# fmt: off
TABLE = [
    _Session("session.get_items", ALL, f.PEER_WINDOW, lambda s: s.via.load(KEY, WINDOW)),
    _Session("session.add_items", ALL, f.PEER_COMMIT, lambda s: s.via.commit(fresh(), s.turn), stage=Stage.ADDS),
    _Session("session.pop_item", HISTORY, f.PEER_POP, lambda s: s.via.session(KEY).pop_item(), stage=Stage.HIDES),
    _Session("session.clear_session", HISTORY, f.PEER_CLEAR, lambda s: s.via.session(KEY).clear_session(), committed, stage=Stage.REMOVES),
    Op("session.turn + session.tools + session.run_config", HISTORY, _SDK_RUN, _sdk_turn, through=_host, stage=Stage.ADDS),
    Op("pydantic_ai.run", HISTORY, _BARE_RUN, _pydantic_run, through=_host, stage=Stage.ADDS),
    Op("openclaw.assemble + openclaw.commitTurn + openclaw.maintain", HISTORY, f.SYNC_STEPS, lambda s: s.via.turn(PROMPT, "Nothing."), through=_gateway, stage=Stage.ADDS),
    Op("blocking.run + blocking.close (last 400)", HISTORY, f.PEER_WINDOW, lambda s: asyncio.to_thread(_blocking_read, s), through=_blocking),
]
# fmt: on
