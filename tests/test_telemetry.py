"""In processes of their own, since OpenTelemetry's providers can be set only once."""

import json

import pytest

from tests.test_examples import python

pytestmark = pytest.mark.slow

WORK = """
import asyncio, contextlib, logging, sys
from engines import Host
from tests.support.agents import Spy, run
from engines.testing import ScriptedModel
from transcript import KeyConflict, Store

class Quoting(Spy):
    async def after_turn(self, params):
        if len(params.messages) > 10:
            raise ValueError(params.messages[0])

async def main():
    async with Store.open("store.db") as store, Host(store, Quoting) as host:
        for n in range(8):
            await run(host, f"k{n}", "private " * 200, ScriptedModel("private"))
        await host.compact("chat", force=True)
        with contextlib.suppress(KeyConflict):
            await store.commit_turn("chat", [{"private": 1}], advancement_key="k0")

logging.basicConfig(level="INFO")
logging.getLogger("engines").setLevel("DEBUG")
asyncio.run(main())
"""
SET_UP = """
import os
os.environ.pop("OTEL_SDK_DISABLED", None)  # which importing the benchmarks sets
from opentelemetry import metrics, trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
spans, reader, provider = InMemorySpanExporter(), InMemoryMetricReader(), TracerProvider()
provider.add_span_processor(SimpleSpanProcessor(spans))
trace.set_tracer_provider(provider)
metrics.set_meter_provider(MeterProvider([reader]))
"""
REPORT = """
exported = [reader.get_metrics_data(), *spans.get_finished_spans()]
print("[", ",".join(each.to_json() for each in exported), "]")
"""


def test_commits_assembly_compaction_and_lag_are_reported_without_anything_that_was_said(tmp_path):
    done = python("-c", SET_UP + WORK + REPORT, cwd=tmp_path)

    assert done.returncode == 0, done.stderr
    assert "quarantined" in done.stderr and "private" not in done.stdout + done.stderr
    measured, *spans = json.loads(done.stdout)
    newest = {span["name"]: span["attributes"] for span in spans}
    assert newest["transcript.commit"]["error.type"] == "KeyConflict"
    assert newest["transcript.assemble"]["transcript.tokens"] > 1000
    assert newest["transcript.compact"]["transcript.outcome"] == "compacted"
    assert newest["transcript.consume"]["transcript.lag"] == 2
    metrics = {
        each["name"]: each
        for each in measured["resource_metrics"][0]["scope_metrics"][0]["metrics"]
    }
    assert metrics["transcript.consumer.lag"]["data"]["data_points"][0]["max"] == 2
    points = metrics["transcript.operation.duration"]["data"]["data_points"]
    committed = {"transcript.operation": "commit", "transcript.outcome": "committed"}
    assert [point["count"] for point in points if point["attributes"] == committed] == [8]


def test_nothing_of_it_is_loaded_unless_the_application_did(tmp_path):
    done = python("-c", WORK + "assert 'opentelemetry' not in sys.modules", cwd=tmp_path)
    assert done.returncode == 0, done.stderr


def test_an_api_too_old_to_take_bucket_advice_fails_no_commit(tmp_path):
    old = """
from opentelemetry.sdk.metrics import Meter
create = Meter.create_histogram
Meter.create_histogram = lambda self, name, unit="", description="": create(self, name, unit)
"""
    done = python("-c", SET_UP + old + WORK + REPORT, cwd=tmp_path)
    assert done.returncode == 0 and "transcript.operation.duration" in done.stdout, done.stderr
