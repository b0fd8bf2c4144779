"""What consumers derive. A value that names its source lasts only while that source stands."""

from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from sqlalchemy import Connection, bindparam, insert, select

from transcript import validation
from transcript.db.backend import Backend
from transcript.db.expressions import under
from transcript.db.query import Query
from transcript.db.schema import state
from transcript.errors import InvalidInput, StaleTarget
from transcript.ids import seq_of
from transcript.log import entries, events, heads, sources
from transcript.log.entries import KIND
from transcript.log.heads import Head
from transcript.messages.codec import decode, plain
from transcript.messages.quoting import brief
from transcript.models import Derived, SessionTarget
from transcript.redaction.gate import Gate


class Value(NamedTuple):
    from_seq: int | None
    through_seq: int | None
    body: str


Changes = Mapping[str, Value | None]  # by name; None deletes

_s = state.c
_values = select(_s.name, *_s[Value._fields]).where(
    _s.conversation_id == heads.ID_OF_KEY.scalar_subquery(),
    _s.owner == bindparam("owner"),
)
_GET = Query(_values.where(_s.name == bindparam("name")))
_INSERT = Query(insert(state))


def get(connection: Connection, session_key: str, owner: str, name: str) -> Value | None:
    row = _GET.first(connection, key=session_key, owner=owner, name=name)
    return Value(*row[1:]) if row else None


def items(connection: Connection, session_key: str, owner: str, prefix: str) -> dict[str, Value]:
    rows = connection.execute(
        _values.where(under(_s.name, prefix)), {"key": session_key, "owner": owner}
    )
    return {name: Value(*value) for name, *value in rows}


def save(connection: Connection, read: SessionTarget, owner: str, changes: Changes) -> None:
    """Store changes made outside any lease, such as those of an engine's `compact`."""
    head = heads.lock(connection, read.session_key, read.session_id)
    apply(connection, head, read, owner, changes, replay=False)


def apply(
    connection: Connection,
    head: Head,
    read: SessionTarget,
    owner: str,
    changes: Changes,
    *,
    replay: bool,
) -> None:
    """Store what was derived from the log as it stood at `read`, unless its source has changed."""
    if not changes:
        return
    if read.head != head.target.head:
        _check_sources(connection, head, read, changes)
    sources.DELETE.many(connection, [(head.id, owner, name) for name in changes])
    rows = [
        (head.id, owner, name, value.from_seq, value.through_seq, replay, value.body)
        for name, value in changes.items()
        if value is not None
    ]
    if rows:
        _INSERT.many(connection, rows)


def _check_sources(
    connection: Connection, head: Head, read: SessionTarget, changes: Changes
) -> None:
    heads.check_read(connection, head, read)
    spans = [value[:2] for value in changes.values() if value and value.from_seq is not None]
    for kind in events.CHANGES if spans else ("erasure",):
        for row in entries.walk(connection, head.id, after=seq_of(read.head) or 0, kinds=kind):
            event = events.of_row(row)
            if row[KIND] == "erasure" or any(sources.touches(event, *span) for span in spans):
                raise StaleTarget(head.session_key, f"the {kind} changed the source of this state")


class State:
    """Named JSON values that one owner keeps for one conversation.

    Changes are buffered, and reads see them. While a turn is being delivered they are stored with
    the consumer's position, or not at all.
    """

    def __init__(
        self,
        backend: Backend,
        gate: Gate,
        read: SessionTarget,
        owner: str,
        write: Callable[[SessionTarget, Changes], Awaitable[None]] | None,
    ) -> None:
        self._backend, self._gate, self._owner, self._write = backend, gate, owner, write
        self.read = read  # how the log stood when the sources of its changes were read
        self.changes: dict[str, Value | None] = {}
        self.position = 0  # in a delivery, the last `seq` whose effect these changes hold
        self._replaying = False

    async def get(self, name: str, default: Any = None) -> Any:
        """A value, which the caller may change, or `default` if there is none."""
        if validation.key(name, "state's name") in self.changes:
            value = self.changes[name]
        else:
            key = self.read.session_key
            value = await self._backend.read(get, key, self._owner, name, snapshot=False)
        return default if value is None else decode(value.body)["value"]

    async def items(self, prefix: str = "") -> list[Derived]:
        """The values whose names begin with `prefix`, in the order of their names."""
        validation.prefix(prefix)
        key = self.read.session_key
        stored = await self._backend.read(items, key, self._owner, prefix, snapshot=False)
        values = stored | {name: v for name, v in self.changes.items() if name.startswith(prefix)}
        return [_derived(name, value) for name in sorted(values) if (value := values[name])]

    def put(
        self, name: str, value: Any, *, source: tuple[int, int] | None = None, redact: bool = True
    ) -> None:
        """Set a value. `source` is the first and last `seq` of the entries it was made from.

        Rewriting, hiding or reviving one of those drops the value, and their turns come again.
        `redact=False` keeps from the store's `redact` a value that holds no text, such as a vector.
        """
        first = last = None
        if source is not None:
            if not isinstance(source, tuple | list) or len(source) != 2:
                raise InvalidInput(f"source is {brief(source)}. Pass a first and a last seq.")
            first = validation.number(source[0], "The start of source", 1)
            last = validation.number(source[1], "The end of source", first)
        held = plain({"value": value}, "state")
        held = self._gate.within(held, "value") if redact else held
        body, _ = validation.body(held, f"State {name!r}")
        if source is not None or not self._replaying:
            self.changes[validation.key(name, "state's name")] = Value(first, last, body)

    def delete(self, name: str) -> None:
        """Remove a value, if there is one."""
        if not self._replaying:
            self.changes[validation.key(name, "state's name")] = None

    async def save(self) -> None:
        """Store the changes now. It raises `StaleTarget` if their sources changed meanwhile."""
        if self._write is None:
            raise InvalidInput("During a delivery, state is saved with the position. Just return.")
        changes, self.changes = self.changes, {}
        if changes:
            await self._write(self.read, changes)

    @contextmanager
    def step(self, *, replay: bool) -> Iterator[None]:
        """The changes for one turn: kept whole, or undone if it fails.

        A turn that is delivered again rebuilds only values with a source. Others, such as a
        count, had its effect the first time.
        """
        before, self._replaying = self.changes.copy(), replay
        try:
            yield
        except BaseException:
            self.changes = before
            raise
        finally:
            self._replaying = False


def _derived(name: str, value: Value) -> Derived:
    first, last, body = value
    return Derived(name, decode(body)["value"], (first, last) if first and last else None)
