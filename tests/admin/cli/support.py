"""Ways to run the command, and stores to run it on."""

import asyncio
import json
import sys
from pathlib import Path

from click.testing import CliRunner

from engines import Host
from engines.testing import ScriptedModel
from tests.support.agents import run as run_turn
from tests.support.messages import reply, user
from tests.support.stores import fill
from transcript import Replacement
from transcript_admin.cli import main

SCRIPT = Path(sys.executable).with_name("transcript")
ESCAPE = "\x1b[2J"


def transcript(*words):
    return CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False)


def invoke(location, line, key="chat", **options):
    words = [key if word == "KEY" else word for word in line.split()]
    return CliRunner().invoke(main, ["--db", location, *words], catch_exceptions=False, **options)


async def run(*words, code=0):
    arguments = list(map(str, words))
    result = await asyncio.to_thread(CliRunner().invoke, main, arguments, catch_exceptions=False)
    assert result.exit_code == code, result.output
    return json.loads(result.stdout) if "--json" in words else result.output


async def lived_in(store, key="chat", text="said"):
    async with Host(store, system_prompt=text, model=text) as host:
        turn = await run_turn(host, text, text, ScriptedModel(text), conversation=key)
    first = turn.result.entries[0]
    await store.rewrite_transcript_entries(key, [Replacement(first.id, user(f"{text} again"))])
    await (await store.drafts.admit(key, [user(text)], advancement_key=f"{text}2")).release()
    await fill(store, 1, key=f"{key}/other")


async def fill_chat(store):
    for n in range(20):
        messages = [user(f"question {n}"), reply(f"answer {n} " + "and so on " * 100)]
        await store.commit_turn("chat", messages, advancement_key=f"turn-{n}")


async def use(folder):
    await run("plugins", "install", "-l", folder)
    await run("plugins", "select", folder.name)


async def findings(*words, code=0):
    report = await run("doctor", "--json", *words, code=code)
    assert report["ok"] == (code == 0)
    return [(found["level"], found["topic"]) for found in report["findings"]]
