"""`transcript api` on loopback: in the test's own event loop, or as a real process."""

import asyncio
import os
import socket
import sys
from contextlib import AsyncExitStack, asynccontextmanager, suppress

import httpx
import uvicorn
from openai import AsyncOpenAI

from engines import Host
from transcript_admin.api import Upstream, application


class Client:
    """One token's view: `http` for any route, and `openai`, the official SDK with no retries."""

    def __init__(self, url, token):
        self.url, self.token = url, token
        headers = {"authorization": f"Bearer {token}"} if token else {}
        self.http = httpx.AsyncClient(
            base_url=url, headers=headers, trust_env=False, verify=False, timeout=60
        )
        self.openai = AsyncOpenAI(
            base_url=f"{url}/v1", api_key=token or "none", max_retries=0, http_client=self.http
        )

    async def get(self, verb, **query):
        return _value(await self.http.get(f"/api/{verb}", params=query))

    async def post(self, verb, key=None, **body):
        return _value(await self.http.post(f"/api/{verb}", json=body, headers=once(key)))


def once(key):
    return {"Idempotency-Key": key} if key else {}


class Refused(Exception):
    def __init__(self, response):
        super().__init__(response.status_code, response.text)
        self.status, self.error = response.status_code, response.json()["error"]


def _value(response):
    if not response.is_success:
        raise Refused(response)
    return response.json()


class Service:
    def __init__(self, url, store, stack):
        self.url, self.store, self._stack = url, store, stack

    async def client(self, prefix="user-7/", **options):
        return self.holding(await self.store.tokens.create(prefix=prefix, **options))

    def holding(self, token):
        client = Client(self.url, token)
        self._stack.push_async_callback(client.http.aclose)
        return client


@asynccontextmanager
async def serving(store, upstream=None, key="operator-key", **host_options):
    async with AsyncExitStack() as stack:
        host = await stack.enter_async_context(Host(store, background=False, **host_options))
        models = upstream and await stack.enter_async_context(Upstream(upstream, key))
        app = application(host, models)
        config = uvicorn.Config(app, log_config=None, lifespan="off", ws="none")
        config.load()
        server = uvicorn.Server(config)
        server.lifespan = config.lifespan_class(config)
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        await server.startup([listener])
        stack.push_async_callback(server.shutdown)
        stack.callback(app.state.streams.closing.set)
        service = Service(url, store, stack)
        service.host = host
        yield service


@asynccontextmanager
async def replica(location, *options, port=0, **environment):
    """Yields the process, with its `url`. It is killed at the end, unless it has exited."""
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "transcript_admin", "api", "--db", location),
        *("--port", str(port), *options),
        stdout=asyncio.subprocess.PIPE,
        env=os.environ | environment,
    )
    try:
        process.url = (await process.stdout.readline()).decode().strip()
        assert process.url, "the replica ended as it started"
        yield process
    finally:
        with suppress(ProcessLookupError):
            process.kill()
        await process.communicate()
