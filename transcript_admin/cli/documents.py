"""Conversations as documents: a message list, Markdown, or one HTML file. Text stays text."""

import json
import re
from collections.abc import AsyncIterator
from html import escape
from itertools import count

from transcript import Entry, Store
from transcript_admin.reports.entries import fragments, heading, pages, unstored
from transcript_admin.text import safe, safe_line

_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; style-src 'unsafe-inline'; img-src data:; base-uri 'none'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<style>
:root { color-scheme: light dark; font: 16px/1.5 system-ui, sans-serif; }
body { max-width: 52rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere; }
article { margin: .75rem 0; padding: .4rem .9rem; border-left: 3px solid #8886; }
article.user { border-color: #2a9d63; background: #2a9d6314; }
article.assistant { border-color: #3b82d6; }
article.compaction, article.reset { border-color: #a564d1; background: #a564d114; }
article.retracted { opacity: .55; }
header, summary { font-size: .85rem; color: color-mix(in srgb, CanvasText 70%, Canvas); }
header { display: flex; justify-content: space-between; }
header a { color: inherit; font-weight: 600; text-decoration: none; }
summary { cursor: pointer; }
p, pre { margin: .3rem 0; white-space: pre-wrap; }
pre { padding: .5rem; background: #8881; font-size: .85rem; }
img { max-width: 100%; }
</style>
"""


async def messages(store: Store, keys: list[str]) -> AsyncIterator[str]:
    """The messages that are in force, whatever was compacted, as one JSON list."""
    [key], separator = keys, "\n"
    yield "["
    async for entry in _entries(store, key):
        if entry.seq and entry.kind == "message" and not entry.retracted:
            yield separator + json.dumps(entry.message)
            separator = ",\n"
    yield "\n]\n"


async def markdown(store: Store, keys: list[str]) -> AsyncIterator[str]:
    """Messages are fenced, so that no viewer runs their HTML or fetches their images."""
    for key in keys:
        yield f"# {_inline(key)}\n\n"
        async for entry in _entries(store, key):
            yield f"### {_heading(entry)} · {entry.created_at:%F %T} UTC\n\n"
            for fragment in fragments(entry):
                label, text = fragment.label, fragment.text or "(empty)"
                fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
                yield f"{_inline(label)}:\n\n" * bool(label)
                yield f"{fence}{'' if label else 'markdown'}\n{safe(text)}\n{fence}\n\n"


async def html(store: Store, keys: list[str]) -> AsyncIterator[str]:
    yield f"{_HEAD}<title>{_text(keys[0]) if len(keys) == 1 else 'Conversations'}</title>\n"
    for number, key in enumerate(keys, 1):
        yield f"<h1>{_text(key)}</h1>\n"
        places = count(1)
        async for entry in _entries(store, key):
            yield _article(entry, f"e{number}-{entry.seq or f'draft-{next(places)}'}")
    yield "</html>\n"


def _article(entry: Entry, anchor: str) -> str:
    classes = _text(entry.role or entry.kind) + " retracted" * entry.retracted
    parts = [
        f'<article id="{anchor}" class="{classes}"><header><a href="#{anchor}">'
        f"{_text(_heading(entry))}</a><time>{entry.created_at:%F %T} UTC</time></header>"
    ]
    for fragment in fragments(entry):
        label, text = _text(fragment.label), _text(fragment.text or "(empty)")
        if image := fragment.picture:
            source = f"data:{image.media_type};base64,{_text(image.data)}"
            parts.append(f'<img alt="{text}" src="{source}">')
        elif label:  # a browser drops the first line break of a `pre`
            parts.append(f"<details><summary>{label}</summary><pre>\n{text}</pre></details>")
        else:
            parts.append(f'<p dir="auto">{text}</p>')
    return "".join(parts) + "</article>\n"


async def _entries(store: Store, key: str) -> AsyncIterator[Entry]:
    async for page in pages(store, key):
        for entry in page.entries:
            yield entry
    if draft := await store.drafts.get(key):
        for message in draft.messages + draft.steering:
            yield unstored(message, draft.updated_at)


def _heading(entry: Entry) -> str:
    return heading(entry) if entry.seq else f"{entry.role} [not committed]"


def _text(text: str) -> str:
    return escape(safe(text))


def _inline(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>&!~$:@]", r"\\\g<0>", safe_line(text))


FORMATS = {"messages": messages, "markdown": markdown, "html": html}
