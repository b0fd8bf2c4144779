"""Fitting groups to a budget: which to keep, and the last resorts when a request is too large."""

from collections.abc import Callable, Sequence
from functools import partial

from engines.context.pieces import Protection, RequestMessage
from engines.context.prune import Pruner
from transcript import Message
from transcript.messages import CachedMessage, clip, dialect_of, groups

_SHORTEST = 200  # characters


def tokens(items: Sequence[CachedMessage]) -> int:
    """Their sum, by the store's counter."""
    return sum([item.counted or item.tokens for item in items])


def newest_that_fit(items: Sequence[CachedMessage], budget: int, *, at_least: int = 1) -> int:
    """The index from which whole groups fit the budget. `at_least` groups stay whatever it is."""
    start = len(items)
    for count, group in enumerate(reversed(groups([item.links for item in items]))):
        budget -= tokens(items[group.start : group.stop])
        if budget < 0 and count >= at_least:
            break
        start = group.start
    return start


def fit(
    pieces: Sequence[RequestMessage],
    budget: int,
    measure: Callable[[Sequence[RequestMessage]], int],
    pruner: Pruner,
) -> Sequence[RequestMessage]:
    """Drop the oldest groups, then shorten what must stay. It may still be too large after that.

    `measure` gives the tokens of the request that some pieces would make.
    """
    runs = [pieces[g.start : g.stop] for g in groups([piece.item.links for piece in pieces])]
    calling = [i for i, run in enumerate(runs) if any(piece.item.links.calls for piece in run)]
    newest = {len(runs) - 1, *calling[-1:]}
    spare = [
        index
        for index, run in enumerate(runs)
        if index not in newest and not any(piece.protection for piece in run)
    ]
    # Whole steps, counted from the oldest, so that the next few requests begin as this one does.
    step, gone, dropped = max(1, budget // 4), 0, set[int]()
    kept = pieces
    while (excess := measure(kept) - budget) > 0 and len(dropped) < len(spare):
        goal = -(-(gone + excess) // step) * step
        for index in spare[len(dropped) :]:
            if gone >= goal:
                break
            dropped.add(index)
            gone += tokens([piece.item for piece in runs[index]])
        kept = [piece for index, run in enumerate(runs) if index not in dropped for piece in run]

    # Results give way before anything that was said does.
    for shorten in (partial(_shorter_results, pruner), _shorter_text):
        whole, limit = kept, max([len(piece.item.body) for piece in kept], default=0)
        while measure(kept) > budget and limit > _SHORTEST:
            limit = max(_SHORTEST, min(limit * 2 // 3, budget * 4))
            kept = [
                piece
                if piece.protection is Protection.VERBATIM or len(piece.item.body) <= limit
                else shorten(piece, limit)
                for piece in whole
            ]
    return kept


def _shorter_results(pruner: Pruner, piece: RequestMessage, limit: int) -> RequestMessage:
    return pruner.cut(piece, limit) if piece.item.links.results else piece


def _shorter_text(piece: RequestMessage, limit: int) -> RequestMessage:
    def make(message: Message) -> list[Message]:
        return [dialect_of(message).shorten(message, lambda text: clip(text, limit))]

    return piece.holding(piece.item.derive(("fit", limit), make)[0])
