"""The one way in for turns, which pushes back when more wait than memory should hold."""

from collections.abc import Collection, Iterable
from typing import Any

from transcript import limits, telemetry
from transcript.db.backend import Backend, NewTurn
from transcript.errors import Busy
from transcript.log import inputs, turns
from transcript.log.ids import new_nonce
from transcript.log.inputs import Place
from transcript.models import CommitResult


def new_turn(
    conversation: Place,
    messages: Iterable[Any],
    advancement_key: str,
    after_key: str | None,
    replaces: str | None,
    metadata: object,
    pinned: Collection[int],
) -> NewTurn:
    target = inputs.target(conversation)
    return NewTurn(
        target.session_key,
        inputs.key(advancement_key),
        inputs.records(messages, pinned),
        new_nonce(),
        inputs.metadata(metadata),
        target.session_id,
        inputs.after_key(after_key),
        inputs.optional_key(replaces, "replaces"),
    )


class Commits:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._waiting = 0

    async def commit(self, turn: NewTurn) -> CommitResult:
        size = sum([record.size for record in turn.records])
        if self._waiting + size > limits.WAITING_BYTES:
            raise Busy(
                f"{limits.WAITING_BYTES // limits.MIB} MiB of turns are waiting to be written. "
                "Retry once some have been answered."
            )
        self._waiting += size
        try:
            with telemetry.span("commit", turn.session_key) as about:
                result = turns.receipt(turn, await self._backend.commit(turn, turns.commit))
                about.update(outcome=result.status, messages=len(turn.records), bytes=size)
                return result
        finally:
            self._waiting -= size
