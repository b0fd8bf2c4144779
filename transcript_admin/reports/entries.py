"""An entry as a reader sees it."""

import json
from collections.abc import AsyncIterator, Iterator
from typing import NamedTuple

from transcript import Conversation, Entry, Message, NotFound, Page, Store
from transcript.messages import as_text, dialect_of

IMAGE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")  # not SVG, which runs scripts


class Fragment(NamedTuple):
    """A piece of an entry's text: what was `said`, thinking, a call, a result and so on."""

    kind: str
    text: str
    subject: str = ""  # such as a call's tool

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


def message_fragments(message: Message) -> Iterator[Fragment]:
    """Of any message, also one of a draft or of a request."""
    if message.get("role") == "bashExecution":
        kind = "error" if message.get("exitCode") else "result"
        yield Fragment("said", f"$ {as_text(message.get('command'))}")
        yield Fragment(kind, as_text(message.get("output")))
        return
    dialect = dialect_of(message)
    if thinking := dialect.thinking(message):
        yield Fragment("thinking", thinking)
    for result in dialect.results(message):
        yield Fragment("error" if result.is_error else "result", result.text)
    if text := dialect.spoken(message):
        yield Fragment("said", text)
    for image in dialect.images(message):
        yield Fragment("image", image.media_type)
    for call in dialect.calls(message):
        yield Fragment("call", _arguments(call.arguments), call.name)
    if isinstance(failure := message.get("errorMessage"), str):
        yield Fragment("error", failure)


def _numbered(seqs: list[int]) -> str:
    return ", ".join(f"#{seq}" for seq in seqs)


def _arguments(arguments: object) -> str:
    """One to a line, so that code and commands read as they were written."""
    if not isinstance(arguments, dict):
        return as_text(arguments)
    return "\n".join(f"{name}: {as_text(value)}" for name, value in arguments.items())
