"""OpenClaw's SQLite store. Its rows are the records of a pi session, and `seq` + 1 is their line.

Each session key is a conversation, in which each later session id begins with a reset.
"""

import io
import sqlite3
from collections import defaultdict
from collections.abc import Callable, Iterator
from operator import itemgetter
from pathlib import Path
from typing import Any

import zstandard

from transcript import limits
from transcript.errors import InvalidInput, LimitExceeded
from transcript.exchange.files import LINE_BYTES, File, Line, parse, parse_line
from transcript.exchange.readers.pi import Session
from transcript.exchange.steps import LeftOut, Problem, Source, Step, time_of
from transcript.messages.parts import as_text
from transcript.models import Json

ARCHIVE_BYTES, ARCHIVE_LINES = 1024 * limits.MIB, 2_000_000  # unpacked

# A column of SQLite holds a value of any type, whatever it declares.
_EVENTS = """
    SELECT coalesce(CAST(seq AS INTEGER), 0), CAST(event_json AS BLOB), CAST(event_zstd AS BLOB)
    FROM transcript_events WHERE session_id = ?
"""
_KEY = "coalesce(CAST(session_key AS TEXT), '')"
_SESSIONS = f"""
    SELECT {_KEY}, session_id, w.created_at,
        CAST(n.spawned_by AS TEXT), CAST(n.parent_session_key AS TEXT)
    FROM session_windows w LEFT JOIN session_nodes n USING (session_key)
    ORDER BY session_id IS current_session_id, w.created_at, w.rowid
"""
_COLD, _ARCHIVES = "session_transcript_cold_archives", "session_transcript_archives"
_ARCHIVED = f"""
    SELECT {_KEY}, session_id, reason,
        EXISTS (SELECT 1 FROM transcript_events e WHERE e.session_id = a.session_id)
        OR EXISTS (
            SELECT 1 FROM {_ARCHIVES} b
            WHERE b.session_id = a.session_id AND b.rowid > a.rowid AND b.reason <> 'deleted'
        )
    FROM {_ARCHIVES} a ORDER BY rowid
"""


def claims(file: File) -> bool:
    return {"transcript_events", "session_windows"} <= file.tables


def read(file: File) -> Iterator[Source | LeftOut]:
    with file.database() as database:
        sessions: dict[str, dict[str, int | None]] = defaultdict(dict)
        parents: dict[str, tuple[str | None, str | None]] = {}
        for key, session, reason, superseded in (
            database.execute(_ARCHIVED).fetchall() if _ARCHIVES in file.tables else ()
        ):
            archive = f"An archive of session {session} of {key!r} is left out"
            if reason == "deleted":
                yield LeftOut(file.key_for(key), f"{archive}, since it was deleted in OpenClaw.")
            elif superseded:
                yield LeftOut(file.key_for(key), f"{archive}, for a later state of that session.")
            else:
                sessions[key][session] = None
        for key, session, at, *named in database.execute(_SESSIONS):
            sessions[key][session] = time_of(at)
            parents[key] = named[0], named[1]
        for key, starts in sessions.items():
            spawner, parent = parents.get(key, (None, None))
            yield Source(
                file.key_for(key),
                f"openclaw:{key}",
                _steps(file, database, starts),
                spawner and file.key_for(spawner),
                {"parent_session_key": parent and file.key_for(parent)},
            )


def _steps(
    file: File, database: sqlite3.Connection, starts: dict[str, int | None]
) -> Iterator[Step | Problem]:
    messages = 0
    for index, (session_id, at) in enumerate(starts.items()):
        if index:
            yield Step("reset", f"{session_id}:start", 1, at, {"session_id": session_id})
        lines, again = _records(file, database, session_id)
        session = Session(again, messages)
        for step in session.steps(lines):
            if isinstance(step, Problem):
                yield step._replace(reason=f"session {session_id}: {step.reason}")
            else:
                step.id = f"{session_id}:{step.id}"  # sessions share ids after a rewind
                yield step
        messages = session.tree.messages


def _records(
    file: File, database: sqlite3.Connection, session: str
) -> tuple[Iterator[Line], Callable[[int], Json]]:
    def again(seq: int) -> Any:
        rows = database.execute(f"{_EVENTS} AND seq = ?", (session, seq)).fetchall()
        if len(rows) != 1:
            raise InvalidInput(f"The events of session {session} are misnumbered. Repair `seq`.")
        return _event(*rows[0])

    if database.execute(f"{_EVENTS} LIMIT 1", (session,)).fetchone():
        rows = database.execute(f"{_EVENTS} ORDER BY seq", (session,))
        return ((row[0] + 1, row[0], _event(*row)) for row in rows), again
    try:
        texts = _archived(file, database, session)
    except (zstandard.ZstdError, OSError, ValueError, KeyError, TypeError) as error:
        raise InvalidInput(f"The archive of session {session} cannot be read: {error}") from error
    lines = ((n + 1, n, parse_line(n + 1, text)) for n, text in enumerate(texts))
    return lines, lambda n: parse(texts[n])


def _event(seq: int, text: bytes | None, packed: bytes | None) -> Any:
    try:
        return parse_line(seq + 1, text or _unpacked(packed or b"", LINE_BYTES))
    except zstandard.ZstdError:
        return Problem(seq + 1, "not valid zstd data; skipped")


def _archived(file: File, database: sqlite3.Connection, session: str) -> list[Any]:
    """The records of a session that has left the table of events. They are held in memory."""

    def row(table: str, column: str, wanted: str = "1") -> Any:
        query = (
            f"SELECT archive_blob, {column} FROM {table} WHERE session_id = ? AND {wanted} "
            "ORDER BY rowid DESC"
        )
        return table in file.tables and database.execute(query, (session,)).fetchone()

    if cold := row(_COLD, "archive_name"):
        folder = file.path.resolve().parent.parent / "sessions/cold"
        packed = cold[0] or (folder / Path(cold[1]).name).read_bytes()
        records = map(parse, io.BytesIO(_unpacked(packed, ARCHIVE_BYTES)))
        events = [record["row"] for record in records if record["kind"] == "event"]
        return [as_text(each["event_json"]) for each in sorted(events, key=itemgetter("seq"))]
    if archive := row(_ARCHIVES, "encoding", "reason <> 'deleted'"):
        data = _unpacked(archive[0], ARCHIVE_BYTES) if archive[1] == "zstd" else archive[0]
        return [line for line in io.BytesIO(data) if line.strip()]
    return []


def _unpacked(data: bytes, most: int) -> bytes:
    """A few kilobytes can unpack to gigabytes, so it is measured before any is kept."""

    def pieces() -> Iterator[bytes]:
        reader = zstandard.ZstdDecompressor().stream_reader(data, read_across_frames=True)
        return iter(lambda: reader.read(1 << 16), b"")

    size = lines = 0
    for piece in pieces():
        size, lines = size + len(piece), lines + piece.count(b"\n")
        if size > most or lines > ARCHIVE_LINES:
            raise LimitExceeded(
                f"A compressed record or archive holds over {most // limits.MIB} MiB or "
                f"{ARCHIVE_LINES:,} lines. Unpack it with zstd, and import it as JSONL."
            )
    return b"".join(pieces())
