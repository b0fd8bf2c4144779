"""What providers have shown of their models' limits, shared by all the hosts of a store."""

import time
from contextlib import suppress
from dataclasses import asdict, dataclass, replace

from engines.context.truncation import LEAST_WINDOW
from transcript import NotFound, Store, TranscriptError

KIND = "model"
MOST_SCALE = 2.0  # a provider's count has been seen to reach 1.8 times ours
_KEPT = 1_000_000  # seconds, after which it is learned again: a server's window may have grown
_FRESH = 60  # seconds for which a reading serves


@dataclass(frozen=True, slots=True)
class ModelLimits:
    """`window` is the size that an overflow named, and `scale` the provider's count over ours."""

    window: int | None = None
    scale: float = 1.0


UNKNOWN = ModelLimits()


async def learned(store: Store) -> dict[str, ModelLimits]:
    """By the model's name."""
    notices = [notice for notice in await store.notices.list(KIND) if notice.live]
    return {
        each.name: ModelLimits(each.details["window"], each.details["scale"]) for each in notices
    }


async def forget(store: Store, model: str) -> None:
    if model not in await learned(store):
        raise NotFound(f"Nothing was learned of {model!r}. List the limits for the models' names.")
    await store.notices.renew(KIND, model, live_for=0)


class Limits:
    """One host's copy. What it cannot read or write costs only a refused call."""

    def __init__(self, store: Store) -> None:
        self._store, self._read_at = store, -float("inf")
        self.known: dict[str, ModelLimits] = {}
        self.reported: set[str] = set()  # the first few names that replies gave

    async def refresh(self) -> None:
        if time.monotonic() - self._read_at > _FRESH:
            self._read_at = time.monotonic()
            with suppress(TranscriptError, KeyError):
                self.known = await learned(self._store)

    async def learn(self, model: str, limits: ModelLimits) -> None:
        old = self.known.get(model, UNKNOWN)
        if limits.window != old.window or abs(limits.scale - old.scale) > 0.09:
            self.known[model] = limits
            with suppress(TranscriptError):
                await self._store.notices.post(KIND, model, asdict(limits), live_for=_KEPT)


def with_window(limits: ModelLimits, window: int | None) -> ModelLimits:
    return replace(limits, window=window) if window and window >= LEAST_WINDOW else limits
