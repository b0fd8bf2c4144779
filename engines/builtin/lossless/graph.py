"""The graph of summaries. Each node covers a range of the log: of messages, or of other nodes.

Nodes are derived state with that range as their source, so a rewrite drops exactly those above it.
"""

from dataclasses import asdict, dataclass, field, replace

import msgspec

from engines.context import recall
from engines.contract import Extractive, Summarise
from transcript import Entry, Json, State, Store

MOST_ROOTS = 6
_FAN = 4  # the most nodes that one merge takes
PAGE = 2_000  # messages summarised at a time, when a node is rebuilt
RETRIES = 3  # of one node, since a model may refuse the same messages every time
_REDONE = 8  # nodes at a time


@dataclass(frozen=True, slots=True)
class Node:
    first: int
    last: int
    level: int
    text: str
    dates: list[str] = field(default_factory=list)  # of its first and last messages
    children: list[str] = field(default_factory=list)
    retries: int = 0  # that are left, if it or a node beneath it was made without a model

    @property
    def id(self) -> str:
        return f"s{self.first}-{self.last}"

    def show(self) -> str:
        when = f", {' to '.join(dict.fromkeys(self.dates))}" if self.dates else ""
        return f"[Summary {self.id}{when}]\n{self.text}"


def published(metadata: Json) -> list[Node]:
    """The roots that a session began with. Anyone may write its metadata, so the rest is none."""
    try:
        return msgspec.convert(metadata.get("lossless"), list[Node])
    except msgspec.ValidationError:
        return []


@dataclass(slots=True)
class Nodes:
    """The nodes that one conversation has stored."""

    state: State

    async def get(self, first: int, last: int) -> Node | None:
        value = await self.state.get(_name(first, last))
        return Node(**value) if value else None

    async def named(self, id: str) -> Node | None:
        span = recall.range_of(id)
        return await self.get(*span) if span else None

    async def leaves_at(self, first: int) -> list[Node]:
        """Those that start at an entry, shortest first."""
        return [node for node in await self._all(f"{first:012}/") if not node.level]

    async def _all(self, prefix: str = "") -> list[Node]:
        return [Node(**each.value) for each in await self.state.items(f"node/{prefix}")]


@dataclass(slots=True)
class Graph(Nodes):
    """The nodes, and the making of new ones."""

    store: Store
    key: str
    summarise: Summarise
    size: int  # of a node's text, in tokens
    model_works: bool = False  # whether it wrote the last summary asked for

    async def keep(self, node: Node) -> Node:
        """Stored at once, since a model was paid for it."""
        self.state.put(_name(node.first, node.last), asdict(node), source=(node.first, node.last))
        await self.state.save()
        return node

    async def leaf(self, first: int, last: int, entries: list[Entry], size: int) -> Node:
        text, retries = await self._write([entry.message for entry in entries], size, [])
        dates = _dates(entries[0], entries[-1])
        return await self.keep(Node(first, last, 0, text, dates, retries=retries))

    async def redo(self) -> None:
        """Have the model write what was made without it, finer nodes first, while it answers."""
        for _ in range(_REDONE):
            due = [node for node in await self._all() if node.retries] if self.model_works else []
            if not due:
                return
            old = min(due, key=lambda node: node.last - node.first)
            if (await self.rebuilt(old)).retries:
                await self.keep(replace(old, retries=old.retries - 1))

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
        """A node made again, from the nodes that are left beneath it and the originals."""
        left = [node for node in await self._all() if node.id != old.id]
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

    async def _write(self, messages: list[Json], size: int, earlier: list[str]) -> tuple[str, int]:
        """A summary, and the retries that it needs."""
        text = await self.summarise(messages, max_tokens=size, earlier=earlier)
        self.model_works = not isinstance(text, Extractive)
        return str(text), 0 if self.model_works else RETRIES

    async def _from_originals(self, first: int, last: int) -> list[Node]:
        """One leaf, or none if the range holds no message."""
        if first > last:
            return []
        cursor = await recall.cursor_before(self.store, self.key, first)
        made: list[Node] = []
        while True:
            page = await self.store.read(self.key, cursor, limit=min(PAGE, last - first + 1))
            entries, cursor = [entry for entry in page.entries if entry.seq <= last], page.cursor
            if not entries:
                return [await self.keep(node) for node in made]
            messages = [entry.message for entry in entries]
            text, retries = await self._write(messages, self.size, [node.text for node in made])
            dates = (made[0].dates[:1] if made else _dates(entries[0])) + _dates(entries[-1])
            made = [Node(first, last, 0, text, dates, retries=retries or _inherited(made))]

    async def _merge(self, nodes: list[Node], span: Node | None = None) -> Node:
        text, retries = await self._write([], self.size, [node.text for node in nodes])
        first, last = (span or nodes[0]).first, (span or nodes[-1]).last
        level = span.level if span else max(node.level for node in nodes) + 1
        dates = nodes[0].dates[:1] + nodes[-1].dates[-1:]
        children = [node.id for node in nodes]
        return await self.keep(
            Node(first, last, level, text, dates, children, retries or _inherited(nodes))
        )


def _inherited(nodes: list[Node]) -> int:
    return RETRIES if any(node.retries for node in nodes) else 0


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
