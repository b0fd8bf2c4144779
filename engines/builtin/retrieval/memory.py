"""The engine's recall by words, for the memory slot of any other engine."""

from engines.base import MemoryPlugin, Recalled
from engines.builtin.hosted import boundary, hosted, replaced
from engines.builtin.retrieval.options import checked
from engines.builtin.retrieval.passages import Passages, Prefix
from engines.contract import FactoryContext, MemoryParams

_LONGEST = 10_000  # messages; a longer session is about to be compacted


class Recall(MemoryPlugin):
    """Passages from what the model no longer sees, which follow the turn's input.

    In the system prompt they would void the provider's cache on every turn, and would give what a
    tool once printed the standing of an instruction. So its section there is empty.
    """

    def __init__(
        self,
        context: FactoryContext | None = None,
        *,
        prefix: Prefix = None,
        recall_tokens: int | None = None,
    ) -> None:
        self._options, _ = checked(context, prefix=prefix, recall_tokens=recall_tokens)
        self._passages = Passages(self._options.prefix)

    async def prepare(self, params: MemoryParams) -> Recalled:
        store, key, budget = hosted(params)
        window = await store.window(key, last=_LONGEST, before_key=replaced(params))
        pruned = set(params.runtime_context.pruned if params.runtime_context else ())
        return await self._passages.choose(
            store,
            key,
            params.prompt,
            before=await boundary(params, window.stored),
            shown=[e.message for e in window.pinned + window.entries if e.seq not in pruned],
            budget=min(budget // 4, self._options.most(budget)),
            pruned=pruned,
        )
