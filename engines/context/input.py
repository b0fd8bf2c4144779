"""What goes into one request: the engine's choice, and all that the host adds to it."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

from msgspec import structs

from engines.context.pieces import Protection, RequestMessage, is_request
from engines.context.preparation import limit_turns
from engines.context.reasoning import Origins
from transcript import Entry, Message, StoredMessage, Window, seq_of
from transcript.messages import CachedMessage, Dialect, MessageCache, text_of

_T = TypeVar("_T")

PROGRESS = "Steps already taken for the request that follows:\n"


class once(Generic[_T]):
    """`cached_property` without its lock, on which before Python 3.12 the event loop would wait for
    a thread that is counting some other conversation."""

    def __init__(self, find: Callable[[Any], _T]) -> None:
        self._find = find

    def __get__(self, owner: object, _: object) -> _T:
        found = vars(owner)[self._find.__name__] = self._find(owner)
        return found


class Fold(NamedTuple):
    """Summaries for one turn alone: of its first steps, and of history that it cannot compact."""

    through: int = 0  # messages of the draft
    summary: str = ""
    carried: Sequence[int] = ()  # the indexes of those that are sent all the same
    history_through: int = 0  # messages of the window
    history_summary: str = ""


@dataclass
class AssemblyInput:
    """All that the host adds to any engine's choice."""

    items: MessageCache
    dialect: Dialect
    window: Window
    turn: str | None
    records: Sequence[StoredMessage]
    draft: Sequence[CachedMessage]
    request: Entry | None  # the newest one, where neither the window nor the draft has any
    model: str | None
    turn_limit: int | None
    budget: int
    origins: Origins
    unrun: Mapping[int, list[CachedMessage]]  # results for calls that never ran, by place
    earlier: Sequence[Entry] = ()  # steps from before the session, which may be carried

    @once
    def summary(self) -> CachedMessage | None:
        text = self.window.summary
        return None if text is None else self.items.of(self.dialect.summary_message(text))

    @once
    def opening(self) -> int:
        """How many of the draft's messages are its input."""
        steps = (i for i, item in enumerate(self.draft) if item.links.role in ("assistant", "tool"))
        return next(steps, len(self.draft))

    @once
    def asked(self) -> int | None:
        """Where the draft has its newest request."""
        said = [index for index, item in enumerate(self.draft) if item.links.role == "user"]
        return next((index for index in reversed(said) if is_request(self.draft[index])), None)

    @once
    def first_seq(self) -> int:
        """A carried step's place is its `seq` less this."""
        rows = self.window.stored
        return rows[0].seq if rows else (seq_of(self.window.target.head) or 0) + 1

    def history(self, chosen: Sequence[Message] | None) -> list[RequestMessage]:
        """An engine's messages or, for None, the whole window, within the turn limit."""
        pieces = self._whole() if chosen is None else self._matched(chosen)
        if self.turn_limit and (start := limit_turns([p.item for p in pieces], self.turn_limit)):
            pieces = [piece for piece in pieces[:start] if piece.protection] + pieces[start:]
        return pieces

    def _whole(self) -> list[RequestMessage]:
        of_body, rows = self.items.of_body, enumerate(self.window.stored, 1)
        first = (
            [RequestMessage(self.summary, 0, protection=Protection.SHORTENABLE)]
            if self.summary
            else []
        )
        return first + [
            RequestMessage(of_body(row.body), place, True, row.advancement_key)
            for place, row in rows
        ]

    def _matched(self, chosen: Sequence[Message]) -> list[RequestMessage]:
        """Each message with the entry that it is, if it is one."""
        rows, pieces, place = self.window.stored, [], 0
        places: dict[str, list[int]] | None = None
        of_body, count = self.items.of_body, len(rows)
        for message in chosen:
            # Usually it is the next entry, and comparing is several times cheaper than encoding.
            item = of_body(rows[place].body) if place < count else None
            if item is None or item.value != message:
                item = self.items.of(message)
                if item is self.summary:
                    pieces.append(RequestMessage(item, place, protection=Protection.SHORTENABLE))
                    continue
                if places is None:
                    places = defaultdict(list)
                    for index, row in enumerate(rows):
                        places[row.body].append(index)
                if item.body not in places:
                    pieces.append(RequestMessage(item, place))
                    continue
                same = places[item.body]
                place = next((index for index in same if index >= place), same[-1])
            row, place = rows[place], place + 1
            pieces.append(RequestMessage(item, place, True, row.advancement_key))
        return pieces

    def pieces(
        self, history: list[RequestMessage], fold: Fold, carried: Sequence[int]
    ) -> list[RequestMessage]:
        """Standing messages, the history, then the draft, with the newest request word for word."""
        rows, opening, records = self.window.stored, self.opening, self.records
        verbatim, first = Protection.VERBATIM, len(rows) + 1
        draft = [
            RequestMessage(item, first + index, True, self.turn, verbatim)
            if index < opening or records[index].pinned
            else RequestMessage(item, first + index, True, self.turn)
            for index, item in enumerate(self.draft)
        ]
        if fold.history_through:
            summary = self.items.of(self.dialect.summary_message(fold.history_summary))
            history = [
                RequestMessage(summary, 0, protection=Protection.SHORTENABLE),
                *(piece for piece in history if piece.place > fold.history_through),
            ]
        elif carried:
            history = self._with_carried(history, set(carried))
        if self.asked is not None:
            draft[self.asked] = draft[self.asked].ranked(verbatim)
        else:
            history = self._with_request(history)
        if fold.through:
            progress = self.items.of(self.dialect.summary_message(PROGRESS + fold.summary))
            wanted = set(fold.carried)
            kept = [
                piece if piece.protection else structs.replace(piece, carried=True)
                for index, piece in enumerate(draft[: fold.through])
                if piece.protection or index in wanted
            ]
            draft[: fold.through] = [
                RequestMessage(progress, len(rows), protection=Protection.SHORTENABLE),
                *kept,
            ]
        if self.unrun:
            history = [each for piece in history for each in self._with_results(piece)]
        return self._with_standing(history) + draft

    def _with_results(self, piece: RequestMessage) -> list[RequestMessage]:
        results = self.unrun.get(piece.place, ()) if piece.stored else ()
        return [piece, *(RequestMessage(each, piece.place, False, piece.turn) for each in results)]

    @once
    def earlier_items(self) -> list[CachedMessage]:
        return [self.items.of(entry.message) for entry in self.earlier]

    def _with_carried(self, history: list[RequestMessage], seqs: set[int]) -> list[RequestMessage]:
        """They follow the summary, unless the engine or the turn limit has left a gap there."""
        starts = [(piece.item is self.summary, piece.place) for piece in history[:2]]
        if starts != [(True, 0), (False, 1)][: 1 + bool(self.window.stored)]:
            return history
        steps = [
            RequestMessage(
                item, entry.seq - self.first_seq, turn=entry.advancement_key, carried=True
            )
            for entry, item in zip(self.earlier, self.earlier_items, strict=True)
            if entry.seq in seqs
        ]
        return [history[0], *steps, *history[1:]]

    def _with_request(self, history: list[RequestMessage]) -> list[RequestMessage]:
        rows = self.window.stored
        place = next((n for n in range(len(rows), 0, -1) if rows[n - 1].role == "user"), 0)
        for index, piece in enumerate(history):
            if piece.stored and piece.place == place:
                protected = piece.ranked(Protection.VERBATIM)
                return [*history[:index], protected, *history[index + 1 :]]
        entry = self.window.entries[place - 1] if place else self.request
        if entry is None:
            return history
        missing = RequestMessage(
            self.items.of(entry.message), place, bool(place), None, Protection.VERBATIM
        )
        at = sum(piece.place < place or piece.item is self.summary for piece in history)
        return [*history[:at], missing, *history[at:]]

    def _with_standing(self, history: list[RequestMessage]) -> list[RequestMessage]:
        """Pinned messages and the opening system messages are sent once, whatever else goes."""
        rows = self.window.stored
        within = [n for n, row in enumerate(rows, 1) if row.pinned or row.role == "system"]
        standing = [(0, entry) for entry in self.window.pinned]
        standing += [(place, self.window.entries[place - 1]) for place in within]
        # An input that was refused as too large is aborted into the log, and must not refuse the
        # turns that follow it.
        standing = [
            (place, entry)
            for place, entry in standing
            if not entry.aborted or self.items.of(entry.message).tokens <= self.budget // 2
        ]
        if not standing:
            return history
        system = [entry for _, entry in standing if entry.role == "system"]
        first_turn = system[0].advancement_key if system else None
        shown = {piece.place: index for index, piece in enumerate(history) if piece.stored}
        seen = {item for item in self.draft if item.links.role == "system"}
        added, result = [], list[RequestMessage | None](history)
        for place, entry in standing:
            item = self.items.of(entry.message)
            # A host that adds a system message each turn must not fill its window with them.
            lasting = entry.pinned or entry.advancement_key == first_turn or entry is system[-1]
            rank = Protection.VERBATIM if lasting else Protection.DROPPABLE
            if place in shown:
                repeated = item in seen and entry.role == "system"
                piece = history[shown[place]].ranked(rank)
                result[shown[place]] = None if repeated else piece
            elif item not in seen:
                if item.links.calls or item.links.results:  # its group is gone, so it goes as text
                    item = self.items.of(self.dialect.user_message(text_of(entry.message)))
                added.append(RequestMessage(item, place, bool(place), None, rank))
            seen.add(item)
        return added + [piece for piece in result if piece is not None]
