"""How a conversation was summarised: its sessions, and the lossless engine's graph."""

from dataclasses import dataclass, field
from typing import NoReturn

from engines.builtin.lossless.graph import Graph, Node, published, range_of
from transcript import Conversation, Entry, NotFound, ReadOnly, Store
from transcript.log import events
from transcript.log.ids import seq_of

_OWNER = "engine:lossless"
_NODES = 32  # loaded for one view, from the top down
_AHEAD = 4


@dataclass(slots=True)
class Branch:
    """A node with the children that were loaded. It is `ahead` until a compaction uses it."""

    node: Node
    children: list["Branch"] = field(default_factory=list)
    ahead: bool = False


async def successors(
    store: Store, key: str, before: str | None, limit: int
) -> tuple[list[Entry], bool]:
    """The entries that began sessions, newest first, and whether there are older ones."""
    cursor = before and store.cursor_at(key, before, newest_first=True)
    pages = [
        await store.read(key, cursor, kinds=kind, newest_first=True, limit=limit)
        for kind in ("compaction", "reset")
    ]
    floor = max((page.entries[-1].seq for page in pages if page.has_more), default=0)
    found = [entry for page in pages for entry in page.entries if entry.seq >= floor]
    found.sort(key=lambda entry: -entry.seq)
    return found[:limit], floor > 0 or len(found) > limit


async def graph(store: Store, conversation: Conversation, top: str | None) -> list[Branch]:
    """The live session's roots, or the node named `top`. Empty under another engine."""
    key, target = conversation.session_key, conversation.target
    nodes = Graph(store, key, store.consumers.state(target, _OWNER), _no_summaries, 0)

    async def named(name: str) -> Node | None:
        span = range_of(name)
        return await nodes.get(*span) if span else None

    if top is None:
        roots = await _roots(nodes, target.session_id)
    elif node := await named(top):
        roots = [Branch(node)]
    else:
        raise NotFound(f"There is no summary {top!r}. A rewrite drops those that cover it.")
    loaded = list(roots)
    for branch in loaded:
        if len(loaded) + len(branch.node.children) <= _NODES:
            children = [await named(name) for name in branch.node.children]
            branch.children = [Branch(child) for child in children if child]
            loaded += branch.children
    return roots


async def _roots(nodes: Graph, session_id: str | None) -> list[Branch]:
    roots, following = [], 1
    if session_id and seq_of(session_id):
        began = await nodes.store.entry(nodes.key, session_id)
        roots = list(map(Branch, published(events.of_entry(began)["metadata"])))
        following = began.message.get("first_kept_seq", began.seq + 1)
    for _ in range(_AHEAD):
        leaves = [node for node in await nodes.starting_at(following) if not node.level]
        if not leaves:
            break
        roots.append(Branch(leaves[-1], ahead=True))
        following = leaves[-1].last + 1
    return roots


async def _no_summaries(*_: object, **__: object) -> NoReturn:
    raise ReadOnly("A report makes no summaries.")
