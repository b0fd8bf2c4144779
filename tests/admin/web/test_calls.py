"""The pages of model calls and of usage, in headless Chromium."""

import re
import time

import pytest
from playwright.async_api import expect

from benchmarks.workload import record_call
from engines import Host
from engines.testing import ScriptedModel, tool_call
from tests.admin.web.support import converse, reply, user
from tests.support.agents import words
from tests.support.messages import calls
from tests.support.passages import fill, say
from transcript import CallOutcome, Replacement
from transcript.messages import Usage

pytestmark = pytest.mark.asyncio(loop_scope="module")


async def left_out(page):
    """The `seq` of each message that the page says was not sent, with the reason."""
    found = {}
    for line in await page.locator("#omissions li").all_inner_texts():
        if gap := re.fullmatch(r"Messages? #(\d+)(?:\u2013(\d+))? (?!was sent)(.*)", line):
            found |= dict.fromkeys(range(int(gap[1]), int(gap[2] or gap[1]) + 1), gap[3])
    return found


async def test_a_recalled_message_is_not_left_out_and_its_passage_links_to_it(site):
    store, page = site.store, site.page
    await fill(store, 70)
    await say(store, "Where is the spare key?", f"{words(400)}.\n\nThe spare key is in the shed.")
    await store.commit_turn("chat", [user("Thanks.")], advancement_key="thanks")
    for number in range(70):
        await store.commit_turn("chat", [user(words(30, number))], advancement_key=f"{number}")
    async with Host(store, "retrieval", strict=True, token_budget=1_000) as host:
        await converse(host, "t", "Remind me of the spare key.", "In the shed.")
    await page.goto("/call?key=chat&call=1")

    gaps = await left_out(page)
    assert {100, 150} <= gaps.keys() and not {141, 142} & gaps.keys()
    await expect(page.locator("#omissions")).to_contain_text("Message #142 was sent cut from")
    await expect(page.locator("#omissions")).not_to_contain_text("#141")
    await (
        page.locator("#passages li", has_text="Where is the spare key?").get_by_role("link").click()
    )
    await expect(page.locator("article:target")).to_contain_text("Where is the spare key?")


async def test_the_summarised_steps_of_a_long_turn_are_called_summarised(site):
    script = [*(calls(f"c{n}") for n in range(70)), "end"]
    async with Host(site.store, token_budget=2_000) as host:
        await converse(host, "t", "Check all.", *script, result=words(100))
    await site.page.goto("/call?key=chat&call=71")

    gaps = await left_out(site.page)
    assert len(gaps) > 60 and {*gaps.values()} == {"had been compacted into a summary."}


async def test_a_hidden_message_alone_is_called_retracted(site):
    store = site.store
    for number in range(70):
        await say(store, words(30, number), "Noted.")
    for seq in (4, 3, 70):
        await store.hide("chat", (await store.entry("chat", seq)).id)
    async with Host(store, "retrieval", strict=True, token_budget=1_000) as host:
        await converse(host, "t", "Hello", "Hi")
    await site.page.goto("/call?key=chat&call=1")

    gaps = await left_out(site.page)
    assert {2, 5, 69, 71} <= gaps.keys()
    assert [seq for seq, reason in gaps.items() if "retracted" in reason] == [3, 4, 70]
    await expect(site.page.locator("#omissions")).to_contain_text("Message #70 had been retracted")


async def test_a_reply_is_shown_as_it_came_in_a_draft_and_after_a_rewrite(site):
    store, page, came = site.store, site.page, site.page.locator("#reply article")
    model = ScriptedModel(tool_call("look") | {"content": "Looking."}, "Found it.")
    async with Host(store) as host, host.turn("chat", "Find it", advancement_key="t") as turn:
        await turn.call_model(model)
        await turn.add_result(turn.pending_calls[0], "there")
        await turn.call_model(model)
        for number, text in [(1, "Looking."), (2, "Found it.")]:
            await page.goto(f"/call?key=chat&call={number}")
            await expect(came).to_contain_text(text)
            await expect(came).to_contain_text("in the draft")
    last = turn.result.entries[-1]
    await store.rewrite_transcript_entries("chat", [Replacement(last.id, reply("Lost it."))])
    await page.reload()

    await expect(came).to_contain_text("Found it.")
    await expect(came).to_contain_text("since rewritten")
    exact = await came.get_by_label("JSON of this message").get_attribute("href")
    assert "Found it." in await page.evaluate("url => fetch(url).then(got => got.text())", exact)


