"""Damaged frames, at both ends of the pipe between a gateway and its child."""

import asyncio
import itertools
import json
import tracemalloc

import pytest
from hypothesis import strategies as st

from engines import Host
from engines.adapters.openclaw.bridge import Bridge, gateway_summariser
from engines.adapters.openclaw.wire import Wire
from tests.engines.adapters.test_openclaw import LONG, Gateway
from tests.faults.fuzz.mangling import fuzz, mangled, spliced
from tests.support.plugin_pipe import LIMIT, plugin_pipe
from transcript import TranscriptError

CALLS = {
    "assemble": {"tokenBudget": 9000, "spent": 1, "reserve": 9, "toolCount": 2, "prompt": "e"}
    | {"resumed": None, "model": "m1", "citationsMode": "auto", "turn": "t"},
    "commitTurn": {"advancementKey": "k", "firstEntryId": "e3", "lastPosition": 3}
    | {"isHeartbeat": False, "current": True},
    "endTurn": {"turn": "t"},
    "maintain": {},
    "compact": {"inTurn": False, "force": True, "contextWindow": 9000, "instructions": "Beans."},
    "useTool": {"name": "history_search", "arguments": {"query": "beans"}},
    "prepareSubagentSpawn": {"child": "child", "mode": "fork"},
    "onSubagentEnded": {"reason": "completed"},
}
WRITTEN = [
    {"id": "ID", "result": {"messages": [{"role": "user"}]}},
    {"id": "ID", "error": {"type": "Refused", "message": "No."}},
    {"id": 1, "within": "ID", "method": "echo", "params": {"sessionId": "one"}},
    {"id": 1, "within": "ID", "method": "fail", "params": {"length": 3}},
]
KEYS = map("agent:main:{:08}".format, itertools.count())


def dumped(frame):
    return json.dumps(frame).encode()


def damaged(frame):
    fields = mangled(st.just(frame)).map(dumped)
    return st.one_of(fields, fields, fields, spliced(st.just(dumped(frame))), st.binary())


class Pipe:
    """The gateway's end, with a real wire, bridge and host at the other."""

    def __init__(self, store):
        self.key, self.ids = next(KEYS), itertools.count(10**6)
        self.reader, self.sent = asyncio.StreamReader(), asyncio.Queue()
        self.wire = Wire(self.reader, self.sent.put_nowait, LIMIT)
        summariser = gateway_summariser(self.wire.ask)
        self.host = Host(store, "lossless", summariser=summariser, background=False, strict=True)
        self.gateway, self.bridge = Gateway(lambda *_: self.host), Bridge(self.host, self.wire.ask)
        self.running, self.untyped = 0, []

    async def __aenter__(self):
        self.serving = asyncio.create_task(self.wire.serve(self.handle))
        return self

    async def __aexit__(self, *_):
        self.reader.feed_eof()
        await self.serving
        await self.host.close()
        assert self.untyped == []

    async def handle(self, method, params):
        self.running += 1
        try:
            return None if method == "ping" else await self.bridge.handle(method, params)
        except TranscriptError:
            raise
        except Exception as error:
            self.untyped.append(error)
            raise
        finally:
            self.running -= 1

    def frame(self, method, **params):
        shared = {"conversation": self.key, "sessionId": "one"}
        return {"id": next(self.ids), "method": method, "params": shared | CALLS[method] | params}

    async def send(self, line, meddle=lambda answer: b""):
        """Returns the answers. What `meddle` makes of a page is sent just ahead of the page."""
        ping, answers, pinged = 7919 * next(self.ids), [], False  # far from any damaged id
        last = dumped({"id": ping, "method": "ping", "params": {}})
        self.reader.feed_data(line + b"\n" + last + b"\n")
        while not pinged or self.running or not self.sent.empty():
            frame = json.loads(await asyncio.wait_for(self.sent.get(), 60))
            if "method" in frame:
                result = await self.gateway.ask(frame["method"], frame["params"])
                answer = {"id": frame["id"], "result": result}
                self.reader.feed_data(meddle(answer) + dumped(answer) + b"\n")
            elif frame["id"] == ping:
                pinged = True
            else:
                answers.append(frame)
        return answers

    async def begin(self):
        """One turn is stored, and the next has just had its reply."""
        self.gateway.say(LONG, "b")
        await self.served("assemble")
        self.gateway.add("custom")
        self.gateway.say("c", "d")
        self.gateway.fence = 3

    async def served(self, method):
        (answer,) = await self.send(dumped(self.frame(method)))
        assert "error" not in answer, answer
        return answer["result"]

    async def log(self):
        return (await self.host.store.read(self.key, kinds="all")).entries


