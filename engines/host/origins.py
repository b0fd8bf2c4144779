"""The origins of replies, read back from the record of their calls."""

from collections import OrderedDict
from collections.abc import Collection

from engines.context.reasoning import Origin, Origins
from transcript import Store

_REMEMBERED = 100_000  # replies, of all conversations
_SLACK = 60  # seconds by which the clocks of two hosts may differ


class Known(Origins):
    def __init__(self) -> None:
        super().__init__()
        self.absent: set[str] = set()  # the replies that were looked for in vain

    def lacks(self, reply: str) -> bool:
        return reply not in self.by_reply and reply not in self.absent


class OriginCache:
    """A host adds its own replies, and so reads only after a restart or another host's turn."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._known: OrderedDict[str, Known] = OrderedDict()
        self._size = 0

    async def of(self, key: str, replies: Collection[str], since: float) -> Origins:
        """With those of these replies that have one. None of them is older than `since`."""
        known = self._known.get(key) or Known()
        if any(map(known.lacks, replies)):
            known = await self._read(key, set(replies), since)
        self._keep(key, known)
        return known

    def add(self, key: str, origin: Origin) -> None:
        known = self._take(key) or Known()
        known.add(origin)
        self._keep(key, known)

    async def _read(self, key: str, wanted: set[str], since: float) -> Known:
        found, before, limit = list[Origin](), None, 64
        while wanted and (calls := await self._store.calls.list(key, before=before, limit=limit)):
            fields = [call.origin.split(".") for call in calls if call.origin]
            found += [Origin(*each) for each in fields if len(each) == len(Origin._fields)]
            wanted -= {origin.reply for origin in found}
            if len(calls) < limit or calls[-1].started_at.timestamp() < since - _SLACK:
                break
            before, limit = calls[-1].number, min(4 * limit, 4096)
        known = Known()
        known.absent = wanted
        for origin in reversed(found):
            known.add(origin)
        return known

    def _take(self, key: str) -> Known | None:
        known = self._known.pop(key, None)
        self._size -= _size(known) if known else 0
        return known

    def _keep(self, key: str, known: Known) -> None:
        self._take(key)
        self._known[key] = known
        self._size += _size(known)
        while self._size > _REMEMBERED:
            self._take(next(iter(self._known)))


def _size(known: Known) -> int:
    return 4 + len(known.by_reply) + len(known.absent)
