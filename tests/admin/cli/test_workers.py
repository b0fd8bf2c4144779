import asyncio
import json
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from tests.support.messages import user
from tests.support.stores import fill
from tests.support.workers import tallied

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[3]


async def start(location, *arguments):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    command = [sys.executable, "-m", "transcript_admin", "--db", location, *arguments]
    return await asyncio.create_subprocess_exec(*command, cwd=ROOT, **pipes)


async def transcript(location, *arguments):
    process = await start(location, *arguments)
    out, err = await process.communicate()
    return process.returncode, out.decode(), err.decode()


async def test_failed_work_is_listed_with_its_lag_and_error_and_can_be_retried(store, location):
    await store.commit_turn("bad", [user("poison")], advancement_key="k")
    await fill(store, 2, key="good")

    code, out, _ = await transcript(
        location, "worker", "--once", "--job", "tests.support.workers:fussy"
    )
    assert (code, out) == (6, "1 run of an engine, a job or a feed done, 1 failed.\n")
    _, table, _ = await transcript(location, "jobs")
    assert "job:fussy" in table and "ValueError: cannot \\x1b[31m digest it" in table
    assert (await transcript(location, "jobs", "bad", "--retry"))[1] == "1 retried.\n"

    [job] = json.loads((await transcript(location, "jobs", "--json"))[1])
    assert (job["session_key"], job["state"], job["lag"], job["error"]) == ("bad", "due", 1, None)


async def test_a_feed_is_named_as_a_job_is(store, location, tmp_path, monkeypatch):
    monkeypatch.setenv("MIRROR_DB", str(tmp_path / "mirror.db"))
    await fill(store, 2)

    await transcript(location, "worker", "--once", "--feed", "examples.mirror_feed:mirror")

    with closing(sqlite3.connect(tmp_path / "mirror.db")) as db:
        assert db.execute("SELECT count(*) FROM entries").fetchall() == [(4,)]


async def test_sigterm_lets_the_running_work_finish(store, location):
    await fill(store, 1)
    worker = await start(location, "worker", "--job", "tests.support.workers:slow")
    try:
        assert await worker.stdout.readline() == b"started\n"
    finally:
        worker.send_signal(signal.SIGTERM)
        await worker.communicate()

    assert worker.returncode == 0 and await tallied(store, "chat", "slow") == ["turn-0"]


async def test_a_job_or_an_engine_that_does_not_exist_is_one_line_of_error(sqlite_path):
    for option in ("--job", "--engine"):
        code, _, err = await transcript(sqlite_path, "worker", "--once", option, "nowhere")
        assert code != 0 and "nowhere" in err and len(err.splitlines()) == 1
