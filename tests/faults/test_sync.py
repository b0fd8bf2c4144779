"""Nothing is acknowledged before it is on disk, by the kernel's own account of a run."""

import asyncio
import pickle
import re
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from tests.conftest import unavailable
from tests.faults import traced
from tests.faults.effort import effort
from tests.support import postgres
from transcript.calls.steps import START_CALL
from transcript.db.steps import Step
from transcript.drafts.admission import KEEP_PLACE
from transcript.drafts.emitting import CLEAR, EMIT

ROUNDS = effort(short=2, long=25)
KINDS = {"committed", "duplicate", "admitted", "added", "failed", "replied", "ended"}

_MARK = re.compile(rb"<mark \d+>")
_LAP = re.compile(rb"<lap (.*)>")
_CALL = re.compile(r'(\d+) +(\w+)\((\d+)<([^>]*)>(?:, "([^"]*)")?')
_RESUMED = re.compile(r"(\d+) +<\.\.\. \w+ resumed>")
_FRAME_HEADER = 24  # bytes, in SQLite's WAL. Bytes 4 to 8 are zero unless the frame ends a commit.


class Trace:
    """Follows each mark: written to the WAL, then covered by a sync of that file, then told."""

    def __init__(self, folder):
        self.folder = folder
        self.told, self.early = Counter(), []
        self.synced_first = set()  # the paths synced before anything was told
        self.largest_group = 0  # of marks made durable by one sync
        self.laps = []  # each one's name, and its syncs of the WAL
        self.unsynced = set()  # the laps that ended with a write to SQLite's WAL not yet synced
        self._syncs, self._dirty = 0, False
        self._open, self._ending = set(), False  # SQLite's transaction under way
        self._written, self._durable = {}, set()

    def run(self, location, part, flaw=None, server=None):
        if not shutil.which("strace"):
            unavailable("no strace")
        plan, log = self.folder / "plan", self.folder / "trace"
        plan.write_bytes(pickle.dumps((location, part, ROUNDS, flaw, server)))
        options = "-f -qq -y -xx -s 4000000 --seccomp-bpf -e trace=write,pwrite64,fsync,fdatasync"
        done = subprocess.run(
            ["strace", *options.split(), "-o", log, sys.executable, "-m", traced.__name__, plan],
            cwd=Path(__file__).parents[2],
            capture_output=True,
            text=True,
        )
        assert not done.stderr, done.stderr
        with log.open() as lines:
            self._read(lines)
        return self

    def _read(self, lines):
        """An acknowledgement counts from its start, and a write or a sync from its end."""
        unfinished = {}
        for line in lines:
            if call := _CALL.match(line):
                thread, name, descriptor, path, data = call.groups()
                path, data = _unescape(path).decode(), _unescape(data or "")
                if name == "write" and descriptor == "1" and _MARK.search(data):
                    self._tell(*data.strip().split(b" ", 1))
                    continue
                if name == "write" and descriptor == "1" and (lap := _LAP.match(data)):
                    self._lap(lap[1].decode())
                    continue
                unfinished[thread] = (name, path, data, self._written.get(path, set()).copy())
            elif call := _RESUMED.match(line):
                thread = call[1]
            if call and thread in unfinished and re.search(r"\) += \d+$", line):
                self._finish(*unfinished.pop(thread))

    def _tell(self, kind, mark):
        self.told[kind.decode()] += 1
        if mark not in self._durable:
            self.early.append((kind.decode(), mark.decode()))

    def _lap(self, name):
        self.laps.append((name, self._syncs))
        self.unsynced |= {name} if self._dirty else set()
        self._syncs = 0

    def _finish(self, name, path, data, written_before):
        if path.endswith("-wal") or "/pg_wal/" in path:
            self._syncs += name.endswith("sync")
            self._dirty = path.endswith("-wal") and not name.endswith("sync")
        marks = set(_MARK.findall(data))
        if name.endswith("sync"):
            self.largest_group = max(self.largest_group, len(written_before - self._durable))
            self._durable |= written_before
            if not self.told:
                self.synced_first.add(Path(path))
        elif "/pg_wal/" in path:
            self._written.setdefault(path, set()).update(marks)
        elif path.endswith("-wal") and len(data) == _FRAME_HEADER:
            self._ending = any(data[4:8])
        elif path.endswith("-wal"):
            self._open |= marks
            if self._ending:
                self._written.setdefault(path, set()).update(self._open)
                self._open, self._ending = set(), False

    def __str__(self):
        return f"{self.told.total():,} acknowledgements, {len(self.early):,} of them early"


