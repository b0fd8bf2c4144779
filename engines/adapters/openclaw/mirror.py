"""Keeping a conversation equal to the active branch of an OpenClaw session.

OpenClaw commits only some turns, so its transcript is followed instead. Each turn's metadata has
the ids and positions that its messages have there: the log itself says how far it has got, and
a crash at any point neither loses nor repeats a message.
"""

from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

from engines.adapters.openclaw.source import Diverged, Resets, Said, Source
from engines.adapters.openclaw.wire import GatewayError
from engines.contract import WireModel
from engines.host.delivery import HEARTBEAT
from transcript import Entry, Store
from transcript.messages import role_of

_ORIGIN = "openclaw"  # the name in a turn's metadata


class Mark(NamedTuple):
    """Where a message of ours stands in OpenClaw."""

    session_id: str
    id: str
    position: int
    cursor: str | None
    exact: bool
    inherited: bool  # by a fork, so that the session is its parent's
    reset_since: bool = False  # by a mirror, and not by an operator


class Accepted(WireModel):
    """A turn that OpenClaw commits."""

    advancement_key: str
    first_entry_id: str
    last_position: int
    is_heartbeat: bool = False


@dataclass(frozen=True, slots=True)
class Mirror:
    store: Store
    key: str
    source: Source
    resets: Resets

    async def mark(self, *, retracted: bool = False) -> Mark | None:
        """That of the newest message from OpenClaw: another writer may have added its own."""
        async for _, mark in self._backwards(retracted=retracted):
            if mark:
                return mark
        return None

    async def is_newest(self) -> bool:
        """A late call must not bring back a session that has ended: `follow` took all of that."""
        mark = await self.mark()
        return mark is None or mark.session_id == self.source.session_id

    async def follow(self, accepted: Accepted | None = None, *, settled: bool = False) -> None:
        """Store what is new, through an accepted turn or to the source's end.

        With `settled`, a last request that has no reply is left for the turn that it begins.
        """
        mark = await self.mark()
        if mark and mark.session_id != self.source.session_id:
            await self._finish_earlier_session(mark)
            mark = await self._rejoin()
        elif mark is None:
            await self._reset()
        try:
            await self._copy(mark, accepted, settled)
        except Diverged:
            await self._copy(await self._rejoin(), accepted, settled)

    async def unstored(self) -> list[Said]:
        """The turn under way. A reset that nothing stored has followed yet takes effect now."""
        rest = await self._rest(await self.mark())
        if self._begins_afresh(rest):
            await self._reset()
        return rest

    async def _rest(self, mark: Mark | None) -> list[Said]:
        source = replace(self.source, fenced=False)
        if mark and mark.session_id != source.session_id:  # nothing of this session is stored
            shared = [said.id async for said in source.messages()]
            mark = mark._replace(cursor=None) if mark.id in shared else None
        try:
            return [said async for said in _after(source, mark)]
        except Diverged:  # perhaps only the cursor is out of date
            return [said async for said in _after(source, mark and mark._replace(cursor=None))]

    def _begins_afresh(self, rest: list[Said]) -> bool:
        return (rest[0].parent_id if rest else self.resets.last_id) in self.resets.fresh

    async def _copy(self, mark: Mark | None, accepted: Accepted | None, settled: bool) -> None:
        await self.source.scan(self.resets)
        if mark and mark.reset_since and not self._begins_afresh(await self._rest(mark)):
            mark = None  # the reset has left the branch, so what it hid is stored again
        turn: list[Said] = []
        first_id = accepted and accepted.first_entry_id
        async for said in _after(self.source, mark):
            if accepted and said.position > accepted.last_position:
                break
            asks = turn and turn[0].id != first_id and _asks(said) and not _asks(turn[-1])
            fresh = said.parent_id in self.resets.fresh
            if turn and (asks or fresh or said.id == first_id):
                await self._commit(turn, accepted)
                turn = []
            if fresh:
                await self._reset()
            turn.append(said)
        if turn and not (settled and _asks(turn[-1])):
            await self._commit(turn, accepted)

    async def _commit(self, turn: list[Said], accepted: Accepted | None) -> None:
        origin = {
            "conversation": self.key,
            "session_id": self.source.session_id,
            "position": turn[0].position,
            "entry_ids": [said.id for said in turn],
            "cursor": turn[-1].cursor,
            "exact": turn[-1].exact,
        }
        window = await self.store.window(self.key, last=0)
        # The head is in the key because a branch that was left may be taken up again.
        key, heartbeat = f"openclaw:{turn[0].id}:{window.target.head or 0}", False
        if accepted and turn[0].id == accepted.first_entry_id:
            key, heartbeat = accepted.advancement_key, accepted.is_heartbeat
        await self.store.commit_turn(
            self.key,
            [said.message for said in turn],
            advancement_key=key,
            metadata={_ORIGIN: origin} | ({HEARTBEAT: True} if heartbeat else {}),
        )

    async def _rejoin(self) -> Mark | None:
        """Retract what has left the branch, or start again if that is all. Returns what stays."""
        theirs = {said.id: said.position async for said in self.source.messages()}
        left, crossed = None, False
        async for entry, mark in self._backwards():
            if mark is None:
                crossed = True
            elif theirs.get(mark.id) == mark.position:
                if left and crossed:
                    break
                if left:
                    await self.store.retract(self.key, from_entry_id=left.id)
                return mark._replace(cursor=None)
            elif mark.position and not crossed:
                left = entry
            else:
                break
        await self._reset()
        return None

    async def _finish_earlier_session(self, mark: Mark) -> None:
        """Store what it left uncommitted. What has been retracted from it is stored already."""
        source = replace(self.source, session_id=mark.session_id, fenced=False)
        earlier = replace(self, source=source, resets=Resets())
        for start in (await self.mark(retracted=True), mark):
            if start and start.session_id == mark.session_id and not start.inherited:
                with suppress(GatewayError):  # it may be gone, or on another branch
                    return await earlier._copy(start._replace(reset_since=False), None, False)
        return None

    async def _backwards(
        self, *, retracted: bool = False
    ) -> AsyncIterator[tuple[Entry, Mark | None]]:
        """OpenClaw's messages with their marks, and resets, which have none."""
        cursor, limit, marks, reset_since = None, 1, dict[str, Mark | None](), False
        while True:
            page = await self.store.read(
                self.key, cursor, kinds="all", newest_first=True, limit=limit
            )
            for entry in page.entries:
                if entry.kind == "reset":
                    reset_since = reset_since or _ORIGIN in entry.message["metadata"]
                    yield entry, None
                elif entry.kind == "message" and (retracted or not entry.retracted):
                    marks = marks if entry.id in marks else await self._marks(entry, reset_since)
                    if mark := marks[entry.id]:
                        yield entry, mark
            if not page.has_more:
                return
            cursor, limit = page.cursor, min(limit * 10, 1000)  # most walks end at once

    async def _marks(self, entry: Entry, reset_since: bool) -> dict[str, Mark | None]:
        """Of the messages in an entry's turn. Those that came from elsewhere have none."""
        turn = await self.store.turn(self.key, entry.advancement_key or entry.id)
        if turn is None or not (origin := turn.metadata.get(_ORIGIN)):
            return {entry.id: None}
        ids = origin["entry_ids"]
        return {
            each.id: Mark(
                origin["session_id"],
                id,
                origin["position"] + index,
                origin["cursor"] if id == ids[-1] else None,
                origin["exact"],
                origin["conversation"] != self.key,
                reset_since,
            )
            for index, (each, id) in enumerate(zip(turn.entries, ids, strict=True))
        }

    async def _reset(self) -> None:
        window = await self.store.window(self.key, last=0)
        if window.summary is not None or not window.complete:
            await self.store.reset(self.key, metadata={_ORIGIN: True})


async def _after(source: Source, mark: Mark | None) -> AsyncIterator[Said]:
    """The messages after a mark. OpenClaw vouches for those before its cursor, and no others."""
    reached = mark.position if mark and mark.cursor and mark.exact else -1
    async for said in source.messages(mark and mark.cursor):
        reached = said.position
        if mark is None or said.position > mark.position:
            yield said
        elif said.position == mark.position and said.id != mark.id:
            raise Diverged("A stored message has been replaced in OpenClaw.")
    if mark and reached < mark.position:
        raise Diverged("A stored message has left OpenClaw's active branch.")


def _asks(said: Said) -> bool:
    return role_of(said.message) == "user"
