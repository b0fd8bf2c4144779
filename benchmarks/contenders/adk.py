"""The session services of Google's Agent Development Kit."""

import json
from abc import abstractmethod
from importlib import import_module
from typing import Any

from benchmarks.contenders.base import POOL, Contender
from benchmarks.workload import Message, Turn

_SCOPE = {"app_name": "bench", "user_id": "user"}


class _Service(Contender):
    distribution = "google-adk"

    @abstractmethod
    def create(self) -> Any: ...

    async def open(self) -> None:
        self.event = import_module("google.adk.events").Event
        self.config = import_module("google.adk.sessions.base_session_service").GetSessionConfig
        self.sessions: dict[str, Any] = {}
        self.service = self.create()
        self.cleanup.push_async_callback(self.service.close)

    async def _fetch(self, key: str, last: int | None) -> Any:
        config = self.config(num_recent_events=last)
        return await self.service.get_session(**_SCOPE, session_id=key, config=config)

    async def commit(self, key: str, turn: Turn) -> None:
        if key not in self.sessions:
            found = await self._fetch(key, 1)
            self.sessions[key] = found or await self.service.create_session(
                **_SCOPE, session_id=key
            )
        events = [
            self.event(author=message["role"], invocation_id="run", content=_content(message))
            for message in turn
        ]
        await self.service.append_events(self.sessions[key], events)
        self.sessions[key].events.clear()

    async def load(self, key: str, last: int | None = None) -> list[Any]:
        found = await self._fetch(key, last)
        return found.events if found else []

    def gist(self, loaded: Any) -> str:
        part = loaded.content.parts[0]
        if part.function_response:
            return str(part.function_response.response["text"])
        return str(part.text or part.function_call.id)


class SQLite(_Service):
    name, backends = "adk-sqlite", ("sqlite",)

    def create(self) -> Any:
        module = import_module("google.adk.sessions.sqlite_session_service")
        return module.SqliteSessionService(self.location)


class Database(_Service):
    """One transaction for each event, so a turn takes four and preloading is slow."""

    name = "adk-database"

    def create(self) -> Any:
        service = import_module("google.adk.sessions").DatabaseSessionService
        return service(self.sqlalchemy_url, pool_size=POOL, max_overflow=0)


def _content(message: Message) -> Message:
    part: Message
    if "tool_calls" in message:
        call = message["tool_calls"][0]
        name, args = call["function"]["name"], json.loads(call["function"]["arguments"])
        part = {"function_call": {"id": call["id"], "name": name, "args": args}}
    elif message["role"] == "tool":
        reply = {"name": "read", "response": {"text": message["content"]}}
        part = {"function_response": {"id": message["tool_call_id"], **reply}}
    else:
        part = {"text": message["content"]}
    return {"role": "model" if message["role"] == "assistant" else "user", "parts": [part]}
