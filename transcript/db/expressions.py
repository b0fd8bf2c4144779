"""Pieces of SQL that mean the same on both databases, however each has to spell them."""

import json
from typing import Any

from sqlalchemy import (
    BigInteger,
    ColumnElement,
    Connection,
    Insert,
    Table,
    Text,
    or_,
    true,
)
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler
from sqlalchemy.sql.expression import FunctionElement

from transcript.db.encryption import OVERHEAD, TAG_LENGTH, encrypted_among, keys_of
from transcript.messages.codec import ENCRYPTED


class Now(FunctionElement[int]):
    """The database's clock, in microseconds. Leases use it, so hosts need not agree on the time."""

    type = BigInteger()
    inherit_cache = True


@compiles(Now, "sqlite")
def _sqlite_now(*_: Any, **__: Any) -> str:
    return "CAST((julianday('now') - 2440587.5) * 86400000000 AS INTEGER)"


@compiles(Now, "postgresql")
def _postgres_now(*_: Any, **__: Any) -> str:
    return "CAST(extract(epoch FROM statement_timestamp()) * 1000000 AS BIGINT)"


class Bytes(FunctionElement[int]):
    """The size of a text in UTF-8, which being encrypted does not change."""

    type = BigInteger()
    inherit_cache = True


@compiles(Bytes)
def _bytes(element: Bytes, compiler: SQLCompiler, **options: Any) -> str:
    text = compiler.process(element.clauses, **options)
    sqlite = compiler.dialect.name == "sqlite"
    size = f"length(CAST({text} AS BLOB))" if sqlite else f"octet_length({text})"
    if not (keys_of(compiler.dialect).first and encrypted_among(element.clauses)):
        return size
    return (
        f"CASE WHEN substr({text}, 1, {len(ENCRYPTED)}) = '{ENCRYPTED}'"
        f" THEN ({size} - {TAG_LENGTH}) * 3 / 4 - {OVERHEAD} ELSE {size} END"
    )


class Hex(FunctionElement[str]):
    type = Text()
    inherit_cache = True


@compiles(Hex)
def _hex(element: Hex, compiler: SQLCompiler, **options: Any) -> str:
    number = compiler.process(element.clauses, **options)
    return f"printf('%x', {number})" if compiler.dialect.name == "sqlite" else f"to_hex({number})"


class Among(FunctionElement[bool]):
    """Whether a column is in a parameter made by `array_of`. Unlike IN, it takes any number."""

    inherit_cache = True


@compiles(Among)
def _among(element: Among, compiler: SQLCompiler, **options: Any) -> str:
    column, values = (compiler.process(each, **options) for each in element.clauses)
    if compiler.dialect.name == "sqlite":
        return f"{column} IN (SELECT value FROM json_each({values}))"
    if element.clauses.clauses[0].type.python_type is int:
        return f"{column} = ANY (CAST({values} AS bigint[]))"
    # The sub-select hides how many there are, or the planner would read every key instead.
    return f"{column} = ANY (CAST((SELECT CAST({values} AS text[])) AS text[]))"


def array_of(connection: Connection, values: list[int] | list[str]) -> object:
    return json.dumps(values) if connection.dialect.name == "sqlite" else values


def under(key: ColumnElement[Any], prefix: str) -> ColumnElement[bool]:
    """Keys that begin with `prefix`, as a range: it uses the index, and has no wildcards."""
    stem = prefix.rstrip(chr(0x10FFFF))
    if not stem:
        return key >= prefix if prefix else true()
    following = ord(stem[-1]) + 1
    return (key >= prefix) & (key < stem[:-1] + chr(0xE000 if following == 0xD800 else following))


_SLACK = 1_000_000  # microseconds by which a clock may be corrected without ending anything


def is_ahead(deadline: ColumnElement[int], duration: ColumnElement[int]) -> ColumnElement[bool]:
    return (deadline - Now()).between(1, duration + _SLACK)


def is_past(
    deadline: ColumnElement[int], duration: ColumnElement[int], by: ColumnElement[int] | int = 0
) -> ColumnElement[bool]:
    """It says that there is a deadline, so that an index of those that have one serves."""
    return deadline.is_not(None) & or_(deadline <= Now() - by, deadline > Now() + duration + _SLACK)


class Upsert(Insert):
    """An insert whose row may be there already. That row then takes only the columns named."""

    inherit_cache = False

    def __init__(self, table: Table, *overwriting: str) -> None:
        super().__init__(table)
        self.overwriting = overwriting


@compiles(Upsert)
def _upsert(element: Upsert, compiler: Any, **options: Any) -> str:
    adding = compiler.visit_insert(element, **options)
    if not element.overwriting:
        return f"{adding} ON CONFLICT DO NOTHING"
    key = ", ".join(column.name for column in element.table.primary_key)
    newer = ", ".join(f"{name} = excluded.{name}" for name in element.overwriting)
    return f"{adding} ON CONFLICT ({key}) DO UPDATE SET {newer}"
