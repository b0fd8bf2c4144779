"""Every failure has a name, says what to do next, pickles, and knows whether a retry can help."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar


class TranscriptError(Exception):
    """The base of every error of the store.

    Subclasses keep their constructor's arguments in `args`, which is what lets them pickle.
    """

    retryable: ClassVar[bool] = False


# What the caller passed. Nothing was written.


class InvalidInput(TranscriptError, ValueError):
    """An argument cannot be used."""


class InvalidKey(InvalidInput):
    """A session key or an advancement key is empty, too long or not valid text."""


class InvalidMessage(InvalidInput):
    """A turn is empty, or holds something that JSON cannot."""


class LimitExceeded(InvalidInput):
    """Something is larger or deeper than `transcript.limits` allows."""


class InvalidCursor(InvalidInput):
    """A cursor is malformed, or was made for another conversation or direction."""


class NotFound(TranscriptError, LookupError):
    """The conversation, entry, turn, revision or draft does not exist."""


class RewriteRefused(TranscriptError):
    """A replacement would damage the conversation, so none of the rewrite was applied."""

    def __init__(self, entry_id: str, reason: str) -> None:
        super().__init__(entry_id, reason)
        self.entry_id, self.reason = entry_id, reason

    def __str__(self) -> str:
        return f"Entry {self.entry_id} was not rewritten: {self.reason}."


# What happened in the log since the caller looked. Nothing was written.


class Conflict(TranscriptError):
    """The conversation is not as the caller assumed."""


class KeyConflict(Conflict):
    """An advancement key was used again for another write, or a turn that opens differently."""

    def __init__(self, session_key: str, advancement_key: str) -> None:
        super().__init__(session_key, advancement_key)
        self.session_key, self.advancement_key = session_key, advancement_key

    def __str__(self) -> str:
        return (
            f"Key {self.advancement_key!r} of {self.session_key!r} already names another write, "
            "or a turn with another opening message. Give each a key of its own."
        )


class TurnConflict(Conflict):
    """Another turn came after the one that `after_key` names."""

    def __init__(self, session_key: str, expected: str, actual: str) -> None:
        super().__init__(session_key, expected, actual)
        self.session_key, self.expected, self.actual = session_key, expected, actual

    def __str__(self) -> str:
        return (
            f"The last turn of {self.session_key!r} is {self.actual!r}, not {self.expected!r}. "
            "Read the conversation again before answering."
        )


class StaleTarget(Conflict):
    """A session target was read before a change that it cannot cross."""

    def __init__(self, session_key: str, reason: str) -> None:
        super().__init__(session_key, reason)
        self.session_key, self.reason = session_key, reason

    def __str__(self) -> str:
        return (
            f"The target of {self.session_key!r} is out of date: {self.reason}. "
            "Read the window again for a new one."
        )


class StaleCursor(Conflict):
    """A cursor points into a history that is gone."""

    def __init__(self, session_key: str) -> None:
        super().__init__(session_key)
        self.session_key = session_key

    def __str__(self) -> str:
        return (
            f"The cursor points at an entry that {self.session_key!r} does not have here: it was "
            "deleted or restored, or this is another store. Read again without a cursor."
        )


class StaleRewrite(RewriteRefused, Conflict):
    """An entry changed after the rewrite was planned."""

    def __init__(self, entry_id: str, expected: int, actual: int) -> None:
        super().__init__(
            entry_id, f"it is at revision {actual}, not {expected}; read it and plan a new rewrite"
        )
        self.args = (entry_id, expected, actual)
        self.expected, self.actual = expected, actual


class DraftBusy(Conflict):
    """Another attempt holds the conversation's draft."""

    retryable = True

    def __init__(self, session_key: str, advancement_key: str) -> None:
        super().__init__(session_key, advancement_key)
        self.session_key, self.advancement_key = session_key, advancement_key

    def __str__(self) -> str:
        return (
            f"Turn {self.advancement_key!r} of {self.session_key!r} is still running. "
            "Wait for it, or for its lease to end if its process died. "
            'A host takes over at once with if_busy="interrupt".'
        )


