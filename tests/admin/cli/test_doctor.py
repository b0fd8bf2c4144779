import asyncio
import os
import subprocess
import sys

import pytest

from engines import Host
from tests.admin.cli.support import (
    findings,
    run,
    use,
)
from tests.support.messages import user
from tests.support.plugins import CODE, plugin_folder
from transcript_admin.cli.errors import Exit


async def test_doctor_faults_an_engine_that_would_be_passed_over(chat, tmp_path):
    code = CODE.replace('name="Newest"', 'name="Newest", transcript_semantics=None')
    await use(plugin_folder(tmp_path, code=code))
    report = await run("doctor", code=Exit.PROBLEMS)
    assert "Engine: legacy" in report
    assert "does not declare both transcript_semantics" in report


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("[plugins]\nenabled = 1", ("fault", "config")),
        ('plugins.slots.memory = "absent"', ("fault", "memory")),
        ('[plugins]\nenabled = false\nslots.memory = "absent"', ("warning", "memory")),
        ("plugins.entries.legasy.config.keep = 1", ("warning", "config")),
    ],
)
async def test_doctor_judges_the_configuration_and_still_finds_idle_drafts(
    chat, tmp_path, text, expected
):
    (tmp_path / "my.toml").write_text(text)
    await chat.drafts.admit("busy", [user("go")], advancement_key="k")
    async with Host(chat) as host, host.turn("waiting", "go", advancement_key="k"):
        pass
    found = await findings(
        "--config", "my.toml", code=Exit.PROBLEMS if expected[0] == "fault" else 0
    )
    assert found == [expected, ("warning", "draft")]


async def test_doctor_sees_a_quarantine_in_another_process_while_it_lasts(store, location):
    def doctor():
        command = [sys.executable, "-m", "transcript_admin", "doctor", "--db", location]
        return subprocess.run(command, capture_output=True, text=True)

    def broken():
        raise RuntimeError("no \x1b[2J index")

    async with Host(store, broken):
        during = await asyncio.to_thread(doctor)
    assert during.returncode == Exit.PROBLEMS
    assert f"failed in factory in process {os.getpid()}" in during.stdout
    assert r"no \x1b[2J index" in during.stdout
    assert await findings("--db", location) == [("note", "quarantine")]


async def test_a_failing_consumer_is_a_warning_and_a_parked_one_a_fault(chat):
    async def job(_):
        raise RuntimeError("disk is full")

    await chat.consumers.run("chat", "indexer", job)
    assert await findings() == [("warning", "consumer")]
    for _ in range(4):
        await chat.consumers.run("chat", "indexer", job, eager=True)
    assert "indexer in 'chat' is parked, 40 entries behind" in await run(
        "doctor", code=Exit.PROBLEMS
    )
