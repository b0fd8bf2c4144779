"""Signing in, in Chromium and in Firefox."""

import asyncio
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial

import pytest
from starlette.responses import Response

from tests.admin.web.conftest import TOKEN, listening
from tests.admin.web.firefox import firefox
from transcript import Store
from transcript_admin.web import inspector

pytestmark = pytest.mark.asyncio(loop_scope="module")


@asynccontextmanager
async def visitor(name, browser, folder):
    """Gives a function that opens an address, and returns the address and title where it rests."""
    async with AsyncExitStack() as stack:
        if name == "firefox":
            command = await stack.enter_async_context(firefox(folder))
            go, title = (lambda url: command("Navigate", url=url)), (lambda: command("GetTitle"))
            address = partial(command, "GetCurrentURL")
        else:
            page = await stack.enter_async_context(await browser.new_page())
            go, title, address = page.goto, page.title, partial(page.evaluate, "document.URL")

        async def visit(url):
            await go(url)
            async with asyncio.timeout(30):
                while not (shown := await title()).endswith("Transcript") or "Sign in" in shown:
                    await asyncio.sleep(0.05)
            return await address(), shown.partition(" ·")[0]

        yield visit


@pytest.mark.parametrize("name", ["chromium", "firefox"])
async def test_no_address_holds_the_password_and_no_other_local_server_gets_it(
    name, browser, sqlite_path, tmp_path
):
    heard, redirects = [], []

    async def neighbour(scope, receive, send):
        heard.append(dict(scope["headers"]))
        await Response("<title>Not Transcript</title>", media_type="text/html")(
            scope, receive, send
        )

    async def restartable(scope, receive, send):
        async def noting(event):
            redirects.extend(value for key, value in event.get("headers", ()) if key == b"location")
            await send(event)

        await app(scope, receive, noting)

    async with (
        Store.open(sqlite_path) as store,
        listening(restartable) as origin,
        listening(neighbour) as other,
        visitor(name, browser, tmp_path) as visit,
    ):
        app, health = inspector(store, TOKEN), f"{origin}/health?prefix=a"
        assert await visit(health) == (health, "Forbidden")
        assert await visit(f"{health}&token={TOKEN}#due") == (f"{health}#due", "Health")
        await visit(other)
        assert await visit(f"{origin}/") == (f"{origin}/", "Conversations")

        app = inspector(store, "after-a-restart")
        assert await visit(health) == (health, "Forbidden")
        assert await visit(f"{health}&token=after-a-restart") == (health, "Health")
    assert not any(b"@" in each or b"token" in each for each in redirects)
    assert heard and not any({b"cookie", b"authorization"} & set(each) for each in heard)
