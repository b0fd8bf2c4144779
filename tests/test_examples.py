"""Each example runs as its own process, against the real framework."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.stores import stored
from transcript import Store
from transcript.messages import text_of

ROOT = Path(__file__).parents[1]

pytestmark = pytest.mark.slow


def python(*arguments, cwd):
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)


def output_of(example, location, cwd):
    done = python("-m", f"examples.{example}", location, cwd=cwd)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def test_openai_agents(sqlite_path, tmp_path):
    assert output_of("with_openai_agents", sqlite_path, tmp_path) == [
        "Looking up Oslo.",
        "Failed: cut off.",
        "committed It snows.",
        "duplicate It snows.",
        "Stored: user assistant tool assistant",
    ]


def test_pydantic_ai(sqlite_path, tmp_path):
    assert output_of("with_pydantic_ai", sqlite_path, tmp_path) == [
        "run-1 Messages that I see: 1.",
        "run-2 Messages that I see: 3.",
        "run-1 Messages that I see: 1.",
        "Stored: 4",
    ]


def test_langchain(sqlite_path, tmp_path):
    assert output_of("with_langchain", sqlite_path, tmp_path) == [
        "Looking up Oslo.",
        "Failed: cut off.",
        "It snows.",
        "It snows.",
        "Stored: user assistant tool assistant",
    ]


def test_threads_and_forked_workers_store_each_turn_once(location, tmp_path):
    lines = output_of("from_sync_code", location, tmp_path)
    assert lines == ["Retries got the same answers: True", "Stored: 16"]


KILLED = """
import os, signal, sys
from transcript import Store
from transcript.log import commit
from examples import with_dbos

def die():
    os.kill(os.getpid(), signal.SIGKILL)

async def commit_turn(*arguments, real=Store.commit_turn, **options):
    if sys.argv[2] != "before":
        await real(*arguments, **options)
    die()

def store(*arguments, real=commit.store):
    real(*arguments)
    die()

Store.commit_turn = commit_turn
if sys.argv[2] == "during":  # with its rows written, and its transaction open
    commit.store = store
    commit.Commit.is_usual = lambda *_: False
with_dbos.main()
"""


@pytest.mark.parametrize(
    ("moment", "status"), [("before", "committed"), ("during", "committed"), ("after", "duplicate")]
)
async def test_a_dbos_workflow_killed_around_its_commit_stores_the_turn_once(
    location, tmp_path, moment, status
):
    killed = python("-c", KILLED, location, moment, cwd=tmp_path)
    assert (killed.returncode, killed.stdout) == (-signal.SIGKILL, "Calling the model.\n"), (
        killed.stderr
    )

    recovered = output_of("with_dbos", location, tmp_path)

    assert recovered == [f"The commit is {status}.", "Messages that I see: 1."]
    async with Store.open(location) as store:
        assert list(map(text_of, await stored(store))) == ["Hello", "Messages that I see: 1."]
