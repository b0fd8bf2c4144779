"""Summaries that no successor can hold, and that one turn keeps for itself.

Each function returns the plan's fold with more in it, or None if that would win too little.
"""

from engines.compaction.compactor import Compactor
from engines.context.fit import newest_that_fit, tokens
from engines.context.input import Fold
from engines.context.plan import Plan


async def of_draft(plan: Plan, compactor: Compactor, budget: int) -> Fold | None:
    """The turn's own steps are outside the log."""
    scene, fold, base = plan.scene, plan.fold, len(plan.scene.window.stored)
    start = max(scene.opening, fold.through)
    through = start + newest_that_fit(scene.draft[start:], budget // 4)
    size = tokens([p.item for p in plan.pieces if start < p.place - base <= through])
    if size < budget // 10:
        return None
    summary = await compactor.summarise(
        [item.message() for item in scene.draft[start:through]],
        min(compactor.summary_tokens, budget // 6, max(size // 2, len(fold.summary) // 4)),
        [fold.summary] if fold.through else [],
    )
    carried = [*fold.carried, *range(start, through)] if plan.pruner.policy.enabled else []
    return fold._replace(through=through, summary=summary.text, carried=carried)


async def of_history(plan: Plan, compactor: Compactor, budget: int) -> Fold | None:
    """The history before a replaced turn is not the live session, which compaction works on."""
    scene, fold = plan.scene, plan.fold
    pieces = [piece for piece in plan.history if piece.item is not scene.summary]
    if fold.history_through:
        pieces = [piece for piece in pieces if piece.place > fold.history_through]
    old = pieces[: newest_that_fit([piece.item for piece in pieces], budget // 4, at_least=0)]
    size = tokens([piece.item for piece in old])
    if size < budget // 10 or not old[-1].place:
        return None
    earlier = fold.history_summary or scene.window.summary
    summary = await compactor.summarise(
        [piece.item.message() for piece in old],
        min(compactor.summary_tokens, budget // 6),
        [earlier] if earlier else [],
    )
    return fold._replace(history_through=old[-1].place, history_summary=summary.text)
