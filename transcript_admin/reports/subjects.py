"""What a conversation is about, in a line."""

import asyncio
import re
from collections.abc import Iterable
from contextlib import suppress
from itertools import dropwhile, takewhile

from transcript import Conversation, Damaged, Store
from transcript.messages import as_text, text_of
from transcript_admin.text import cut

_OPENINGS = (4, 32)  # messages in which to look for the first reply; the fewer mostly hold it
_LONGEST = 200  # characters
_TAG = r"<([A-Za-z][\w-]*+)(?: [^<>\n]*+)?>"
_ELEMENT = re.compile(rf"^[ \t]*{_TAG}.*?(?:</\1>|\Z)", re.MULTILINE | re.DOTALL)
_TAGS = re.compile(rf"{_TAG}|</[\w-]++>")


async def subjects(store: Store, conversations: Iterable[Conversation]) -> list[str]:
    """Of each, its title or else the person's first request."""

    async def subject(conversation: Conversation) -> str:
        text = as_text(conversation.metadata.get("title")).strip()
        with suppress(Damaged):  # one such conversation must not hide a list of others
            text = text or await _request(store, conversation.session_key)
        return cut(" ".join(text.split(None, _LONGEST)), _LONGEST)

    return await asyncio.gather(*map(subject, conversations))


async def _request(store: Store, key: str) -> str:
    """Programs write in the user's name too. They do so before the request, or within tags.

    So the request is the last text outside tags that the first reply answers.
    """
    for limit in _OPENINGS:
        page = await store.read(key, limit=limit)
        opening = list(dropwhile(lambda entry: entry.role != "user", page.entries))
        asked = list(takewhile(lambda entry: entry.role != "assistant", opening))
        if (is_answered := asked != opening) or not page.has_more:
            break
    texts = [text_of(entry.message) for entry in reversed(asked) if entry.role == "user"]
    # With no reply, earlier text may be a program's preface to a command that needed none.
    own = (_ELEMENT.sub("", text) for text in (texts if is_answered else texts[:1]))
    return next(filter(str.strip, own), "") or _TAGS.sub(" ", "".join(texts[:1]))
