"""The health page, in headless Chromium, against `transcript doctor`."""

import asyncio

import pytest
from playwright.async_api import expect

from engines import Host, Worker
from tests.admin.cli.support import run
from tests.admin.web.support import user
from tests.support.children import child
from tests.support.stores import fill, run_sql, until
from tests.support.workers import tally, work
from transcript_admin.cli.errors import Exit

pytestmark = pytest.mark.asyncio(loop_scope="module")


async def findings(site, code=0):
    """What the page and the command both find, each with its advice."""
    found = (await run("doctor", "--json", "--db", site.store.location, code=code))["findings"]
    await site.page.goto("/health")
    shown = site.page.locator(".findings li")
    assert await shown.count() == len(found)
    for line, each in zip(await shown.all_inner_texts(), found, strict=True):
        assert each["advice"] and each["advice"].replace("`", "") in line and each["text"] in line
    return [(each["level"], each["topic"]) for each in found]


async def test_a_killed_worker_with_due_work_is_a_fault_until_another_takes_it(site):
    store = site.store
    async with child(work, store.location, {"jobs": [tally]}):
        await until(lambda: store.notices.list("worker"))
    await run_sql(store, "UPDATE transcript_notices SET lease_until = posted_at")  # it has lapsed
    assert await findings(site) == []

    await fill(store, 1)
    assert await findings(site, Exit.PROBLEMS) == [("fault", "worker")]
    await expect(site.page.locator(".tiles .bad")).to_have_text("0workers live")
    await run_sql(store, "DELETE FROM transcript_notices")  # as after a day
    assert await findings(site) == [("warning", "worker")]

    async with Worker(store, jobs=[tally]) as worker:
        await worker.run_once()
    assert await findings(site) == []


async def test_a_workers_last_report_is_not_its_first(site):
    await site.store.notices.post("worker", "w", {}, live_for=60)
    await run_sql(site.store, "UPDATE transcript_notices SET posted_at = 0")
    await site.store.notices.post("worker", "w", {}, live_for=60)
    await site.page.goto("/health")

    reported = site.page.get_by_role("table", name="Workers").locator("time")
    assert (await reported.get_attribute("title")).endswith("just now")


async def test_a_quarantine_leads_while_its_host_runs_and_then_goes_to_the_foot(site):
    def broken():
        raise RuntimeError("no index")

    async def failing(turn, lease):
        raise ValueError("cannot digest")

    await fill(site.store, 1)
    await site.store.consumers.catch_up("chat", "digest", failing)
    async with Host(site.store, broken):
        during = await findings(site, Exit.PROBLEMS)

    assert during == [("fault", "quarantine"), ("warning", "consumer")]
    assert await findings(site) == [("warning", "consumer"), ("note", "quarantine")]
    await expect(site.page.locator("main > :last-child")).to_contain_text("no index")


async def test_waiting_drafts_are_counted_behind_many_running_ones(site):
    def admit(key):
        return site.store.drafts.admit(key, [user("go")], advancement_key="k", lease=600)

    await asyncio.gather(*(admit(f"a/{number}") for number in range(60)))
    for attempt in await asyncio.gather(*(admit(f"z/{number}") for number in range(3))):
        await attempt.release()
    assert await findings(site) == [("warning", "draft")] * 3
    await expect(site.page.locator(".tiles .warn")).to_have_text("3drafts waiting")

    for attempt in await asyncio.gather(*(admit(f"y/{number}") for number in range(110))):
        await attempt.release()
    for prefix, count in [("", 113), ("z", 3), ("y/10", 11)]:
        await site.page.goto(f"/health?prefix={prefix}")
        await expect(site.page.locator(".tiles .warn b")).to_have_text(str(count))
