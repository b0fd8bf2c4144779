"""The chat example in a real browser, against two replicas on PostgreSQL behind one address."""

import asyncio
import base64
import os
import subprocess
import sys
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest
import pytest_asyncio
from playwright.async_api import expect

from tests.admin.web.conftest import browser  # noqa: F401
from tests.support import postgres
from tests.support.relay import carry
from tests.support.secrets import SECRET
from tests.support.stores import stored, until
from transcript import Store
from transcript.messages import text_of

pytestmark = [pytest.mark.slow, pytest.mark.asyncio(loop_scope="module")]
expect.set_options(timeout=30_000)

LONG = " ".join(f"w{n}" for n in range(300))  # half a minute of streaming
PIXEL = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8DwHwAFBQIAX8jx0gAAAABJRU5ErkJggg=="
)


@asynccontextmanager
async def replica(url):
    port = postgres.free_port()
    options = ["examples.web_service:app", "--port", str(port), "--log-level", "error"]
    environment = {**os.environ, "TRANSCRIPT_DB": url, "LEASE": "3"}
    command = [sys.executable, "-m", "uvicorn", *options]
    process = subprocess.Popen(command, cwd=Path(__file__).parents[1], env=environment)
    try:
        base = f"http://127.0.0.1:{port}"
        async with httpx.AsyncClient(base_url=base, timeout=60, trust_env=False) as client:
            yield SimpleNamespace(port=port, process=process, client=client)
    finally:
        process.kill()
        process.wait()


async def listening(each):
    async def answers():
        assert each.process.poll() is None
        try:
            return await each.client.get("/")
        except httpx.ConnectError:
            await asyncio.sleep(0.1)

    await until(answers)


@asynccontextmanager
async def balancer(replicas):
    """Sends writes to the first replica that is alive, and streams to the last."""

    async def serve(reader, writer):
        with suppress(OSError, asyncio.IncompleteReadError):
            head = await reader.readuntil(b"\r\n\r\n")
            alive = [each for each in replicas if each.process.poll() is None]
            to = alive[-1 if b"/events" in head.partition(b"\r\n")[0] else 0]
            back, forth = await asyncio.open_connection("127.0.0.1", to.port)
            forth.write(head.replace(b"keep-alive", b"close"))
            await asyncio.gather(carry(reader, forth), carry(back, writer))
        writer.close()

    server = await asyncio.start_server(serve, "127.0.0.1", 0)
    try:
        yield f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
    finally:
        server.close()


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def service(postgres_database):
    url = await postgres.new_schema(postgres_database)
    async with Store.open(url) as store, replica(url) as one, replica(url) as two:
        await asyncio.gather(listening(one), listening(two))
        replicas = [one, two]
        async with balancer(replicas) as origin:
            yield SimpleNamespace(url=url, store=store, replicas=replicas, origin=origin)


class Chat:
    def __init__(self, page, store):
        self.page, self.store = page, store
        self.partial = page.locator("#partial p")

    async def send(self, text):
        await self.page.get_by_label("Message").fill(text)
        await self.page.keyboard.press("Enter")

    async def press(self, name):
        await self.page.get_by_role("button", name=name, exact=True).first.click()

    async def shows(self, *texts):
        await expect(self.page.locator("#history p")).to_have_text([*texts])
        await expect(self.page.locator("#draft article")).to_have_count(0)

    async def log(self):
        key = f"user-1/{self.page.url.partition('#')[2]}"
        return [*map(text_of, await stored(self.store, key))]


@pytest_asyncio.fixture(loop_scope="module")
async def chat(browser, service):  # noqa: F811
    async with await browser.new_context(base_url=service.origin) as context:
        page, errors = await context.new_page(), []
        page.on("pageerror", lambda error: errors.append(error))
        await page.goto("/")
        await page.wait_for_url("**/#*")
        yield Chat(page, service.store)
        assert errors == []


async def test_a_reply_streams_survives_a_reload_is_listed_and_can_be_stopped(chat):
    await chat.send(LONG)
    await expect(chat.partial).to_contain_text("You said: w0 w1")
    await expect(chat.page.locator("nav [aria-current]")).to_contain_text("w0 w1")

    await chat.page.reload()
    await expect(chat.partial).to_contain_text("You said: w0 w1 w2")
    await chat.press("Stop")

    await expect(chat.page.locator("#history .assistant")).to_contain_text("Stopped")
    asked, cut = await chat.log()
    assert asked == LONG and f"You said: {LONG}".startswith(cut) and 16 < len(cut) < len(LONG)
    await chat.send("next")
    await chat.shows(asked, cut, "next", "You said: next")


