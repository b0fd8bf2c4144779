"""A step: a write to one conversation, defined once as a guard and its effects.

PostgreSQL runs any number of one kind as a single statement, and SQLite runs the parts in order.
Either way the guard sees the conversation as it is, under its lock, and the effects follow only
where it passed. Python reads rows only after a miss, to find out why.
"""

from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import (
    Any,
    ClassVar,
    Generic,
    NamedTuple,
    Protocol,
    TypeVar,
    cast,
    get_args,
    get_type_hints,
)

import sqlalchemy
from sqlalchemy import (
    BigInteger,
    Boolean,
    ClauseElement,
    Column,
    ColumnElement,
    Connection,
    Dialect,
    Select,
    Table,
    Text,
    literal,
    literal_column,
    select,
)
from sqlalchemy.sql import visitors
from sqlalchemy.types import TypeEngine

from transcript.db.encryption import Encrypted, Keys, encrypted_among
from transcript.db.expressions import Upsert
from transcript.db.query import Row
from transcript.db.schema import conversations

HEAD = ("id", "head_seq", "head_nonce", "session_id")  # a guard gives these, then a step's reads

Values = Mapping[str, Any]  # SQL expressions, by column
Conditions = Sequence[ColumnElement[bool]]


class Request(Protocol):
    @property
    def session_key(self) -> str: ...


R = TypeVar("R", bound=Request)
T = TypeVar("T")


class Insert(NamedTuple):
    """One row or, if it names the item, one for each. `on_conflict` lists what to overwrite."""

    table: Table
    values: Values
    on_conflict: Sequence[str] | None = None

    def into(self) -> sqlalchemy.Insert:
        conflict = self.on_conflict
        return (self.table.insert() if conflict is None else Upsert(self.table, *conflict)).inline()


class Update(NamedTuple):
    table: Table
    key: Values
    values: Values
    where: Conditions = ()


class Delete(NamedTuple):
    table: Table
    key: Values
    where: Conditions = ()


Effect = Insert | Update | Delete


class Step(Generic[R, T]):
    """In its SQL, `asked` has the request's attributes, and `item` an item's and its `position`.

    `head` is the conversation's row before the step. Effects see only `HEAD` and the reads of it.
    """

    request: type
    item: type = tuple
    synced: ClassVar[bool] = True
    appends: ClassVar[bool] = False  # and so may make work due
    tidies: ClassVar[bool] = False  # and so is taken even while the store is closing
    together: ClassVar[int] = 32  # in a statement: the server works on one as we prepare the next

    def __init__(self, *, guarded: bool = True) -> None:
        self._guarded = guarded
        self._unguarded = type(self)(guarded=False) if guarded else self

    def items(self, request: R) -> Sequence[tuple[Any, ...]]:
        return ()

    def is_usual(self, request: R) -> bool:
        """Any other request goes straight to `missed`."""
        return True

    def guard(self, head: Any, asked: Any) -> Conditions:
        return ()

    def reads(self, head: Any, asked: Any) -> Values:
        return {}

    def moves(self, head: Any, asked: Any) -> Values:
        """What changes in the conversation's row."""
        return {}

    def effects(self, head: Any, asked: Any, item: Any) -> Sequence[Effect]:
        return ()

    def creates(self, asked: Any) -> tuple[Conditions, Values] | None:
        """When a missing conversation passes, and its first row. It only spares it a miss."""
        return None

    def outcome(self, request: R, found: Row) -> T:
        """From what the guard gave, the same kind of result as `missed` gives."""
        return cast(T, found)

    def missed(self, connection: Connection, request: R) -> T:
        """In a transaction: lock and read, then answer, refuse, or clear the way and `apply`."""
        raise NotImplementedError

    def apply(self, connection: Connection, request: R) -> Row | None:
        """Run within a transaction. Returns what the guard gave, or None for a miss."""
        found: Row | None = connection.get_execution_options()["step"](connection, self, request)
        return found

    def force(self, connection: Connection, request: R) -> Row:
        """Apply it without its guard, where `missed` has locked the conversation and checked."""
        found = self._unguarded.apply(connection, request)
        assert found is not None
        return found

    def guarding(self, asked: Any) -> Select[*tuple[Any, ...]]:
        head = conversations.c
        reads = [value.label(name) for name, value in self.reads(head, asked).items()]
        ours = head.session_key == asked.session_key
        conditions = self.guard(head, asked) if self._guarded else ()
        return select(*head[HEAD], *reads).where(ours, *conditions)


