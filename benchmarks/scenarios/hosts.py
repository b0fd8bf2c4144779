"""Assembling contexts and running whole turns, through a host with default settings."""

import asyncio
import math
import uuid
from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from itertools import cycle, islice
from typing import Any

from benchmarks.bench import Bench
from benchmarks.contenders import Contender, Ours
from benchmarks.contenders.base import WrongAnswer
from benchmarks.lines import Line, growth, versus
from benchmarks.measure import interleave, timed
from benchmarks.workload import BUDGET, Message, Turn, flatten, make_turns
from engines import Host
from engines.testing import ScriptedModel
from transcript.messages import count_text, count_tokens

SHORT = 1_000
_FILLER = 100  # messages in each turn of the distant past


async def warm_assembly(bench: Bench) -> list[Line]:
    """The peer's best case: it loads nothing that it then drops, and it too keeps its counts."""
    budget = bench.size(BUDGET, quick=10_000)
    history: list[Turn] = []
    for turn in make_turns(400):
        if sum(map(count_tokens, flatten([*history, turn]))) > budget:
            break
        history.append(turn)
    messages = flatten(history)
    trim = _trimmer(messages, budget)

    async with bench.contenders() as contenders:
        for contender in contenders.values():
            await contender.seed("chat", history)
        ours = contenders[Ours.name]
        assert isinstance(ours, Ours)
        async with Host(ours.store, "legacy") as host:

            async def assemble(contender: Contender) -> list[Any]:
                if contender is ours:
                    return (await host.assemble("chat", token_budget=budget)).messages
                await contender.load("chat")  # in its own types, whose conversion is not timed
                return trim()

            async def sample(contender: Contender, _: int) -> list[float]:
                runs = [
                    await timed(assemble(contender)) for _ in range(12 if contender is ours else 3)
                ]
                if not 0.9 * len(messages) <= len(runs[-1][1]) <= len(messages):
                    raise WrongAnswer(f"{contender.name} assembled {len(runs[-1][1])} messages.")
                return [elapsed for elapsed, _ in runs[1:]]

            figures = await interleave(contenders, bench.rounds, sample)
    return [versus(f"assemble {budget:,} tokens, warm", "ms", figures, 2)]


async def whole_turns(bench: Bench) -> list[Line]:
    """A turn of two model calls and a tool, timed over several cycles of pruning and compaction."""
    entries = bench.size(100_000, quick=5_000)
    recent = make_turns(SHORT // 4)

    async def sample(host: Host, number: int) -> list[float]:
        turns = make_turns(bench.size(40, quick=5), number + 1)
        return [(await timed(play(host, "chat", turn)))[0] for turn in turns]

    async with (
        bench.location() as here,
        bench.location() as there,
        Ours(here) as short,
        Ours(there) as long,
    ):
        filler = cycle(flatten(recent))
        for _ in range((entries - SHORT) // _FILLER):
            await long.commit("chat", list(islice(filler, _FILLER)))
        await asyncio.gather(short.seed("chat", recent), long.seed("chat", recent))
        async with Host(short.store, "legacy") as young, Host(long.store, "legacy") as old:
            for host in (young, old):  # both start from a session of the same size
                await host.compact("chat", force=True)
                await host.idle()
            pair = {"short": young, "long": old}
            ms = await interleave(pair, bench.rounds, sample, patience=math.inf)
    return [growth(f"at {entries:,}: a whole turn", ms["long"], ms["short"], f"at {SHORT:,}", 1.3)]


async def play(
    host: Host, key: str, recorded: Turn, kind: type[ScriptedModel] = ScriptedModel
) -> ScriptedModel:
    request, call, result, answer = recorded
    model = kind(call, answer)
    async with host.turn(key, request, advancement_key=uuid.uuid4().hex) as turn:
        while not turn.done:
            for pending in turn.pending_calls:
                await turn.add_result(pending, result)
            await turn.call_model(model)
    return model


def _trimmer(messages: list[Message], budget: int) -> Callable[[], list[Any]]:
    langchain, counted = import_module("langchain_core.messages"), cache(count_text)

    def tokens(some: list[Any]) -> int:
        return sum(counted(each.content) for each in some)  # under our count, so all of it fits

    options = {"max_tokens": budget, "token_counter": tokens, "strategy": "last"}
    converted = langchain.convert_to_messages(messages)
    return partial(langchain.trim_messages, converted, start_on="human", **options)
