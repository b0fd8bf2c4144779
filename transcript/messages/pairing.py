"""Which result answers which call, and so where a list of messages may be cut."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from transcript.messages.dialects import dialect_of
from transcript.messages.mending import NO_ID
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
    """Give each result to the nearest earlier open call with its id, since ids are reused.

    Where a call or a result came with no id, it is the first open call of the newest reply.
    """
    answers: dict[tuple[int, int], int] = {}
    orphans: list[tuple[int, str]] = []
    waiting: dict[str, list[tuple[int, int]]] = {}
    newest: deque[tuple[tuple[int, int], str]] = deque()  # the newest reply's calls, with their ids
    for index, current in enumerate(links):
        if waiting and is_fresh(links[index - 1], current):
            waiting = {}
        if newest and current.role == "assistant" != links[index - 1].role:
            newest.clear()
        for call_id in current.results:
            occurrences = waiting.get(call_id)
            while not occurrences and newest and newest[0][0] in answers:
                newest.popleft()
            if not occurrences and newest:
                due = newest[0][1]
                if due.startswith(NO_ID) or call_id.startswith(NO_ID):
                    occurrences = waiting[due]
            if occurrences:
                answers[occurrences.pop()] = index
            else:
                orphans.append((index, call_id))
        if current.calls:
            made = [((index, position), each) for position, each in enumerate(current.calls)]
            newest += made
            # Stacked last first, so that a message's calls with the same id are answered in order.
            for call, call_id in reversed(made):
                waiting.setdefault(call_id, []).append(call)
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
