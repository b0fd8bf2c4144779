"""The sizes and usage of one conversation, or of all under a prefix."""

from transcript import Store, validation
from transcript.log.scopes import Scope
from transcript.maintenance.stats import Stats, measure
from transcript_admin.reports.entries import require


async def stats(store: Store, key: str | None = None, *, prefix: str = "") -> Stats:
    if key is None:
        return await store.backend.read(measure, Scope(None, validation.prefix(prefix)))
    await require(store, key)
    found = await store.backend.read(measure, Scope(key, ""))
    found.window_tokens = await (await store.window(key)).count()
    return found
