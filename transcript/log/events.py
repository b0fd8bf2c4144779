"""What an entry other than a message says happened. All that relies on its fields reads it here."""

from typing import Annotated, Any

import msgspec

from transcript.db.query import Row
from transcript.errors import Damaged
from transcript.log.entries import BODY, END, KIND, SEQ
from transcript.messages.codec import decode
from transcript.models import Entry, Json, Kind

_Seq = Annotated[int, msgspec.Meta(ge=0, le=END)]
_BEGINNING = {"predecessor_seq": _Seq, "metadata": dict}
_CHANGE = {"from_seq": _Seq, "seqs": list[_Seq]}
_Ranges = list[tuple[_Seq, _Seq]]
_FIELDS: dict[str, dict[str, Any]] = {
    "compaction": {**_BEGINNING, "summary": str, "first_kept_seq": _Seq},
    "reset": _BEGINNING,
    "rewrite": {**_CHANGE, "bytes_freed": int},
    "retraction": {"from_seq": _Seq, "messages": int},
    "switch": {
        "from_seq": _Seq,
        "hidden": _Ranges,
        "revived": Annotated[_Ranges, msgspec.Meta(min_length=1)],
        "hidden_summaries": list[_Seq],
        "revived_summaries": list[_Seq],
    },
    "erasure": _CHANGE,
}
CHANGES: tuple[Kind, ...] = ("rewrite", "retraction", "switch", "erasure")  # to earlier entries
_PIN = {"seq": _Seq, "pinned": bool}  # a rewrite that changes no message


def is_sound(kind: str, what: object) -> bool:
    if not isinstance(what, dict):
        return False
    fields = _PIN if kind == "rewrite" and "pinned" in what else _FIELDS.get(kind, {})
    if kind == "retraction" and "seqs" in what:  # of these messages alone
        fields = fields | _CHANGE
    if kind == "retraction" and "hidden_summaries" in what:
        fields = fields | {"hidden_summaries": list[_Seq]}
    if kind == "erasure" and "complete" in what:  # only the last of its batches says so
        fields = fields | {"complete": bool}
    try:
        for name, wanted in fields.items():
            msgspec.convert(what.get(name), wanted)
    except msgspec.ValidationError:
        return False
    return True


def of_row(row: Row) -> Json:
    try:
        what = decode(row[BODY])
    except (ValueError, TypeError):
        what = {}
    return _checked(row[KIND], row[SEQ], what)


def event_of(entry: Entry) -> Json:
    """What an entry other than a message says happened. It raises `Damaged` if it cannot tell."""
    return _checked(entry.kind, entry.seq, entry.message)


def _checked(kind: str, seq: int, what: Json) -> Json:
    if not is_sound(kind, what):
        raise Damaged(f"The {kind} at entry {seq}")
    return what
