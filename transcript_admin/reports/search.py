"""A hit as a reader sees it."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator

from transcript import Hit, Json, Store
from transcript_admin.reports.entries import Fragment

_SEARCHED = ("said", "call", "result", "error")


def pieces(hit: Hit) -> Iterator[tuple[str, bool]]:
    return divided(hit.snippet, hit.matches)


def divided(text: str, matches: Iterable[tuple[int, int]]) -> Iterator[tuple[str, bool]]:
    """The text in order, each piece with whether it is a match."""
    done = 0
    for start, end in matches:
        yield text[done:start], False
        yield text[start:end], True
        done = end
    yield text[done:], False


async def matches(
    store: Store, fragments: Iterable[Fragment], query: str
) -> list[tuple[int, int, int]]:
    """The fragment, start and end of each match, best first. Below 0 it is in a tool's name."""
    texts, places, length = [], [], 0
    for number, (kind, text, subject, _) in enumerate(fragments):
        if kind in _SEARCHED:
            texts.append(f"{subject} {text}\n")
            places.append((length, length + len(subject) + 1, number))
            length += len(texts[-1])
    found = []
    for start, end in await store.search.spans("".join(texts), query):
        _, zero, number = places[bisect_right(places, start, key=lambda place: place[0]) - 1]
        found.append((number, start - zero, end - zero))
    return found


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
