"""Every test that takes `location` or `store` runs on SQLite and on PostgreSQL."""

import gc
import os
import signal
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.support import postgres
from transcript import Store, ids
from transcript.db import keys
from transcript.db.query import Query
from transcript.db.sqlite import steps as sqlite_steps


def pytest_addoption(parser):
    parser.addoption("--encrypted", action="store_true", help="Open every store with a key.")


def pytest_configure(config):
    """A shell's background job ignores SIGINT, and so would the children that tests interrupt."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for name in (keys.VARIABLE, keys.FILE_VARIABLE):
        os.environ.pop(name, None)
    if config.getoption("encrypted"):
        os.environ[keys.VARIABLE] = "7e" * 32


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        if {"browser", "samples"} & set(item.fixturenames):
            item.add_marker("slow")
        if config.getoption("encrypted") and item.get_closest_marker("plain"):
            item.add_marker(pytest.mark.skip("it needs a file that shows its text"))


def pytest_collection_finish(session):
    """Or each full collection of garbage would walk the imports of every SDK."""
    gc.collect()
    gc.freeze()
    # On Python 3.14 that hides from Hypothesis what keeps its generator alive.
    session.config.addinivalue_line("filterwarnings", "ignore:It looks like `register_random`")


def unavailable(reason):
    """Skip on a contributor's machine. In CI, nothing may be missing."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


@pytest.fixture(autouse=True)
def no_settings_of_the_developer(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "no-config"))
    for name in ("TRANSCRIPT_CONFIG", "TRANSCRIPT_DB", "TRANSCRIPT_REDACT"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(scope="session")
def samples():
    """They are not in the repository, so even CI may lack them."""
    if not (folder := os.environ.get("TRANSCRIPT_SAMPLES")):
        pytest.skip("no sample transcripts: set TRANSCRIPT_SAMPLES to their folder")
    assert Path(folder).is_dir(), f"TRANSCRIPT_SAMPLES names {folder}, which is not a folder"
    return Path(folder).resolve()


@pytest.fixture(scope="session")
def postgres_database():
    with postgres.server_url() as url:
        if url is None:
            unavailable(f"no PostgreSQL: install it, or set {postgres.URL_VARIABLE} to a URL")
        with postgres.scratch_database(url) as database:
            yield database


@pytest.fixture
async def postgres_url(postgres_database):
    return await postgres.new_schema(postgres_database)


@pytest.fixture
def own_server():
    """A PostgreSQL server that the test may stop."""
    binaries = postgres.find_binaries() or unavailable("no PostgreSQL binaries: install them")
    with postgres.Server(binaries) as server:
        yield server


@pytest.fixture
def sqlite_path(tmp_path):
    return str(tmp_path / "store.db")


@pytest.fixture(params=["sqlite", "postgres"])
def location(request):
    """Where a store can be opened. Nothing is there yet."""
    return request.getfixturevalue("sqlite_path" if request.param == "sqlite" else "postgres_url")


@pytest.fixture
async def store(location):
    async with Store.open(location) as opened:
        yield opened


@pytest.fixture
async def other(store, location):
    """A second store on the same database, with caches of its own."""
    async with Store.open(location) as opened:
        yield opened


@pytest.fixture
def answers(monkeypatch):
    """A list that gains the rows of each query."""
    answers, rows = [], Query.rows

    def recording(*arguments, **values):
        answers.append(found := rows(*arguments, **values))
        return found

    monkeypatch.setattr(Query, "rows", recording)
    return answers


@pytest.fixture
def batches(monkeypatch):
    """A list that gains each run of a step: its name, and the conversations that it was for."""
    from transcript.db.postgres.steps import Statement

    batches, on_sqlite, on_postgres = [], sqlite_steps.run, Statement.run

    def note(step, requests):
        batches.append((type(step).__name__, [each.session_key for each in requests]))

    def run_on_sqlite(driver, step, requests):
        note(step, requests)
        return on_sqlite(driver, step, requests)

    def run_on_postgres(statement, driver, requests):
        note(statement._step, requests)
        return on_postgres(statement, driver, requests)

    monkeypatch.setattr(sqlite_steps, "run", run_on_sqlite)
    monkeypatch.setattr(Statement, "run", run_on_postgres)
    return batches


@pytest.fixture
def clock(monkeypatch):
    """Stops the clock that stamps entries, at `clock.seconds`."""
    stopped = SimpleNamespace(seconds=1_700_000_000)
    monkeypatch.setattr(ids, "time", SimpleNamespace(time_ns=lambda: stopped.seconds * 10**9))
    return stopped


@pytest.fixture(scope="session")
def scanner(request, tmp_path_factory):
    """Its rules take seconds to compile, so runs share them, outside the developer's own cache."""
    cache = getattr(request.config, "cache", None)
    folder = cache.mkdir("kingfisher") if cache else tmp_path_factory.mktemp("kingfisher")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KF_RULE_CACHE_DIR", str(folder))
        yield
