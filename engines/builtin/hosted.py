"""What the built-in plugins take from their parameters. Our host always gives it."""

from collections.abc import Sequence

from engines.contract import HostedParams
from transcript import Store, StoredEntry, seq_of
from transcript.limits import END


def hosted(params: HostedParams) -> tuple[Store, str, int]:
    """The store, the session key, and the budget of a whole request."""
    context = params.runtime_context
    assert context and context.store and context.token_budget and params.session_key
    return context.store, params.session_key, context.token_budget


def replaced(params: HostedParams) -> str | None:
    """The key of the turn that the one under way replaces."""
    return params.runtime_context.replaces if params.runtime_context else None


async def boundary(params: HostedParams, shown: Sequence[StoredEntry]) -> int:
    """The `seq` from which the log is either shown or about to be replaced."""
    if not shown and (advancement_key := replaced(params)):
        store, key, _ = hosted(params)
        turn = await store.turn(key, advancement_key)
        return turn.entries[0].seq if turn and turn.entries else 0
    head = getattr(params.session_target, "head", None)
    return shown[0].seq if shown else END if head is None else (seq_of(head) or 0) + 1
