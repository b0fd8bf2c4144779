"""An entry as a reader sees it, in the terminal, the inspector and exported documents."""

import json
from collections.abc import AsyncIterator, Iterator
from datetime import datetime
from itertools import groupby
from typing import NamedTuple

from transcript import Conversation, Entry, Message, NotFound, Page, Store
from transcript.messages import Extra, Image, Media, RawCall, Text, as_text, dialect_of, role_of

_IMAGE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")  # not SVG: it runs scripts


class Fragment(NamedTuple):
    """A piece of an entry's text: what was `said`, thinking, a call, a result and so on."""

    kind: str
    text: str
    subject: str = ""  # such as a call's tool
    picture: Image | None = None  # if the message holds it, and it is safe to show

    @property
    def label(self) -> str:
        """What was simply said has none."""
        return "" if self.kind == "said" else f"{self.kind} {self.subject}".rstrip(" ")


async def require(store: Store, key: str) -> Conversation:
    conversation = await store.conversation(key)
    if (
        conversation
        and not conversation.entries
        and not conversation.metadata
        and await store.drafts.get(key)
    ):
        raise NotFound(f"{key!r} has only an unfinished turn. See `transcript drafts`.")
    if conversation is None:
        raise NotFound(f"There is no conversation {key!r}. See `transcript list`.")
    return conversation


async def pages(store: Store, key: str, *, notes: bool = False) -> AsyncIterator[Page]:
    """The whole conversation, oldest first."""
    page = Page([], "", True)
    while page.has_more:
        page = await store.read(key, page.cursor or None, kinds="all")
        page.entries = [entry for entry in page.entries if notes or entry.kind != "note"]
        yield page


async def newest(
    store: Store, key: str, cursor: str | None, limit: int, *, notes: bool = False
) -> Page:
    """The `limit` entries before a cursor, oldest first. Hidden notes do not count."""
    found: list[Entry] = []
    page = Page([], cursor or "", True)
    while page.has_more and len(found) <= limit:
        size = max(limit + 1, min(2 * len(page.entries), 1000))
        page = await store.read(
            key, page.cursor or None, limit=size, kinds="all", newest_first=True
        )
        found += [entry for entry in page.entries if notes or entry.kind != "note"]
    if len(found) <= limit:
        return Page(found[::-1], page.cursor, False)
    earlier = store.cursor_at(key, found[limit - 1].id, newest_first=True)
    return Page(found[:limit][::-1], earlier, True)


def unstored(message: Message, at: datetime) -> Entry:
    """A message of a draft or of a request, in the form that reports read."""
    return Entry("", 0, "message", role_of(message), message, 1, at, None, False, False, False)


def heading(entry: Entry) -> str:
    """Who speaks or what happened, and the entry's marks."""
    marks = {
        "aborted": entry.aborted,
        "retracted": entry.retracted,
        "pinned": entry.pinned,
        f"revision {entry.revision}": entry.revision > 1,
    }
    return f"{entry.role or entry.kind} #{entry.seq}" + "".join(
        f" [{mark}]" for mark, applies in marks.items() if applies
    )


def fragments(entry: Entry) -> Iterator[Fragment]:
    """An entry's message or, in words, what happened."""
    message = entry.message
    if entry.kind == "message":
        yield from message_fragments(message)
    elif entry.kind == "compaction":
        yield Fragment(
            "summary", message["summary"], f"(keeping from #{message['first_kept_seq']})"
        )
    elif entry.kind == "retraction" and "seqs" in message:
        yield Fragment("hides", _numbered(message["seqs"]))
    elif entry.kind == "retraction":
        yield Fragment("hides", f"{message['messages']:,} from #{message['from_seq']} on")
    elif entry.kind == "switch":
        for verb, name in (("hides", "hidden"), ("revives", "revived")):
            if ranges := message[name]:
                yield Fragment(verb, f"a branch from #{ranges[0][0]} to #{ranges[-1][1]}")
    elif entry.kind == "erasure":
        yield Fragment("text was erased", _numbered(message["seqs"]) or "outside the log's entries")
    elif entry.kind == "rewrite" and "seqs" in message:
        yield Fragment("changed", _numbered(message["seqs"]))
    elif entry.kind == "rewrite":
        yield Fragment("pinned" if message["pinned"] else "unpinned", _numbered([message["seq"]]))
    elif entry.kind == "reset":
        yield Fragment("new session", "The model sees nothing from before this.")
        if message.get("metadata"):
            yield Fragment("details", json.dumps(message["metadata"], ensure_ascii=False))
    else:
        yield Fragment("details", json.dumps(message, ensure_ascii=False))


def message_fragments(message: Message) -> list[Fragment]:
    """All that a model is sent of any message, also one of a draft or a request. Never none."""
    found = list(_pieces(message))
    if isinstance(failure := message.get("errorMessage"), str):
        found.append(Fragment("error", failure))
    return found or [Fragment("no text", as_text(message))]


def _pieces(message: Message) -> Iterator[Fragment]:
    if message.get("role") == "bashExecution":
        kind = "error" if message.get("exitCode") else "result"
        yield Fragment("said", f"$ {as_text(message.get('command'))}")
        yield Fragment(kind, as_text(message.get("output")))
        return
    dialect = dialect_of(message)
    found = [
        Fragment("error" if result.is_error else "result", result.text)
        for result in dialect.results(message)
    ]
    for _, run in groupby(dialect.parts(message), type):
        parts = list(run)
        said = "\n".join(part.text for part in parts if isinstance(part, Text) and part.text)
        found += [Fragment("said", said)] if said.strip() else []
        found += [_step(part) for part in parts if isinstance(part, RawCall | Extra)]
    found += [_file(part) for part in dialect.all_parts(message) if isinstance(part, Media)]
    if thinking := dialect.thinking(message):
        yield Fragment("thinking", thinking)
    elif not found and dialect.signed(message):
        yield Fragment("thinking", "Encrypted: only the provider can read it.")
    yield from found


def _step(part: RawCall | Extra) -> Fragment:
    """A call, or a block that is neither text nor a file, such as a tool that the provider ran."""
    if isinstance(part, RawCall):
        return Fragment("call", _fields(part.parse().arguments), part.name)
    if isinstance(part.value, dict) and isinstance(kind := part.value.get("type"), str):
        rest = {name: value for name, value in part.value.items() if name != "type"}
        return Fragment("details", _fields(rest), kind)
    return Fragment("details", _fields(part.value))


def _file(file: Media) -> Fragment:
    size = len(file.data.rstrip("=")) * 3 // 4
    where = f"{size:,} bytes" if file.data else file.url or "held by the provider"
    text = f"{file.media_type}, {where}".removeprefix(", ")
    if not isinstance(file, Image):
        return Fragment("file", text)
    is_shown = file.data and file.media_type in _IMAGE_TYPES
    return Fragment("image", text, picture=file if is_shown else None)


def _numbered(seqs: list[int]) -> str:
    return ", ".join(f"#{seq}" for seq in seqs)


def _fields(value: object, indent: str = "") -> str:
    """One to a line, as deep as JSON would escape text, so that code reads as it was written."""
    written = "null" if value is None else as_text(value)
    if not isinstance(value, dict | list) or (indent and "\\" not in written):
        return written
    fields = value.items() if isinstance(value, dict) else enumerate(value)
    lines = (f"{indent}{name}: {_fields(each, indent + '  ')}" for name, each in fields)
    return "\n" * bool(indent) + "\n".join(lines)
