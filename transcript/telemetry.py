"""OpenTelemetry spans and metrics, for an application that has set up its SDK.

Nothing is imported otherwise. Attributes hold names and numbers, never what was said: not even an
error's text, which may quote it.
"""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from inspect import signature
from typing import Any

Attributes = dict[str, str | int | bool]

_SDK = "opentelemetry.sdk"
_DIMENSIONS = ("engine", "consumer", "outcome")  # few values each, unlike a session key
_BUCKETS = [0.0005 * 2**n for n in range(20)]  # seconds


def span(operation: str, session_key: str) -> AbstractContextManager[Attributes]:
    """Time a block as `transcript.OPERATION`. What it puts in the dict describes it."""
    return _span(operation, session_key) if _is_set_up() else nullcontext({})


def lag(consumer: str, entries: int) -> None:
    if _is_set_up():
        _instruments()[2].record(entries, {"transcript.consumer": consumer})


def _is_set_up() -> bool:
    if _SDK not in sys.modules:
        return False
    return any(type(provider()).__module__.startswith(_SDK) for provider in _providers())


@cache
def _providers() -> tuple[Callable[[], object], ...]:
    from opentelemetry import metrics, trace

    return trace.get_tracer_provider, metrics.get_meter_provider


@contextmanager
def _span(operation: str, session_key: str) -> Iterator[Attributes]:
    from opentelemetry.trace import StatusCode

    tracer, duration, _ = _instruments()
    found: Attributes = {}
    start, failure = time.perf_counter(), {}
    with tracer.start_as_current_span(
        f"transcript.{operation}", record_exception=False, set_status_on_exception=False
    ) as current:
        try:
            yield found
        except Exception as error:
            failure = {"error.type": type(error).__name__}
            current.set_status(StatusCode.ERROR)
            raise
        finally:
            every = {**found, "session_key": session_key}
            few = {name: found[name] for name in _DIMENSIONS if name in found}
            current.set_attributes(_named(every) | failure)
            dimensions = _named({**few, "operation": operation}) | failure
            duration.record(time.perf_counter() - start, dimensions)


def _named(attributes: Attributes) -> dict[str, Any]:
    return {f"transcript.{name}": value for name, value in attributes.items()}


@cache
def _instruments() -> tuple[Any, Any, Any]:
    """The API's proxies, which follow whichever providers are set, now or later."""
    from opentelemetry import metrics, trace

    meter = metrics.get_meter("transcript")
    # The version is the application's choice, and before 1.30 there is no such advice.
    advice: dict[str, Any] = {"explicit_bucket_boundaries_advisory": _BUCKETS}
    if not advice.keys() <= signature(meter.create_histogram).parameters.keys():
        advice = {}
    return (
        trace.get_tracer("transcript"),
        meter.create_histogram("transcript.operation.duration", "s", **advice),
        meter.create_histogram("transcript.consumer.lag", "{entry}"),
    )
