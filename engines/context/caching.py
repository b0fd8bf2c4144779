"""Anthropic's cache marks. It caches only up to a mark, and refuses a request that has five."""

from collections.abc import Iterator
from copy import deepcopy

from transcript import Json, Message

_MOST_MARKS = 4
_LOOK_BACK = 20  # blocks
_MARK = "cache_control"
_UNMARKABLE = ("thinking", "redacted_thinking")


def marked(
    tools: list[Json], system: list[Json], stable: int, messages: list[Message], *, cache: bool
) -> tuple[list[Json], list[Json], list[Message]]:
    """Copies with at most four marks. With `cache`, ours replace those in the messages."""
    tools, system, messages = deepcopy(tools), deepcopy(system), [*map(_copy, messages)]
    given = [holder for holder in (*tools, *system) if holder.get(_MARK)]
    stored = [block for message in messages for block in _marked_blocks(message)]
    room = _MOST_MARKS - min(len(given), _MOST_MARKS - bool(cache or stored))
    # A longer lifetime may not follow a shorter one, so ours is that of the caller's last.
    mark = (given or stored or [{}])[-1].get(_MARK)
    if not isinstance(mark, dict) or mark.get("type") != "ephemeral":
        mark = {"type": "ephemeral"}
    for holder in given[: len(given) - (_MOST_MARKS - room)]:
        del holder[_MARK]
    for block in stored if cache else stored[:-room]:
        del block[_MARK]
    if cache:
        preamble = [] if given else (system[:stable] or system or tools)[-1:]
        ends = map(_last_block, _worth_marking(messages))
        last, *earlier = [block for block in ends if block] or [{}]
        for holder in [last, *preamble, *earlier][:room]:
            holder[_MARK] = dict(mark)
    return tools, system, messages


def _worth_marking(messages: list[Message]) -> list[Message]:
    """The ends of this request, of the last one, and of the history before this turn's input.

    The provider looks back only 20 blocks from a mark, and the input may lose recalled passages.
    So a turn's first request marks the history before the last turn's input, if a mark is free.
    """
    replies = [n for n, message in enumerate(messages) if message.get("role") == "assistant"]
    asked = (n for n in reversed(range(len(messages))) if _is_request(messages[n]))
    ends = [len(messages) - 1, next(asked, 0) - 1, *(n - 1 for n in replies[-1:])]
    if replies and ends[1] == replies[-1] and len(_blocks(messages[ends[1]])) < _LOOK_BACK:
        ends[2] = next(asked, 0) - 1
    return [messages[n] for n in dict.fromkeys(ends) if n >= 0]


def _is_request(message: Message) -> bool:
    results = any(block.get("type") == "tool_result" for block in _blocks(message))
    return message.get("role") == "user" and not results


def _last_block(message: Message) -> Json | None:
    if isinstance(text := message.get("content"), str):
        message["content"] = [{"type": "text", "text": text}]
    blocks = [block for block in _blocks(message) if block.get("type") not in _UNMARKABLE]
    return blocks[-1] if blocks else None


def _marked_blocks(holder: Json) -> Iterator[Json]:
    for block in _blocks(holder):
        yield from _marked_blocks(block)
        if block.get(_MARK):
            yield block


def _blocks(holder: Json) -> list[Json]:
    content = holder.get("content")
    return [b for b in content if isinstance(b, dict)] if isinstance(content, list) else []


def _copy(holder: Json) -> Json:
    """As deep as marks can lie."""
    if not isinstance(content := holder.get("content"), list):
        return holder.copy()
    return holder | {"content": [_copy(b) if isinstance(b, dict) else b for b in content]}
