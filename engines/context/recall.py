"""Giving stored history back to a model as text, in pages that fit."""

import asyncio
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from engines.errors import ConfigError
from transcript import Entry, InvalidInput, Message, Store, validation
from transcript.messages import count_text
from transcript.messages import said as said

_LONGEST_PAGE = 12_000  # characters, which is under the least that the host caps a result at
_ID = re.compile(r"s(\d{1,18})-(\d{1,18})|m(\d{1,18})")


class Spot(NamedTuple):
    """A character of an entry's text."""

    seq: int
    offset: int = 0


def heading(entry: Entry) -> str:
    """The label before a message, with the id that `range_of` reads."""
    return f"[m{entry.seq} {entry.role} {entry.created_at:%Y-%m-%d %H:%M}]"


def range_of(name: object) -> tuple[int, int] | None:
    """The entries that the id of a summary or of a message stands for."""
    parsed = _ID.fullmatch(name.strip(" []")) if isinstance(name, str) else None
    return (int(parsed[1] or parsed[3]), int(parsed[2] or parsed[3])) if parsed else None


def closed(prefix: str) -> str:
    """A prefix that names a group of conversations, and no neighbour of that group."""
    with suppress(InvalidInput):
        if prefix and not prefix.endswith("*"):
            return validation.closed_prefix(prefix)
    raise ConfigError(
        f"The prefix is {prefix!r}. End it with a separator, as in 'user-7/', "
        "or it would take in 'user-70' too."
    )


async def floor(store: Store, key: str) -> int:
    """The first `seq` that may be recalled. A reset asks for what preceded it to be forgotten."""
    resets = (await store.read(key, kinds="reset", newest_first=True, limit=1)).entries
    return resets[0].seq + 1 if resets else 1


async def cursor_before(store: Store, key: str, seq: int) -> str | None:
    """The cursor from which a read begins at this entry."""
    return store.cursor_at(key, (await store.entry(key, seq - 1)).id) if seq > 1 else None


def part(text: str, offset: int, budget: int) -> str:
    """As much from `offset` as fits `budget` tokens, and always one character."""
    shown = text[offset : offset + min(_LONGEST_PAGE, budget * 6)]
    while len(shown) > 1 and (tokens := count_text(shown)) > budget:
        shown = shown[: max(1, min(len(shown) - 1, len(shown) * budget // tokens))]
    return shown


async def expand(
    store: Store, key: str, start: Spot, last: int, budget: int
) -> tuple[str, Spot | None]:
    """The original messages from a place through an entry, and where the next page starts."""
    limit = max(1, min(200, last - start.seq + 1))
    page = await store.read(key, await cursor_before(store, key, start.seq), limit=limit)
    entries = [entry for entry in page.entries if entry.seq <= last]
    headed = [(entry.seq, heading(entry), entry.message) for entry in entries]
    text, following = await asyncio.to_thread(page_of, headed, start, budget)
    more = page.has_more and len(entries) == len(page.entries) and entries[-1].seq < last
    return text, following or (Spot(entries[-1].seq + 1) if more else None)


def page_of(
    headed: Iterable[tuple[int, str, Message]], start: Spot, budget: int
) -> tuple[str, Spot | None]:
    """As many as fit of these messages, each with its number and heading, and where to go on."""
    lines: list[str] = []
    tokens, characters = budget, _LONGEST_PAGE
    for number, label, message in headed:
        offset = start.offset if number == start.seq else 0
        text = said(message)
        shown = part(text, offset, max(1, tokens - 20))[:characters]
        whole = offset + len(shown) >= len(text)
        if lines and not whole:  # a message is split only if it is longer than a page
            return "\n".join(lines), Spot(number)
        lines.append(f"{label}{' (continued)' if offset else ''} {shown}")
        if not whole:
            return lines[0], Spot(number, offset + len(shown))
        tokens -= count_text(lines[-1])
        characters = max(0, characters - len(lines[-1]))
    return "\n".join(lines), None
