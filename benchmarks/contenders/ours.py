"""This store, through its public API with default settings."""

import uuid

from benchmarks.contenders.base import Contender
from benchmarks.workload import Message, Turn, gist
from transcript import Store


class Ours(Contender):
    name, distribution = "ours", "transcript-store"

    async def open(self) -> None:
        self.store = await self.cleanup.enter_async_context(Store.open(self.location))

    async def commit(self, key: str, turn: Turn) -> None:
        await self.store.commit_turn(key, turn, advancement_key=uuid.uuid4().hex)

    async def load(self, key: str, last: int | None = None) -> list[Message]:
        return (await self.store.window(key, last=last)).messages

    async def load_budget(self, key: str, tokens: int) -> list[Message]:
        return (await self.store.window(key, token_budget=tokens)).messages

    async def load_pages(self, key: str) -> list[Message]:
        messages: list[Message] = []
        cursor, more = None, True
        while more:
            page = await self.store.read(key, cursor)
            messages += [entry.message for entry in page.entries]
            cursor, more = page.cursor, page.has_more
        return messages

    def gist(self, loaded: Message) -> str:
        return gist(loaded)
