"""Where a request's items go: into a new turn, or into the one that awaits them as results."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from hashlib import sha256
from secrets import token_hex
from typing import Unpack

from engines import Host, Overrides, Turn
from transcript import (
    Conflict,
    Conversation,
    Draft,
    InvalidInput,
    KeyConflict,
    Message,
    NotFound,
    Store,
    TranscriptError,
    TurnAborted,
)
from transcript.messages import links_of, pair, text_of
from transcript_admin.api.openai.items import NOTHING, is_answered, noted

_OURS = {"api": "openai"}  # a turn's metadata


@dataclass(slots=True)
class Step:
    """A request's items are `turn.messages[start:end]`."""

    turn: Turn
    start: int
    end: int

    @property
    def following(self) -> list[Message]:
        """What came after them. As a request begins, that is the work of an earlier try."""
        return self.turn.messages[self.end :]


class _HandedOut(Exception):
    """A turn's block that ends without an error tells the model that its calls were not run."""


def name_of(route: str, key: str | None) -> str:
    """A name for what a request makes. Only under an Idempotency-Key does a retry get the same."""
    return sha256(f"{route} {key}".encode()).hexdigest()[:32] if key else token_hex(16)


async def require(store: Store, session_key: str) -> Conversation:
    if (found := await store.conversation(session_key)) is None:
        raise NotFound(f"There is no conversation {session_key!r}. Create one, and use its id.")
    return found


@asynccontextmanager
async def step(
    host: Host,
    session_key: str,
    items: list[Message],
    name: str,
    *,
    keyed: bool,
    for_reply: bool,
    **settings: Unpack[Overrides],
) -> AsyncIterator[Step]:
    """Store the items once, and hold their turn. If the block fails, a new turn leaves nothing."""
    _, open_calls, results = pair([*map(links_of, items)])
    if for_reply and open_calls:
        raise _unanswered(open_calls[0][1])
    draft = await settled(host, session_key, name)
    # A write by the key alone would bring back a conversation that is deleted meanwhile.
    target = (await require(host.store, session_key)).target
    key, start = name, 0
    if results or not items:
        if draft:
            key, start = draft.advancement_key, _start(draft.messages, results)
        if keyed:  # a step has no key of its own, so the first try notes where it goes
            key, start = await noted(host.store, target, name, key, start)
    if start:
        held = host.resume(session_key, advancement_key=key, **settings)
    else:
        if results and not await host.store.turn(session_key, key):
            await _check_logged(host.store, session_key, items)
        items = items or [NOTHING]
        held = host.turn(target, items, advancement_key=key, metadata=_OURS, **settings)
    with suppress(_HandedOut):
        async with held as turn:
            taken = Step(turn, start, start + len(items))
            is_new = not start and not taken.following and turn.result is None
            try:
                await _add(host.store, taken, items, for_reply)
                yield taken
            except BaseException as error:
                if is_new and not isinstance(error, TurnAborted):
                    with suppress(TranscriptError):
                        await host.store.shielded(turn.discard())
                raise
            if turn.pending_calls and not turn.done:
                raise _HandedOut


async def settled(host: Host, session_key: str, own: str = "") -> Draft | None:
    """The draft, once it has stopped running. What a killed replica never answered is dropped."""
    draft = await host.store.drafts.get(session_key)
    if not draft or draft.advancement_key == own or (is_answered(draft) and not draft.running):
        return draft
    with suppress(NotFound, TurnAborted):  # it was discarded or stopped meanwhile
        async with host.resume(session_key, advancement_key=draft.advancement_key) as turn:
            draft.messages = turn.messages
            if turn.result is None and draft.metadata == _OURS and not is_answered(draft):
                await turn.discard()
    return await host.store.drafts.get(session_key)


def _start(drafted: list[Message], results: list[tuple[int, str]]) -> int:
    """The end of the draft, unless an earlier try has left these results there."""
    for index in reversed(range(len(drafted)) if results else ()):
        links = links_of(drafted[index])
        if results[0][1] in links.calls:
            break
        if results[0][1] in links.results:
            return max(1, index - results[0][0])
    return len(drafted)


async def _add(store: Store, step: Step, items: list[Message], for_reply: bool) -> None:
    turn, links = step.turn, [*map(links_of, items)]
    if stored := turn.messages[step.start : step.end]:
        if [*map(links_of, stored)] == links and not _differs(store, step, items):
            return
        if not step.start:
            raise KeyConflict(turn.session_key, turn.advancement_key)
        raise Conflict("This turn was continued with other items. List them, and go on from there.")
    if step.following or (turn.result and not items):
        return
    pending = {call.id for call in turn.pending_calls}
    results = {call_id for _, call_id in pair(links).orphans}
    if unasked := results - pending:
        raise _unasked(min(unasked))
    if for_reply and (missing := pending - results):
        raise _unanswered(min(missing))
    if items:
        await turn.add(items)


def _differs(store: Store, step: Step, items: list[Message]) -> bool:
    """The store itself compares a turn's input. What was rewritten since cannot be compared."""
    turn, ours = step.turn, slice(step.start, step.end)
    logged = turn.result.entries[ours] if turn.result else []
    if not step.start or any(entry.revision > 1 for entry in logged):
        return False
    return [*map(text_of, turn.messages[ours])] != [text_of(store.redacted(it)) for it in items]


async def _check_logged(store: Store, session_key: str, items: list[Message]) -> None:
    """Results that begin a turn must answer calls that the log has left open."""
    before = (await store.window(session_key, last=200)).messages
    for index, call_id in pair([*map(links_of, before + items)]).orphans:
        if index >= len(before):
            raise _unasked(call_id)


def _unanswered(call_id: str) -> InvalidInput:
    return InvalidInput(
        f"No tool output found for function call {call_id[:100]}. Send every call's output, "
        "or a new message alone."
    )


def _unasked(call_id: str) -> InvalidInput:
    return InvalidInput(
        f"No tool call awaits an output with call_id {call_id[:100]}. It was answered already, or "
        "never made. List the items to see which."
    )
