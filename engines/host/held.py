"""The passages that a turn has recalled. It keeps them, so that the provider's cache holds."""

from collections.abc import Sequence
from typing import NamedTuple

from transcript import Quote, SessionTarget, Store


class Held(NamedTuple):
    text: str | None
    quotes: Sequence[Quote]
    target: SessionTarget  # at which they last stood

    async def stands(self, store: Store, target: SessionTarget) -> bool:
        """Whether the session is the same, and no source has been erased, changed or withdrawn.

        The head answers for the conversation's own messages. Those of others are read again.
        """
        if target.session_id != self.target.session_id:
            return False
        sources = {
            (quote.session_key, quote.entry.seq): (quote.entry.id, quote.entry.message)
            for quote in self.quotes
            if quote.session_key != target.session_key or target.head != self.target.head
        }
        now = await store.search.entries(sources) if sources else ()
        return [(entry.id, entry.message) for _, entry in now] == [*sources.values()]