def outcome(answers):
    return next((each["error"]["type"] for each in answers if "error" in each), "served")


@fuzz(short=60, long=3000, method=st.sampled_from(list(CALLS)), data=st.data())
def test_a_damaged_call_is_served_or_refused_and_so_is_the_next(run, store, tally, method, data):
    async def play():
        async with Pipe(store) as pipe:
            await pipe.begin()
            before = await pipe.log()
            ending = outcome(await pipe.send(data.draw(damaged(pipe.frame(method)))))
            if ending in ("InvalidFrame", "InvalidInput") and method != "assemble":
                assert await pipe.log() == before
            await pipe.served("assemble")
            assert not (await store.verify(pipe.key)).problems
            tally[ending] += 1

    run(play())


@fuzz(
    short=60,
    long=3000,
    method=st.sampled_from(["assemble", "commitTurn", "endTurn", "compact"]),
    victim=st.integers(0, 2),
    data=st.data(),
)
def test_a_damaged_page_leaves_whole_turns_and_the_next_call_served(
    run, store, tally, method, victim, data
):
    pages = itertools.count()

    def meddle(answer):
        return data.draw(damaged(answer)) + b"\n" if next(pages) == victim else b""

    async def play():
        async with Pipe(store) as pipe:
            await pipe.begin()
            ending = outcome(await pipe.send(dumped(pipe.frame(method)), meddle))
            if ending != "served":  # a page that is well formed is believed
                assert await pipe.gateway.stored(pipe.key) in ([LONG, "b"], [LONG, "b", "c", "d"])
            await pipe.served("assemble")
            assert not (await store.verify(pipe.key)).problems
            tally[ending] += 1

    run(play())


def test_a_page_that_repeats_an_id_is_refused_and_stores_no_half_of_a_turn(run, store):
    def meddle(answer):
        return dumped(answer).replace(b'"entryId": "e4"', b'"entryId": "e3"') + b"\n"

    async def play():
        async with Pipe(store) as pipe:
            await pipe.begin()
            ending = outcome(await pipe.send(dumped(pipe.frame("commitTurn")), meddle))
            return ending, await pipe.gateway.stored(pipe.key)

    assert run(play()) == ("GatewayError", [LONG, "b"])


async def test_the_child_refuses_an_endless_line_at_the_limit_and_keeps_none_of_it():
    async def echo(_, params):
        return params

    reader, sent, chunk = asyncio.StreamReader(), asyncio.Queue(), b"x" * 2**16
    serving = asyncio.create_task(Wire(reader, sent.put_nowait, LIMIT).serve(echo))
    tracemalloc.start()
    try:
        for number in range(4096):  # 256 MiB
            reader.feed_data(chunk)
            await asyncio.sleep(0)
            assert sent.qsize() == ((number + 1) * len(chunk) > LIMIT)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    reader.feed_data(b'\n{"id": 1, "method": "echo", "params": {}}\n')

    assert json.loads(await sent.get())["error"]["type"] == "LimitExceeded"
    assert json.loads(await sent.get()) == {"id": 1, "result": {}}
    assert peak < 10 * LIMIT
    reader.feed_eof()
    await serving


@pytest.fixture
def call(tmp_path):
    with plugin_pipe(tmp_path) as call:
        yield call


@fuzz(short=300, long=20_000, line=st.sampled_from(WRITTEN).flatmap(damaged))
def test_the_plugin_outlives_a_damaged_frame(call, tally, line):
    ending = call("write", hex=line.hex()).get("error", "served")
    assert ending not in ("TypeError", "SyntaxError", "RangeError", "ChildExited")
    assert call("serve")["result"] == "served"
    tally[ending if ending in ("served", "InvalidFrame") else "the child's own error"] += 1


def test_the_plugin_refuses_an_endless_line_at_the_limit_and_keeps_none_of_it(call):
    before = call("serve")["memory"]
    refused = call("write", hex="78" * 2**15, times=2**14, answer=False)  # 512 MiB, and no end
    after = call("serve")

    assert (refused["error"], after["result"]) == ("LimitExceeded", "served")
    assert after["memory"] - before < 2**28
