"""Two processes of `transcript api` on one store, and the model behind them."""

import asyncio
import os
import signal
import time
from contextlib import AsyncExitStack
from itertools import count

from engines import Host
from tests.faults import script
from tests.faults.history import History
from tests.support import children
from tests.support.children import PATIENCE, child
from tests.support.providers import Provider, Say
from transcript_admin.cli import main

children.preload(__name__, "tests.faults.warm", "transcript_admin.api")


class Model(Provider):
    """It goes on from the last label that it is sent, and never says the same twice."""

    def __init__(self):
        super().__init__()
        self._calls = count()

    def _reply(self, _, request, __, *head):
        key, position, _ = script.label_of(script.as_chat(request.messages[-1]))
        label = f"{key} {position + 1} model-{(n := next(self._calls))}"
        is_last = position + 2 >= script.length_of(key)
        say = Say(label) if is_last else Say(calls=[("read", {"label": label})])
        request.body = request.messages = None  # a long run would keep gigabytes
        time.sleep(n % 4 * 0.01)
        return super()._reply(say, request, n, *head)


def _serve(pipe, location, upstream):
    """The real command, with a lease short enough to wait for."""
    Host.__init__.__kwdefaults__["lease"] = 0.5
    os.dup2(pipe.fileno(), 1)
    main(["api", "--db", location, "--port", "0", "--upstream", upstream])


class Replicas:
    """Each returns, on a new port, when it has ended. `urls` has those that are up."""

    def __init__(self, location):
        self.location, self.history, self.model = location, History(), Model()
        self.urls, self._processes, self._stack = {}, {}, AsyncExitStack()

    async def __aenter__(self):
        await self._stack.enter_async_context(self.model)
        self.model._server.handle_error = lambda *_: None  # its caller was killed
        for number in (0, 1):
            await self._start(number)
        return self

    async def __aexit__(self, *_):
        await self._stack.aclose()

    async def restart(self, number, how):
        ending = self._processes[number]
        os.kill(ending.process.pid, how)
        await asyncio.sleep(0.02)  # a balancer does not know at once
        del self.urls[number]
        if (code := await ending.exit_code()) != (0 if how == signal.SIGTERM else -how):
            self.history.add("replica", "error", f"After {how.name}, its status was {code}.")
        await self._start(number)

    async def _start(self, number):
        started = child(_serve, self.location, self.model.url)
        self._processes[number] = replica = await self._stack.enter_async_context(started)
        assert await asyncio.to_thread(replica.pipe.poll, PATIENCE), "it gave no address"
        self.urls[number] = os.read(replica.pipe.fileno(), 200).decode().strip()
        replica.pipe.close()
        assert self.urls[number], "the replica ended as it started"
