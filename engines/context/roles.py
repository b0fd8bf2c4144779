"""The strictest order of roles that servers ask for: the user first, then each side in turn."""

from collections.abc import Sequence

from transcript.messages import CachedMessage, Dialect, MessageCache

_OPENING = "(The conversation continues.)"
_AFTER_RESULTS = "(I have the results of those calls.)"


def in_turn(
    items: Sequence[CachedMessage], cache: MessageCache, dialect: Dialect
) -> list[CachedMessage]:
    """Sendable messages, with neighbours of one role joined and a line where a side is missing."""
    ready: list[CachedMessage] = []
    run: list[CachedMessage] = []  # to be joined to the last that is ready
    before, results_are_users = "", dialect.alternates
    for item in items:
        role = item.links.role
        role = "user" if results_are_users and role == "tool" else role
        if role == before != "tool" and _joins(dialect, (run or ready)[-1], item):
            run.append(item)
            continue
        if run:
            ready[-1], run = join([ready[-1], *run], dialect), []
        if role == "assistant" and before in ("", "system") and not item.traits.boundary:
            opening = dialect.user_message(_OPENING)
            ready += [cache.of(opening)] * dialect.joins(opening)
        elif role == "user" and before == "tool" and not dialect.user_after_result:
            ready += [cache.of(dialect.assistant_message(_AFTER_RESULTS))] * (
                not item.links.results
            )
        ready.append(item)
        before = role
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


def _joins(dialect: Dialect, *items: CachedMessage) -> bool:
    return all(dialect.joins(item.value) for item in items)
