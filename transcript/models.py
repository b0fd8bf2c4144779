"""What the store takes and returns: plain dataclasses, which pickle and turn into JSON."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self

Json = dict[str, Any]
Message = dict[str, Any]
Role = Literal["system", "user", "assistant", "tool", "other"]
Kind = Literal[
    "message", "compaction", "reset", "rewrite", "retraction", "switch", "erasure", "note"
]

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)


def to_datetime(micros: int) -> datetime:
    return _EPOCH + _MICROSECOND * micros


def to_micros(moment: datetime) -> int:
    return (moment - _EPOCH) // _MICROSECOND


@dataclass(slots=True)
class Model:
    """A value that turns into JSON."""

    def to_json(self) -> Json:
        """This value as objects that `json.dumps` accepts."""
        return {field.name: _plain(getattr(self, field.name)) for field in fields(self)}


def _plain(value: Any) -> Any:
    if isinstance(value, Model):
        return value.to_json()
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value.isoformat() if isinstance(value, datetime) else value


@dataclass(slots=True, unsafe_hash=True)
class SessionTarget(Model):
    """One session of one conversation, and the id of the entry that was its head when read.

    Both ids are None for a conversation that nothing was written to.
    """

    session_key: str
    session_id: str | None = None
    head: str | None = None


@dataclass(slots=True)
class Entry(Model):
    """One record of the log. For a kind other than `message`, `message` says what happened."""

    id: str
    seq: int
    kind: Kind
    role: Role | None
    message: Message
    revision: int
    created_at: datetime
    advancement_key: str | None
    aborted: bool
    retracted: bool
    pinned: bool


class StoredMessage(NamedTuple):
    """A message of a draft. `body` is its JSON, of `size` bytes, and times are in microseconds."""

    role: Role | None
    created_at: int
    pinned: bool
    size: int
    body: str


class StoredEntry(NamedTuple):
    """An entry as its row holds it. `body` is its JSON, and times are in microseconds."""

    conversation_id: int
    seq: int
    nonce: int
    kind: Kind
    role: Role | None
    advancement_key: str | None
    created_at: int
    revision: int
    aborted: bool
    retracted: bool
    pinned: bool
    size: int
    body: str


class _Deferring(Model):
    __slots__ = ("_make_entries",)
    _make_entries: Callable[[], list[Entry]]


@dataclass(slots=True)
class CommitResult(_Deferring):
    """The turn as the log holds it. `differs` says that a retry carried another ending."""

    status: Literal["committed", "duplicate"]
    differs: bool
    entries: list[Entry]
    target: SessionTarget

    @classmethod
    def committed(cls, target: SessionTarget, make_entries: Callable[[], list[Entry]]) -> Self:
        """Its entries are made on first use. Few callers look, and it is a tenth of a commit."""
        result = cls.__new__(cls)
        result.status, result.differs, result.target = "committed", False, target
        result._make_entries = make_entries
        return result

    if not TYPE_CHECKING:  # which would take this to allow any name

        def __getattr__(self, name):
            if name != "entries":
                raise AttributeError(f"CommitResult has no attribute {name!r}")
            self.entries = self._make_entries()
            return self.entries

    def __reduce__(self) -> tuple[Any, ...]:
        return CommitResult, (self.status, self.differs, self.entries, self.target)

    @property
    def messages(self) -> list[Message]:
        """The messages of `entries`."""
        return [entry.message for entry in self.entries]


@dataclass(slots=True)
class Turn(Model):
    """The entries that were committed under one key, and the metadata given with them."""

    advancement_key: str
    entries: list[Entry]
    metadata: Json

    @property
    def messages(self) -> list[Message]:
        """The messages of `entries`."""
        return [entry.message for entry in self.entries]


@dataclass(slots=True)
class Branch(Model):
    """One of the turns committed at the same point. `seq` is that of its first message.

    It is `live` while readers see it.
    """

    advancement_key: str
    live: bool
    seq: int
    aborted: bool
    created_at: datetime


@dataclass(slots=True)
class Draft(Model):
    """A turn that was admitted and has not ended. It is `running` while an attempt holds it.

    `partial` is the text that its model call has emitted so far, and `steering` has the messages
    that wait to join it. It is `aborted` once someone has stopped it. Only the last that a watcher
    gets is `ended`, with the messages as the log holds them, or none if it was discarded.
    """

    session_key: str
    advancement_key: str
    messages: list[Message]
    metadata: Json
    replaces: str | None
    running: bool
    created_at: datetime
    updated_at: datetime
    partial: str = ""
    steering: list[Message] = field(default_factory=list)
    aborted: bool = False
    ended: bool = False


@dataclass(slots=True)
class Page(Model):
    """Entries, and the cursor to pass for those beyond them, now or later."""

    entries: list[Entry]
    cursor: str
    has_more: bool


@dataclass(slots=True)
class Hit(Model):
    """A message that a search found. `matches` has the start and end of each in `snippet`."""

    entry: Entry
    session_key: str
    snippet: str
    score: float
    matches: list[tuple[int, int]]


@dataclass(slots=True)
class Replacement(Model):
    """A new message for an entry. With `expected_revision`, only if nobody changed it since."""

    entry_id: str
    message: Mapping[str, Any] | Any
    expected_revision: int | None = None


@dataclass(slots=True)
class RewriteResult(Model):
    """What a rewrite did. If nothing `changed`, `reason` says why."""

    changed: bool
    rewritten_entries: int
    bytes_freed: int
    reason: str | None = None


@dataclass(slots=True)
class Revision(Model):
    """What an entry held at one revision. `replaced_at` is None for the current one."""

    revision: int
    message: Message
    replaced_at: datetime | None


@dataclass(slots=True, kw_only=True)
class Session(SessionTarget):
    """A stretch of a conversation: a summary, then the entries from `first_kept_seq` onward.

    It is also a target, read at the entry that began it.
    """

    predecessor_id: str | None
    reason: Literal["start", "compaction", "reset"]
    summary: str | None
    first_kept_seq: int
    first_kept_entry_id: str | None
    metadata: Json
    created_at: datetime
    live: bool
    retracted: bool

    @property
    def provisional(self) -> bool:
        """Whether its summary stands in for a model's. While it is live, `SUMMARISER` is due.

        Its metadata then has a `fallback_reason`, and the `method` "extractive" or "mixed".
        """
        method, why = self.metadata.get("method"), self.metadata.get("fallback_reason")
        return self.reason == "compaction" and method in ("extractive", "mixed") and bool(why)


@dataclass(slots=True)
class Conversation(Model):
    """A log and its totals. `messages` and `turns` include retracted ones."""

    session_key: str
    target: SessionTarget
    entries: int
    messages: int
    turns: int
    created_at: datetime
    updated_at: datetime
    metadata: Json
    forked_from: str | None
    forked_at_seq: int | None


@dataclass(slots=True)
class Listing(Model):
    """Conversations, and the cursor to pass for those that follow."""

    items: list[Conversation]
    cursor: str | None
    has_more: bool


@dataclass(slots=True)
class Selection(Model):
    """Some conversations, how many entries they hold, and their descendants that were left out."""

    keys: list[str]
    entries: int
    other_forks: list[str]
    other_subagents: list[str]


@dataclass(slots=True)
class DeleteResult(Model):
    """What was removed, or would be. Surviving forks hold copies of it, and subagents may.

    `pruned` are the keys under a prefix that only the record of pruning had, which loses them.
    """

    deleted: list[str]
    entries: int
    surviving_forks: list[str]
    dry_run: bool
    surviving_subagents: list[str] = field(default_factory=list)
    pruned: list[str] = field(default_factory=list)


@dataclass(slots=True)
class Unreached(Model):
    """Somewhere that erased text remains, or may, and what to do about it."""

    reason: str
    advice: str


@dataclass(slots=True)
class EraseResult(Model):
    """Where text was replaced, or would be. It never holds the text, even from a key.

    `records` counts them by kind. `interrupted` has the conversations whose running turn was ended.
    """

    conversations: list[str]
    records: dict[str, int]
    interrupted: list[str]
    unreached: list[Unreached]
    dry_run: bool


@dataclass(slots=True)
class Secret(Model):
    """A likely credential in the store, and how many `records` of each kind hold it.

    `text` is what to give `erase`. It is left out of the JSON and the `repr`.
    """

    kind: str
    masked: str
    conversations: list[str]
    records: dict[str, int]
    text: str = field(repr=False)

    def to_json(self) -> Json:
        """All but the text."""
        return {name: value for name, value in Model.to_json(self).items() if name != "text"}


@dataclass(slots=True)
class Pruned(Model):
    """A conversation that retention took, and the rule by which.

    `size` is in bytes, and `updated_at` is when anything was last said in it.
    """

    session_key: str
    entries: int
    size: int
    updated_at: datetime
    rule: str
    pruned_at: datetime | None


@dataclass(slots=True)
class PruneResult(Model):
    """What was pruned, or would be. Those `spared` were old enough, but are in use."""

    pruned: list[Pruned]
    spared: list[str]
    dry_run: bool


@dataclass(slots=True)
class Problem(Model):
    """Damage that a check found, in one conversation or in the database as a whole."""

    check: str
    session_key: str | None
    text: str


@dataclass(slots=True)
class RekeyResult(Model):
    """The ids of the key now in use and of those retired, and how many values were rewritten.

    `complete` is False if a reader kept an SQLite file's old bytes, until the next `vacuum`.
    """

    key_id: str
    retired: list[str]
    values: int
    complete: bool


@dataclass(slots=True)
class Verification(Model):
    """How many conversations and entries were checked, and what is wrong with them."""

    conversations: int
    entries: int
    problems: list[Problem]


@dataclass(slots=True)
class Consumer(Model):
    """A named position in a conversation. Its work is due while it trails the head."""

    session_key: str
    name: str
    position: int
    head_seq: int
    running: bool = False
    failures: int = 0
    backing_off: bool = False
    parked: bool = False
    error: str | None = None

    @property
    def lag(self) -> int:
        """How many entries it has yet to take."""
        return self.head_seq - self.position

    @property
    def state(self) -> str:
        """The first of "parked", "running", "backing off", "due" and "idle" that holds."""
        states = (
            ("parked", self.parked),
            ("running", self.running),
            ("backing off", self.backing_off),
        )
        return next((name for name, holds in states if holds), "due" if self.lag else "idle")


@dataclass(slots=True)
class Change(Model):
    """What a feed hears. `id` is the same each time that it is delivered.

    `kind` is "turn", "deletion", or the kind of any other entry. `entries` are the turn's, or those
    that an event changed and then its own, as they were when this was read. A deletion has none.
    `version` never falls for a session key, unless the change comes late from a worker that froze.
    """

    id: str
    session_key: str
    kind: str
    entries: list[Entry]
    version: int


@dataclass(slots=True)
class Derived(Model):
    """One value of a consumer's state, and the first and last `seq` that it was made from."""

    name: str
    value: Any
    source: tuple[int, int] | None


