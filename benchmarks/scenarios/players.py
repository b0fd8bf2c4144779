"""Those who play whole turns: our host, the peers' agent loops, and the floor under them all."""

import json
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from importlib import import_module
from typing import Any

from benchmarks.contenders import langgraph, langgraph_agent, openai_agents
from benchmarks.contenders.base import WrongAnswer
from benchmarks.scenarios.hosts import play
from benchmarks.workload import Turn, gist
from engines import Host

SYNCS = 5  # a turn is on disk at each of its four messages, and at its commit

Conversations = Mapping[str, list[Turn]]


class Player(ABC):
    @abstractmethod
    async def play(self, key: str, turn: Turn) -> list[Any]:
        """Returns what the turn's last model call was sent."""

    def gist(self, sent: Any) -> str:
        """The workload's `gist` of one of those messages."""
        return gist(sent)

    async def catch_up(self) -> None:
        """Finish, on the clock, what the turns left for later."""
        return

    @asynccontextmanager
    async def round(self, conversations: Conversations) -> AsyncIterator[None]:
        """What it does off the clock, before and after it plays these."""
        yield


class Hosted(Player):
    def __init__(self, host: Host) -> None:
        self._host = host

    async def play(self, key: str, turn: Turn) -> list[Any]:
        return (await play(self._host, key, turn)).contexts[-1].messages

    async def catch_up(self) -> None:
        await self._host.idle()

    @asynccontextmanager
    async def round(self, conversations: Conversations) -> AsyncIterator[None]:
        yield
        store = self._host.store
        if await store.index():
            raise WrongAnswer("The host was idle before its index had caught up.")
        newest = (await store.conversations(limit=len(conversations))).items
        stored = {each.session_key: (each.turns, each.messages) for each in newest}
        if stored != {key: (len(each), sum(map(len, each))) for key, each in conversations.items()}:
            raise WrongAnswer("The store lacks turns that were played.")


class Runner(Player):
    """By default it sends the whole history, counts no tokens, and keeps no draft or index."""

    def __init__(self, sessions: openai_agents.SQLite | openai_agents.SQLAlchemy) -> None:
        self._sessions = sessions
        self._play = import_module("benchmarks.contenders.agents_runner").play

    async def play(self, key: str, turn: Turn) -> list[Any]:
        sent: list[Any] = await self._play(self._sessions.session(key), turn)
        return sent

    def gist(self, sent: Any) -> str:
        parts = sent.get("content")
        return str(parts[0]["text"]) if isinstance(parts, list) else self._sessions.gist(sent)

    @asynccontextmanager
    async def round(self, conversations: Conversations) -> AsyncIterator[None]:
        """A session is made on first use, as our conversation is. Closing it is not timed."""
        yield
        for key in () if self._sessions.on_postgres else conversations:
            self._sessions.session(key).close()


class Graph(Player):
    def __init__(self, contender: langgraph.Default) -> None:
        self._contender, self._graph = contender, langgraph_agent.build(contender)

    async def play(self, key: str, turn: Turn) -> list[Any]:
        return await langgraph_agent.play(self._graph, key, turn)

    def gist(self, sent: Any) -> str:
        return self._contender.gist(sent)


class Floor(Player):
    """It only syncs, and calls no model."""

    def __init__(self, write: Callable[[str], Awaitable[None]]) -> None:
        self._write = write

    async def play(self, key: str, turn: Turn) -> list[Any]:
        for text in [*map(json.dumps, turn), *[""] * (SYNCS - len(turn))]:
            await self._write(text)
        return []
