import asyncio
import shutil
import socket
from contextlib import asynccontextmanager
from types import SimpleNamespace

import httpx
import pytest
import pytest_asyncio
import uvicorn
from playwright.async_api import async_playwright

from tests.conftest import unavailable
from transcript import Store
from transcript_admin.web import inspector

TOKEN = "the-token"


@pytest.fixture
async def web(store, location):
    """A client that holds the token, of an inspector that cannot write."""
    async with (
        Store.open(location, read_only=True) as reader,
        httpx.AsyncClient(
            transport=httpx.ASGITransport(inspector(reader, TOKEN)),
            base_url="http://127.0.0.1:8411",
            headers={"Authorization": f"Bearer {TOKEN}"},
            follow_redirects=True,
        ) as client,
    ):
        yield client


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def browser():
    path = shutil.which("chromium") or unavailable("no chromium on PATH: install it")
    async with async_playwright() as playwright:
        launched = await playwright.chromium.launch(executable_path=path)
        yield launched
        await launched.close()


@asynccontextmanager
async def listening(app):
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, lifespan="off", ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        running = asyncio.create_task(server.serve([listener]))
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            await running


@pytest_asyncio.fixture(loop_scope="module")
async def site(browser, sqlite_path):
    """A store, and a signed-in page of its inspector. Any error in the console fails the test."""
    async with (
        Store.open(sqlite_path) as store,
        Store.open(sqlite_path, read_only=True) as reader,
        listening(inspector(reader, TOKEN)) as origin,
        await browser.new_context(base_url=origin) as context,
    ):
        page, errors, requests = await context.new_page(), [], []
        await page.goto(f"/?token={TOKEN}")
        await page.wait_for_url("/")
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda message: errors.append(message.text))
        page.on("request", lambda request: requests.append(request.url))
        await page.goto("/")
        yield SimpleNamespace(store=store, page=page, origin=origin, errors=errors)
        assert errors == []
        assert [url for url in requests if not url.startswith((f"{origin}/", "data:"))] == []
