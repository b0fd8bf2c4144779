"""In Chromium: the inspector and exported pages show what was said, and all of it."""

from base64 import b64encode

import pytest
from playwright.async_api import expect

from engines import Host
from engines.testing import tool_call
from tests.admin.web.support import converse, reply, user
from transcript_admin.cli import documents

pytestmark = pytest.mark.asyncio(loop_scope="module")

CODE = "\n# pkg/__init__.py  2*3*4\n\trm -rf build/*/cache/* &amp; \\_ **x**\n\n\n- `y`"
PDF = {"type": "base64", "media_type": "application/pdf", "data": b64encode(b"%PDF-1.7").decode()}
SEARCH = {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {"query": "tides"}}
TRACES = [
    (user([{"type": "document", "source": PDF}]), "application/pdf, 8 bytes"),
    (reply([{"type": "text", "text": "I will look."}, SEARCH]), "tides"),
    ({"type": "web_search_call", "action": {"type": "search", "query": "moons"}}, "moons"),
    ({"type": "reasoning", "summary": [], "encrypted_content": "gAAA"}, "Encrypted"),
    ({"role": "tool", "tool_call_id": "c", "content": ""}, "(empty)"),
    (reply("\n\n"), "no text"),
]


async def test_what_was_written_and_what_was_sent_appear_character_for_character(site):
    page = site.page
    async with Host(site.store) as host:
        call = tool_call("edit", {"edits": [{"new": CODE}]})
        await converse(host, "a", CODE, call, CODE, result=CODE)
        await converse(host, "b", "Again", "No.")

    await page.goto("/chat?key=chat")
    await page.keyboard.press("e")
    for seq in (1, 2, 3):
        assert CODE in await page.inner_text(f"#e{seq} .what"), seq
    await page.goto("/call?key=chat&call=3")
    await page.keyboard.press("e")
    assert (await page.inner_text("#request")).count(CODE) == 4


async def test_a_reply_is_rendered_with_its_source_one_key_away(site):
    page, short = site.page, "| a | b |\n| - | - |\n| 1 | 2 | lost |"
    await site.store.commit_turn("chat", [reply(CODE), reply(short)], advancement_key="t")
    await page.goto("/chat?key=chat")
    await expect(page.locator("#e1 h1")).to_have_text("pkg/__init__.py 2*3*4")
    assert CODE not in await page.inner_text("#e1")
    assert short in await page.inner_text("#e2")

    await page.keyboard.press("s")

    assert await page.inner_text("#e1 .what") == CODE
    await page.keyboard.press("s")
    await expect(page.locator("#e1 h1")).to_be_visible()


async def test_files_and_a_providers_own_tools_leave_the_same_trace_everywhere(site, browser):
    await site.store.commit_turn("chat", [each for each, _ in TRACES], advancement_key="t")
    html, markdown = [
        "".join([text async for text in form(site.store, ["chat"])])
        for form in (documents.html, documents.markdown)
    ]
    await site.page.goto("/chat?key=chat")
    async with await browser.new_page() as exported:
        await exported.set_content(html)
        for shown in (
            await site.page.locator("article").all_text_contents(),
            await exported.locator("article").all_text_contents(),
            markdown.split("### ")[1:],
        ):
            for text, (_, trace) in zip(shown, TRACES, strict=True):
                assert trace in text
