from dataclasses import replace

from benchmarks.bench import Bench
from benchmarks.survey import findings, inputs
from benchmarks.survey.findings import Finding
from benchmarks.survey.operations import OPERATIONS
from benchmarks.survey.run import Survey
from benchmarks.survey.site import Job, Operation
from benchmarks.survey.timing import Timing

INPUTS = {each.name: each for each in inputs.synthetic(quick=True)}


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
