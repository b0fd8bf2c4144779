"""The newer ways in: LangChain's middleware, the Claude Agent SDK's store, and other dialects."""

import math
import uuid
from collections.abc import Iterator
from dataclasses import replace
from importlib import import_module
from typing import Any

from benchmarks.bench import Bench
from benchmarks.contenders import Ours, langgraph
from benchmarks.contenders.base import WrongAnswer
from benchmarks.lines import Line, growth, versus
from benchmarks.measure import interleave, timed
from benchmarks.workload import Turn, flatten, fresh_turns
from engines import Host
from engines.testing import ScriptedModel
from transcript import Store
from transcript.messages import DIALECTS


async def ways_in(bench: Bench) -> list[Line]:
    return [*await _langchain(bench), *await _claude(bench), *await _dialects(bench)]


async def _langchain(bench: Bench) -> list[Line]:
    """One agent, with our middleware or with a checkpointer that stores each step."""
    create = import_module("langchain.agents").create_agent
    convert = import_module("langchain_core.messages").convert_to_messages
    script: list[Any] = []

    def replies() -> Iterator[Any]:
        while True:
            yield script.pop(0)

    def look_up() -> str:
        """Gives the turn's result."""
        return str(script.pop(0).content)

    fake = import_module("langchain_core.language_models").GenericFakeChatModel
    model = type("Model", (fake,), {"bind_tools": lambda self, *_, **__: self})(messages=replies())

    async def play(agent: Any, thread: str, turn: Turn) -> float:
        asked, *script[:] = convert(turn)
        script[0].tool_calls[0] |= {"name": look_up.__name__, "args": {}}
        config = {"configurable": {"thread_id": thread}}
        durable = {"durability": "sync"} if agent.checkpointer else {}
        elapsed, _ = await timed(agent.ainvoke({"messages": [asked]}, config, **durable))
        if script:
            raise WrongAnswer("The agent took other steps than the script's.")
        return elapsed

    lines, peers = [], [peer for peer in bench.peers if peer is langgraph.Default]
    async with replace(bench, peers=peers).contenders() as contenders:
        agents = {}
        for name, each in contenders.items():
            if isinstance(each, Ours):
                host = await each.cleanup.enter_async_context(Host(each.store))
                ours = import_module("engines.adapters.langchain").Transcripts(host)
                agents[name] = create(model, [look_up], middleware=[ours])
            elif isinstance(each, langgraph.Default):
                agents[name] = create(model, [look_up], checkpointer=each.graph.checkpointer)
        for length in bench.size((8, 80), quick=(2,)):

            async def sample(agent: Any, _: int, length: int = length) -> list[float]:
                thread = uuid.uuid4().hex
                return [await play(agent, thread, turn) for turn in fresh_turns(length)][-8:]

            ms = await interleave(agents, bench.size(5, quick=1), sample, patience=math.inf)
            lines.append(versus(f"LangChain: the last 8 turns of {length}", "ms", ms, 2))
    return lines


async def _claude(bench: Bench) -> list[Line]:
    sizes = {"small": 10, "large": bench.size(2_500, quick=20)}  # turns

    def entries(turns: int) -> list[Any]:
        said = [each["content"] for each in flatten(fresh_turns(turns)) if each["content"]]
        return [
            {"type": "user", "uuid": uuid.uuid4().hex, "message": {"role": "user", "content": text}}
            for text in said
        ]

    async with bench.location() as location, Store.open(location) as store:
        mirror = import_module("engines.adapters.claude_agent_sdk").TranscriptSessionStore(store)
        keys = {name: {"project_key": "p", "session_id": name} for name in sizes}
        for name, turns in sizes.items():
            await mirror.append(keys[name], entries(turns))

        async def append(key: Any, _: int) -> list[float]:
            return [(await timed(mirror.append(key, entries(1))))[0] for _ in range(2)]

        async def load(key: Any, _: int) -> list[float]:
            return [(await timed(mirror.load(key)))[0]]

        lines = []
        for job, target in ((append, 2), (load, None)):
            ms = await interleave(keys, bench.rounds, job)
            name = f"Claude's SDK: {job.__name__}, after {sizes['large']:,} turns"
            lines.append(growth(name, ms["large"], ms["small"], "after 10", target))
    return lines


async def _dialects(bench: Bench) -> list[Line]:
    """A turn of one call, whose history of OpenAI's messages has to be translated."""
    lines = []
    async with bench.location() as location, Store.open(location) as store, Host(store) as host:
        for length in bench.size((8, 80), quick=(2,)):

            async def sample(name: str, _: int, length: int = length) -> list[float]:
                key, history = uuid.uuid4().hex, flatten(fresh_turns(length))
                await store.commit_turn(key, history, advancement_key="history")
                await host.idle()
                return [(await timed(_ask(host, key, name)))[0] for _ in range(5)]

            names = {name: name for name in ("openai-chat", "gemini", "langchain")}
            ms = await interleave(names, bench.rounds, sample)
            plain = ms.pop("openai-chat")
            for name, took in ms.items():
                title = f"{name}: a turn after {length}"
                lines.append(growth(title, took, plain, "openai-chat", 2))
    return lines


async def _ask(host: Host, key: str, dialect: str) -> None:
    model = ScriptedModel(DIALECTS[dialect].assistant_message("Nothing."))
    async with host.turn(key, "And?", advancement_key=uuid.uuid4().hex, dialect=dialect) as turn:
        await turn.call_model(model)
