"""Shortening old tool results in what is sent. What is stored stays whole.

Pruning changes the start of the prompt, which the provider has cached. So it moves in rounds, and
between them two marks say how far it has got, and give the same text on every request.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from engines.context.pieces import Protection, RequestMessage
from transcript import InvalidInput, Message
from transcript.messages import CachedMessage, Result, clip, dialect_of

_RECENT_REPLIES = 3  # results that follow the third-last reply are never pruned
_TRIM_ABOVE, _TRIM_TO = 4_000, 3_000  # characters
_WORTH_CLEARING = 50_000  # characters


@dataclass(frozen=True, slots=True)
class Pruning:
    """When old tool results are shortened in what is sent. What is stored stays whole.

    A round runs when the request would not fit, or when the provider's cache has lapsed, which is
    `ttl` seconds after the last reply. `hard_clear` lets it leave only a reference to a result.
    `allow` and `deny` name tools.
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


class PrunedTo(NamedTuple):
    """Results up to these places keep only their two ends, or only a reference."""

    trimmed: int = 0
    cleared: int = 0
    made_at: int = 0  # the last place that there was, at the round


@dataclass(frozen=True, slots=True)
class Pruner:
    policy: Pruning
    context_window: int
    hint: str | None = None

    @property
    def cap(self) -> int:
        """The most characters that any one result is sent with."""
        window = self.context_window
        by_size = 64_000 if window >= 200_000 else 32_000 if window >= 100_000 else 16_000
        return min(by_size, window * 4 * 3 // 10)

    def apply(self, pieces: Sequence[RequestMessage], marks: PrunedTo) -> list[RequestMessage]:
        pruned, cap = list(pieces), self.cap
        eligible = set(self._eligible(pieces)) if marks.trimmed else ()
        for index, piece in enumerate(pieces):
            if not piece.item.links.results or piece.protection is Protection.VERBATIM:
                continue
            if index in eligible and piece.place <= marks.cleared:
                pruned[index] = self.shorten(piece, 0)
            elif index in eligible and piece.place <= marks.trimmed and cap > _TRIM_TO:
                pruned[index] = self.shorten(piece, _TRIM_TO, above=min(cap, _TRIM_ABOVE))
            elif len(piece.item.body) > cap:
                pruned[index] = self.shorten(piece, cap, keep_files=True)
        return pruned

    def round(self, pieces: Sequence[RequestMessage], marks: PrunedTo, excess: int) -> PrunedTo:
        """Trim every old result. Then clear the oldest, until `excess` tokens have gone in all."""
        eligible = self._eligible(pieces)
        if not eligible:
            return marks
        before = self.apply(pieces, marks)
        marks = PrunedTo(max(marks.trimmed, pieces[eligible[-1]].place), marks.cleared)
        trimmed = self.apply(pieces, marks)
        excess -= sum(before[i].item.tokens - trimmed[i].item.tokens for i in eligible)
        size = sum(len(trimmed[i].item.body) for i in eligible if pieces[i].place > marks.cleared)
        for index in eligible if self.policy.hard_clear and size >= _WORTH_CLEARING else ():
            if excess <= 0:
                break
            excess -= trimmed[index].item.tokens - self.shorten(pieces[index], 0).item.tokens
            marks = PrunedTo(marks.trimmed, max(marks.cleared, pieces[index].place))
        return marks

    def shorten(
        self,
        piece: RequestMessage,
        limit: int,
        *,
        above: int | None = None,
        keep_files: bool = False,
    ) -> RequestMessage:
        """With each result cut to `limit` characters, and a reference to where it is whole."""
        item, key = piece.item, ("prune", limit, above, keep_files, piece.turn, self.hint)
        if (shorter := item.facts.get(key)) is None:
            make = partial(self._shortened, piece.turn, limit, above, keep_files)
            [form] = item.derive(key, make)
            shorter = item.learn(key, lambda: form is not item and form)
        return piece.holding(shorter) if shorter else piece

    def _shortened(
        self, turn: str | None, limit: int, above: int | None, keep_files: bool, message: Message
    ) -> list[Message]:
        dialect = dialect_of(message)
        images = "[image left out]\n" if dialect.images(message) else ""

        def shorter(result: Result) -> str | None:
            note = f"The whole result is stored as call {result.call_id!r}"
            note += f" of turn {turn!r}." if turn else "."
            note += f" {self.hint}" if self.hint else ""
            if len(result.text) <= (above or limit or len(note) + 40):
                return images + result.text if images and not keep_files else None
            return images + clip(result.text, limit, note=note) if limit else f"[Cleared. {note}]"

        return [dialect.shorten_results(message, shorter)]

    def _eligible(self, pieces: Sequence[RequestMessage]) -> list[int]:
        """The results after the first request and before the recent replies."""
        if not self.policy.enabled:
            return []
        roles = [piece.item.links.role for piece in pieces]
        replies = [
            index
            for index, role in enumerate(roles)
            if role == "assistant" and (index == 0 or roles[index - 1] != "assistant")
        ]
        if len(replies) < _RECENT_REPLIES:
            return []
        start = roles.index("user") if "user" in roles else 0
        found, tools = [], dict[str, str]()
        allow, deny = self.policy.allow, self.policy.deny
        for index in range(start, replies[-_RECENT_REPLIES]):
            piece = pieces[index]
            if allow is not None or deny:
                tools |= _tool_names(piece.item)
                names = [tools.get(call_id, "") for call_id in piece.item.links.results]
                if any(name in deny or (allow is not None and name not in allow) for name in names):
                    continue
            if piece.item.links.results and piece.protection is not Protection.VERBATIM:
                found.append(index)
        return found


def _tool_names(item: CachedMessage) -> dict[str, str]:
    if not item.links.calls:
        return {}
    message = item.message()
    return {call.id: call.name for call in dialect_of(message).calls(message)}
