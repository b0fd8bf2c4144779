"""An agent loop, and engines that show what the host does to them."""

import asyncio
import json

from engines import ContextEngine, EngineInfo
from engines.testing import ScriptedModel
from tests.support.messages import tool_turn

METHODS = (
    "bootstrap",
    "assemble",
    "commit_turn",
    "ingest_batch",
    "ingest",
    "after_turn",
    "maintain",
    "compact",
    "prepare_subagent_spawn",
    "on_subagent_ended",
    "dispose",
)


async def run(
    host, key, request, model, /, *, conversation="chat", tool=lambda call: "done", **options
):
    async with host.turn(conversation, request, advancement_key=key, **options) as turn:
        while not turn.done:
            for call in turn.pending_calls:
                await turn.add_result(call, tool(call))
            await turn.call_model(model)
    return turn


async def chat(host, n, **options):
    """One plain turn. Returns the context that the model saw."""
    model = ScriptedModel(f"answer {n}")
    await run(host, f"turn-{n}", f"question {n}", model, **options)
    return model.contexts[-1]


def words(count, seed=0):
    """About two tokens a word."""
    return " ".join(f"word{(seed * 31 + n) % 991}" for n in range(count))


def bulky(size):
    return lambda n: tool_turn(n, words(size, n))


def shown(context):
    return json.dumps([context.system_prompt, context.messages], ensure_ascii=False)


def engine(**members):
    """An engine class. Names of EngineInfo go to its info, and the rest are its methods."""
    info = {name: members.pop(name) for name in list(members) if name in EngineInfo.model_fields}
    info = EngineInfo(**{"id": "test", "name": "Test", **info})
    return type("Engine", (ContextEngine,), {"info": info, **members})


class Spy(ContextEngine):
    """Records each call, then does as the base class does, unless told to raise or hang."""

    def __init__(self, *, raises=None, hangs=None, **info):
        self.info = EngineInfo(**{"id": "spy", "name": "Spy", **info})
        self.calls, self.raises, self.hangs = [], raises, hangs

    def names(self, *only):
        return [name for name, _ in self.calls if not only or name in only]

    def params(self, method):
        return [params for name, params in self.calls if name == method]


def _spying(method):
    async def spy(self, *params):
        self.calls.append((method, *(params or [None])))
        if method == self.raises:
            raise RuntimeError(f"{method} is broken")
        if method == self.hangs:
            await asyncio.Event().wait()
        if method == "ingest":
            [seen] = params
            await remember(seen.state, seen.message)
        return await getattr(ContextEngine, method)(self, *params)

    return spy


async def remember(state, message):
    state.put("seen", [*await state.get("seen", []), message.get("content")])


async def remembered(store, consumer="engine:spy", key="chat"):
    target = (await store.window(key, last=0)).target
    return await store.consumers.state(target, consumer).get("seen", [])


for _method in METHODS:
    setattr(Spy, _method, _spying(_method))
