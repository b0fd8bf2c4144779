"""The host's failures. They are the store's kind: they pickle, and name the next step."""

from pydantic import ValidationError

from transcript import InvalidInput, TranscriptError
from transcript.validation import error_text


class ConfigError(InvalidInput):
    """The configuration, or a plugin's registration, has a mistake. The text gives its place."""


class EngineError(TranscriptError):
    """An engine is missing or invalid, or one of its methods raised or hung."""

    def __init__(self, engine_id: str, operation: str, reason: str) -> None:
        super().__init__(engine_id, operation, reason)
        self.engine_id, self.operation, self.reason = engine_id, operation, reason

    def __str__(self) -> str:
        return (
            f"Engine {self.engine_id!r} failed in {self.operation}: {self.reason.rstrip('.')}. "
            "Repair it or select another, then start a new host."
        )


class JobError(TranscriptError):
    """A worker's job raised or hung. It is kept as the consumer's error, for operators."""


class UnmetRequirements(TranscriptError):
    """The engine needs capabilities that this host does not declare, so nothing was started."""

    def __init__(
        self, engine_id: str, operation: str, missing: tuple[str, ...], message: str | None
    ) -> None:
        super().__init__(engine_id, operation, missing, message)
        self.engine_id, self.operation = engine_id, operation
        self.missing, self.message = missing, message

    def __str__(self) -> str:
        advice = self.message or "Use a host that has them, or select another engine."
        return (
            f"Engine {self.engine_id!r} needs {', '.join(self.missing)} for {self.operation}, "
            f"which this host lacks. {advice}"
        )


class TurnStalled(TranscriptError):
    """The model keeps replying with neither a call nor an answer. The turn's draft is kept."""


class ContextOverflow(TranscriptError):
    """The request cannot be made to fit the model. The turn's draft is kept."""


def reason_of(error: BaseException) -> str:
    """An error as text. Pydantic's own text quotes the values, which here are people's messages."""
    if not isinstance(error, ValidationError):
        return error_text(error)
    places = (f"{'.'.join(map(str, e['loc'])) or 'it'}: {e['msg']}" for e in error.errors()[:5])
    return f"invalid {error.title} ({'; '.join(places)})"
