"""The graph of summaries. Each node covers a range of the log: of messages, or of other nodes.

Nodes are derived state with that range as their source, so a rewrite drops exactly those above it.
"""

import re
from dataclasses import asdict, dataclass, field
from typing import Self

from engines.context import recall
from engines.contract import Summarise
from transcript import Entry, State, Store
from transcript.models import Json

MOST_ROOTS = 6
_FAN = 4  # the most nodes that one merge takes
_PAGE = 2_000  # messages summarised at a time, when a node is rebuilt

_ID = re.compile(r"s(\d{1,18})-(\d{1,18})|m(\d{1,18})")


@dataclass(frozen=True, slots=True)
class Node:
    first: int
    last: int
    level: int
    text: str
    dates: list[str] = field(default_factory=list)  # of its first and last messages
    children: list[str] = field(default_factory=list)

    @property
    def id(self) -> str:
        return f"s{self.first}-{self.last}"

    def show(self) -> str:
        when = f", {' to '.join(dict.fromkeys(self.dates))}" if self.dates else ""
        return f"[Summary {self.id}{when}]\n{self.text}"

    def to_json(self) -> Json:
        return asdict(self)

    @classmethod
    def from_json(cls, value: Json) -> Self:
        return cls(**value)


def range_of(name: object) -> tuple[int, int] | None:
    """The entries that the id of a summary or of a message stands for."""
    parsed = _ID.fullmatch(name.strip(" []")) if isinstance(name, str) else None
    return (int(parsed[1] or parsed[3]), int(parsed[2] or parsed[3])) if parsed else None


@dataclass(frozen=True, slots=True)
class Graph:
    store: Store
    key: str
    state: State
    summarise: Summarise
    size: int  # of a node's text, in tokens

    async def get(self, first: int, last: int) -> Node | None:
        value = await self.state.get(_name(first, last))
        return Node.from_json(value) if value else None

    async def starting_at(self, first: int) -> list[Node]:
        """Shortest first."""
        return [Node.from_json(each.value) for each in await self.state.items(f"node/{first:012}/")]

    async def keep(self, node: Node) -> Node:
        """Stored at once, since a model was paid for it."""
        self.state.put(_name(node.first, node.last), node.to_json(), source=(node.first, node.last))
        await self.state.save()
        return node

    async def leaf(self, first: int, last: int, entries: list[Entry], size: int) -> Node:
        text = await self.summarise([entry.message for entry in entries], max_tokens=size)
        return await self.keep(Node(first, last, 0, text, _dates(entries[0], entries[-1])))

    async def condensed(self, roots: list[Node], *, build: bool) -> list[Node] | None:
        """Merged down to `MOST_ROOTS`. Without `build`, None if a merge is not ready."""
        while len(roots) > MOST_ROOTS:
            start, stop = _to_merge(roots)
            parent = await self.get(roots[start].first, roots[stop - 1].last)
            if parent is None and not build:
                return None
            roots = [*roots[:start], parent or await self._merge(roots[start:stop]), *roots[stop:]]
        return roots

    async def rebuilt(self, old: Node) -> Node:
        """A node that a rewrite dropped, from the nodes left beneath it and the originals."""
        left = [Node.from_json(each.value) for each in await self.state.items("node/")]
        left = [node for node in left if old.first <= node.first and node.last <= old.last]
        parts, seq = [], old.first
        for node in sorted(left, key=lambda node: (node.first, -node.last)):
            if node.first >= seq:
                parts += [*await self._from_originals(seq, node.first - 1), node]
                seq = node.last + 1
        parts += await self._from_originals(seq, old.last)
        if len(parts) == 1 and parts[0].id == old.id:
            return parts[0]
        return await self._merge(parts, old) if parts else await self.keep(old)

    async def _from_originals(self, first: int, last: int) -> list[Node]:
        """One leaf, or none if the range holds no message."""
        if first > last:
            return []
        cursor = await recall.cursor_before(self.store, self.key, first)
        earlier: list[str] = []
        dates: list[str] = []
        while True:
            page = await self.store.read(self.key, cursor, limit=min(_PAGE, last - first + 1))
            entries, cursor = [entry for entry in page.entries if entry.seq <= last], page.cursor
            if not entries:
                return [await self.keep(Node(first, last, 0, earlier[0], dates))] if earlier else []
            messages = [entry.message for entry in entries]
            earlier = [await self.summarise(messages, max_tokens=self.size, earlier=earlier)]
            dates = (dates or _dates(entries[0]))[:1] + _dates(entries[-1])

    async def _merge(self, nodes: list[Node], span: Node | None = None) -> Node:
        text = await self.summarise([], max_tokens=self.size, earlier=[node.text for node in nodes])
        first, last = (span or nodes[0]).first, (span or nodes[-1]).last
        level = max(node.level for node in nodes) + 1
        dates = nodes[0].dates[:1] + nodes[-1].dates[-1:]
        children = [node.id for node in nodes]
        return await self.keep(
            Node(first, last, span.level if span else level, text, dates, children)
        )


def _to_merge(roots: list[Node]) -> tuple[int, int]:
    """The oldest run of one level that has two nodes or more, sparing the newest node."""
    for start in range(len(roots) - 2):
        stop = start + 1
        while stop < min(len(roots) - 1, start + _FAN) and roots[stop].level == roots[start].level:
            stop += 1
        if stop - start > 1:
            return start, stop
    return len(roots) - 3, len(roots) - 1


def _name(first: int, last: int) -> str:
    return f"node/{first:012}/{last:012}"


def _dates(*entries: Entry) -> list[str]:
    return [f"{entry.created_at:%Y-%m-%d}" for entry in entries]
