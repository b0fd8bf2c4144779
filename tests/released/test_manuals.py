"""A program that followed any release's manual keeps working."""

import asyncio
import json
import runpy
from functools import cache

import httpx
import pytest

from engines import Host
from tests.released import manual
from tests.support.messages import reply
from tests.test_docs import ROOT, run, run_blocks

MANUALS = {path.stem: json.loads(path.read_text()) for path in sorted(manual.FOLDER.glob("*.json"))}
PRINTED = {
    "demo.py": "You first asked about /var/cache. still in the log 32 messages",
    "from_sync_code.py": "Retries got the same answers: True Stored: 16",
    "inspector_demo.py": "",
    "with_dbos.py": "The commit is committed. Messages that I see: 1.",
    "with_openai_agents.py": "duplicate It snows. Stored: user assistant tool assistant",
    "with_pydantic_ai.py": "run-1 Messages that I see: 1. Stored: 4",
}


@cache
def today():
    return manual.reference(ROOT)


def example(version, name, folder):
    (folder / name).write_text(MANUALS[version]["examples"][name])
    return str(folder / name)


@pytest.mark.parametrize("version", MANUALS)
def test_every_name_of_its_reference_takes_the_arguments_that_it_took(version):
    broken = []
    for name, then in MANUALS[version]["reference"].items():
        if name.endswith(".__init__") and list(then) == ["self"]:
            now = today().get(name, then)  # a class needs none to be made without arguments
        elif (now := today().get(name)) is None:
            broken.append(name)
            continue
        for parameter, (place, default) in then.items():
            new_place, new_default = now.get(parameter, ("gone", None))
            moved = new_place == "gone" or place not in (None, new_place)
            if moved or default not in (None, new_default):
                broken.append(f"{name}({parameter})")
        broken += [f"{name}({new})" for new in now.keys() - then.keys() if now[new][1] is None]
    assert broken == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("version", "page"),
    [(version, page) for version in MANUALS for page in MANUALS[version]["pages"]],
)
async def test_the_code_of_its_page_runs(version, page, tmp_path):
    await run_blocks(MANUALS[version]["pages"][page], tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("name", PRINTED)
def test_an_example_of_the_first_release_prints_what_it_printed(name, sqlite_path, tmp_path):
    printed = run(example("0.1.0", name, tmp_path), sqlite_path, cwd=tmp_path)
    assert PRINTED[name] in " ".join(printed.split())


@pytest.mark.slow
async def test_the_first_web_service_streams_retries_and_waits_for_approval(store, tmp_path):
    app = runpy.run_path(example("0.1.0", "web_service.py", tmp_path))["app"]

    async def post(path, key, **body):
        sent = await client.post(f"/chats/7/{path}", json=body, headers={"Idempotency-Key": key})
        return [json.loads(line) for line in sent.text.splitlines()]

    async def serve(scope, receive, send):
        await app(scope | {"state": {"host": host}}, receive, send)

    client = httpx.AsyncClient(transport=httpx.ASGITransport(serve), base_url="http://service")
    async with Host(store) as host, client:
        racing = await asyncio.gather(*(post("messages", "a", text="hi there") for _ in "ab"))
        fresh, repeat = sorted(racing, key=len, reverse=True)
        [call] = (await post("messages", "b", text="refund"))[-1]["needs_approval"]
        approved = (await post("approval", "b", **{call["id"]: True}))[-1]

    assert [event["delta"] for event in fresh[1:-1]] == ["hi ", "there "]
    assert repeat[-1] == {"status": "duplicate", "reply": "You said: hi there"}
    assert approved == {"status": "committed", "reply": "You said: refunded"}


@pytest.mark.slow
async def test_the_first_backend_with_a_thread_is_seeded_once(store, tmp_path):
    names = runpy.run_path(example("0.1.0", "thread_backend.py", tmp_path))
    backend = names["ThreadBackend"](lambda thread: reply(f"I hold {len(thread)}."))

    async with Host(store, names["EpochEngine"], strict=True) as host:
        for key in "abc":
            async with host.turn("chat", "More.", advancement_key=key) as turn:
                await turn.call_model(backend)

    assert (backend.seedings, turn.reply) == (1, "I hold 5.")
