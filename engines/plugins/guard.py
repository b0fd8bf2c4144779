"""Calling a plugin's code, which may be wrong in any way."""

import asyncio
import inspect
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from engines.errors import EngineError, reason_of
from transcript import Busy, Conflict, ReadOnly, Unavailable, Waits

# An outage, or a race lost to another writer, is not the engine's fault.
NOT_ITS_FAULT = (Unavailable, ReadOnly, Conflict)

_TICK, _LONGEST_STALL = 0.1, 30  # seconds


async def guarded(
    engine_id: str,
    operation: str,
    call: Callable[[], Any],
    timeout: float,
    abort: asyncio.Event | None = None,
) -> Any:
    """The result of `call`, or EngineError. It ends in time even if `call` will not stop.

    Only its own time counts: not that for which a slow store keeps it waiting, nor that for which
    the event loop is blocked. So time is counted in ticks, however late each one comes.
    """
    waits = Waits()

    async def run() -> Any:
        waits.watch()
        result = call()
        return await result if inspect.isawaitable(result) else result

    task, tick = asyncio.create_task(run()), min(timeout / 10, _TICK)
    own = stalled = 0.0
    try:
        while not task.done() and own < timeout and stalled < max(timeout, _LONGEST_STALL):
            await asyncio.wait([task], timeout=tick)
            if waits.longest > tick / 2:
                stalled += tick
            else:
                own += tick
    finally:
        if abandoned := not task.done():
            if abort is not None:
                abort.set()
            task.cancel()
            task.add_done_callback(_ignore)
    if abandoned and own < timeout:
        raise Busy(f"The store has kept {engine_id!r} waiting for {stalled:.0f} s. Try again.")
    if abandoned:
        raise EngineError(engine_id, operation, f"it gave no answer in {timeout:g} s")
    if task.cancelled():
        raise EngineError(engine_id, operation, "it raised CancelledError, and was not cancelled")
    try:
        return task.result()
    except (EngineError, *NOT_ITS_FAULT):
        raise
    except Exception as error:
        raise EngineError(engine_id, operation, reason_of(error)) from error


def _ignore(task: asyncio.Task[Any]) -> None:
    with suppress(asyncio.CancelledError):
        task.exception()
