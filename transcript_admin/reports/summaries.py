"""How a conversation was summarised: its sessions, and the lossless engine's graph."""

from dataclasses import dataclass, field

from engines.builtin.lossless.graph import Node, Nodes, published
from transcript import Conversation, Entry, NotFound, SessionTarget, Store, event_of, seq_of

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
    nodes = Nodes(store.consumers.state(conversation.target, _OWNER))
    if top is None:
        roots = await _roots(store, nodes, conversation.target)
    elif node := await nodes.named(top):
        roots = [Branch(node)]
    else:
        raise NotFound(f"There is no summary {top!r}. A rewrite drops those that cover it.")
    loaded = list(roots)
    for branch in loaded:
        if len(loaded) + len(branch.node.children) <= _NODES:
            children = [await nodes.named(name) for name in branch.node.children]
            branch.children = [Branch(child) for child in children if child]
            loaded += branch.children
    return roots


async def _roots(store: Store, nodes: Nodes, live: SessionTarget) -> list[Branch]:
    roots, following = [], 1
    if live.session_id and seq_of(live.session_id):
        began = await store.entry(live.session_key, live.session_id)
        roots = list(map(Branch, published(event_of(began)["metadata"])))
        following = began.message.get("first_kept_seq", began.seq + 1)
    for _ in range(_AHEAD):
        leaves = await nodes.leaves_at(following)
        if not leaves:
            break
        roots.append(Branch(leaves[-1], ahead=True))
        following = leaves[-1].last + 1
    return roots
