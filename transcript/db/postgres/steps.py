"""Steps on PostgreSQL: any number of requests of one kind, in one statement.

A statement reads from a snapshot that is older than its locks. So whoever changes a conversation's
draft, calls or log also writes its row, and a guard passes only if the row that it locks is the
version in its snapshot (`xmin`). It skips a row that is held. It waits only to create a
conversation that another transaction is creating, and then no longer than the lock timeout.
"""

from collections.abc import Iterable, Sequence
from functools import cache
from operator import attrgetter
from types import SimpleNamespace
from typing import Any

from sqlalchemy import (
    ClauseElement,
    FromClause,
    any_,
    column,
    delete,
    literal_column,
    select,
    table,
    update,
)
from sqlalchemy.dialects.postgresql import array
from sqlalchemy.dialects.postgresql.asyncpg import dialect

from transcript.db.expressions import Upsert
from transcript.db.postgres.driver import Driver
from transcript.db.query import Row
from transcript.db.schema import conversations
from transcript.db.steps import (
    HEAD,
    Effect,
    Encrypting,
    Fields,
    Insert,
    Step,
    Update,
    matching,
    row_of,
    sql_of,
)

_DIALECT = dialect()  # type: ignore[no-untyped-call]
_SEEN = "(SELECT xmin FROM transcript_conversations WHERE session_key = asked.asked_session_key)"


class Statement:
    """`terms` is a query that sets the transaction up, which the guard reads so that it runs.

    If it gives no row, every guard misses.
    """

    def __init__(self, step: Step[Any, Any], terms: str) -> None:
        self._step, relations = step, {name: table(name) for name in ("asked", "passed", "items")}

        def of(relation: str, prefix: str = "") -> Any:
            source = relations[relation]
            return lambda name, kind: column(
                prefix + name.replace(".", "_"), kind, _selectable=source
            )

        before, after = (Fields(step.request, of(name, "asked_")) for name in ("asked", "passed"))
        item = Fields(step.item, of("items"))
        guard = step.guarding(before).where(literal_column(f"xmin = {_SEEN}"))
        guard = guard.with_for_update(key_share=True, skip_locked=True)
        given = {each.name: of("passed")(each.name, each.type) for each in guard.selected_columns}
        lateral = sql_of(
            select(guard.correlate(relations["asked"]).lateral("head")).select_from(
                relations["asked"]
            ),
            _DIALECT,
        )
        parts = {"passed": "SELECT * FROM " + lateral.partition("\nFROM ")[2]}
        if creates := step.creates(before):
            parts = _or_created(step, before, *creates, parts["passed"], len(given) - len(HEAD))
        # Even with nothing to move, the row is written.
        moves = step.moves(conversations.c, after) or {"nonce": conversations.c.nonce}
        effects = [
            # Not by id, which a plan for a small table may seek all through the index by time.
            Update(conversations, {"session_key": after.session_key}, moves),
            *step.effects(SimpleNamespace(**given), after, item),
        ]
        for number, effect in enumerate(effects):
            parts[f"effect_{number}"] = sql_of(_statement(effect, relations), _DIALECT)

        asked, places = before.used | after.used, iter(range(1, 1000))

        def unnest(kinds: Sequence[Any]) -> str:
            # Sub-selects hide the arrays' lengths, so that the server keeps one plan.
            arrays = (f"(SELECT ${next(places)}::{kind.compile(_DIALECT)}[])" for kind in kinds)
            return f"SELECT * FROM unnest({', '.join(arrays)})"

        self._values = attrgetter(*asked)
        self._encrypting = Encrypting(step, [*asked])
        self._width = len(names := getattr(step.item, "_fields", ()))
        first = {
            "asked": f"{unnest([*asked.values()])} WITH ORDINALITY"
            f" AS a({', '.join(f'asked_{name}' for name in asked).replace('.', '_')}, n)"
            " WHERE EXISTS (SELECT FROM terms)"
        }
        if names:
            names = ("n", "position", *names)
            kinds = [getattr(item, name).type for name in names]
            first["items"] = f"{unnest(kinds)} AS i({', '.join(names)})"
        steps = ",\n".join(f"{name} AS ({sql})" for name, sql in (first | parts).items())
        self.sql = (
            f"WITH terms AS MATERIALIZED ({terms}),\n{steps}\n"
            f"SELECT n, {', '.join(given)} FROM passed"
        )

    async def run(self, driver: Driver, requests: Sequence[Any]) -> list[Row | None]:
        """Of requests for different conversations, what the guard gave for each, or None."""
        keys = driver.keys
        encrypting = keys.first and self._encrypting
        asked: Iterable[tuple[Any, ...]] = map(self._values, requests)
        owns: Iterable[Sequence[Row]] = map(self._step.items, requests)
        if encrypting:
            asked = [encrypting.asked(keys, values) for values in asked]
            owns = [encrypting.items(keys, own) for own in owns]
        arrays = [*zip(*asked, strict=True)]
        if self._width:
            items = [(n, at, *item) for n, own in enumerate(owns, 1) for at, item in enumerate(own)]
            arrays += [*zip(*items, strict=True)] or [()] * (2 + self._width)
        passed = {row[0]: row[1:] for row in await driver.fetch(self.sql, *arrays)}
        found = [*map(passed.get, range(1, len(requests) + 1))]
        return encrypting.found(keys, found) if encrypting else found


statement = cache(Statement)


def _or_created(
    step: Step[Any, Any], asked: Any, when: Any, blank: Any, guarded: str, reads: int
) -> dict[str, str]:
    """No effect can see a row that its own statement inserts, so it is inserted as moved.

    It is tried only where the snapshot has none, since a conflict would use up an id.
    """
    row = blank | step.moves(SimpleNamespace(**blank), asked)
    rows = row_of(row).where(*when, literal_column(f"{_SEEN} IS NULL"))
    adding = Upsert(conversations).from_select([*row], rows.order_by(asked.session_key))
    return {
        "created": f"{sql_of(adding, _DIALECT)} RETURNING id, nonce, session_id, session_key",
        "passed": f"{guarded} UNION ALL SELECT asked.*, id, 0, nonce, session_id{', NULL' * reads}"
        " FROM created JOIN asked ON asked_session_key = session_key",
    }


def _statement(effect: Effect, relations: dict[str, Any]) -> ClauseElement:
    passed, items = relations["passed"], relations["items"]
    if isinstance(effect, Insert):
        rows = row_of(effect.values)
        source: FromClause = passed
        if items in rows.columns_clause_froms:
            source = passed.join(items, literal_column("passed.n = items.n"))
        return effect.into().from_select([*effect.values], rows.select_from(source))
    # A plan outlives the smallness of a new table. No hash or merge join can use this form of
    # equality, so the only plan left looks up each row by its whole key.
    target, ((first, value), *rest) = effect.table, effect.key.items()
    named = [target.c[first] == any_(array([value])), *matching(target, dict(rest))]
    change = update(target).values(effect.values) if isinstance(effect, Update) else delete(target)
    return change.where(*named, *effect.where)
