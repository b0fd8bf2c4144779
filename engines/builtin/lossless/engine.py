"""Building the graph ahead of need, and publishing its roots as the session's summary.

Only a successor changes what the model sees. So the prompt's prefix holds between compactions,
another engine inherits the summary, and a compaction whose nodes are ready calls no model.
"""

import asyncio
from bisect import bisect_right
from dataclasses import asdict, dataclass

from engines.base import (
    ContextEngine,
    build_memory_system_prompt_addition,
    delegate_compaction_to_runtime,
)
from engines.builtin.hosted import hosted
from engines.builtin.lossless.graph import MOST_ROOTS, PAGE, RETRIES, Graph, Node, published
from engines.builtin.lossless.tools import GUIDE, READING_HINT, TOOLS, answer
from engines.context import newest_that_fit, recall, tokens
from engines.contract import (
    AssembleParams,
    AssembleResult,
    Compacted,
    CompactParams,
    CompactResult,
    EngineInfo,
    HostedParams,
    MaintainParams,
    ToolParams,
)
from transcript import Json, Session, StaleTarget, Window, seq_of
from transcript.messages import CachedMessage, count_text, groups

# Shares of the budget.
_LEAF = 0.2  # of messages under one leaf
_RECENT = 0.15  # of messages that stay word for word
_SUMMARY = 0.16  # for all the roots
_FULL = 0.9  # at which the background compacts, if no turn has needed to

_SMALLEST_LEAF = 150  # tokens
_PRUNED = 100  # tokens that are left of a call or a result
_BACKLOG = 8  # budgets; a longer session gets one summary from the runtime, which bounds the cost
_LONGEST = 10_000  # messages


@dataclass(slots=True)
class _Work:
    """A window, and the roots that would replace its messages up to `cut`."""

    graph: Graph
    budget: int
    window: Window
    items: list[CachedMessage]
    roots: list[Node]
    next_seq: int
    has_summariser: bool
    cut: int = 0
    stale: bool = False  # whether the published summary is another engine's, or has been rebuilt

    @property
    def summary(self) -> str:
        return "\n\n".join(root.show() for root in self.roots)

    def size(self) -> int:
        return count_text(self.summary) + tokens(self.items[self.cut :])

    def pruned_size(self) -> int:
        """About the least that the host can bring it to without a compaction."""
        steps = [item for item in self.items[self.cut :] if item.links.calls or item.links.results]
        return self.size() - sum(max(0, item.tokens - _PRUNED) for item in steps)


