"""In Chromium: a page that follows a conversation while it is changed."""

import pytest
from playwright.async_api import expect

from engines import Host
from tests.admin.web.support import converse, reply, user
from tests.exchange.files import HEADER, chain, jsonl, load
from tests.support.stores import fill
from transcript import Replacement

pytestmark = pytest.mark.asyncio(loop_scope="module")


@pytest.mark.parametrize("url", ["/chat?key=chat", "/chat?key=chat&at=60"])
async def test_a_regenerate_and_a_rewrite_do_not_stop_the_following(site, url):
    store, page = site.store, site.page
    await fill(store, 30)
    await page.goto(url)
    await page.evaluate("window.sameDocument = true; scrollTo(0, 1e6)")
    last = (await fill(store, 45, start=30))[-1]  # more than a page

    again = [user("Again"), reply("Regenerated")]
    turn = await store.commit_turn("chat", again, advancement_key="again", replaces="turn-74")
    await expect(page.locator(f"#e{last.seq} .tag")).to_have_text("retracted")
    await expect(page.locator(".branches")).to_have_count(2)
    change = Replacement(turn.entries[1].id, reply("Rewritten"))
    await store.rewrite_transcript_entries("chat", [change])
    await expect(page.locator(f"#e{turn.entries[1].seq} .what")).to_have_text("Rewritten")
    await fill(store, 10, start=100)
    await store.commit_turn("chat", [user("The newest")], advancement_key="newest")

    await expect(page.get_by_text("The newest")).to_be_in_viewport()
    assert await page.evaluate("window.sameDocument")


async def test_an_erasure_reaches_the_page_and_what_the_reader_unfolded_stays(site):
    store, page = site.store, site.page
    thought = reply("Yes") | {"reasoning_content": "The password is hunter-two."}
    await store.commit_turn("chat", [thought], advancement_key="t")
    await store.add_note("chat", {"seen": "hunter-two"})
    await page.goto("/chat?key=chat")
    await page.keyboard.press("e")

    await store.erase(text="hunter-two", conversation="chat")

    await expect(page.locator("main")).not_to_contain_text("hunter-two")
    await expect(page.locator("#e1 details .source")).to_be_visible()


async def test_a_turn_that_is_aborted_arrives_with_its_mark(site):
    attempt = await site.store.drafts.admit("chat", [user("Go")], advancement_key="t", lease=60)
    await site.page.goto("/chat?key=chat")

    await attempt.abort()

    await expect(site.page.locator("#e1 .tag")).to_have_text("aborted")


async def test_the_side_panel_stays_current(site):
    store, panel = site.store, site.page.locator("aside")
    await fill(store, 1)
    await site.page.goto("/chat?key=chat")

    async with Host(store) as host:
        await converse(host, "t", "Hello", "Hi.")
    await expect(panel).to_contain_text("2 turns, 4 messages")
    await expect(panel.locator(".bar")).to_have_count(1)
    await store.fork("chat", "what-if")
    await expect(panel).to_contain_text("what-if")


async def test_an_imported_turn_that_was_aborted_has_the_mark(site, tmp_path):
    records = chain("u1", "a1", "u2", "a2")
    records[1]["message"]["stopReason"] = "aborted"
    await load(site.store, jsonl(tmp_path / "s.jsonl", [HEADER, *records]))
    await site.page.goto("/chat?key=chat")

    marked = site.page.locator("article:has(.tag:text-is('aborted')) .what")
    await expect(marked).to_have_text(["u1", "a1"])
