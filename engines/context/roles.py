"""The strictest order of roles that servers ask for: the user first, then each side in turn."""

from collections.abc import Sequence

from transcript import Message
from transcript.messages import CachedMessage, Dialect, MessageCache

_OPENING = "(The conversation continues.)"
_AFTER_RESULTS = "(I have the results of those calls.)"


def in_turn(
    items: Sequence[CachedMessage], cache: MessageCache, dialect: Dialect
) -> list[CachedMessage]:
    """Sendable messages, with neighbours of one role joined and a line where a side is missing."""
    ready: list[CachedMessage] = []
    run: list[CachedMessage] = []  # to be joined to the last that is ready
    before = ""
    for item in items:
        role = "tool" if item.links.results else item.links.role
        joinable = role == before and (role != "tool" or dialect.alternates)
        if joinable and _joins(dialect, (run or ready)[-1], item):
            run.append(item)
            before = item.links.role
            continue
        if run:
            ready[-1], run = join([ready[-1], *run], dialect), []
        if role == "assistant" and before in ("", "system") and not item.traits.boundary:
            ready += _line(dialect.user_message(_OPENING), cache, dialect)
        elif role == "user" and before == "tool":
            ready += _line(dialect.assistant_message(_AFTER_RESULTS), cache, dialect)
        ready.append(item)
        before = item.links.role
    if run:
        ready[-1] = join([ready[-1], *run], dialect)
    return ready


def join(items: Sequence[CachedMessage], dialect: Dialect) -> CachedMessage:
    head, *rest = items
    return head.derive(
        ("joined", dialect.name, *[item.body for item in rest]),
        lambda first: [dialect.join([first, *(item.message() for item in rest)])],
        rest,
    )[0]


def _line(message: Message, cache: MessageCache, dialect: Dialect) -> list[CachedMessage]:
    return [cache.of(each) for each in dialect.sendable(message) if dialect.joins(each)]


def _joins(dialect: Dialect, *items: CachedMessage) -> bool:
    return all(dialect.joins(item.value) for item in items)
