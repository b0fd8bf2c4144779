"""The inspector in headless Chromium."""

import re

import pytest
from playwright.async_api import expect

from engines import Host
from engines.testing import tool_call
from tests.admin.web.support import PIXEL, converse, picture, reply, user
from tests.support.stores import fill
from transcript import Replacement
from transcript_admin.web.query import link

pytestmark = pytest.mark.asyncio(loop_scope="module")
expect.set_options(timeout=20_000)


async def test_hostile_text_stays_text_on_every_page(site):
    store, page = site.store, site.page
    bait = f"{site.origin}/bait"  # our own server, where the content policy would allow a fetch
    tags = f'"\'></pre></title></svg><img class=evil src="{bait}" onerror="ran=1">'
    tags += "<script>ran=1</script>"
    hostile = (
        f"{tags}\n\n[go](javascript:ran=1) [go](JaVa&#83;cript:ran=1) <javascript:ran=1> "
        f'[go](data:text/html,x) [go](/bait) ![remote]({bait}) [fine](http://localhost/"class=evil)'
        '\n\n```"><i class=evil>\ncode\n```\n\n| a |\n| -: |\n| <b class=evil> |\n\n{{ 7 * 7 }}'
    )
    images = [picture(bait), picture(f"data:image/png;base64,{PIXEL}")]
    async with Host(store, system_prompt=hostile, model=tags) as host:
        ask = user([{"type": "text", "text": hostile}, *images])
        call = tool_call("run", {tags: hostile}) | {"reasoning_content": hostile}
        await converse(host, tags, ask, call, hostile, key=tags, result=hostile)
    last = await store.entry(tags, 4)
    await store.rewrite_transcript_entries(tags, [Replacement(last.id, reply(tags + hostile))])
    await store.create_successor(tags, summary=hostile, metadata={"method": tags})
    await store.update_metadata(tags, {tags: tags})
    await store.drafts.admit(tags, [user(hostile)], advancement_key=f"2{tags}")
    await store.notices.post("quarantine", "q", {"reason": hostile}, live_for=60)

    urls = [link(path, key=tags, at=4, call=2) for path in ("/entry", "/calls", "/call")]
    urls += ["/", "/health", "/usage", link("/", q="onerror", key=tags), link("/", prefix=tags)]
    for url in (*urls, link("/summaries", key=tags), link("/chat", key=tags)):
        await page.goto(url)
        await page.keyboard.press("e")
        assert "<script>ran=1</script>" in await page.inner_text("body"), url
        assert await page.evaluate("window.ran") is None
        found = page.locator('.evil, body script, [src$="bait"], .prose a:not([href^="http://l"])')
        assert await found.count() == 0, url
    assert "{{ 7 * 7 }}" in await page.inner_text("#e1")
    await page.locator(".picture img").scroll_into_view_if_needed()
    await expect(page.locator(".picture img")).to_have_js_property("naturalWidth", 1)


async def test_the_content_policy_stops_a_script_that_got_in(site):
    await site.page.evaluate(
        "document.body.append(Object.assign(document.createElement('script'), {text: 'ran = 1'}))"
    )

    assert await site.page.evaluate("window.ran") is None
    assert "Content Security Policy" in site.errors.pop()


async def test_steps_turns_and_retractions_arrive_while_the_page_is_open(site):
    store, page = site.store, site.page
    attempt = await store.drafts.admit("chat", [user("Begin")], advancement_key="first", lease=60)
    await page.goto("/chat?key=chat")
    await page.evaluate("window.sameDocument = true")

    await attempt.add([reply("A **step**")])
    await expect(page.locator("#draft strong")).to_have_text("step")
    await attempt.commit()
    await expect(page.locator("#log article")).to_have_count(2)
    await expect(page.locator("#draft")).to_be_hidden()
    assert await page.evaluate("window.sameDocument")
    await store.retract("chat", from_entry_id=(await store.entry("chat", 2)).id)
    await expect(page.locator("#e2 .tag")).to_have_text("retracted")


async def test_a_reply_so_far_and_waiting_steering_arrive_as_text(site):
    store, page = site.store, site.page
    attempt = await store.drafts.admit("chat", [user("Begin")], advancement_key="first", lease=60)
    await page.goto("/chat?key=chat")

    attempt.emitter()("Half <b>a")
    await expect(page.locator("#draft .assistant")).to_contain_text("Half <b>a")
    await store.drafts.steer("chat", user("Use <i>staging"), advancement_key="where")
    await expect(page.locator("#draft .user").last).to_contain_text("Use <i>staging")
    await attempt.release()


async def test_the_other_branches_are_a_click_away_and_a_switch_arrives_live(site):
    store, page = site.store, site.page
    await store.commit_turn("chat", [user("Transfer 1000")], advancement_key="a")
    await fill(store, 80)  # so that the two are on different pages
    await store.commit_turn("chat", [user("Transfer 25")], advancement_key="b", replaces="a")
    await page.goto("/chat?key=chat")
    await expect(page.locator(".branches")).to_have_text(re.compile(r"branch 2/2\s+live"))

    await page.get_by_role("link", name="Previous branch").click()
    await expect(page.locator("article:target")).to_contain_text("Transfer 1000")
    await expect(page.locator("article:target .tag")).to_have_text("retracted")
    await page.get_by_role("link", name="go to the live one").click()
    await expect(page.locator("article:target")).to_contain_text("Transfer 25")

    await store.switch_branch("chat", "a")
    await expect(page.locator(".event.switch")).to_contain_text("#1\u2013161, in place of #163")
    await expect(page.locator("#e163 .tag")).to_have_text("retracted")


async def test_the_keyboard_goes_from_a_search_to_what_the_model_saw(site):
    page, press = site.page, site.page.keyboard.press
    await fill(site.store, 50)
    async with Host(site.store) as host:
        await converse(host, "t", "Tidy the attic", tool_call("sweep"), "Swept.", result="dusty")

    await press("/")
    await page.keyboard.type("attic\n")
    await page.wait_for_url(re.compile("q=attic"))
    await press("j")
    await press("Enter")
    await expect(page.locator("article:focus")).to_contain_text("Tidy the attic")
    await expect(page.locator("article:focus")).to_be_in_viewport()
    for key in ("j", "j", "Enter"):
        await press(key)
    await expect(page.locator("article:focus pre")).to_be_visible()
    await press("j")
    await press("c")
    await page.wait_for_url(re.compile("call=2"))
    await expect(page.locator("#reply")).to_contain_text("Swept.")
    await page.focus(".bar.selected")
    await press("ArrowLeft")
    await press("Enter")
    await page.wait_for_url(re.compile("call=1"))
    await page.locator(".bar").last.click()
    await page.wait_for_url(re.compile("call=2"))


async def test_odd_keys_survive_links_and_forms(site):
    page = site.page
    for number, key in enumerate(["..", "100%25 & two\nlines/会話"]):
        await site.store.commit_turn(key, [user(f"number {number}")], advancement_key="t")
        await page.goto("/")
        await page.locator(".rows a").first.click()
        await page.get_by_role("button", name="Go to").click()
        await expect(page.locator("article:target")).to_contain_text(f"number {number}")


async def test_the_theme_follows_the_system_until_it_is_switched(site):
    body = site.page.locator("body")
    await expect(body).to_have_css("background-color", "rgb(248, 248, 250)")
    await site.page.emulate_media(color_scheme="dark")
    await expect(body).to_have_css("background-color", "rgb(18, 19, 24)")

    await site.page.keyboard.press("t")
    await site.page.reload()

    await expect(body).to_have_css("background-color", "rgb(248, 248, 250)")
