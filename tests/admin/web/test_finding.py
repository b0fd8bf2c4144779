"""In Chromium: finding a conversation, a hit, a time, an edit, or where something came from."""

import re

import pytest
from playwright.async_api import expect

from engines.testing import tool_call
from examples import inspector_demo
from tests.admin.web.support import reply, user
from tests.support.stores import fill
from transcript import Replacement
from transcript_admin.web.query import link

pytestmark = pytest.mark.asyncio(loop_scope="module")

ROWS = "".join(f"row {number} of the path\n" for number in range(3000))


def result(text):
    return {"role": "tool", "tool_call_id": "call_0", "content": text}


async def test_the_list_shows_a_title_or_the_first_request_at_any_width(site):
    store, page = site.store, site.page
    asked = [user("# Rules\n<RULES>none</RULES>"), user("Fix pkg/__init__.py"), reply("Done.")]
    for key in ("asked", "titled"):
        await store.commit_turn(key, asked, advancement_key="t")
    await store.update_metadata("titled", {"title": "The import cycle"})
    await page.set_viewport_size({"width": 375, "height": 700})

    await page.goto("/")

    await expect(page.locator(".gist")).to_have_text(["The import cycle", "Fix pkg/__init__.py"])
    for url in ("/", "/?q=fix"):
        await page.goto(url)
        assert (await page.locator(".rows .grow").first.bounding_box())["width"] > 300
        assert await page.evaluate("document.documentElement.scrollWidth") == 375


@pytest.mark.parametrize(
    ("message", "words", "marked"),
    [
        (result(f"{ROWS}Path.basename(file)\n{ROWS}"), "basename", "basename"),
        (result(f"{ROWS}Path.basename(file)\n{ROWS}"), "path basename", "basename"),
        (user(f"{ROWS} <b>Painting</b>"), "painted", "Painting"),
        (reply(f"# A **heading**\n{ROWS[:5000]} the needle"), '"the needle"', "the needle"),
        (tool_call("edit", {"edits": [{"new": f"{ROWS}needle"}]}), "needle", "needle"),
        (tool_call("sweep"), "sweep", "sweep"),
        (
            reply([{"type": "tool_use", "id": "c", "name": "t", "input": n} for n in range(40)]),
            "39",
            "39",
        ),
    ],
    ids=["result", "words", "stem", "reply", "argument", "tool", "last part"],
)
async def test_a_hit_opens_at_its_match_unfolded_and_marked(site, message, words, marked):
    page = site.page
    await fill(site.store, 6)
    await site.store.commit_turn("chat", [message], advancement_key="hit")
    await fill(site.store, 6, start=6)
    await page.goto(link("/", q=words))
    await expect(page.locator("#unsearched")).to_contain_text("leaves out thinking")

    await page.locator(".rows a").click()

    await page.wait_for_load_state()
    await expect(page.locator("article:target mark.best")).to_have_text(marked)
    await expect(page.locator("mark.best")).to_be_in_viewport()


async def test_a_cleared_search_is_no_longer_within_one_conversation(site):
    page = site.page
    for key in ("one", "two"):
        await site.store.commit_turn(key, [user("needle")], advancement_key="t")
    await page.goto("/chat?key=one")

    for words, rows in [("needle", 1), ("", 2), ("needle", 2)]:
        await page.fill("[name=q]", words)
        async with page.expect_navigation():
            await page.keyboard.press("Enter")
        await expect(page.locator(".rows a")).to_have_count(rows)


async def test_a_time_leads_to_its_message_and_not_to_a_note(site, clock):
    page, start = site.page, clock.seconds  # 2023-11-14 22:13:20
    for minutes in range(3):
        clock.seconds = start + 60 * minutes
        await site.store.commit_turn("chat", [user("tick")], advancement_key=f"t{minutes}")
    for clock.seconds in range(int(start), int(start) + 120, 10):
        await site.store.add_note("chat", {})
    await page.goto("/chat?key=chat")

    for asked, shown in [("22:14", "22:14 user"), ("23:00", "22:15 user")]:
        await page.fill("[name=date]", f"2023-11-14T{asked}")
        await page.get_by_role("button", name="Go to").click()
        await expect(page.locator("article:target .who")).to_have_text(shown)


async def test_the_diff_of_a_long_rewrite_shows_each_edit(site):
    words = [f"word{number}" for number in range(3000)]
    first = await site.store.commit_turn("chat", [user(" ".join(words))], advancement_key="t")
    for place in (50, 1500, 2900):
        words[place] = f"edit{place}"
    change = Replacement(first.entries[0].id, user(" ".join(words)))
    await site.store.rewrite_transcript_entries("chat", [change])

    await site.page.goto("/entry?key=chat&at=1")

    await expect(site.page.locator("del")).to_have_text(["word50", "word1500", "word2900"])
    await expect(site.page.locator("ins")).to_have_text(["edit50", "edit1500", "edit2900"])


@pytest.mark.parametrize("age", [0, 3600], ids=["new", "imported with earlier times"])
async def test_a_fork_never_leads_to_a_stranger_that_took_its_parents_key(site, clock, age):
    store, page = site.store, site.page
    await fill(store, 1, key="parent")
    await store.fork("parent", "fork")
    await page.goto("/chat?key=fork")
    await expect(page.locator("#about a")).to_have_text(["parent"])

    await store.delete("parent")
    clock.seconds += 1 - age
    await fill(store, 1, key="parent")
    await page.reload()

    await expect(page.locator("#about")).to_contain_text("parent at #2, which is no longer in")
    await expect(page.locator("#about a")).to_have_count(0)


async def test_each_summary_of_a_fork_leads_to_what_it_was_made_from(site):
    page = site.page
    await inspector_demo.fill(site.store)
    await site.store.fork(inspector_demo.KEY, "fork")
    await page.goto("/summaries?key=fork")
    root = await page.locator(".tree details").first.get_attribute("id")

    for url in ("/summaries?key=fork", link("/summaries", key="fork", node=root)):
        await page.goto(url)
        await page.keyboard.press("e")
        await expect(page.locator(".tree li li .tag").first).to_have_text("not kept")
        await page.get_by_role("link", name="See what it was made from").first.click()
        await expect(page.locator("article:target")).to_have_id("e1")


async def test_a_summary_says_which_of_its_sources_were_rewritten(site):
    store, page, key = site.store, site.page, inspector_demo.KEY
    await inspector_demo.fill(store)
    await page.goto(link("/summaries", key=key))
    await expect(page.locator(".graph .root").first).to_be_visible()
    await expect(page.locator(".graph .outdated, .graph .absent")).to_have_count(0)
    change = Replacement((await store.entry(key, 1)).id, user("Something else"))
    await store.rewrite_transcript_entries(key, [change])

    await page.reload()

    await expect(page.locator(".graph .outdated")).to_have_count(1)
    await expect(page.locator(".graph .absent")).to_have_count(1)
    await expect(page.locator(".tree summary").first).to_contain_text("sources rewritten")
    await expect(page.locator(".lineage .event").first).to_contain_text(re.compile("rewrite of #1"))
