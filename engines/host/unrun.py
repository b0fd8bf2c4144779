"""Telling the model that calls which an aborted turn left waiting did not run."""

from collections import defaultdict

from engines.host.scope import Scope
from transcript import Window
from transcript.messages import NOT_RUN, CachedMessage, dialect_of, pair


async def results(scope: Scope, window: Window) -> dict[int, list[CachedMessage]]:
    """By the place of the reply. Other calls that lack a result are said to be in doubt."""
    rows, known, cache = window.stored, scope.memo.unrun, scope.store.cache
    if not (aborted := [(place, row) for place, row in enumerate(rows, 1) if row.aborted]):
        return {}
    if new := {(r.nonce, r.advancement_key or "") for _, r in aborted} - known.keys():
        unrun = await scope.store.drafts.unrun(scope.key, [key for _, key in new])
        known |= {each: each[1] in unrun for each in new}
    turns, found = defaultdict(list), defaultdict(list)
    for place, row in aborted:
        if known[row.nonce, row.advancement_key or ""]:
            turns[row.advancement_key].append((place, cache.of_body(row.body)))
    for steps in turns.values():
        answers = pair([item.links for _, item in steps]).answers
        replying = False
        for index, (place, item) in reversed([*enumerate(steps)]):
            if replying and item.links.role != "assistant":
                break  # only the last reply's calls were waiting
            replying, dialect = item.links.role == "assistant", dialect_of(item.value)
            for position, call in enumerate(dialect.calls(item.value)):
                if (index, position) not in answers and not item.traits.broken:
                    result = dialect.result_message(call, NOT_RUN, is_error=True)
                    found[place].append(cache.of(result))
    return found
