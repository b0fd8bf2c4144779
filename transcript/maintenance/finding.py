"""Finding a text: in which conversations it may be, and in which cells of one."""

from dataclasses import dataclass, field

from sqlalchemy import Connection, bindparam, select

from transcript import limits
from transcript.db import schema
from transcript.db.expressions import Among, array_of
from transcript.db.query import Query
from transcript.log import partials, scopes
from transcript.log.scopes import Member
from transcript.maintenance.editor import Editor
from transcript.maintenance.erasable_columns import (
    COLUMNS,
    SCREENED,
    START,
    Cell,
    walk,
)
from transcript.messages.eraser import Eraser

BATCH_BYTES = 2 * limits.MIB
_s = schema.subagents.c
_SPAWNERS = Query(
    select(*_s["conversation_id", "parent_key", "ancestor_key"]).where(
        Among(_s.conversation_id, bindparam("ids"))
    )
)


@dataclass(slots=True)
class Found:
    cells: dict[Cell, int] = field(default_factory=dict)  # with their sizes
    in_keys: bool = False
    in_numbers: bool = False  # or across the punctuation of JSON
    next: Cell | None = None


def suspects(connection: Connection, eraser: Eraser, page: list[Member]) -> list[Member]:
    """Those that need a pass of their own. A later fork of any other copies nothing to erase."""
    ids = [member.id for member in page]
    spared = _clear(connection, eraser, ids) - scopes.forked(connection, ids)
    return [each for each in page if each.id not in spared or eraser.survives_in(each.session_key)]


def _clear(connection: Connection, eraser: Eraser, conversations: list[int]) -> set[int]:
    """Those in which `find` would surely find nothing, told by one query for each column.

    It gives up on one with a large value or many rows, for which `find` costs little more.
    """
    cleared = {*conversations} - _in_spawners(connection, eraser, conversations)
    for column in COLUMNS:
        waiting = sorted(cleared)
        while waiting:
            rows = column.of_several.rows(connection, ids=array_of(connection, waiting))
            for kind, label, size, value, *_, owner in rows:
                doubtful = size and (value is None or eraser.may_be_in(value))
                doubtful = doubtful or (kind == "erasure" and '"complete"' not in value)
                doubtful = doubtful or column.table is schema.partials  # it may span pieces
                if doubtful or (label and eraser.survives_in(label)):
                    cleared.discard(owner)
            if len(rows) < SCREENED:
                break
            if rows[0][-1] == (cut := rows[-1][-1]):
                cleared.discard(cut)
            waiting = [each for each in waiting if each >= cut and each in cleared]
    return cleared


def find(connection: Connection, conversation: int, editor: Editor, after: Cell) -> Found:
    """The next cells that hold the text. It reads a bounded amount, and says where to go on."""
    found, read, eraser = Found(), 0, editor.eraser
    found.in_keys = after == START and bool(_in_spawners(connection, eraser, [conversation]))
    for cell, kind, label, size, value in walk(connection, conversation, after):
        column = COLUMNS[cell.column]
        found.in_keys |= bool(label) and eraser.survives_in(label)
        if size and value is None:
            value = column.get(connection, conversation, cell.key)
        if column.table is schema.partials:
            if cell.key == (0,) and _is_emitted(connection, conversation, eraser):
                found.cells[cell] = 0
        elif value:
            if (erased := editor.erased(cell, kind, value)) != value:
                found.cells[cell] = size
            if column.name in ("body", "metadata") and kind in (None, "message", "note"):
                found.in_numbers |= eraser.survives_erasure(erased)
        read += 500 + (size or 0)
        # Texts are read on one snapshot, or a rekey could rename one to where this has been.
        if read >= BATCH_BYTES and column.table is not schema.texts:
            found.next = cell
            break
    return found


def _in_spawners(connection: Connection, eraser: Eraser, ids: list[int]) -> set[int]:
    """The subagents that keep it in a spawner's key, which stays when that one is deleted."""
    rows = _SPAWNERS.rows(connection, ids=array_of(connection, ids))
    return {child for child, *keys in rows if any(map(eraser.survives_in, filter(None, keys)))}


def _is_emitted(connection: Connection, conversation: int, eraser: Eraser) -> bool:
    """Whether the call under way has said it. Ending that call removes all that it has said."""
    text = partials.text_of(partials.pieces(connection, conversation))
    return eraser.text(text) != text


def feeds_holding(connection: Connection, eraser: Eraser) -> list[str]:
    """Those that have yet to hear of a deletion, under a key that holds the text."""
    c = schema.consumers.c
    unheard = connection.execute(select(c.name, c.deleted_key).where(c.deleted_key.is_not(None)))
    return sorted({name for name, key in unheard if eraser.survives_in(key)})