class Locked(Step[R, T]):
    """It has no statement of its own, and is a step to keep its order among the others."""

    def is_usual(self, request: R) -> bool:
        return False


def lookup(value: Column[Any], key: Values, *where: ColumnElement[bool], last: bool = False) -> Any:
    """A column of the row with that key, or NULL. Unlike EXISTS, it is never planned as a scan."""
    found = select(value).where(*matching(value.table, key), *where)
    found = found.order_by(value.desc()).limit(literal_column("1")) if last else found
    return found.correlate_except(value.table).scalar_subquery()


def row_of(values: Values) -> Select[*tuple[Any, ...]]:
    return select(*(v if isinstance(v, ColumnElement) else literal(v) for v in values.values()))


def matching(table: Table, key: Values) -> list[ColumnElement[bool]]:
    return [table.c[name] == value for name, value in key.items()]


def sql_of(clause: ClauseElement, dialect: Dialect) -> str:
    return str(clause.compile(dialect=dialect, compile_kwargs={"literal_binds": True}))


class Fields:
    """A class's attributes as SQL, each made by `column`. `used` has the types of those named."""

    def __init__(self, of: type, column: Callable[[str, TypeEngine[Any]], Any]) -> None:
        self._of, self._column = of, column
        self.used: dict[str, TypeEngine[Any]] = {}

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._of, name, None)
        if isinstance(member, property):
            hint = get_type_hints(member.fget)["return"]
        else:
            hint = get_type_hints(self._of).get(name, int)
        if hasattr(hint, "_fields"):  # a named tuple within the request
            return Fields(hint, lambda inner, kind: self._named(f"{name}.{inner}", kind))
        kinds = get_args(hint) or (hint,)
        return self._named(
            name, Boolean() if bool in kinds else BigInteger() if int in kinds else Text()
        )

    def _named(self, name: str, kind: TypeEngine[Any]) -> Any:
        return self._column(name, self.used.setdefault(name, kind))


class Encrypting:
    """Where a step has encrypted values: among `names` of its request, its item, and its result."""

    def __init__(self, step: Step[Any, Any], names: Sequence[str]) -> None:
        def named(part: str, of: type) -> Fields:
            return Fields(of, lambda name, kind: literal_column(f"{part}.{name}", kind))

        asked, item = named("asked", step.request), named("item", step.item)
        given = step.guarding(asked).selected_columns
        moves = Update(conversations, {}, step.moves(conversations.c, asked))
        stored = {
            getattr(part, "name", None)
            for effect in (moves, *step.effects(SimpleNamespace(**given), asked, item))
            if not isinstance(effect, Delete)
            for name, value in effect.values.items()
            if isinstance(effect.table.c[name].type, Encrypted) and isinstance(value, ColumnElement)
            for part in visitors.iterate(value)
        }
        fields = getattr(step.item, "_fields", ())
        self._asked = [at for at, name in enumerate(names) if f"asked.{name}" in stored]
        self._item = [at for at, name in enumerate(fields) if f"item.{name}" in stored]
        self._found = encrypted_among(given)

    def asked(self, keys: Keys, values: tuple[Any, ...]) -> tuple[Any, ...]:
        return keys.encrypted(values, self._asked) if self._asked else values

    def items(self, keys: Keys, items: Sequence[Row]) -> Sequence[Row]:
        return [keys.encrypted(item, self._item) for item in items]

    def found(self, keys: Keys, rows: list[Row | None]) -> list[Row | None]:
        return [row and keys.decrypted(row, self._found) for row in rows] if self._found else rows