async def test_a_compaction_between_two_pages_of_calls_is_on_the_later_one(site):
    store, page = site.store, site.page
    await say(store, "Hello", "Hi")
    for number in range(103):
        if number == 3:
            await store.create_successor("chat", summary="Greetings.")
        await record_call(store, "chat")
    await page.goto("/calls?key=chat")

    await expect(page.locator("a.boundary")).to_have_count(1)
    await expect(page.locator(".bar").first).to_have_accessible_name(re.compile("after a compact"))
    await page.get_by_role("link", name="Earlier calls").click()
    await expect(page.locator(".bar")).to_have_count(3)
    await expect(page.locator("a.boundary")).to_have_count(0)


async def test_small_and_failed_calls_are_seen_and_bars_speak_to_the_keyboard(site):
    page, failure = site.page, CallOutcome(error=OSError("down"))
    await record_call(site.store, "chat", tokens=7, budget=900_000, ending=failure)
    await record_call(site.store, "chat", tokens=9, budget=900_000)
    await page.goto("/call?key=chat&call=2")

    for bar in await page.locator(".bar .fill").all():
        assert (await bar.bounding_box())["height"] >= 4
    await page.get_by_role("link", name="JSON", exact=True).focus()
    await page.keyboard.press("Tab")
    await expect(page.locator(".readout")).to_contain_text("9 of 900,000 tokens")
    await page.keyboard.press("ArrowLeft")
    await expect(page.locator(".readout")).to_contain_text("7 of 900,000 tokens, failed")
    await expect(page.get_by_role("link", name=re.compile("^Call 1, .*failed$"))).to_be_focused()


async def test_yesterdays_largest_conversation_its_cache_and_its_cost_are_a_click_away(site, clock):
    page, now = site.page, int(time.time())
    for days_ago, key, model, usage in [
        (30, "old", "gpt-4o", Usage(9_000_000)),
        (1, "<i>wordy", "gpt-4o-mini", Usage(3_000_000, 0, 2_000_000)),
        (1, "dear", "gpt-4o", Usage(1_000_000)),
        (1, "dear", "<i>our-own", Usage(10)),
        (0, "today", "gpt-4o", Usage(5_000_000)),
    ]:
        clock.seconds = now - days_ago * 86_400
        await record_call(site.store, key, model=model, ending=CallOutcome(usage=usage))
    table = page.get_by_role("table", name="By conversation")
    keys = table.locator("td:first-child")

    await page.get_by_role("link", name="Usage").click()
    await expect(keys).to_have_text(["today", "<i>wordy", "dear"])
    await page.get_by_role("link", name="Yesterday").click()
    await expect(table.locator("tbody tr").first.locator("td")).to_have_text(
        ["<i>wordy", "$0.30", "3,000,000", "3,000,000", "2,000,000", "0", "0", "1", "0"]
    )
    await expect(page.locator("#total b").first).to_have_text("$2.80+")
    await expect(page.locator("#caveats")).to_contain_text("no known price: <i>our-own.")
    await table.get_by_role("link", name="Cost").click()
    await expect(keys).to_have_text(["dear", "<i>wordy"])
    await table.get_by_role("link", name="dear").click()
    costs = page.get_by_role("table", name="By model").locator("td:nth-child(2)")
    await expect(costs).to_have_text(["$2.50", "unknown"])
    await page.set_viewport_size({"width": 360, "height": 700})
    assert await page.evaluate("document.documentElement.scrollWidth") == 360
