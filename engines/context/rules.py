"""What providers are known to refuse in a history. Each rule takes that out of the pieces.

A rule returns the same list if it has nothing to do. None undoes on one request what it did on
the last, except in large steps, so the provider's cache holds.
"""

from collections import Counter
from collections.abc import Sequence
from functools import partial

from engines.context.pieces import Protection, RequestMessage, is_request
from transcript import StoredEntry
from transcript.messages import CachedMessage, Dialect, Traits, clip, dialect_of

Pieces = list[RequestMessage]

_LARGE_IMAGE, _LARGEST_IMAGE = 2_000, 8_000  # pixels a side, at Anthropic
_IMAGE_BYTES = 10_000_000  # likewise
_FILE_BYTES = 18_000_000  # Gemini takes 20 MB in a request, which is the least


def from_boundary(pieces: Pieces, dialect: Dialect, rows: Sequence[StoredEntry]) -> Pieces:
    """The provider's own compaction stands for all before it, and has to come first."""
    ours = (n for n in reversed(range(len(pieces))) if pieces[n].item.traits.boundary)
    start = next((n for n in ours if dialect_of(pieces[n].item.value) is dialect), 0)
    if not start:
        return pieces
    rest = pieces[start:]
    standing = [
        piece
        for piece in pieces[:start]
        if piece.protection is Protection.VERBATIM
        and (
            piece.item.links.role == "system"
            or not piece.stored
            or (piece.place <= len(rows) and rows[piece.place - 1].pinned)
        )
    ]
    if (at := next((n for n, piece in enumerate(rest) if is_request(piece.item)), None)) is None:
        return rest  # nothing may follow it until the user speaks again
    return rest[:at] + standing + rest[at:]


def without_refused(pieces: Pieces) -> Pieces:
    """A model goes on refusing for as long as it is sent what it refused."""
    gone = set[int]()
    for index, piece in enumerate(pieces[:-1]):
        if piece.item.traits.broken == "refusal":
            gone.add(index)
            while (index := index - 1) >= 0 and pieces[index].item.links.role != "assistant":
                if pieces[index].turn == piece.turn and not pieces[index].protection:
                    gone.add(index)
    return [piece for n, piece in enumerate(pieces) if n not in gone] if gone else pieces


def without_oversized(pieces: Pieces, rows: Sequence[StoredEntry], budget: int) -> Pieces:
    """An input that was too large to answer would push all that came before it out of sight."""
    aborted = {place for place, row in enumerate(rows, 1) if row.aborted and row.role == "user"}
    if not aborted:
        return pieces
    suspects = [p for p in pieces if p.stored and p.place in aborted and not p.protection]
    sizes, counts = Counter[str | None](), Counter(piece.turn for piece in suspects)
    for piece in suspects:
        sizes[piece.turn] += piece.item.tokens
    over = {piece.place for piece in suspects if sizes[piece.turn] > 0.8 * budget}

    def shorter(piece: RequestMessage) -> Pieces:
        limit = max(200, min(4_000, budget // 8) // counts[piece.turn])
        dialect, cut = dialect_of(piece.item.value), partial(clip, limit_chars=limit)
        made = piece.item.derive(
            ("oversized", limit),
            lambda m: [dialect.shorten(e, cut) for e in dialect.without_files(m)],
        )
        return [*map(piece.holding, made)]

    if not over:
        return pieces
    return [new for p in pieces for new in (shorter(p) if p.stored and p.place in over else [p])]


def within_media_limits(pieces: Pieces, dialect: Dialect, window: int) -> Pieces:
    """Files that no request could hold give way, and then the oldest, in quarters of a limit."""
    having = {n: p.item.traits for n, p in enumerate(pieces) if p.item.traits.files}
    usual, if_large = dialect.most_images
    if window > 200_000:
        usual = dialect.most_images_in_long_window or usual
    for_claude = if_large < usual  # it may be, and then sizes count too

    def count(traits: Traits) -> int:
        return len(traits.images) + traits.pages * dialect.pages_count_as_images

    def most(some: Sequence[Traits]) -> int:
        large = any(side > _LARGE_IMAGE for traits in some for side in traits.images)
        return if_large if large else usual

    spare = {n: t for n, t in having.items() if pieces[n].protection is not Protection.VERBATIM}
    gone = {
        index
        for index, traits in spare.items()
        if traits.file_bytes > _FILE_BYTES
        or len(traits.images) > most([traits])
        or (for_claude and max(traits.images, default=0) > _LARGEST_IMAGE)
        or (for_claude and traits.heaviest_image > _IMAGE_BYTES)
    }
    rest = [traits for index, traits in having.items() if index not in gone]
    images = _in_steps(sum(len(traits.images) for traits in rest), most(rest))
    images = max(images, _in_steps(sum(map(count, rest)), usual))
    size = _in_steps(sum(traits.file_bytes for traits in rest), _FILE_BYTES)
    for index, traits in spare.items():
        wanted = (images > 0 and count(traits)) or (size > 0 and traits.file_bytes)
        if wanted and index not in gone:
            gone.add(index)
            images, size = images - count(traits), size - traits.file_bytes
    if not gone:
        return pieces
    return [new for n, p in enumerate(pieces) for new in (without_files(p) if n in gone else [p])]


def without_files(piece: RequestMessage) -> Pieces:
    made = piece.item.derive("no files", dialect_of(piece.item.value).without_files)
    return [*map(piece.holding, made)]


def hosted_in_pairs(pieces: Pieces) -> Pieces:
    """A call that the provider runs needs its result, unless the model is about to go on."""
    calls = {name: n for n, piece in enumerate(pieces) for name in piece.item.traits.hosted}
    results = {name for piece in pieces for name in piece.item.traits.hosted_results}
    if not (single := calls.keys() ^ results):
        return pieces
    asked = max((n for n, p in enumerate(pieces) if p.item.links.role == "user"), default=0)
    single -= {name for name, index in calls.items() if index > asked}

    def rest(item: CachedMessage) -> list[CachedMessage]:
        names = frozenset(single.intersection(item.traits.hosted + item.traits.hosted_results))
        if not names:
            return [item]
        return item.derive(names, lambda m: dialect_of(m).without_hosted(m, names))

    return [p.holding(item) for p in pieces for item in rest(p.item)] if single else pieces


def _in_steps(amount: int, limit: int) -> int:
    """How much has to go."""
    step = limit // 4
    return -(-max(0, amount - limit) // step) * step