class LeaseLost(Conflict):
    """The work was taken over, ended or deleted, so this holder may write no more."""

    def __init__(self, session_key: str, work: str) -> None:
        super().__init__(session_key, work)
        self.session_key, self.work = session_key, work

    def __str__(self) -> str:
        return (
            f"The lease on {self.work} in {self.session_key!r} is lost: it was taken over, ended "
            "or deleted, or text was erased. Stop here, or start it again."
        )


class TurnAborted(TranscriptError):
    """The turn was stopped or overtaken, and has no answer. `messages` is what it holds."""

    def __init__(
        self, session_key: str, advancement_key: str, messages: list[dict[str, Any]]
    ) -> None:
        Exception.__init__(self, session_key, advancement_key, messages)
        self.session_key, self.advancement_key = session_key, advancement_key
        self.messages = messages

    def __str__(self) -> str:
        return (
            f"Turn {self.advancement_key!r} of {self.session_key!r} was stopped or overtaken, and "
            "is stored as aborted. To ask again, start a turn under a new key."
        )

    def __repr__(self) -> str:  # without the messages, which a log must not get
        return f"TurnAborted({self.session_key!r}, {self.advancement_key!r})"


class Overtaken(TurnAborted, LeaseLost):
    """A holder's lease is lost because another has aborted its turn."""

    @property
    def work(self) -> str:  # type: ignore[override]
        """What the lease was on."""
        return f"turn {self.advancement_key!r}"


# The store itself.


class StoreError(TranscriptError):
    """The database refused, for a reason that needs someone's attention."""


class Unavailable(StoreError):
    """The database cannot be reached or written now. A write may have landed: retry its key."""

    retryable = True


class Busy(Unavailable):
    """A lock was held, or the queue was full, for longer than the store waits."""


class SchemaMismatch(StoreError):
    """The database is not a transcript store of this version. It was left untouched."""


class WrongEncryptionKey(StoreError):
    """The store needs a key that was not given, or was given a retired one. Nothing was changed."""

    @classmethod
    def lacking(cls, ids: list[str]) -> "WrongEncryptionKey":
        """For the keys with these ids."""
        return cls(
            f"The store is encrypted with a key that it was not opened with (id {', '.join(ids)}). "
            "Open it with every key in use, newest first: in TRANSCRIPT_ENCRYPTION_KEYS, in the "
            "file that TRANSCRIPT_ENCRYPTION_KEYS_FILE names, or as encryption_keys."
        )

    @classmethod
    def outdated(cls) -> "WrongEncryptionKey":
        """For a write that the keys no longer allow."""
        return cls(
            "The store was encrypted, or its key was changed, after this process opened it. "
            "Nothing was written. Open it again with every key in use, newest first."
        )


class Damaged(StoreError, ValueError):
    """A stored record is not as it was written."""

    def __init__(self, record: str) -> None:
        super().__init__(record)
        self.record = record

    def __str__(self) -> str:
        return (
            f"{self.record} is damaged. Run `transcript verify`, or store.verify(), to find all "
            "the damage, and restore the store from a backup."
        )


class DamagedExport(StoreError):
    """An export was written to its end, and some of its conversations are damaged."""

    def __init__(self, session_keys: list[str], reason: str) -> None:
        super().__init__(session_keys, reason)
        self.session_keys, self.reason = session_keys, reason

    def __str__(self) -> str:
        first, *more = self.session_keys
        others = f" So are {len(more):,} more." if more else ""
        return (
            f"The export is written, but {first!r} is damaged. {self.reason}{others} An import "
            "takes every sound conversation. Run `transcript verify` to find all the damage."
        )


class ReadOnly(StoreError):
    """A write was asked of a store that cannot be written."""


class StoreClosed(StoreError):
    """The store was closed, or belongs to another process or event loop."""


# The installation.


class MissingExtra(TranscriptError, ImportError):
    """An optional part was used without the packages that it needs."""


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Goes around the imports that only an extra provides."""
    try:
        yield
    except ImportError as error:
        raise MissingExtra(
            f'This needs the {extra} extra ({error}). In a clone: pip install ".[{extra}]"'
        ) from error
