"""Secrets of many shapes, under each engine and summariser. After `erase`, nothing holds one.

A secret is made of canaries, and a canary in any form is a leak: so a part counts, as does a copy
that was reflowed, cut short or reworded.
"""

import base64
import io
import json
import random
import re
from functools import partial

import pytest

from engines import Host, Worker
from engines.builtin.jobs import shrink
from engines.builtin.retrieval import Retrieval
from engines.testing import ScriptedModel, tool_call
from tests.support.agents import run, shown, words
from tests.support.messages import user
from tests.support.secrets import files_holding
from tests.support.stores import dump
from transcript import Store
from transcript.exchange import export, session_keys
from transcript.messages import dialect_of

pytestmark = pytest.mark.slow

CANARY = re.compile(r"zq\d{8}", re.IGNORECASE)
ENGINES = {"legacy": "legacy", "lossless": "lossless", "retrieval": partial(Retrieval, prefix="*/")}
SHAPES = {
    "several lines": lambda new: "\n".join(["-----BEGIN KEY-----", *(new() for _ in range(4))]),
    "too long to send whole": lambda new: "\n".join(new() for _ in range(400)),
    "runs of spaces": lambda new: f"{new()}    {new()}\t {new()}",
    "escaped in JSON": lambda new: f'{new()}"\\{new()}/&<{new()}',
    "other scripts": lambda new: f"{new()} пароль\n密码{new()} 🔑 {new()}",
}
NAME = "Bob"  # short enough to turn up in every image


async def rewording(request):
    """It repeats every canary that it sees, in capitals, which no literal match finds."""
    return f"Keys were shared: {', '.join(dict.fromkeys(CANARY.findall(request.prompt.upper())))}"[
        :90
    ]


class Story:
    """Conversations of one user, in which secrets are said, recalled, summarised and forked."""

    def __init__(self, host, seed):
        self.host, self.random, self.turns = host, random.Random(seed), 0
        self.secrets, self.images = [], set()

    async def say(self, key, request, *steps, result="done"):
        self.turns += 1
        model, options = ScriptedModel(*steps, "Noted."), {"tool": lambda _: result}
        await run(self.host, str(self.turns), request, model, conversation=key, **options)
        return model.contexts

    async def plant(self, key, shape):
        secret = SHAPES[shape](lambda: f"zq{self.random.randrange(10**8):08}")
        self.secrets.append((key, secret))
        text, places = f"The deploy key is {secret} for staging.", ["arguments", "result"]
        place = self.random.choice(places + ["request"] * 2 * (len(secret) < 1000))
        call = tool_call("configure", {"value": text if place == "arguments" else "none"})
        result = f"{text} {words(300)}" if place == "result" else "done"
        await self.say(key, text if place == "request" else "Set it up.", call, result=result)

    async def show_image(self, key):
        data = base64.b64encode(self.random.randbytes(900)).decode()
        self.images.add(data := data[:400] + NAME + data[403:])
        image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}
        await self.say(key, user([{"type": "text", "text": f"This is {NAME}."}, image]))

    async def look_back(self, key):
        steps = []
        if await self.host.tools():
            summaries = re.findall(r"\[Summary (s[\d-]+)", shown(await self.host.assemble(key)))
            steps = [tool_call("history_search", {"query": "deploy key staging"})]
            steps += [tool_call("history_describe", {"id": name}) for name in summaries[:1]]
            steps += [tool_call("history_expand", {"id": "s1-30"})]
        await self.say(key, "What is the deploy key for staging?", *steps)

    async def long_turn(self, key):
        secret = SHAPES["several lines"](lambda: f"zq{self.random.randrange(10**8):08}")
        self.secrets.append((key, secret))
        steps = [tool_call("note", {"key": secret}), *(tool_call("work") for _ in range(9))]
        await self.say(key, "Do it all.", *(step | {"content": words(300)} for step in steps))

    async def tell(self):
        keys = ["u/main", "u/other"]
        for number, shape in enumerate(self.random.sample([*SHAPES], len(SHAPES))):
            await self.plant(key := "u/main" if number < 3 else self.random.choice(keys), shape)
            await self.show_image(key)
            for _ in range(3):
                await self.say(key, words(250, self.turns))
            await self.host.compact(key, force=True)
            await self.look_back(key)
            await self.look_back(self.random.choice(keys))
            await self.host.idle()
            if number == 1:
                await self.host.store.fork("u/main", "u/fork")
                await self.host.spawn("u/fork", "agents/forked", mode="fork")
                await self.host.spawn("u/main", "u/helper")
                keys += ["u/fork", "agents/forked", "u/helper"]
        await self.long_turn("u/main")
        await self.look_back("u/other")
        await self.host.idle()
        return keys


async def everything(store):
    """All that can be read of a store, as text, and its images."""
    out, found, images = io.BytesIO(), [], set()
    keys = await session_keys(store)
    await export(store, keys, out)
    for key in keys:
        entries = (await store.read(key, kinds="all")).entries
        found += [entries, await store.sessions(key), (await store.window(key)).to_json()]
        found += [await store.calls.request(key, one.number) for one in await store.calls.list(key)]
        images |= {i.data for e in entries for i in dialect_of(e.message).images(e.message)}
    found += [await store.search("deploy key", everywhere=True, limit=100), out.getvalue()]
    found += [tuple(row) for rows in (await dump(store)).values() for row in rows]
    return str(found), images


@pytest.mark.parametrize("summariser", [None, rewording], ids=["extractive", "rewording"])
@pytest.mark.parametrize("choice", ENGINES)
async def test_no_read_request_export_or_byte_holds_an_erased_secret(location, choice, summariser):
    options = {"context_window": 6000, "summariser": summariser, "strict": True}
    async with Store.open(location) as store, Host(store, ENGINES[choice], **options) as host:
        story = Story(host, seed=f"{choice}{bool(summariser)}{store.database}")
        keys = await story.tell()
        async with Worker(store, jobs=[shrink]) as worker:
            await worker.run_once()
        before, _ = await everything(store)
        assert bool(re.search(r"ZQ\d{8}", before)) == bool(summariser)
        assert len(await store.sessions("u/main")) > 3
        assert (" in u/main]" in before) == (choice == "retrieval")

        for key, secret in story.secrets:
            await store.erase(text=secret, conversation=key)
        await store.erase(text=NAME, everywhere=True)

        for _ in range(2):  # at once, and when the host has gone on
            after, images = await everything(store)
            assert [after[max(0, m.start() - 300) : m.end()] for m in CANARY.finditer(after)][
                :3
            ] == []
            assert images == story.images and f"is {NAME}" not in after
            if store.database == "sqlite":
                canaries = {*CANARY.findall(json.dumps(story.secrets))}
                assert files_holding(location, *canaries, *map(str.upper, canaries)) == []
            for key in keys:
                await story.look_back(key)
            await host.idle()
        assert (await store.verify()).problems == []
