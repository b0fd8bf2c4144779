import json
import signal
import subprocess

import pytest

from tests.admin.cli.support import (
    SCRIPT,
    lived_in,
)
from tests.support.messages import reply, user
from tests.support.stores import fill, stored


async def test_an_entry_is_restored_by_its_number_and_a_fork_copies_that(store, ask):
    await lived_in(store)
    assert (await ask("restore chat #1"))["changed"]
    texts = [each["message"]["content"] for each in await ask("history chat 1")]
    assert texts == ["said", "said again", "said"]
    await ask("fork chat copy --through said")
    assert await stored(store, "copy") == [user("said"), reply("said")]


@pytest.mark.parametrize(
    ("location", "ending"),
    [("sqlite", "interrupt"), ("postgres", "closed pipe")],
    indirect=["location"],
)
async def test_tail_follows_another_process_and_ends_quietly(store, location, ending):
    await fill(store, 2)
    command = [SCRIPT, "tail", "-f", "-n", "1", "chat", "--json", "--db", location]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as tail:
        try:
            seqs = [json.loads(tail.stdout.readline())["seq"]]
            await fill(store, 1, start=2)
            seqs += [json.loads(tail.stdout.readline())["seq"] for _ in range(2)]
            tail.send_signal(signal.SIGINT) if ending == "interrupt" else tail.stdout.close()
            await fill(store, 1, start=3)
            tail.wait(30)
        finally:
            tail.kill()
        assert (seqs, tail.stderr.read()) == ([4, 5, 6], b"")
