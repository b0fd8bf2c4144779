"""The one way in for turns."""

from collections.abc import Collection, Iterable
from typing import Any

from transcript import telemetry, validation
from transcript.db.backend import Backend
from transcript.db.records import NewTurn, size_of
from transcript.ids import new_nonce
from transcript.log import turns
from transcript.models import CommitResult
from transcript.validation import Place


def new_turn(
    conversation: Place,
    messages: Iterable[Any],
    advancement_key: str,
    after_key: str | None,
    replaces: str | None,
    metadata: object,
    pinned: Collection[int],
) -> NewTurn:
    target = validation.target(conversation)
    return NewTurn(
        target.session_key,
        validation.key(advancement_key),
        validation.records(messages, pinned),
        new_nonce(),
        validation.metadata(metadata),
        target.session_id,
        validation.after_key(after_key),
        validation.optional_key(replaces, "replaces"),
    )


async def commit(backend: Backend, turn: NewTurn) -> CommitResult:
    with telemetry.span("commit", turn.session_key) as about:
        result = turns.receipt(turn, await backend.commit(turn, turns.commit))
        about.update(outcome=result.status, messages=len(turn.records), bytes=size_of(turn.records))
        return result
