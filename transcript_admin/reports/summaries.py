"""How a conversation was summarised: its sessions, and the lossless engine's graph."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from engines.builtin.lossless.graph import Node, Nodes, published
from engines.context.recall import range_of
from transcript import Conversation, Entry, NotFound, SessionTarget, Store, event_of, seq_of

_OWNER = "engine:lossless"
_NODES = 32  # loaded for one view, from the top down
_AHEAD = 4
_REWRITES = 200  # the newest, among which to look for those that outdate a summary


@dataclass(slots=True)
class Branch:
    """A node with the children that were loaded. It is `ahead` until a compaction uses it.

    An `absent` one is known only by its range: a rewrite dropped it, or a fork did not copy it.
    """

    node: Node
    children: list["Branch"] = field(default_factory=list)
    ahead: bool = False
    absent: bool = False
    rewritten: list[int] = field(default_factory=list)  # its messages, since it was made


async def rewritten(store: Store, key: str, entries: Iterable[Entry]) -> dict[int, list[int]]:
    """By the `seq` of each compaction, the messages in its summary that were rewritten since."""
    compactions = [entry for entry in entries if entry.kind == "compaction"]
    if not compactions:
        return {}
    rewrites = await store.read(key, kinds="rewrite", newest_first=True, limit=_REWRITES)
    found = {}
    for entry in compactions:
        later = (event_of(each) for each in rewrites.entries if each.seq > entry.seq)
        kept = event_of(entry)["first_kept_seq"]
        if seqs := {seq for what in later for seq in what.get("seqs", ()) if seq < kept}:
            cursor = store.cursor_at(key, entry.id, newest_first=True)
            resets = await store.read(key, cursor, kinds="reset", newest_first=True, limit=1)
            floor = resets.entries[0].seq if resets.entries else 0
            found[entry.seq] = sorted(seq for seq in seqs if seq > floor)
    return found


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
    roots = await _roots(store, nodes, conversation.target)
    if top is not None:  # a root is kept with its session, and so outlasts its node
        roots = [root for root in roots if root.node.id == top]
        if not roots and (node := await nodes.named(top)):
            roots = [Branch(node)]
        if not roots:
            raise NotFound(f"There is no summary {top!r}. A rewrite drops those that cover it.")
    loaded = list(roots)
    for branch in loaded:
        if len(loaded) == 1 or len(loaded) + len(branch.node.children) <= _NODES:
            for span in filter(None, map(range_of, branch.node.children)):
                node = await nodes.get(*span)
                stand_in = Node(*span, max(0, branch.node.level - 1), "")
                branch.children.append(Branch(node or stand_in, absent=node is None))
            loaded += branch.children
    return roots


async def _roots(store: Store, nodes: Nodes, live: SessionTarget) -> list[Branch]:
    roots, following = [], 1
    if live.session_id and seq_of(live.session_id):
        began = await store.entry(live.session_key, live.session_id)
        changed = (await rewritten(store, live.session_key, [began])).get(began.seq, [])
        roots = [
            Branch(node, rewritten=[seq for seq in changed if node.first <= seq <= node.last])
            for node in published(event_of(began)["metadata"])
        ]
        following = began.message.get("first_kept_seq", began.seq + 1)
    for _ in range(_AHEAD):
        leaves = await nodes.leaves_at(following)
        if not leaves:
            break
        roots.append(Branch(leaves[-1], ahead=True))
        following = leaves[-1].last + 1
    return roots
