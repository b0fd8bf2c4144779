"""The sessions of openai-agents: one object for each conversation, kept while the store is open."""

import asyncio
from abc import abstractmethod
from contextlib import closing
from importlib import import_module
from typing import Any

from sqlalchemy.ext.asyncio import create_async_engine

from benchmarks.contenders.base import POOL, Contender
from benchmarks.contenders.ours import Ours
from benchmarks.workload import Message, Turn
from transcript import Store


class _Sessions(Contender):
    distribution = "openai-agents"

    async def open(self) -> None:
        self.extensions = import_module("agents.extensions.memory")
        self.sessions: dict[str, Any] = {}

    @abstractmethod
    def create(self, key: str) -> Any: ...

    def session(self, key: str) -> Any:
        if key not in self.sessions:
            self.sessions[key] = self.create(key)
        return self.sessions[key]

    async def commit(self, key: str, turn: Turn) -> None:
        await self.session(key).add_items([_item(message) for message in turn])

    async def load(self, key: str, last: int | None = None) -> list[Any]:
        items: list[Any] = await self.session(key).get_items(limit=last)
        return items

    async def prepare(self, key: str) -> None:
        # Connections belong to a session and a thread, and no session caches messages.
        await asyncio.gather(*(self.load(key, 1) for _ in range(32)))

    def gist(self, loaded: Message) -> str:
        return str(loaded.get("content") or loaded.get("output") or loaded["call_id"])


class Transcript(_Sessions):
    """This store, through its adapter."""

    name, distribution = Ours.name, Ours.distribution

    async def open(self) -> None:
        await super().open()
        self.store = await self.cleanup.enter_async_context(Store.open(self.location))

    def create(self, key: str) -> Any:
        return import_module("engines.adapters.openai_agents").TranscriptSession(key, self.store)


class SQLite(_Sessions):
    name, backends = "oa-sqlite", ("sqlite",)

    def create(self, key: str) -> Any:
        session = import_module("agents").SQLiteSession(key, self.location)
        return self.cleanup.enter_context(closing(session))


class AsyncSQLite(_Sessions):
    name, backends = "oa-async", ("sqlite",)

    def create(self, key: str) -> Any:
        session = self.extensions.AsyncSQLiteSession(key, self.location)
        self.cleanup.push_async_callback(session.close)
        return session


class AdvancedSQLite(_Sessions):
    name, backends = "oa-advanced", ("sqlite",)

    def create(self, key: str) -> Any:
        session = self.extensions.AdvancedSQLiteSession(
            session_id=key, db_path=self.location, create_tables=True
        )
        return self.cleanup.enter_context(closing(session))


class SQLAlchemy(_Sessions):
    name = "oa-sqlalchemy"

    async def open(self) -> None:
        await super().open()
        self.engine = create_async_engine(self.sqlalchemy_url, pool_size=POOL, max_overflow=0)
        self.cleanup.push_async_callback(self.engine.dispose)

    def create(self, key: str) -> Any:
        first = not self.sessions
        return self.extensions.SQLAlchemySession(key, engine=self.engine, create_tables=first)


def _item(message: Message) -> Message:
    if "tool_calls" in message:
        call = message["tool_calls"][0]
        return {"type": "function_call", "call_id": call["id"], **call["function"]}
    if message.get("role") == "tool":
        call_id, output = message["tool_call_id"], message["content"]
        return {"type": "function_call_output", "call_id": call_id, "output": output}
    return message