async def test_a_message_in_mid_turn_is_answered_in_that_turn(chat):
    first = " ".join(["word"] * 40)
    await chat.send(first)
    await expect(chat.partial).to_contain_text("You said")

    await chat.send("also this")

    await expect(chat.page.locator("#steering")).to_have_text("also this")
    await chat.shows(first, f"You said: {first}", "also this", "You said: also this")
    await expect(chat.page.get_by_role("button", name="Edit")).to_have_count(1)


async def test_an_edit_makes_a_branch_and_each_keeps_what_followed_it(chat):
    old = ["1000", "You said: 1000", "sure", "You said: sure"]
    for count in (2, 4):
        await chat.send(old[count - 2])
        await chat.shows(*old[:count])

    await chat.press("Edit")
    await chat.send("25")
    await chat.shows("25", "You said: 25")
    await expect(chat.page.locator("#history small").first).to_contain_text("2/2")
    await chat.press("Previous version")

    await chat.shows(*old)
    await expect(chat.page.locator("#history small").first).to_contain_text("1/2")
    assert await chat.log() == old


@pytest.mark.parametrize(("choice", "outcome"), [("Approve", "refunded"), ("Deny", "refused")])
async def test_a_call_waits_for_its_approval_across_a_reload(chat, choice, outcome):
    await chat.send("refund")
    await expect(chat.page.locator("#actions")).to_contain_text(choice)
    await chat.page.reload()

    await chat.press(choice)

    await chat.shows("refund", 'refund({"amount": 20})', outcome, f"You said: {outcome}")


async def test_an_attachment_is_stored_and_shown_and_markup_stays_text(chat):
    markup = "<img src=x onerror=boom()>"
    file = {"name": "a.png", "mimeType": "image/png", "buffer": PIXEL}
    await chat.page.get_by_label("Attach an image").set_input_files(file)

    await chat.send(markup)

    await chat.shows(markup, f"You said: {markup}")
    await expect(chat.page.locator("img")).to_have_js_property("naturalWidth", 1)
    await chat.page.get_by_role("link", name="New chat").click()
    await chat.shows()
    await chat.page.get_by_role("link", name=markup).click()
    await chat.shows(markup, f"You said: {markup}")


async def test_repeated_and_late_requests_take_effect_once_or_are_refused(service):
    one, two = (each.client for each in service.replicas)

    async def post(client, path, key, **body):
        headers = {"Idempotency-Key": key}
        return (await client.post(f"/chats/7/{path}", json=body, headers=headers)).status_code

    async def at_rest():
        draft = await service.store.drafts.get("user-1/7")
        return not (draft and draft.running)

    racing = (post(each, "messages", "a", text="hi") for each in (one, two))
    assert await asyncio.gather(*racing) == [200, 200]
    for key, text in (("b", "refund"), ("c", "how long?")):
        await until(at_rest)
        assert await post(one, "messages", key, text=text) == 200
    await until(at_rest)

    assert await post(two, "messages", "a", text="another text") == 409
    assert await post(two, "resume", "b", call_3=True) == 409
    assert await post(two, "resume", "unknown") == 404
    assert await post(two, "messages", "d", text="x", image="https://example.invalid/a") == 422
    said = ["hi", "You said: hi", "refund", "", "how long?", "You said: how long?"]
    assert [*map(text_of, await stored(service.store, "user-1/7"))] == said


async def test_a_title_is_redacted_before_it_is_cut_short(tmp_path, monkeypatch):
    monkeypatch.setenv("TRANSCRIPT_REDACT", "tests.support.secrets:redact")
    async with replica(str(tmp_path / "chat.db")) as one:
        await listening(one)
        said = {"text": "x" * 45 + SECRET}
        await one.client.post("/chats/1/messages", json=said, headers={"Idempotency-Key": "a"})
        [listed] = (await one.client.get("/chats")).json()
    assert listed["title"] == "x" * 45 + "[redacted]"


async def test_when_its_replica_is_killed_in_mid_stream_the_turn_goes_on_on_another(chat, service):
    text = " ".join(["word"] * 40)
    async with replica(service.url) as doomed:
        await listening(doomed)
        service.replicas[:] = doomed, service.replicas[1], doomed  # it both runs and streams
        await chat.send(text)
        await expect(chat.partial).to_contain_text("You said: word")
        await chat.send("also this")
        await expect(chat.page.locator("#steering")).to_have_text("also this")
    service.replicas[:] = [service.replicas[1]] * 2

    await expect(chat.page.locator("#actions")).to_contain_text("The reply broke off.")
    await expect(chat.partial).to_contain_text("You said: word")
    await chat.press("Retry")

    await chat.shows(text, "also this", f"You said: {text}\n\nalso this")
    assert (await service.store.verify()).problems == []
