"""What a conversation is about, in a line."""

import asyncio
import re
from collections.abc import Iterable
from contextlib import suppress
from itertools import dropwhile, takewhile

from transcript import Conversation, Damaged, Entry, Store
from transcript.messages import as_text, text_of
from transcript_admin.text import cut

_OPENINGS = (4, 32)  # messages in which to look for the first reply; the fewer mostly hold it
_LONGEST = 200  # characters
_TAG = r"<([A-Za-z][\w-]*+)(?: [^<>\n]*+)?>"
_ELEMENT = re.compile(rf"^(?:[ \t]*{_TAG}.*?(?:</\1>|\Z))+", re.MULTILINE | re.DOTALL)
_HEADING = re.compile(r"#+ .*")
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
    """Programs write in the user's name too, within tags or in words that lead up to tags."""
    for limit in _OPENINGS:
        page = await store.read(key, limit=limit)
        opening = list(dropwhile(lambda entry: entry.role != "user", page.entries))
        before = list(takewhile(lambda entry: entry.role != "assistant", opening))
        if (is_answered := before != opening) or not page.has_more:
            break
    asked = [entry for entry in before if entry.role == "user"]
    texts = [text_of(entry.message).strip() for entry in asked]
    own = [_ELEMENT.sub("", text).strip() for text in texts]
    tagged = [bool(text) and not rest for text, rest in zip(texts, own, strict=True)]
    requests = [
        (entry, rest)
        for entry, text, rest, leads in zip(asked, texts, own, [*tagged[1:], False], strict=False)
        if rest and not leads and not (rest != text and _HEADING.fullmatch(rest))
    ]
    if len(requests) > 1:  # only then is it worth reading a whole turn
        injected = await _injected(store, key, requests[0][0])
        requests = [each for each in requests if each[0].id not in injected] or requests
    if requests:
        return requests[0][1]
    # With no reply, earlier text may be a program's preface to a command that needed none.
    last = next(filter(None, reversed(own if is_answered else own[-1:])), "")
    return last or _TAGS.sub(" ", "".join(texts[-1:]))


async def _injected(store: Store, key: str, entry: Entry) -> set[str]:
    """The ids of the messages in this one's turn that an import marked as a program's."""
    turn = await store.turn(key, entry.advancement_key or "")
    match turn and turn.metadata:
        case {"source_ids": list(names), "injected_ids": list(marked)} if turn:
            pairs = zip(turn.entries, names, strict=False)
            return {each.id for each, name in pairs if name in marked}
    return set()
