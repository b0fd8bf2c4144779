"""Processes of 0.1.0 that outlive the upgrade lose nothing, and change nothing after it."""

import asyncio
import json
import os
import subprocess
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import pytest

from tests.support.messages import user
from tests.support.stores import dump, messages_of
from transcript import Store
from transcript.maintenance import deletion

COMMIT = "e9b380d"
HERE = Path(__file__).parent
SHUT_OUT = ("StoreError: ", "column", "Run `transcript verify`")

pytestmark = [pytest.mark.slow, pytest.mark.plain]


@pytest.fixture(scope="session")
def released(tmp_path_factory):
    """The arguments that run a program on the released code."""
    folder = tmp_path_factory.mktemp("released")
    unpack = f"git archive {COMMIT} | tar -xC '{folder}'"
    subprocess.run(unpack, shell=True, cwd=HERE.parents[1], capture_output=True)
    if not (folder / "transcript").is_dir():
        pytest.skip("no released code: this is not a clone with its whole history")
    return {"cwd": folder, "env": {**os.environ, "PYTHONPATH": str(folder)}}


@asynccontextmanager
async def replica(released, part, location):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-P", HERE / "replica.py", part, location, **pipes, **released
    )
    try:
        yield process
    finally:
        if process.returncode is None:
            process.kill()
        await process.communicate(b"")


async def hear(process):
    return json.loads(await process.stdout.readline())


def is_shut_out(error):
    return all(words in (error or "") for words in SHUT_OUT)


async def test_under_load_every_acknowledged_turn_is_kept_and_then_each_write_fails(
    released, location
):
    async with replica(released, "busy", location) as old:
        heard = [await hear(old) for _ in range(100)]
        rest = asyncio.create_task(old.stdout.read())
        async with Store.open(location) as store:
            heard += map(json.loads, (await asyncio.wait_for(rest, 60)).splitlines())

            errors = [each["error"] for each in heard if "error" in each]
            assert len(errors) == 8 and all(map(is_shut_out, errors)), errors
            for key, name in (each["stored"] for each in heard if "stored" in each):
                assert len((await store.turn(key, name)).entries) == 2
            for draft in await store.drafts.list():
                attempt = await store.drafts.resume(draft.session_key, wait=30)
                assert messages_of((await attempt.commit()).entries) == draft.messages
            assert (await store.verify()).problems == []


async def test_one_that_was_idle_is_refused_whatever_it_tries(released, location):
    async with replica(released, "idle", location) as old:
        assert await hear(old) == "ready"
        async with Store.open(location) as store:
            # What 0.1.0 would get wrong: a switch, and a removal from tables that it does not know.
            await store.switch_branch("chat", "first")
            await store.drafts.admit("gone", [user("Go.")], advancement_key="k", lease=600)
            await store.drafts.steer("gone", user("Not there."), advancement_key="s")
            gone = (await store.window("gone")).target
            await store.backend.write(deletion.remove, gone, False, False)
            before = await dump(store)

            old.stdin.write(b"\n")
            outcomes = await hear(old)

            assert {name: e for name, e in outcomes.items() if not is_shut_out(e)} == {}
            assert await dump(store) == before


async def test_the_command_that_its_error_names_says_to_upgrade(released, store, location):
    command = [sys.executable, "-m", "transcript_admin", "verify", "--db", location]
    done = subprocess.run(command, capture_output=True, text=True, **released)

    assert done.returncode and "upgrade transcript-store" in " ".join(done.stderr.split())


async def test_passages_that_it_recalled_read_back_until_their_source_is_deleted(
    released, location
):
    async with replica(released, "recalling", location) as old:
        sent = await hear(old)
        await old.wait()

    async def requests():
        return [(await store.calls.request("user/chat", n)).messages for n in (1, 2)]

    async with Store.open(location) as store:
        assert await requests() == sent and all("4711" in str(each) for each in sent)
        await store.delete("user/0")
        assert "4711" not in str(await requests()) and "very very" in str(await requests())
