"""How each contender really syncs, asked of the connections that it wrote through."""

import sqlite3
from contextlib import suppress
from typing import Any, NamedTuple
from unittest.mock import patch

from benchmarks.bench import Bench, postgres
from benchmarks.contenders import Contender
from benchmarks.workload import make_turns

_LEVELS = ("OFF", "NORMAL", "FULL", "EXTRA")

# A deferred trigger runs in the writer's own session as it commits, so it sees even SET LOCAL.
_WATCH = """
DO $$ DECLARE name text; BEGIN
    CREATE SCHEMA watch;
    CREATE TABLE watch.seen (synchronous text, fsync text, logged bool);
    CREATE FUNCTION watch.note() RETURNS trigger LANGUAGE plpgsql AS $note$ BEGIN
        INSERT INTO watch.seen
        SELECT current_setting('synchronous_commit'), current_setting('fsync'), relpersistence = 'p'
        FROM pg_class WHERE oid = TG_RELID;
        RETURN NULL;
    END $note$;
    FOR name IN SELECT tablename FROM pg_tables WHERE schemaname = 'public' LOOP
        EXECUTE format('CREATE CONSTRAINT TRIGGER watch AFTER INSERT ON %I INITIALLY DEFERRED '
                       'FOR EACH ROW EXECUTE FUNCTION watch.note()', name);
    END LOOP;
END $$
"""


class Durability(NamedTuple):
    setting: str
    synced: bool  # every commit is on disk before it is acknowledged


async def durability(bench: Bench, kind: type[Contender]) -> Durability:
    async with bench.location() as location:
        seen = await (_on_postgres if bench.server else _on_sqlite)(kind(location))
    setting = "; ".join(sorted(each.setting for each in seen)) or "no write was seen"
    return Durability(setting, bool(seen) and all(each.synced for each in seen))


async def _on_sqlite(contender: Contender) -> set[Durability]:
    seen, connect = set(), sqlite3.connect

    class Watched(sqlite3.Connection):
        def close(self) -> None:
            with suppress(sqlite3.ProgrammingError):  # closed already
                [(_, _, file), *_] = self.execute("PRAGMA database_list")
                if file and self.total_changes:
                    [level] = self.execute("PRAGMA synchronous").fetchone()
                    [journal] = self.execute("PRAGMA journal_mode").fetchone()
                    setting = f"synchronous={_LEVELS[level]} journal_mode={journal}"
                    seen.add(Durability(setting, level >= _LEVELS.index("FULL")))
            super().close()

    def watched(*args: Any, factory: type = sqlite3.Connection, **options: Any) -> Any:
        return connect(*args, factory=type("Watched", (Watched, factory), {}), **options)

    with patch("sqlite3.connect", watched):
        async with contender:
            await contender.commit("chat", make_turns(1)[0])
    return seen


async def _on_postgres(contender: Contender) -> set[Durability]:
    first, second = make_turns(2)
    async with contender:
        await contender.commit("chat", first)
        await postgres.execute(contender.location, _WATCH)
        await contender.commit("chat", second)
    return {
        Durability(
            f"synchronous_commit={level} fsync={fsync}{'' if logged else ' unlogged'}",
            level != "off" and fsync == "on" and logged,
        )
        for level, fsync, logged in await postgres.execute(contender.location, "TABLE watch.seen")
    }