@dataclass(slots=True)
class ModelCall(Model):
    """One request to a model. `ended_at` is None while it runs, or if its process died.

    `tokens` is the host's own count of the request, and the other counts are the provider's.
    `repairs` names what was done to the history for the provider's sake, and `origin` is the
    host's own note of what the reply was made from.
    """

    number: int
    advancement_key: str
    session_id: str
    engine: str
    tokens: int
    budget: int
    started_at: datetime
    ended_at: datetime | None
    model: str | None
    input_tokens: int | None
    output_tokens: int | None
    cache_read_tokens: int | None
    cache_write_tokens: int | None
    error: str | None
    repairs: list[str] = field(default_factory=list)
    origin: str | None = None
    cache_write_1h_tokens: int | None = None


@dataclass(slots=True)
class Passage(Model):
    """Recalled words in the message at `index` of a request, and the entry that they came from.

    `length` is that of all that the entry said, of which `text` may be a part.
    """

    index: int
    session_key: str
    entry_id: str
    text: str
    length: int


@dataclass(slots=True)
class Returned(Model):
    """A message as a model returned it, at a `position` in its turn. A draft's has no `seq`."""

    message: Message
    position: int
    seq: int | None


@dataclass(slots=True)
class ModelRequest(Model):
    """Exactly what a model was sent. `sources` has each message's `seq` in the log, if any.

    `passages` has what was recalled into it, for as long as the source is stored.
    """

    call: ModelCall
    system_prompt: str | None
    tools: list[Json]
    messages: list[Message]
    sources: list[int | None]
    passages: list[Passage] = field(default_factory=list)


@dataclass(slots=True)
class Quote(Model):
    """Words of a stored message that a request repeats. `text` is a stretch of `said(message)`.

    A call's record refers to them, so they last only as long as their source.
    """

    session_key: str
    entry: Entry
    text: str


@dataclass(slots=True)
class Subagent(Model):
    """A conversation spawned by another. `reason` says why it ended, once it has."""

    session_key: str
    parent_key: str
    mode: str
    reason: str | None


@dataclass(slots=True)
class Notice(Model):
    """Something that a process tells operators. It is `live` while that process stands by it.

    `posted_at` is when its details were last posted.
    """

    kind: str
    name: str
    details: Json
    posted_at: datetime
    live: bool


@dataclass(slots=True)
class Token(Model):
    """What a bearer token may do. Its secret begins with `tsk_` and this `id`."""

    id: str
    name: str
    prefix: str
    read_only: bool
    created_at: datetime