class Lossless(ContextEngine):
    """A graph of summaries, coarser with age, then recent messages. Tools reach any original."""

    info = EngineInfo(
        id="lossless", name="Lossless", owns_compaction=True, turn_maintenance_mode="background"
    )
    tools = TOOLS
    reading_hint = READING_HINT

    async def assemble(self, params: AssembleParams) -> AssembleResult:
        offered = params.available_tools
        guide = GUIDE if offered is None or all(tool.name in offered for tool in TOOLS) else None
        addition = "\n\n".join(filter(None, [guide, build_memory_system_prompt_addition()])) or None
        return AssembleResult.model_construct(
            messages=params.messages, system_prompt_addition=addition
        )

    async def call_tool(self, params: ToolParams) -> str:
        return await answer(_graph(params), params)

    async def maintain(self, params: MaintainParams) -> None:
        try:
            if await _is_provisional(params):  # the runtime's successor makes this due again
                await delegate_compaction_to_runtime(CompactParams())
                return
            work = await self._begin(params)
            if work is None:
                await delegate_compaction_to_runtime(CompactParams(force=True))
                work = None if await _is_provisional(params) else await self._begin(params)
            if work is None:
                return
            full = await asyncio.to_thread(work.pruned_size) >= _FULL * work.budget
            if work.stale and not full:
                await _publish(work)
                return
            await _extend(work, round(_RECENT * work.budget), build=True)
            await work.graph.redo()
            work.roots = [await work.graph.get(r.first, r.last) or r for r in work.roots]
            if work.stale or (full and work.cut):
                await _publish(work)
        except StaleTarget:  # a turn compacted first, or a rewrite came; both make this due again
            return

    async def compact(self, params: CompactParams) -> CompactResult:
        work = None if await _is_provisional(params) else await self._begin(params)
        if work is None or params.custom_instructions:
            return await delegate_compaction_to_runtime(params)
        room = params.token_budget or work.budget
        before = await asyncio.to_thread(work.size)
        if not params.force and before <= room:
            return CompactResult(ok=True, compacted=False, reason="the session fits its budget")
        keep = round(min(_RECENT * work.budget, 0.3 * room, before / 4))
        await _extend(work, keep, build=False)
        if not work.cut or await asyncio.to_thread(work.size) > 0.75 * room:
            await _extend(work, keep, build=True, all_of_it=True)
        after = await asyncio.to_thread(work.size)
        if not work.cut or after >= before:
            reason = "too little lies before the recent messages"
            return CompactResult(ok=True, compacted=False, reason=reason)
        successor = await _publish(work)
        made = Compacted(
            tokens_before=before,
            tokens_after=after,
            summary=successor.summary,
            first_kept_entry_id=successor.first_kept_entry_id,
            session_id=successor.session_id,
        )
        return CompactResult(ok=True, compacted=True, result=made)

    async def _begin(self, params: HostedParams) -> _Work | None:
        """The live session and its roots, or None if it is too long to build leaves for."""
        graph, (_, _, budget) = _graph(params), hosted(params)
        cache = graph.store.cache
        window = await graph.store.window(graph.key, last=max(_LONGEST, budget // 4))

        def measure() -> list[CachedMessage] | None:
            items = [cache.of_body(row.body) for row in window.stored]
            capped = sum(min(item.tokens, budget // 4) for item in items)
            return items if capped <= _BACKLOG * budget else None

        items = await asyncio.to_thread(measure) if window.complete else None
        if items is None:
            return None
        roots, next_seq = await _published(graph, window)
        work = _Work(graph, budget, window, items, roots, next_seq, _has_summariser(params))
        if roots:
            await _mend(work)
        return work


def _graph(params: HostedParams) -> Graph:
    store, key, budget = hosted(params)
    assert params.state and params.runtime_context and params.runtime_context.summarise
    size = max(48, min(1_500, round(_SUMMARY * budget / MOST_ROOTS) - 20))
    return Graph(params.state, store, key, params.runtime_context.summarise, size)


def _has_summariser(params: HostedParams) -> bool:
    return bool(params.runtime_context and params.runtime_context.has_summariser)


async def _is_provisional(params: HostedParams) -> bool:
    """Whether the runtime has yet to finish the live summary. As a root, it would stay as it is."""
    store, key, _ = hosted(params)
    live = await store.session(key) if _has_summariser(params) else None
    return bool(live and live.provisional)


async def _published(graph: Graph, window: Window) -> tuple[list[Node], int]:
    """The roots of the live summary, and the first `seq` after them. Anyone else's is one root."""
    if window.summary is None or window.target.session_id is None:
        return [], (seq_of(window.target.session_id) or 0) + 1
    began = (await graph.store.entry(graph.key, window.target.session_id)).message
    kept: int = began["first_kept_seq"]
    if roots := published(began["metadata"]):
        return roots, kept
    first = await recall.floor(graph.store, graph.key)
    # A longer one stands for a backlog, which got one summary so as to bound the cost.
    redo = began["metadata"].get("method") == "extractive" and kept - first <= PAGE
    return [Node(first, max(first, kept - 1), 3, window.summary, retries=RETRIES * redo)], kept


async def _mend(work: _Work) -> None:
    """Give each root a node: its own text or, if a rewrite has outdated that, a new summary."""
    graph, rewritten = work.graph, None
    for index, root in enumerate(work.roots):
        node = await graph.get(root.first, root.last)
        if node is None:
            rewritten = await _rewritten(work) if rewritten is None else rewritten
            outdated = any(root.first <= seq <= root.last for seq in rewritten)
            node = await (graph.rebuilt(root) if outdated else graph.keep(root))
        work.roots[index] = node
    work.stale = work.summary != work.window.summary


async def _rewritten(work: _Work) -> set[int]:
    """The entries that have been rewritten since the live summary was published."""
    store, key = work.graph.store, work.graph.key
    cursor, more, seqs = store.cursor_at(key, work.window.target.session_id or ""), True, set[int]()
    while more:
        page = await store.read(key, cursor, kinds="rewrite")
        seqs.update(seq for entry in page.entries for seq in entry.message.get("seqs", ()))
        cursor, more = page.cursor, page.has_more
    return seqs


async def _extend(work: _Work, keep: int, *, build: bool, all_of_it: bool = False) -> None:
    """Cover more of the window with leaves, up to its newest `keep` tokens.

    Without `build`, only with nodes that are ready. With `all_of_it`, the last leaf may be short.
    """
    graph, entries, items = work.graph, work.window.entries, work.items
    end = newest_that_fit(items, keep)
    seqs = [entry.seq for entry in entries]
    stops = [group.stop for group in groups([item.links for item in items]) if group.stop <= end]
    while work.cut < end:
        ready = await graph.leaves_at(work.next_seq)
        leaf = next(
            (n for n in reversed(ready) if work.cut < bisect_right(seqs, n.last) <= end), None
        )
        if leaf is None:
            goal, size, stop = _LEAF * work.budget, 0, work.cut
            for following in stops[bisect_right(stops, work.cut) :]:
                size, stop = size + tokens(items[stop:following]), following
                if size >= goal:
                    break
            if not build or size < (_SMALLEST_LEAF if all_of_it else goal):
                return
            covered = entries[work.cut : stop]
            leaf = await graph.leaf(
                work.next_seq, covered[-1].seq, covered, min(graph.size, size // 2)
            )
        roots = await graph.condensed([*work.roots, leaf], build=build)
        if roots is None:
            return
        work.roots, work.next_seq, work.cut = roots, leaf.last + 1, bisect_right(seqs, leaf.last)


async def _publish(work: _Work) -> Session:
    entries, graph = work.window.entries, work.graph
    metadata: Json = {"lossless": [asdict(root) for root in work.roots]}
    if not work.has_summariser and all(root.retries for root in work.roots):
        metadata["method"] = "extractive"
    return await graph.store.create_successor(
        work.window.target,
        summary=work.summary,
        first_kept_entry_id=entries[work.cut].id if work.cut < len(entries) else None,
        metadata=metadata,
    )
