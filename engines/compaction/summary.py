"""The one way that every engine turns history into a summary.

Whatever the summariser did not get to is extracted instead, under a label, and stays a gap among
the summary's parts. Summarising those parts again pays only for the gaps.
"""

import asyncio
import math
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Literal

from engines.compaction.summarise import Part, Writer, joined, tagged
from engines.context.prune import LONGEST
from transcript import Message
from transcript.messages import (
    abridge,
    as_text,
    clip,
    count_text,
    dialect_of,
    extract,
    groups,
    key_identifiers,
    links_of,
)

PAGE = 2_000  # messages
_KEPT_IDENTIFIERS = 12

Placed = list[tuple[int, Message]]  # messages with their positions, oldest first
# A page of the messages from one position through another: the oldest, or else the newest.
Read = Callable[[int, int, bool], Awaitable[Placed]]


@dataclass(frozen=True, slots=True)
class Summary:
    """`reason` says why a summariser did not write all of it."""

    text: str
    method: Literal["model", "mixed", "extractive"]
    reason: str | None
    parts: list[Part]


def reading(messages: Sequence[Message]) -> tuple[Part, Read]:
    """Messages that are at hand, as a gap and the means to read it."""

    async def read(first: int, last: int, newest: bool) -> Placed:
        places = range(first, last + 1)
        return [(n, messages[n]) for n in (places[-PAGE:] if newest else places[:PAGE])]

    return Part("gap", 0, len(messages) - 1), read


async def summarise(
    parts: list[Part], read: Read, writer: Writer | None, max_tokens: int, focus: str | None = None
) -> Summary:
    """Summarise earlier summaries and the messages of the gaps, within `max_tokens`."""
    given = parts = joined([part for part in parts if part.first <= part.last or part.text])
    if writer and parts:
        parts = await writer.condense(await _transcribed(parts, read, writer))
    if not (writer and writer.written):
        text = await _extracted(given, read, max_tokens, focus)
        return Summary(text, "extractive", writer.reason if writer else None, given)
    if len(parts) == 1:
        earlier, messages = await _sources(given, read)
        text = await asyncio.to_thread(_completed, parts[0].text, messages, earlier, max_tokens)
        return Summary(text, "model", None, parts)
    runs = [[*run] for _, run in groupby(parts, lambda part: part.kind)]
    shares = [1 if run[0].kind == "gap" else 2 for run in runs]
    texts = []
    for run, share in zip(runs, shares, strict=True):
        size = max_tokens * share // sum(shares) - 2
        whole = run[0].kind == "summary" and len(run) == 1 and run[0].tokens <= size
        texts.append(run[0].text if whole else await _extracted(run, read, size, focus))
    text = await asyncio.to_thread(abridge, "\n\n".join(filter(None, texts)), max_tokens)
    return Summary(text, "mixed", writer.reason or writer.spent, parts)


async def _transcribed(parts: list[Part], read: Read, writer: Writer) -> list[Part]:
    """With transcripts for the gaps, from the newest back, as far as the writer could take them."""
    found, left = list[Part](), writer.capacity
    for part in reversed(parts):
        if part.kind == "summary":
            texts = await asyncio.to_thread(_pieces, part.text, writer.room)
            found += [Part.summary(text, part.first, part.last) for text in reversed(texts) if text]
            continue
        first, last = part.first, part.last
        while first <= last and left > 0:
            page = await read(first, last, True)
            made = await asyncio.to_thread(_transcripts, page, writer.room)
            found += reversed(made)
            left -= sum(each.tokens for each in made)
            last = (page[0][0] if page else first) - 1
        found += [Part("gap", first, last)] * (first <= last)
    return found[::-1]


def _transcripts(page: Placed, room: int) -> list[Part]:
    """A call stays with its results, unless they are too long for one chunk."""
    parts = []
    for run in groups([links_of(message) for _, message in page]):
        some = page[run.start : run.stop]
        said = [each for _, message in some for each in _said(message, min(LONGEST, 4 * room))]
        texts = ["".join(tagged(tag, text) for tag, text in said)]
        if (tokens := count_text(texts[0])) > room:
            texts = [tagged(tag, piece) for tag, text in said for piece in _pieces(text, room)]
        for text in filter(None, texts):
            size = tokens if len(texts) == 1 else count_text(text)
            parts.append(Part("transcript", some[0][0], some[-1][0], text, size))
    return parts


def _said(message: Message, longest: int) -> Iterator[tuple[str, str]]:
    """A result is cut as a request cuts it, so that one huge output cannot use up the calls."""
    dialect = dialect_of(message)
    role = dialect.role(message)
    for result in dialect.results(message):
        yield "error" if result.is_error else "result", clip(result.text, longest) or "[empty]"
    images = "[image]" * len(dialect.images(message))
    yield "result" if role == "tool" else role, dialect.spoken(message).strip() + images
    for call in dialect.calls(message):
        yield "call", f"{call.name} {as_text(call.arguments)}"


def _pieces(text: str, room: int) -> list[str]:
    """All of a text, in pieces that fit with their tags, cut at a space where one is near."""
    tokens = count_text(tagged("assistant", text))
    if tokens <= room or len(text) < 2:
        return [text]
    count = math.ceil(tokens / room)
    at = len(text) * (count // 2) // count or 1
    at = text.rfind(" ", max(1, at - 100), at) + 1 or at
    return _pieces(text[:at], room) + _pieces(text[at:], room)


async def _sources(parts: list[Part], read: Read) -> tuple[list[str], list[Message]]:
    """The summaries, and the messages at both ends of each gap."""
    messages: Placed = []
    for gap in (part for part in parts if part.kind == "gap"):
        if (oldest := await read(gap.first, gap.last, False)) and oldest[-1][0] < gap.last:
            oldest += await read(oldest[-1][0] + 1, gap.last, True)
        messages += oldest
    return [part.text for part in parts if part.text], [message for _, message in messages]


async def _extracted(parts: list[Part], read: Read, max_tokens: int, focus: str | None) -> str:
    earlier, messages = await _sources(parts, read)
    return await asyncio.to_thread(
        extract, messages, max_tokens=max_tokens, earlier=earlier, focus=focus or ""
    )


def _completed(
    text: str, messages: Sequence[Message], earlier: Sequence[str], max_tokens: int
) -> str:
    """The model's summary, plus as many as fit of the key identifiers that it dropped."""
    lead = "\n\n## Other identifiers\n- "
    for name in key_identifiers(messages, earlier)[:_KEPT_IDENTIFIERS]:
        if name not in text and count_text(text + lead + name) <= max_tokens:
            text += lead + name
            lead = ", "
    return text
