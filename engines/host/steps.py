"""Where a turn stands, as its steps tell: which calls lack a result, and whether it is over."""

import json
from dataclasses import replace
from typing import Any

from transcript import Attempt, InvalidInput, Message
from transcript.messages import NO_ID, CachedMessage, Call, MessageCache, dialect_of, links_of, pair


class Steps:
    """Each answer first takes in the attempt's new steps."""

    def __init__(self, attempt: Attempt, cache: MessageCache) -> None:
        self._attempt, self._cache = attempt, cache
        self._items: list[CachedMessage] = []
        self._open: list[tuple[int, int]] = []  # the last reply's calls that lack a result
        self._ended = False
        self._doubted = len(attempt.stored) if attempt.in_doubt else 0  # of the first messages

    def items(self) -> list[CachedMessage]:
        self._catch_up()
        return self._items.copy()

    @property
    def has_final_reply(self) -> bool:
        self._catch_up()
        return self._ended

    @property
    def has_open_calls(self) -> bool:
        self._catch_up()
        return bool(self._open)

    @property
    def is_sure(self) -> bool:
        """Whether calls are open, of which no earlier attempt may have run any."""
        return self.has_open_calls and self._open[0][0] >= self._doubted

    def open_calls(self) -> list[Call]:
        self._catch_up()
        calls = {n: self._calls(n) for n in dict(self._open)}
        return [calls[n][position] for n, position in self._open]

    def answer(self, call: Call, content: Any, is_error: bool) -> Message:
        """The result of an open call, in the dialect in which it was made."""
        self._catch_up()
        items = self._items
        asked = next(
            (items[n] for n, at in self._open if items[n].links.calls[at] == call.id), None
        )
        if asked is None:
            raise InvalidInput(f"Call {call.id!r} is not pending. Answer each call once.")
        answered = links_of(content).results if isinstance(content, dict) else ()
        if call.id in answered:
            return dict(content)
        if answered == (f"{NO_ID}1-{call.name}",):  # as Gemini's SDK makes them
            return dialect_of(content).readdressed(content, call)
        text = content if isinstance(content, str) else json.dumps(content, ensure_ascii=False)
        return dialect_of(asked.value).result_message(call, text, is_error=is_error)

    def _calls(self, index: int) -> list[Call]:
        calls = dialect_of(message := self._items[index].message()).calls(message)
        return [replace(c, may_have_run=True) for c in calls] if index < self._doubted else calls

    def _catch_up(self) -> None:
        """A reply may span several messages."""
        draft, stored = self._items, self._attempt.stored
        if len(stored) == len(draft):
            return
        draft += [self._cache.of_body(record.body) for record in stored[len(draft) :]]
        start = len(draft)
        for replying in (False, True):
            while start and (draft[start - 1].links.role == "assistant") == replying:
                start -= 1
        tail, last = draft[start:], draft[-1].value
        answers = pair([item.links for item in tail]).answers
        self._open = [
            (start + index, position)
            for index, item in enumerate(tail)
            for position in range(len(item.links.calls))
            if (index, position) not in answers and not item.traits.broken
        ]
        self._ended = not self._open and dialect_of(last).is_final(last)
