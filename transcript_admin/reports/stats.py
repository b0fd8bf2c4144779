"""The sizes and usage of one conversation, or of all under a prefix."""

from transcript import Stats, Store
from transcript_admin.reports.entries import require


async def stats(store: Store, key: str | None = None, *, prefix: str = "") -> Stats:
    if key is None:
        return await store.stats(prefix=prefix)
    await require(store, key)
    found = await store.stats(key)
    found.window_tokens = await (await store.window(key)).count()
    return found
