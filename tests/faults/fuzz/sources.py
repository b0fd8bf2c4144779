"""A small valid file of each foreign format, with every kind of record that its reader knows."""

import json
import sqlite3
from contextlib import closing

import zstandard

from tests.exchange import test_claude_code, test_data_exports, test_gemini_cli, test_pi
from tests.exchange.files import HEADER, chain, claude, said
from tests.faults.fuzz.mangling import raw
from tests.support.messages import tool_turn

AT = {"timestamp": "2025-01-02T03:04:05Z"}
PI = [
    HEADER,
    *chain("u1", "a1", "u2", "a2"),
    said("u3", "a1", **AT),
    {"type": "compaction", "id": "c", "parentId": "u3", "summary": "S.", "firstKeptEntryId": "u3"},
    {"type": "branch_summary", "id": "b", "parentId": "c", "summary": "Other.", **AT},
    {"type": "leaf", "id": "l", "parentId": "b", "targetId": "a2"},
    {"type": "reset", "id": "r", "parentId": "l", "firstKeptEntryId": "u2"},
    {"type": "label", "id": "n", "parentId": "r", "appendMode": "side"},
    *chain("u4", "a4", after="r"),
    *(test_pi.edit("e1", "a4", "a4"), test_pi.edit("e2", "e1", "u4", "Less")),
]
CLAUDE_CODE = [
    claude("u1", None) | AT | {"isSidechain": False, "agentId": "x"},
    claude("a1", "u1", [{"type": "tool_use", "id": "t", "name": "read", "input": {}}]),
    claude("u2", "a1", [{"type": "tool_result", "tool_use_id": "t"}]) | {"toolUseResult": "x"},
    *(claude("a2", "u2"), claude("u3", "a2"), claude("a3", "u3"), claude("u4", "a2")),
    claude("u5", "u4") | {"isCompactSummary": True},
    {"type": "summary", "leafUuid": "u5"},
    claude("u6", "a3"),
    test_claude_code.queued("q", "u6", "Typed"),
    claude("a7", "q", isApiErrorMessage=True),
    *test_claude_code.compacted(preservedMessages={"anchorUuid": "summary", "uuids": ["u6"]}),
    {"type": "custom-title", "customTitle": "Sky"},
]
_ASKED = {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "sky"}]}
CODEX = [
    {"type": kind, "payload": payload, **AT}
    for kind, payload in [
        ("session_meta", {"id": "s", "parent_thread_id": "p", "history_base": {"thread_id": "p"}}),
        ("response_item", {"type": "agent_message", "content": _ASKED["content"]}),
        ("event_msg", {"type": "turn_aborted"}),
        *[("response_item", _ASKED), ("event_msg", {"type": "user_message"})] * 2,
        ("response_item", {"type": "function_call", "call_id": "c", "name": "f", "arguments": ""}),
        ("compacted", {"message": "So far.", "replacement_history": [_ASKED]}),
        ("event_msg", {"type": "thread_rolled_back", "num_turns": 1}),
    ]
]
GEMINI_CLI = [
    test_gemini_cli.HEADER,
    *test_gemini_cli.TOOLS,
    {"$patch": {"removeIds": ["u1"], "orderIds": ["a2", "a1"]}},
    {"$set": {"messages": test_gemini_cli.TALK}},
    {"$rewindTo": "u2"},
]
_BLOCKS = [{"type": "tool_use", "name": "f"}, {"type": "tool_result", "content": [{"text": "x"}]}]
_TREE = {"u1": None, "a1": "u1", "a2": "u1", "t1": "a2"}
CHATGPT = [test_data_exports.chatgpt(_TREE, "a1", a2={"recipient": "python"})]
CLAUDE_AI = [test_data_exports.claude_ai(_TREE, "a1", a2={"content": _BLOCKS})]
_TURNS = {"human": "sky", "function_call": '{"name": "f"}', "observation": "blue"}
SHAREGPT = [{"conversations": [{"from": who, "value": what} for who, what in _TURNS.items()]}]
WRAPPER = {"model": "m", "system": "Be kind.", "messages": tool_turn(0)}
LINES = [PI, CLAUDE_CODE, CODEX, [{"message": each, **AT} for each in tool_turn(0)], [WRAPPER] * 2]
DOCUMENTS = [tool_turn(0), WRAPPER, {"train": [WRAPPER] * 2, "test": [{"request": WRAPPER}]}]
LINES += [GEMINI_CLI]
DOCUMENTS += [CHATGPT, CLAUDE_AI, SHAREGPT]

# Tables as lists of rows. A cell that is a list or a dict is stored as `_cell` writes it.
AGENTS_SDK = {
    "agent_sessions": [{"session_id": "a"}],
    "agent_messages": [
        {"id": n, "session_id": "a", "message_data": each, "created_at": "2025-03-04 05:06:07"}
        for n, each in enumerate(tool_turn(0))
    ],
}
_COLD = [{"kind": "event", "row": {"seq": n, "event_json": json.dumps(PI[n])}} for n in range(3)]
OPENCLAW = {
    "session_nodes": [
        {"session_key": k, "current_session_id": "new", "spawned_by": by, "parent_session_key": by}
        for k, by in (("k", None), ("child", "k"))
    ],
    "session_windows": [
        {"session_id": session, "session_key": key, "created_at": 1_700_000_000_000 + n}
        for n, (session, key) in enumerate([("cold", "k"), ("new", "k"), ("cold", "child")])
    ],
    "transcript_events": [
        {"session_id": "new", "seq": n, "event_json": text, "event_zstd": packed}
        for n, each in enumerate(PI[:9])
        for text, packed in [(each, None) if n % 2 else (None, [each])]
    ],
    "session_transcript_cold_archives": [
        {"session_id": "cold", "archive_name": "cold.zst", "archive_blob": _COLD}
    ],
    "session_transcript_archives": [
        {"session_id": name, "session_key": "k", "reason": name}
        | {"encoding": "zstd", "archive_blob": PI[:3]}
        for name in ("reset", "deleted")
    ],
}


def as_lines(records):
    return "".join(f"{json.dumps(record)}\n" for record in records).encode()


def as_database(tables):
    with closing(sqlite3.connect(":memory:")) as database:
        database.execute("CREATE TABLE other (x)")
        for table, rows in tables.items():
            columns = list((AGENTS_SDK | OPENCLAW)[table][0])
            database.execute(f"CREATE TABLE {table} ({', '.join(columns)})")
            for row in rows if isinstance(rows, list) else ():
                if isinstance(row, dict):
                    cells = [_cell(row.get(column)) for column in columns]
                    marks = ", ".join("?" * len(cells))
                    database.execute(f"INSERT INTO {table} VALUES ({marks})", cells)
        database.commit()
        return database.serialize()


def _cell(value):
    if isinstance(value, list):
        return zstandard.compress(as_lines(value))
    if isinstance(value, dict):
        return json.dumps(value)
    if isinstance(value, str) and raw(value) != value.encode(errors="replace"):
        return raw(value)
    return 1e300 if isinstance(value, int) and value.bit_length() > 63 else value
