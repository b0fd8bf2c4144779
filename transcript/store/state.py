"""A consumer's derived state, as its code sees it."""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any

from transcript.db.backend import Backend
from transcript.errors import InvalidInput
from transcript.log import inputs, state
from transcript.log.state import Changes, Value
from transcript.messages.codec import decode, plain
from transcript.messages.quoting import brief
from transcript.models import Derived, SessionTarget


class State:
    """Named JSON values that one owner keeps for one conversation.

    Changes are buffered, and reads see them. While a turn is being delivered they are stored with
    the consumer's position, or not at all.
    """

    def __init__(
        self,
        backend: Backend,
        read: SessionTarget,
        owner: str,
        write: Callable[[SessionTarget, Changes], Awaitable[None]] | None,
    ) -> None:
        self._backend, self._owner, self._write = backend, owner, write
        self.read = read  # how the log stood when the sources of its changes were read
        self.changes: dict[str, Value | None] = {}
        self.position = 0  # in a delivery, the last `seq` whose effect these changes hold
        self._replaying = False

    async def get(self, name: str, default: Any = None) -> Any:
        """A value, which the caller may change, or `default` if there is none."""
        if inputs.key(name, "state's name") in self.changes:
            value = self.changes[name]
        else:
            key = self.read.session_key
            value = await self._backend.read(state.get, key, self._owner, name, snapshot=False)
        return default if value is None else decode(value.body)["value"]

    async def items(self, prefix: str = "") -> list[Derived]:
        """The values whose names begin with `prefix`, in the order of their names."""
        inputs.prefix(prefix)
        key = self.read.session_key
        stored = await self._backend.read(state.items, key, self._owner, prefix, snapshot=False)
        values = stored | {name: v for name, v in self.changes.items() if name.startswith(prefix)}
        return [_derived(name, value) for name in sorted(values) if (value := values[name])]

    def put(self, name: str, value: Any, *, source: tuple[int, int] | None = None) -> None:
        """Set a value. `source` is the first and last `seq` of the entries it was made from.

        Rewriting or retracting one of those drops the value, and their turns are delivered again.
        """
        first = last = None
        if source is not None:
            if not isinstance(source, tuple | list) or len(source) != 2:
                raise InvalidInput(f"source is {brief(source)}. Pass a first and a last seq.")
            first = inputs.number(source[0], "The start of source", 1)
            last = inputs.number(source[1], "The end of source", first)
        body, _ = inputs.body(plain({"value": value}, "state"), f"State {name!r}")
        if source is not None or not self._replaying:
            self.changes[inputs.key(name, "state's name")] = Value(first, last, body)

    def delete(self, name: str) -> None:
        """Remove a value, if there is one."""
        if not self._replaying:
            self.changes[inputs.key(name, "state's name")] = None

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
