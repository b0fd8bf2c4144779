"""Reading any number of rows in the order of a key, a bounded page at a time."""

from collections.abc import Iterator
from typing import Any

from sqlalchemy import ColumnElement, Connection, Select, bindparam, literal_column, tuple_

from transcript.db.query import Query, Row


class Paged:
    """`key` is unique among the rows, and is selected. By default it is their first column."""

    def __init__(self, rows: Select[*tuple[Any, ...]], size: int, *key: ColumnElement[Any]) -> None:
        selected = list(rows.selected_columns)
        key = key or (selected[0],)
        self._places = {f"after_{n}": selected.index(column) for n, column in enumerate(key)}
        after = [bindparam(name, type_=selected[at].type) for name, at in self._places.items()]
        first = rows.order_by(*key).limit(literal_column(str(size)))
        self._first, self._next = Query(first), Query(first.where(tuple_(*key) > tuple_(*after)))
        self._size = size

    def rows(self, connection: Connection, **values: Any) -> Iterator[Row]:
        page = self._first.rows(connection, **values)
        while len(page) == self._size:
            yield from page
            last = {name: page[-1][place] for name, place in self._places.items()}
            page = self._next.rows(connection, **values, **last)
        yield from page
