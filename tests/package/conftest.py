"""The package as a user gets it: built from the sdist, and installed elsewhere with no extra."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.conftest import unavailable

CHECKOUT = Path(__file__).parents[2]
LITTER = (".env", "notes.txt", "agent.db", "transcript/agent.db", "migrations/__pycache__/env.pyc")


@pytest.fixture(scope="session")
def dist(tmp_path_factory):
    """The sdist and the wheel, from a copy of the checkout that has a developer's litter in it."""
    uv = shutil.which("uv", path=Path(sys.executable).parent) or shutil.which("uv")
    source = tmp_path_factory.mktemp("build") / "source"
    bulky = shutil.ignore_patterns(".git", ".venv*", ".*_cache", ".openclaw-test", "dist")
    shutil.copytree(CHECKOUT, source, ignore=bulky)
    for name in LITTER:
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).touch()
    command = [uv or unavailable("no uv: run make test-package"), "build", "--python"]
    subprocess.run([*command, sys.executable], cwd=source, check=True)
    return source / "dist"


@pytest.fixture(scope="session")
def installed(dist, tmp_path_factory):
    """The `bin` of a new environment. Its dependencies are the newest allowed, as a user's are."""
    folder = tmp_path_factory.mktemp("environment")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    pip = [sys.executable, "-m", "pip", "--python", folder / "bin/python"]
    subprocess.run([*pip, "install", "--quiet", *dist.glob("*.whl")], cwd=folder, check=True)
    return folder / "bin"


@pytest.fixture
def run(installed, tmp_path, monkeypatch):
    """Runs one of the environment's programs in an empty folder. Returns all that it printed."""
    monkeypatch.delenv("PYTHONPATH", raising=False)

    def run(program, *arguments, fails=False):
        command = [installed / program, *arguments]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert bool(done.returncode) == fails, done.stdout + done.stderr
        return done.stdout + done.stderr

    return run
