"""Clients of the replicas. Each writes the turns of one lane, and records what it is told."""

import asyncio
import json
import random
from contextlib import suppress
from itertools import count

import httpx

from tests.faults import script
from tests.faults.effort import SEED
from tests.faults.history import digest
from tests.support.service import once

TOOLS = [{"type": "function", "name": "read", "parameters": {"type": "object"}, "strict": False}]


class Refusal(Exception):
    """An error that says not to retry."""


class Again(Exception):
    """An error that says to retry."""


def _raise(error):
    raise Again(error["type"]) if error["retryable"] else Refusal(error)


async def _events(response):
    async for line in response.aiter_lines():
        if line.startswith("data: "):
            event = json.loads(line[6:])
            yield _raise(event["error"]) if event.get("error") else event


def _sights(entries):
    return [[each["id"], each["revision"], digest(each["message"])] for each in entries]


class Caller:
    def __init__(self, replicas, http, lane, chat, *, keeps_its_key=True):
        self.replicas, self.http, self.lane, self.chat = replicas, http, lane, chat
        self.name, self.id = f"{type(self).__name__}-{lane}", chat.removeprefix(script.PREFIX)
        self.rng, self.keeps_its_key = random.Random(f"{SEED}/{lane}"), keeps_its_key
        self.done, self.leaving, self._last = 0, False, None

    async def run(self):
        while not self.leaving:
            try:
                await self.work(script.key_of(self.lane, self.done))
            except Refusal as refusal:
                self.replicas.history.add(self.name, "error", f"turn {self.done}: {refusal}")
            self.done += 1
            await asyncio.sleep(self.rng.uniform(0, 0.03))

    def tell(self, kind, *facts):
        self.replicas.history.add(self.name, kind, self.chat, *facts)

    async def write(self, path, key, body):
        """Sometimes to both replicas at once, and sometimes the last write comes again, late."""
        side, luck, last = self.rng.randrange(2), self.rng.random(), self._last
        self._last = path, key, body
        sides = (side, side + 1) if luck < 0.15 else (side,)
        answer, *_ = await asyncio.gather(*(self._insist(each, *self._last) for each in sides))
        if luck > 0.85 and last:
            await self._insist(side + 1, *last)
        return answer

    async def _insist(self, first, path, key, body):
        for side in count(first):
            sent = key if self.keeps_its_key else f"{key}/{self.rng.random()}"
            with suppress(Again):
                answer = await self.ask(side % 2, "POST", path, json=body, headers=once(sent))
                self.tell("answer", f"{path} {key}", digest(self.heard(key, answer)))
                return answer
        return None

    async def ask(self, side, method, path, **request):
        try:
            if not (url := self.replicas.urls.get(side)):
                await asyncio.sleep(0.005)
                raise Again("no replica")
            async with self.http.stream(method, url + path, **request) as response:
                if "event-stream" in response.headers["content-type"]:
                    return await self.streamed(_events(response))
                answer = json.loads(await response.aread())
                return answer if response.is_success else _raise(answer["error"])
        except (httpx.TransportError, Again) as error:
            if isinstance(error, httpx.TimeoutException):
                raise Refusal("no answer") from error
            cause = str(error) if isinstance(error, Again) else type(error).__name__
            if url:
                self.replicas.history.add(self.name, "retry", cause)
            raise Again(cause) from error

    def stored(self, key, items):
        """Items of `/v1` have no entry's id, so each is known by its label."""
        for message in map(script.as_chat, items):
            self.tell("step", *script.label_of(message)[:2], digest(message))
        if script.label_of(message)[1] == script.length_of(key) - 1:
            self.tell("turn", key, "answered", [])


class Committer(Caller):
    """Our own verbs. It also rewrites and compacts."""

    async def work(self, key):
        turn = [script.message(key, n, self.name) for n in range(script.length_of(key))]
        about = {"conversation": self.chat}
        receipt = await self.write(
            "/api/commit", key, about | {"messages": turn, "with_entries": True}
        )
        if self.done % 4 == 1:
            new = turn[-1] | {"content": f"{turn[-1]['content']} rewritten"}
            change = {"entry_id": receipt["entries"][-1]["id"], "message": new}
            body = about | {"replacements": [change | {"expected_revision": 1}]}
            await self.write("/api/rewrite", f"rewrite {key}", body)
            self.tell("rewrite", [change["entry_id"], 2, digest(new)])
        elif self.done % 8 == 7:
            body = about | {"force": True, "token_budget": 2_000}
            outcome = await self.write("/api/compact", f"compact {key}", body)
            if outcome["compacted"]:
                self.tell("session", outcome["session_target"]["session_id"])

    def heard(self, key, answer):
        if "entries" not in answer:
            return None  # a retry of these says that it changed nothing
        self.tell("turn", key, answer["status"], _sights(answer["entries"]))
        return [each["id"] for each in answer["entries"]]


class Adder(Caller):
    """Adds each turn as items."""

    async def work(self, key):
        items = [script.item(key, n, self.name) for n in range(script.length_of(key))]
        await self.write(f"/v1/conversations/{self.id}/items", key, {"items": items})

    def heard(self, key, answer):
        self.stored(key, answer["data"])
        return answer


class Looper(Caller):
    """Runs each turn as a streamed tool loop, and now and then hangs up in mid-stream."""

    async def work(self, key):
        request = {"conversation": self.id, "model": "mock-1", "stream": True, "tools": TOOLS}
        link = {}
        for position in range(0, script.length_of(key), 2):
            given = script.item(key, position, self.name) | link
            body = request | {"input": [given]}
            [made] = (await self.write("/v1/responses", f"{key} {position}", body))["output"]
            self.stored(key, [given])
            link = {"call_id": made.get("call_id")}

    async def streamed(self, events):
        shown, answer = [], None
        async for event in events:
            if self.rng.random() < 0.02:
                raise Again("hanging up")
            if event["type"] == "response.output_item.done":
                shown.append(event["item"])
            elif event["type"] == "response.completed":
                answer = event["response"]
        if answer is None or shown != answer["output"]:
            raise Refusal(f"a whole stream showed {shown}, and ended with {answer}")
        return answer

    def heard(self, key, answer):
        self.stored(key.split()[0], answer["output"])
        return answer["id"], answer["output"]


class Follower(Caller):
    """Follows the log from its last event's id, and between streams looks at the window."""

    async def work(self, _):
        side, query = self.rng.randrange(2), {"conversation": self.chat}
        cursor = self.replicas.history.cursors[self.name].get(self.chat)
        place = {"last-event-id": cursor} if cursor else {}
        with suppress(Again):
            seen = await self.ask(side, "GET", "/api/window", params=query | {"last": 6})
            if seen["last_key"]:
                head, session = map(seen["target"].get, ("head", "session_id"))
                self.tell("window", head, session, 6, _sights(seen["entries"]))
            query["kinds"] = "all"
            await self.ask(side, "GET", "/api/follow", params=query, headers=place)

    async def streamed(self, events):
        with suppress(TimeoutError):
            async with asyncio.timeout(0.5):
                async for page in events:
                    self.tell("page", page["cursor"], _sights(page["entries"]))
