"""Calling a plugin's code, which may be wrong in any way."""

import asyncio
import inspect
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from engines.errors import EngineError, reason_of
from transcript import Conflict, ReadOnly, Unavailable

# An outage, or a race lost to another writer, is not the engine's fault.
NOT_ITS_FAULT = (Unavailable, ReadOnly, Conflict)


async def guarded(
    engine_id: str,
    operation: str,
    call: Callable[[], Any],
    timeout: float,
    abort: asyncio.Event | None = None,
) -> Any:
    """The result of `call`, or EngineError. It ends on time even if `call` will not stop."""

    async def run() -> Any:
        result = call()
        return await result if inspect.isawaitable(result) else result

    task = asyncio.create_task(run())
    try:
        await asyncio.wait([task], timeout=timeout)
    finally:
        if abandoned := not task.done():
            if abort is not None:
                abort.set()
            task.cancel()
            task.add_done_callback(_ignore)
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
