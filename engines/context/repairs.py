"""Plainer history, for a provider that has refused a request for a reason that no rule foresaw."""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from engines.context.pieces import Protection, RequestMessage
from engines.context.recall import said
from engines.context.rules import Pieces, without_files
from transcript import Message, StoredEntry
from transcript.messages import Dialect, links_of, role_of

Kind = Literal[
    "no-reasoning", "no-media", "no-own-blocks", "only-text", "less-history", "no-history"
]

_MILD: tuple[Kind, ...] = ("no-reasoning", "no-media", "no-own-blocks")


class Repair(NamedTuple):
    """It applies to the messages after one place, and through another."""

    kind: Kind
    after: int
    through: int

    def covers(self, piece: RequestMessage) -> bool:
        """A step from before the session goes with the session's first message."""
        return self.after < (1 if piece.place < 0 else piece.place) <= self.through


def ladder(
    rows: Sequence[StoredEntry], drafted: int, first: Kind | None = None
) -> Iterator[list[Repair]]:
    """The repairs to try, from the least loss to the most.

    The mild ones come alone before they come together, since a provider may need what another
    would take: DeepSeek refuses images, and also calls without their reasoning.
    """
    mild = [Repair(kind, 0, len(rows) + drafted) for kind in _MILD]
    yield from ([each] for each in sorted(mild, key=lambda each: each.kind != first))
    yield mild
    text = Repair("only-text", 0, len(rows) + drafted)
    yield [text]
    answered = max((place for place, row in enumerate(rows, 1) if not row.aborted), default=0)
    half = next((n for n in range(len(rows) // 2, len(rows)) if rows[n].role == "user"), 0)
    yield [Repair("less-history", answered, len(rows))]  # what no provider has yet accepted
    yield [Repair("less-history", 0, half)]
    yield [Repair("less-history", 0, len(rows))]
    yield [Repair("no-history", 0, max(1, len(rows))), text]


def shortened(pieces: Pieces, repairs: Sequence[Repair]) -> Pieces:
    """Without the messages that are to be left out. `no-history` takes the summaries too."""
    for repair in repairs:
        if repair.kind == "less-history":
            pieces = [p for p in pieces if p.protection or not repair.covers(p)]
        elif repair.kind == "no-history":
            verbatim = Protection.VERBATIM
            pieces = [p for p in pieces if p.protection is verbatim or p.place > repair.through]
    return pieces


def plainer(pieces: Pieces, repairs: Sequence[Repair], dialect: Dialect) -> Pieces:
    """With the messages that are to be changed, changed. Reasoning is for `judge` to leave out."""

    def as_text(message: Message) -> list[Message]:
        text = said(message)
        if role_of(message) == "assistant":
            return [dialect.assistant_message(text)]
        return [dialect.user_message(f"[Result]\n{text}" if links_of(message).results else text)]

    def changed(piece: RequestMessage, kind: Kind) -> Pieces:
        item = piece.item
        if kind == "no-media":
            return without_files(piece) if item.traits.files else [piece]
        make = as_text if kind == "only-text" else dialect.portable
        return [*map(piece.holding, item.derive((kind, dialect.name), make))]

    for repair in repairs:
        if repair.kind in ("no-media", "no-own-blocks", "only-text"):
            pieces = [
                new
                for piece in pieces
                for new in (changed(piece, repair.kind) if _may_change(piece, repair) else [piece])
            ]
    return pieces


def _may_change(piece: RequestMessage, repair: Repair) -> bool:
    own = piece.protection is Protection.VERBATIM or piece.item.links.role == "system"
    return repair.covers(piece) and not own