def _unescape(text):
    return bytes.fromhex(text.replace("\\x", ""))


@pytest.fixture
def trace(tmp_path):
    return Trace(tmp_path)


@pytest.fixture(scope="module")
def server():
    """Stopped, so that the traced process can start it."""
    if not (binaries := postgres.find_binaries()):
        unavailable("no PostgreSQL to start")
    with postgres.Server(binaries, durable=True) as server:
        server.stop()
        yield server


def on_postgres(trace, server, default, flaw=None, part=traced.work):
    server.start()
    try:
        url = asyncio.run(postgres.new_schema(server.url))
        asyncio.run(postgres.execute(url, f"ALTER SYSTEM SET synchronous_commit = {default}"))
        asyncio.run(postgres.execute(url, "CHECKPOINT"))  # or stopping could lose the schema
    finally:
        server.stop()
    return trace.run(url, part, flaw, server)


def test_sqlite_syncs_each_write_and_each_new_folder_before_it_answers(trace, tmp_path):
    folder = tmp_path.resolve() / "new" / "newer"

    print(trace.run(folder / "store.db", traced.work))

    assert (trace.early, set(trace.told)) == ([], KINDS)
    assert trace.largest_group > 1
    assert {folder, *folder.parents[:2]} <= trace.synced_first


def test_the_trace_catches_an_sqlite_that_does_not_sync(trace, sqlite_path):
    trace.run(sqlite_path, traced.work, traced.never_syncs)

    assert {kind for kind, _ in trace.early} == KINDS


def test_the_trace_catches_an_sqlite_that_syncs_no_more_once_a_call_has_started(trace, sqlite_path):
    trace.run(sqlite_path, traced.work, traced.never_syncs_after_a_start)

    assert {kind for kind, _ in trace.early} == KINDS


def test_a_turn_with_two_model_calls_and_a_tool_syncs_five_times(trace, sqlite_path):
    """For its input, the first reply, the tool's result, the last reply and the commit."""
    trace.run(sqlite_path, traced.whole_turns)

    assert [syncs for name, syncs in trace.laps if name == "turn"][1:] == [5, 5]
    assert "turn" not in trace.unsynced


def steps_that_must_sync():
    """Every other step in the product, so that a new one needs a place in `every_step`."""
    fleeting = START_CALL, EMIT, CLEAR, KEEP_PLACE  # each matters only while its process lives
    modules = [module for name, module in sys.modules.items() if name.startswith("transcript.")]
    steps = [each for module in modules for each in vars(module).values() if isinstance(each, Step)]
    return {traced.name_of(step) for step in steps if step not in fleeting}


def test_sqlite_syncs_every_step_but_the_start_of_a_call(trace, sqlite_path):
    trace.run(sqlite_path, traced.every_step)

    assert set(trace.laps[1:]) == {("start", 0), *((name, 1) for name in steps_that_must_sync())}
    assert trace.unsynced == {"start"}


@pytest.mark.parametrize("default", ["on", "off"])
def test_postgresql_syncs_every_step_but_the_start_of_a_call(trace, server, default):
    """The server also syncs by itself, now and then."""
    laps = on_postgres(trace, server, default, part=traced.every_step).laps[1:]

    assert {name for name, _ in laps} == {"start", *steps_that_must_sync()}
    assert {name for name, syncs in laps if not syncs} == {"start"}


@pytest.mark.parametrize(("flaw", "early"), [(None, 0), (traced.trusts_what_it_recovers, 1)])
def test_a_commit_whose_writer_died_before_its_sync_is_synced_for_the_retry(
    trace, sqlite_path, flaw, early
):
    trace.run(sqlite_path, traced.die_unanswered, traced.never_syncs)
    trace.run(sqlite_path, traced.retry, flaw)

    assert (trace.told, len(trace.early)) == ({"duplicate": 1}, early)


@pytest.mark.parametrize("default", ["on", "off"])
def test_postgresql_syncs_before_it_answers_whatever_its_default(trace, server, default):
    print(on_postgres(trace, server, default))

    assert (trace.early, set(trace.told)) == ([], KINDS)
    assert trace.largest_group > 1


def test_the_trace_catches_a_postgresql_commit_that_does_not_wait(trace, server):
    assert on_postgres(trace, server, "off", traced.takes_the_servers_default).early
