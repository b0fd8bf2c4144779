"""Pruning by age or by size, and finishing removals."""

from datetime import timedelta

from transcript.db.backend import Backend
from transcript.errors import InvalidInput
from transcript.log import deletion, inputs, retention
from transcript.log.entries import END
from transcript.log.ids import now
from transcript.models import Pruned, PruneResult, to_datetime

_NEVER = -(1 << 80)  # earlier than any time


async def purge(backend: Backend) -> None:
    """Finish every removal, whoever began it."""
    while await backend.write(deletion.purge):
        pass


async def prune(
    backend: Backend, older_than: object, max_bytes: int | None, prefix: str, dry_run: bool
) -> PruneResult:
    if older_than is None and max_bytes is None:
        raise InvalidInput("Nothing says what to prune. Give older_than, max_bytes or both.")
    began, cutoff, by_age = now(), _NEVER, ""
    if older_than is not None:
        if not isinstance(older_than, timedelta) or older_than <= timedelta(0):
            raise InvalidInput("older_than is a timedelta above zero, such as timedelta(days=90).")
        cutoff = began - older_than // timedelta(microseconds=1)
        by_age = f"idle for over {str(older_than).removesuffix(', 0:00:00')}"
    inputs.prefix(prefix)
    backend.check(writing=not dry_run)
    excess = 0
    if max_bytes is not None:
        excess = -inputs.number(max_bytes, "max_bytes", 0)
        excess += await backend.read(retention.size, prefix)
    if not dry_run:
        await purge(backend)

    result, chosen = PruneResult([], [], dry_run), None
    before = began if excess > 0 else max(cutoff, -END)  # since each one read has its size summed
    while page := await backend.read(retention.oldest, prefix, before, chosen):
        for chosen, size in page:
            if excess <= 0 and chosen.updated_at >= cutoff:
                return result
            aged = max(chosen.updated_at, chosen.drafted_at or _NEVER) < cutoff
            rule = by_age if aged else f"oldest, with over {max_bytes or 0:,} bytes stored"
            # A waiting draft may be an approval that is yet to come. Only its own age rules it out.
            free = not chosen.running and (aged or chosen.drafted_at is None)
            if free and (dry_run or await backend.write(retention.take, chosen, rule, size)):
                excess -= size
                result.pruned.append(_described(chosen, size, rule, dry_run))
                if not dry_run:
                    await purge(backend)
            else:
                result.spared.append(chosen.session_key)
    return result


def _described(chosen: retention.Activity, size: int, rule: str, dry_run: bool) -> Pruned:
    updated_at, pruned_at = to_datetime(chosen.updated_at), None if dry_run else to_datetime(now())
    return Pruned(chosen.session_key, chosen.head_seq, size, updated_at, rule, pruned_at)
