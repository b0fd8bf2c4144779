"""A `SessionStore` for the Claude Agent SDK, which mirrors its sessions here and resumes from here.

Each of its transcripts is a conversation, each batch a turn, and each entry a message, kept whole.
The SDK builds its own prompts, so no engine has a say.
"""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import suppress
from functools import lru_cache
from hashlib import sha256
from typing import Any
from urllib.parse import unquote
from uuid import uuid4

from transcript import (
    Conversation,
    InvalidInput,
    Json,
    Page,
    ReadOnly,
    StaleCursor,
    StaleTarget,
    Store,
    TurnConflict,
    needs_extra,
)

with needs_extra("claude-agent-sdk"):
    from claude_agent_sdk import (
        SessionKey,
        SessionListSubkeysKey,
        SessionStore,
        SessionStoreEntry,
        SessionStoreListEntry,
        SessionSummaryEntry,
        fold_session_summary,
    )

_REMEMBERED = 256  # transcripts; any other is read again before it is added to
_OWNER = "claude-agent-sdk"


class TranscriptSessionStore(SessionStore):
    """Pass it as `ClaudeAgentOptions(session_store=...)`.

    A transcript is the conversation `prefix + "PROJECT/SESSION"`, with `/SUBPATH` for a subagent.
    """

    def __init__(self, store: Store, *, prefix: str = "claude/") -> None:
        self._store, self._prefix = store, prefix
        self._writer = lru_cache(_REMEMBERED)(lambda conversation: _Writer(store, conversation))

    def session_key(self, key: SessionKey | SessionListSubkeysKey) -> str:
        """The conversation that holds a transcript."""
        main = self._project(key["project_key"]) + _escaped(key["session_id"])
        if (subpath := key.get("subpath")) == "":
            raise InvalidInput("subpath is empty. Leave it out for the main transcript.")
        return main if subpath is None else f"{main}/{subpath}"

    async def append(self, key: SessionKey, entries: list[SessionStoreEntry]) -> None:
        """Store, in one transaction, the entries that are not stored yet."""
        if entries:
            await self._writer(self.session_key(key)).append([dict(each) for each in entries])

    async def load(self, key: SessionKey) -> list[SessionStoreEntry] | None:
        """The entries in order. One whose `uuid` came again has its newest content."""
        entries: dict[str | int, Any] = {}
        async for page in _pages(self._store, self.session_key(key)):
            entries |= {_uuid(each.message) or each.seq: each.message for each in page.entries}
        return list(entries.values()) or None

    async def list_sessions(self, project_key: str) -> list[SessionStoreListEntry]:
        """The project's main transcripts, and when each was last written to."""
        sessions = await self._sessions(project_key)
        return [{"session_id": name, "mtime": _mtime(each)} for name, each in sessions.items()]

    async def list_session_summaries(self, project_key: str) -> list[SessionSummaryEntry]:
        """The SDK's own summary of each. Only entries that are new since last time are read."""
        return [
            await self._summary({"project_key": project_key, "session_id": name}, each)
            for name, each in (await self._sessions(project_key)).items()
        ]

    async def list_subkeys(self, key: SessionListSubkeysKey) -> list[str]:
        """The subpaths of a session's subagents."""
        return list(await self._under(self.session_key(key) + "/"))

    async def delete(self, key: SessionKey) -> None:
        """Remove a transcript for good. A main one takes its subagents' with it."""
        conversation = self.session_key(key)
        if key.get("subpath") is None:
            await self._store.delete(prefix=conversation + "/")
        await self._store.delete(conversation)

    def _project(self, project_key: str) -> str:
        return f"{self._prefix}{_escaped(project_key)}/"

    async def _sessions(self, project_key: str) -> dict[str, Conversation]:
        found = await self._under(self._project(project_key))
        return {unquote(name): each for name, each in found.items() if "/" not in name}

    async def _under(self, prefix: str) -> dict[str, Conversation]:
        """By the rest of their keys."""
        found, cursor = dict[str, Conversation](), None
        while True:
            page = await self._store.conversations(prefix=prefix, cursor=cursor, limit=1000)
            found |= {each.session_key.removeprefix(prefix): each for each in page.items}
            if not page.has_more:
                return found
            cursor = page.cursor

    async def _summary(self, key: SessionKey, conversation: Conversation) -> SessionSummaryEntry:
        """It is kept as state with a source, so an erasure or a rewrite has it made again."""
        state = self._store.consumers.state(conversation.target, _OWNER)
        kept = await state.get("summary") or {"head": None, "cursor": None, "summary": None}
        if kept["head"] != conversation.target.head:
            through = conversation.entries
            with suppress(StaleCursor, StaleTarget, ReadOnly):
                async for page in _pages(self._store, conversation.session_key, kept["cursor"]):
                    entries: list[Any] = [each.message for each in page.entries]
                    kept["summary"] = fold_session_summary(kept["summary"], key, entries)
                    kept |= {"head": conversation.target.head, "cursor": page.cursor}
                    through = max([through, *(each.seq for each in page.entries)])
                state.put("summary", kept, source=(1, through), redact=False)
                await state.save()
        summary = fold_session_summary(kept["summary"], key, [])
        summary["mtime"] = _mtime(conversation)
        return summary


