"""The blocks of the page on HTTP that need a running service."""

import asyncio
import os
import sys

import pytest

from tests.test_docs import ROOT, blocks


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "program"), [("python", sys.executable), ("sh", "sh")])
async def test_the_pages_clients_run(client, store, kind, program):
    code = "\n".join(text for _, text in blocks(ROOT / "docs/http.md", f"{kind} client"))
    code = ("set -e\n" if kind == "sh" else "") + code.replace("http://127.0.0.1:8412", client.url)
    environment = os.environ | {"TOKEN": client.token, "no_proxy": "127.0.0.1"}
    process = await asyncio.create_subprocess_exec(program, "-c", code, env=environment)

    assert await process.wait() == 0
    [stored] = (await store.conversations(prefix="user-7/")).items
    assert stored.messages >= 2
