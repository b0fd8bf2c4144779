"""Which result answers which call, and so where a list of messages may be cut."""

from collections.abc import Sequence
from typing import NamedTuple

from transcript.messages.dialects import dialect_of
from transcript.messages.parts import RawCall, RawResult
from transcript.models import Message, Role


class Links(NamedTuple):
    """What ties a message to others: the ids it calls and answers, and if it `leads` the next."""

    role: Role
    calls: tuple[str, ...] = ()
    results: tuple[str, ...] = ()
    leads: bool = False


class Pairing(NamedTuple):
    """`answers` maps (message index, position among its calls) to the index of the result.

    The two lists hold (message index, call id), in order.
    """

    answers: dict[tuple[int, int], int]
    unanswered: list[tuple[int, str]]
    orphans: list[tuple[int, str]]


def links_of(message: Message) -> Links:
    """The links of a message of any family."""
    dialect = dialect_of(message)
    calls: list[str] = []
    results: list[str] = []
    for part in dialect.parts(message):
        if isinstance(part, RawCall):
            calls.append(part.id)
        elif isinstance(part, RawResult):
            results += part.call_ids
    return Links(dialect.role(message), tuple(calls), tuple(results), dialect.leads(message))


def is_fresh(previous: Links, current: Links) -> bool:
    """Whether the model moved on at `current`, so that no earlier call can still be answered."""
    return current.role == "assistant" and previous.role == "user" and not previous.results


def pair(links: Sequence[Links]) -> Pairing:
    """Give each result to the nearest earlier open call with its id, since ids are reused."""
    answers: dict[tuple[int, int], int] = {}
    orphans: list[tuple[int, str]] = []
    waiting: dict[str, list[tuple[int, int]]] = {}
    for index, current in enumerate(links):
        if waiting and is_fresh(links[index - 1], current):
            waiting = {}
        for call_id in current.results:
            if occurrences := waiting.get(call_id):
                answers[occurrences.pop()] = index
            else:
                orphans.append((index, call_id))
        # Stacked last first, so that one message's calls with the same id are answered in order.
        for position in reversed(range(len(current.calls))):
            waiting.setdefault(current.calls[position], []).append((index, position))
    unanswered = [
        (index, call_id)
        for index, current in enumerate(links)
        for position, call_id in enumerate(current.calls)
        if (index, position) not in answers
    ]
    return Pairing(answers, unanswered, orphans)


def groups(links: Sequence[Links]) -> list[range]:
    """The shortest runs that keep calls with their results, and each leader with what follows."""
    # Answers are in the order of their results, so the last one for a message is its farthest.
    last_result = {call: result for (call, _), result in pair(links).answers.items()}
    runs = []
    start = reach = 0
    for index, current in enumerate(links):
        reach = max(reach, last_result.get(index, index + current.leads))
        if reach == index or index == len(links) - 1:
            runs.append(range(start, index + 1))
            start = index + 1
    return runs
