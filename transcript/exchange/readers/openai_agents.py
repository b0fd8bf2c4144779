"""The database of the OpenAI Agents SDK's `SQLiteSession`. A row's id stands for its line."""

import sqlite3
from collections.abc import Iterator

from transcript.exchange.files import File, not_a_record, parse_line
from transcript.exchange.steps import Problem, Source, Step, time_of


def claims(file: File) -> bool:
    return {"agent_sessions", "agent_messages"} <= file.tables


def read(file: File) -> Iterator[Source]:
    with file.database() as database:
        query = "SELECT session_id FROM agent_messages GROUP BY session_id ORDER BY min(id)"
        for (session,) in database.execute(query).fetchall():
            steps = _steps(database, session)
            yield Source(file.key_for(str(session)), f"openai-agents:{session}", steps)


def _steps(database: sqlite3.Connection, session: str) -> Iterator[Step | Problem]:
    query = (
        "SELECT coalesce(CAST(id AS INTEGER), 0), CAST(message_data AS BLOB), created_at"
        " FROM agent_messages WHERE session_id IS ? ORDER BY id"
    )
    for number, data, at in database.execute(query, (session,)):
        if type(message := parse_line(number, data or b"")) is dict:
            yield Step("message", f"#{number}", number, time_of(at), message)
        else:
            yield not_a_record(number, message)
