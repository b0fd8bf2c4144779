"""Shortening the long texts of old steps in what is sent. What is stored stays whole.

Pruning changes the start of the prompt, which the provider has cached. So it moves in rounds, and
between them its record of the last one gives the same text on every request.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import repeat
from typing import NamedTuple

from engines.context.pieces import Protection, RequestMessage
from engines.context.reasoning import digest_of
from engines.context.worth import LONG, Kind, strings
from transcript import InvalidInput, Message
from transcript.messages import Result, clip, count_text, dialect_of

LONGEST = 64_000  # characters of one result
_LARGEST = 0.4  # of the window, for one result
_STUB = 80  # characters that stay of an argument or of reasoning

Limits = Sequence[int | None]  # characters for each long text of a message; None keeps it whole


@dataclass(frozen=True, slots=True)
class Pruning:
    """When the results, arguments and reasoning of old steps are shortened in what is sent.

    A round runs when the request would not fit, or when the provider's cache has lapsed, which is
    `ttl` seconds after the last reply. Without `hard_clear`, a text keeps at least its two ends.
    `allow` and `deny` name tools. What is stored stays whole.
    """

    enabled: bool = True
    ttl: float = 300
    hard_clear: bool = True
    allow: Collection[str] | None = None
    deny: Collection[str] = ()

    def __post_init__(self) -> None:
        if not isinstance(self.ttl, int | float) or not self.ttl >= 0:
            raise InvalidInput(f"ttl is {self.ttl!r}. Pass seconds, 0 or more.")
        for name, tools in ("allow", self.allow), ("deny", self.deny):
            if isinstance(tools, str):  # it would match any tool whose name is a part of it
                raise InvalidInput(f"{name} is text. Pass a list, such as [{tools!r}].")


class LongText(NamedTuple):
    kind: Kind
    text: str
    call_id: str = ""
    images: int = 0


class PrunedTo(NamedTuple):
    """What the last round decided. Messages go by their digests, so it can reach no other ones."""

    limits: Mapping[str, Sequence[Limits]] = {}  # for each time that the message occurs
    spent: str = ""  # the last message to lose its signed reasoning
    carried: Sequence[int] = ()  # the `seq`s of steps that are sent beside the session's summary
    made_at: int = 0  # the last place that there was, at the round


@dataclass(frozen=True, slots=True)
class Pruner:
    policy: Pruning
    context_window: int
    hint: str | None = None  # given only if the model can act on it

    def apply(self, pieces: Sequence[RequestMessage], marks: PrunedTo) -> list[RequestMessage]:
        """As the round left them, and with no result too large."""
        pruned, most = list(pieces), min(LONGEST, self._largest)
        seen: dict[str, int] = {}
        # What the model has yet to see may be the very same as an old message.
        old = replies(pieces, 1)[0] if marks.limits else 0
        for index, piece in enumerate(pieces):
            item = piece.item
            if index < old and (known := marks.limits.get(digest := digest_of(item))):
                seen[digest] = seen.get(digest, 0) + 1
                if seen[digest] <= len(known):
                    pruned[index] = self.cut(piece, tuple(known[seen[digest] - 1]))
                    continue
            if item.links.results and len(item.body) > most:
                pruned[index] = self.cut(piece, ())
        return pruned

    def cut(self, piece: RequestMessage, limits: tuple[int | None, ...] | int) -> RequestMessage:
        """With each long text within its own limit, or all within one. A limit of 0 clears."""
        if piece.protection is Protection.VERBATIM:
            return piece
        item, key = piece.item, ("prune", limits, self._largest, piece.turn, self.hint)
        if (shorter := item.facts.get(key)) is None:
            each = repeat(limits) if isinstance(limits, int) else limits
            [form] = item.derive(key, partial(self._cut, piece.turn, each))
            shorter = item.learn(key, lambda: form is not item and form)
        return piece.holding(shorter) if shorter else piece

    @property
    def _largest(self) -> int:
        return int(self.context_window * _LARGEST)

    def _cut(self, turn: str | None, each: Iterable[int | None], message: Message) -> list[Message]:
        limits = iter(each)

        def shorter(long: LongText) -> str | None:
            limit, (kind, text, call_id, _) = next(limits, None), long
            images = "[image left out]\n" if long.images else ""
            if kind != "result":
                return None if limit is None else clip(text, limit or _STUB)
            source = f"This is call {call_id!r}" + (f" of turn {turn!r}." if turn else ".")
            hint = f"{source} {self.hint}" if self.hint and turn else None
            if limit == 0 and len(text) > LONG:
                return f"[Cleared. {hint or 'Left out to save room.'}]"
            room = min(limit or LONGEST, self._room(text))
            if len(text) <= room:
                return images + text if images and limit is not None else None
            return images + clip(text, room, note=hint or source)

        return [with_long_texts(message, shorter)]

    def _room(self, text: str) -> int:
        """The most characters of this result that may be sent."""
        start = text[:LONGEST]
        tokens = count_text(start) if len(start) > self._largest else 0
        return len(start) * self._largest // tokens if tokens > self._largest else LONGEST


def with_long_texts(message: Message, change: Callable[[LongText], str | None]) -> Message:
    """A copy with what `change` makes of each long text. A result with an image counts as one."""
    dialect = dialect_of(message)

    def result(each: Result) -> str | None:
        long = each.images or len(each.text) > LONG
        return change(LongText("result", each.text, each.call_id, each.images)) if long else None

    def argument(text: str) -> str:
        return (text in owners and change(LongText("argument", text, owners[text]))) or text

    def reasoning(text: str) -> str:
        return (len(text) > LONG and change(LongText("reasoning", text))) or text

    if dialect.role(message) != "assistant":
        return dialect.shorten_results(message, result)
    calls = dialect.calls(message)
    owners = {text: c.id for c in calls for text in strings(c.arguments) if len(text) > LONG}
    return dialect.shorten_reasoning(dialect.shorten(message, argument), reasoning)


def replies(pieces: Sequence[RequestMessage], count: int) -> list[int]:
    """Where each of the last few replies begins, oldest first, or else the start."""
    found = list[int]()
    for index in reversed(range(len(pieces))):
        if pieces[index].item.links.role == "assistant" and (
            not index or pieces[index - 1].item.links.role != "assistant"
        ):
            found.insert(0, index)
            if len(found) == count:
                break
    return found or [0]
