"""The engine: recent messages that keep their prefix, then passages in the room that is left."""

import asyncio
from itertools import takewhile
from typing import TYPE_CHECKING

from engines.base import ContextEngine, build_memory_system_prompt_addition
from engines.builtin.hosted import boundary, hosted
from engines.builtin.retrieval.options import Embed, checked
from engines.builtin.retrieval.passages import Passages, Prefix
from engines.builtin.retrieval.recent import Recent
from engines.context import prepare, tokens
from engines.contract import (
    AssembleParams,
    AssembleResult,
    EngineInfo,
    FactoryContext,
    MaintainParams,
)
from transcript import needs_extra
from transcript.messages import CachedMessage

if TYPE_CHECKING:
    from engines.builtin.retrieval.vectors import Vectors

_MARGIN = 8  # tokens, for the host's joining of the parts
_WARM_UP = 10  # seconds


class Retrieval(ContextEngine):
    """Recent messages, then older passages chosen for the prompt, in up to `recall_tokens`.

    `embed` adds recall by meaning, and `prefix` widens it to other conversations. Each argument
    may come from the plugin's config instead.
    """

    info = EngineInfo(id="retrieval", name="Retrieval")

    def __init__(
        self,
        context: FactoryContext | None = None,
        *,
        embed: Embed = None,
        prefix: Prefix = None,
        recall_tokens: int | None = None,
    ) -> None:
        self._options, embed = checked(
            context, embed=embed, prefix=prefix, recall_tokens=recall_tokens
        )
        self._vectors = _vectors(embed)
        self._passages = Passages(self._options.prefix, self._vectors)
        if self._vectors is not None:  # otherwise nothing is due, and a later model finds it all so
            self.info = self.info.model_copy(update={"turn_maintenance_mode": "background"})
            self.warm_up = _WARM_UP
        elif type(self).maintain is Retrieval.maintain:  # a host skips what is only inherited
            vars(self)["maintain"] = super().maintain

    async def assemble(self, params: AssembleParams) -> AssembleResult:
        store, key, budget = hosted(params)
        window, dialect, context = params.window, params.dialect, params.runtime_context
        assert window is not None and dialect is not None and context is not None
        cache = store.cache
        addition, room = build_memory_system_prompt_addition(), params.token_budget or budget
        most = self._options.most(budget)
        recent = Recent(window, cache, budget, room, context.may_compact, most)
        end = await _end(recent, params)
        summary = params.messages[: window.summary is not None]

        def measure() -> tuple[list[CachedMessage], int]:
            first = [cache.of(message) for message in summary]
            if end is not None and tokens(first) > recent.share // 2:
                first = []
            items = first + (recent.items(0) if end is None else recent.clipped(end))
            added = [cache.of({"role": "system", "content": addition})] if addition else []
            sent = prepare(items, cache=cache, dialect=dialect, model=params.model)
            return items, room - tokens(sent + added) - _MARGIN

        items, left = await asyncio.to_thread(measure)
        # Passages keep a quarter of the room, so a session that takes more is pruned or compacted.
        allowed = left if end is not None and not context.may_compact else max(left, room // 4)
        messages, rows = summary + window.messages, window.stored
        if end is not None:
            messages, rows = [item.message() for item in items], rows[end.start :]
            # What was cut from a message may be recalled, so the search reaches past it.
            pairs = zip(reversed(rows), reversed(items), strict=False)
            whole = len([*takewhile(lambda pair: pair[0].body == pair[1].body, pairs)])
            rows = rows[len(rows) - whole :]
        pinned = [entry.message for entry in window.pinned]
        pinned += [m for m, row in zip(window.messages, window.stored, strict=True) if row.pinned]
        pruned, shown = set(context.pruned), messages
        if pruned:  # the messages end with those of the rows
            gone = {n for n, row in enumerate(rows, len(messages) - len(rows)) if row.seq in pruned}
            shown = [message for n, message in enumerate(messages) if n not in gone]
        recalled = await self._passages.choose(
            store,
            key,
            None if context.has_recalled else params.prompt,
            before=await boundary(params, rows),
            shown=pinned + shown,
            budget=min(allowed, most),
            pruned=pruned,
        )
        return AssembleResult.model_construct(
            messages=messages,
            system_prompt_addition=addition,
            recalled=recalled.text,
            quotes=recalled.quotes,
        )

    async def maintain(self, params: MaintainParams) -> None:
        if self._vectors is not None:
            store, key, _ = hosted(params)
            await self._vectors.catch_up(store, key)


async def _end(recent: Recent, params: AssembleParams) -> range | None:
    """The indexes of the messages that were the session's end, or None to show all of it.

    It is stored, so that later requests begin the same way, in any process, until a compaction.
    """
    if not await asyncio.to_thread(recent.overflows):
        return None
    assert params.state is not None
    name, rows = f"end/{recent.budget.bit_length()}", recent.window.stored
    known = await params.state.get(name)
    kept = None if known is None else recent.between(*known)
    if kept is not None and not await asyncio.to_thread(recent.overflows, kept):
        return kept
    end = await asyncio.to_thread(recent.end)
    if recent.may_compact and end:
        first = rows[end.start].seq
        params.state.put(name, [first, rows[-1].seq], source=(first, first))
    return end


def _vectors(embed: Embed) -> "Vectors | None":
    if embed is None:
        return None
    with needs_extra("vectors"):
        from engines.builtin.retrieval.embedding import Embedder
        from engines.builtin.retrieval.vectors import Vectors

        return Vectors(Embedder(embed))
