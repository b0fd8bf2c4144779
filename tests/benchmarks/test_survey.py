import inspect
from dataclasses import replace

import click
from mcp import Client

from benchmarks.bench import Bench
from benchmarks.survey import findings, inputs
from benchmarks.survey.findings import Finding
from benchmarks.survey.operations import OPERATIONS, UNTIMED
from benchmarks.survey.run import Survey
from benchmarks.survey.site import Job, Operation
from benchmarks.survey.timing import Timing
from engines import Host, Worker
from engines.adapters.blocking import Blocking
from engines.adapters.openai_agents import TranscriptSession
from engines.builtin.lossless.tools import TOOLS
from engines.runtime.turn import Turn
from transcript import Store, exchange
from transcript.store.attempts import Attempt
from transcript.store.state import State
from transcript_admin import mcp
from transcript_admin.cli import main
from transcript_admin.web.app import PAGES

INPUTS = {each.name: each for each in inputs.synthetic(quick=True)}


def methods(name, owner):
    routines = inspect.getmembers(owner, inspect.isroutine)
    return {f"{name}.{method}" for method, _ in routines if not method.startswith("_")}


def commands(name, command):
    if not isinstance(command, click.Group):
        return {name}
    return set().union(*(commands(f"{name} {word}", sub) for word, sub in command.commands.items()))


async def test_every_public_operation_is_timed_or_has_a_reason_not_to_be(tmp_path):
    owners = {"store": Store, "attempt": Attempt, "state": State, "exchange": exchange}
    owners |= {"host": Host, "turn": Turn, "worker": Worker}
    owners |= {"session": TranscriptSession, "blocking": Blocking}
    public = commands("transcript", main) | {f"page {path}" for path in PAGES}
    public |= {"pydantic_ai.run", "openclaw.assemble", "openclaw.commitTurn", "openclaw.maintain"}
    async with Store.open(tmp_path / "store.db") as store, Client(mcp.server(store)) as client:
        public |= {f"mcp {tool.name}" for tool in (await client.list_tools()).tools}
        for name, part in vars(store).items():
            if type(part).__module__.startswith("transcript.store") and not name.startswith("_"):
                owners[f"store.{name}"] = type(part)
                public |= {f"store.{name}"} if callable(part) else set()
    public = public.union(*(methods(name, owner) for name, owner in owners.items()))

    timed = {call for each in OPERATIONS for call in each.calls}
    assert timed | UNTIMED.keys() == public
    assert not timed & UNTIMED.keys()
    names = [each.name for each in OPERATIONS]
    assert len(set(names)) == len(names)
    assert {f"host.use_tool ({tool.name})" for tool in TOOLS} <= set(names)
    assert {name for each in OPERATIONS for name in each.inputs.split()} == {*INPUTS, "samples"}


def test_growth_is_flagged_only_where_the_answer_stays_the_same():
    def flags(made, large, *, whole=False, stall=0):
        operation = Operation("read", made, Job("floor", None), None, whole=whole)
        small = Timing(2, 2, 0, None)
        timing = Timing(large, large, stall, None)
        return Finding(operation, INPUTS[made], "sqlite", small, timing, small).flags

    assert flags("long", 3) == flags("long", 200, whole=True) == flags("result", 200) == []
    assert flags("long", 20) == ["grows"]
    assert flags("result", 2000, stall=60) == ["superlinear", "stalls"]


async def test_a_survey_times_what_works_and_names_what_fails(tmp_path):
    [entry] = [each for each in OPERATIONS if each.name == "store.entry"]
    broken = Operation("broken", "result", entry.floor, lambda site: site.store.entry("chat", 999))
    survey = Survey([entry, broken])

    await survey.take(Bench(tmp_path), replace(INPUTS["result"], size=1))

    [row] = findings.worst_first(survey.findings)
    assert (row["operation"], row["size"]) == ("store.entry", "100 KB")
    assert survey.failures and all("broken" in each for each in survey.failures)
