"""A hit as a reader sees it."""

from collections.abc import Iterator

from transcript import Hit, Json


def pieces(hit: Hit) -> Iterator[tuple[str, bool]]:
    """The snippet in order, each piece with whether it is a match."""
    done = 0
    for start, end in hit.matches:
        yield hit.snippet[done:start], False
        yield hit.snippet[start:end], True
        done = end
    yield hit.snippet[done:], False


def summary(hit: Hit) -> Json:
    """Where a hit is and what matched, without its message, which may run to megabytes."""
    entry = hit.entry
    return {
        "session_key": hit.session_key,
        "entry_id": entry.id,
        "seq": entry.seq,
        "role": entry.role,
        "created_at": entry.created_at.isoformat(),
        "score": hit.score,
        "snippet": hit.snippet,
        "matches": hit.matches,
    }