class _Writer:
    """Adds to one transcript. It knows what that holds, as of the turn that it commits after.

    An entry's place is its `uuid`, or if it has none, its content and the place before it.
    """

    def __init__(self, store: Store, conversation: str) -> None:
        self._store, self._conversation, self._lock = store, conversation, asyncio.Lock()
        self._doubted: tuple[list[Json], str] | None = None  # a batch that failed, and its key
        self._forget()

    async def append(self, batch: list[Json]) -> None:
        async with self._lock:
            key = f"batch-{uuid4()}"
            if self._doubted and self._doubted[0] == batch:
                key = self._doubted[1]
            self._doubted, conflict = (batch, key), None
            while True:
                await self._catch_up()
                if conflict and conflict.expected == self._last_key:
                    raise conflict  # with a turn that is no batch
                if key in self._known or not (new := self._unstored(batch)):
                    break
                try:
                    await self._store.commit_turn(
                        self._conversation, new, advancement_key=key, after_key=self._last_key
                    )
                    break
                except TurnConflict as error:
                    conflict = error
            self._doubted = None

    def _forget(self) -> None:
        self._cursor: str | None = None
        self._known = set[str]()  # advancement keys, places, and digests of content
        self._edited = set[str]()  # places that were erased from or rewritten here, and stay so
        self._last_key = self._last_place = ""

    async def _catch_up(self) -> None:
        try:
            async for page in _pages(self._store, self._conversation, self._cursor):
                for entry in page.entries:
                    self._last_key = entry.advancement_key or self._last_key
                    self._last_place = _place(entry.message, self._last_place)
                    self._known |= {self._last_key, self._last_place, _digest(entry.message)}
                    if entry.revision > 1:
                        self._edited.add(self._last_place)
                self._cursor = page.cursor
        except StaleCursor:  # it was deleted
            self._forget()
            await self._catch_up()

    def _unstored(self, batch: list[Json]) -> list[Json]:
        """Where a repeat opens with no `uuid`, the place is unknown, and content alone counts."""
        is_repeat = next(filter(None, map(_uuid, batch)), None) in self._known
        new, taken, place = list[Json](), set[str](), "" if is_repeat else self._last_place
        for entry in batch:
            stored = self._store.redacted(entry)
            if place or _uuid(stored) or not is_repeat:
                place = _place(stored, place)
            mark = place if place and not _uuid(stored) else _digest(stored)
            if mark not in self._known and mark not in taken and place not in self._edited:
                new.append(entry)
                taken.add(mark)
        return new


async def _pages(store: Store, conversation: str, cursor: str | None = None) -> AsyncIterator[Page]:
    while True:
        yield (page := await store.read(conversation, cursor))
        if not page.has_more:
            return
        cursor = page.cursor


def _uuid(entry: Json) -> str | None:
    return uuid if isinstance(uuid := entry.get("uuid"), str) and uuid else None


def _place(entry: Json, before: str) -> str:
    return _uuid(entry) or _digest([before, entry])


def _digest(value: object) -> str:
    return sha256(json.dumps(value, sort_keys=True, default=repr).encode()).hexdigest()[:32]


def _mtime(conversation: Conversation) -> int:
    return int(conversation.updated_at.timestamp() * 1000)


def _escaped(name: str) -> str:
    return name.replace("%", "%25").replace("/", "%2F")
