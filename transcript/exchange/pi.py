"""Reading the JSONL sessions of pi and OpenClaw."""

import json
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path

from transcript.errors import InvalidInput
from transcript.exchange.steps import Problem, Step
from transcript.models import Json, to_micros

_NOTES = (
    *("session", "model_change", "thinking_level_change", "custom", "label", "session_info"),
    *("leaf", "custom_message", "branch_summary"),
)


def read(path: Path) -> Iterator[Step | Problem]:
    # A first pass finds the cuts, so that nobody has to remember where every record went.
    cuts = {_first_kept(r) for _, r in _records(path, b"firstKeptEntry") if r is not None}
    session, leaf = "", None
    for index, (line, record) in enumerate(_records(path)):
        if index == 0:
            if record is None or record.get("type") != "session":
                raise InvalidInput(f"{path} has no session header. Name a pi or OpenClaw file.")
            session = str(record.get("id", ""))
        if record is None:
            yield Problem(line, "not a JSON object; skipped")
            continue
        kind, own = record.get("type"), record.get("id")
        name = f"#{index}" if kind == "session" or own is None else str(own)
        step = Step("note", f"{session}:{name}", line, _time(record), record, is_cut=name in cuts)
        if record.get("parentId", leaf) != leaf or kind == "leaf":
            yield Problem(line, "the session branches here; all branches are kept, in file order")
        leaf = leaf if kind == "session" else own
        summary = record.get("summary")
        if kind == "message" and isinstance(record.get("message"), dict):
            step = step._replace(kind="message", value=record["message"])
        elif kind == "compaction" and isinstance(summary, str) and summary.strip():
            kept = _first_kept(record)
            step = step._replace(
                kind="compaction",
                value={key: value for key, value in record.items() if key != "summary"},
                summary=summary,
                first_kept=kept and f"{session}:{kept}",
            )
        elif kind == "reset":
            step = step._replace(kind="reset")
        elif kind not in _NOTES:
            yield Problem(line, f"unknown or incomplete record {kind!r:.60}; kept as a note")
        yield step


def _records(path: Path, containing: bytes = b"") -> Iterator[tuple[int, Json | None]]:
    with path.open("rb") as file:
        for line, raw in enumerate(file, 1):
            if containing not in raw:
                continue
            try:
                text = raw.decode("utf-8-sig")
                if not text.strip():
                    continue
                value = json.loads(text)
            except (ValueError, RecursionError):
                value = None
            yield line, value if isinstance(value, dict) else None


def _first_kept(record: Json) -> str | None:
    if (own := record.get("firstKeptEntryId")) is not None:
        return str(own)
    return f"#{record['firstKeptEntryIndex']}" if "firstKeptEntryIndex" in record else None


def _time(record: Json) -> int | None:
    try:
        moment = datetime.fromisoformat(record["timestamp"])
    except (KeyError, TypeError, ValueError):
        return None
    return to_micros(moment if moment.tzinfo else moment.replace(tzinfo=UTC))
