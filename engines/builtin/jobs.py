"""A maintenance job, to use or to copy: `transcript worker --job engines.builtin.jobs:shrink`."""

from engines.context import clip
from transcript import Lease, Replacement, Turn
from transcript.messages import Result, dialect_of

RECENT = 40  # entries that are left whole; it acts once twice as many wait, to spare the cache
LONGEST = 2_000  # characters


async def shrink(turn: Turn, lease: Lease) -> None:
    """Cut old tool results down to their two ends, in any dialect. `store.restore` undoes it."""
    key, newest = lease.target.session_key, turn.entries[-1].seq
    cursor, through = await lease.state.get("read", (None, 0))
    while newest - through >= 2 * RECENT:
        page = await lease.store.read(key, cursor, limit=RECENT, kinds="all")
        replacements = []
        for entry in page.entries:
            if entry.role == "tool" and entry.revision == 1 and not entry.pinned:
                shorter = dialect_of(entry.message).shorten_results(entry.message, _two_ends)
                replacements.append(Replacement(entry.id, shorter, entry.revision))
        if replacements:
            await lease.rewrite_transcript_entries(replacements)
        cursor, through = page.cursor, page.entries[-1].seq
        lease.state.put("read", (cursor, through), redact=False)


def _two_ends(result: Result) -> str | None:
    return clip(result.text, LONGEST) if len(result.text) > LONGEST else None
