"""Keeping leases, of drafts and consumers alike."""

import asyncio
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from transcript.db.backend import Backend
from transcript.db.steps import Step

LEASE = 15.0  # seconds


class Renewals:
    """Those of one length fall due together, and so share statements however many there are.

    Each has at most one renewal under way, so a slow database is not sent more for being slow.
    """

    def __init__(self, backend: Backend, renew: Step[Any, Any]) -> None:
        self._backend, self._renew = backend, renew
        # By length, each with the ticks until it is due.
        self._holds: dict[int, dict[Any, int]] = {}
        self._blocks = Counter[Any]()  # that are open, for each hold

    @contextmanager
    def renewing(self, hold: Any) -> Iterator[None]:
        """Renew for the length of a block. A holder learns of a loss at its next write."""
        if (holds := self._holds.get(hold.lease)) is None:
            holds = self._holds[hold.lease] = {}
            self._tick_later(hold.lease)
        holds.setdefault(hold, _TICKS)
        self._blocks[hold] += 1
        try:
            yield
        finally:
            self._blocks[hold] -= 1
            if not self._blocks[hold]:
                del self._blocks[hold]
                self._holds.get(hold.lease, {}).pop(hold, None)

    def _tick_later(self, lease: int) -> None:
        asyncio.get_running_loop().call_later(lease / 1e6 / 3 / _TICKS, self._tick, lease)

    def _tick(self, lease: int) -> None:
        if not (holds := self._holds[lease]):
            del self._holds[lease]
            return
        self._tick_later(lease)
        for hold in [*holds]:
            holds[hold] -= 1
            if not holds[hold]:
                self._backend.step_unawaited(self._renew, hold, partial(_renewed, holds, hold))


_TICKS = 3  # in a third of a lease, after which it is renewed


def _renewed(holds: dict[Any, int], hold: Any, _: object, error: BaseException | None) -> None:
    if error is not None and not getattr(error, "retryable", False):
        holds.pop(hold, None)
    elif hold in holds:
        holds[hold] = _TICKS
