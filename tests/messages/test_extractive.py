import json

import pytest

from tests.support.messages import reply, result, user
from transcript.messages import HISTORY, count_text, extract
from transcript.messages.extractive import LABEL

FIRST = "Migrate the billing service to db.internal:5432, which fails with ERR_4021."
RULE = "Never push to the main branch."


def call(name, call_id="c", **arguments):
    function = {"name": name, "arguments": json.dumps(arguments)}
    return {
        "role": "assistant",
        "tool_calls": [{"id": call_id, "type": "function", "function": function}],
    }


def turn(n):
    return [
        user(f"Please tidy module number {n} and keep its behaviour."),
        call("edit", path=f"src/part{n}.py"),
        result("c", "done " * 30),
        reply(f"I renamed the helpers in module {n} for clarity."),
    ]


def chat(turns):
    return [user(FIRST), user(RULE), *(message for n in range(turns) for message in turn(n))]


def test_it_quotes_requests_calls_with_their_outcomes_and_the_last_reply_and_infers_nothing():
    failed = {"type": "tool_result", "tool_use_id": "d", "content": "Denied", "is_error": True}
    messages = [
        user("<system-reminder>Be terse.</system-reminder>Read the report. 必须用中文回答。"),
        call("read_credit_report", path="/data/q3.pdf"),
        result("c", "fine, see TICKET-12"),
        call("delete_file", "d", path="/data/q2.pdf"),
        user([failed]),
        call("history_search", "h", query="report"),
        result("h", f"{HISTORY}Something said before."),
        reply("I have decided to delete it."),
        call("send", "e"),
        user("Stop."),
        reply("It looks healthy."),
    ]
    assert extract(messages, max_tokens=400).splitlines() == [
        LABEL,
        *("## Requests", "- Read the report. 必须用中文回答。", "- Stop."),
        "## Calls",
        "- read_credit_report(path=/data/q3.pdf) → fine, see TICKET-12",
        "- delete_file(path=/data/q2.pdf) → failed: Denied",
        "- send() → (no result)",
        *("## Other identifiers", "- TICKET-12, /data/q3.pdf, /data/q2.pdf"),
        *("## Last reply", "- It looks healthy."),
    ]


@pytest.mark.parametrize("budget", [0, 5, 50, 120, 700])
def test_it_never_exceeds_its_budget(budget):
    summary = extract(chat(40), max_tokens=budget)
    assert count_text(summary) <= budget
    assert budget < 50 or "ERR_4021" in summary


def test_fifty_foldings_keep_the_shape_the_first_requests_and_the_newest_call():
    text = extract(chat(1), max_tokens=400)
    for n in range(50):
        text = extract(turn(2 * n) + turn(2 * n + 1), max_tokens=400, earlier=[text])
    assert text.count(LABEL) == text.count("## Requests") == text.count(FIRST) == 1
    assert RULE in text and "src/part99.py" in text and "Earlier notes" not in text


def test_a_models_summary_becomes_notes_under_its_own_headings():
    earlier = ["## Goal\nShip the importer.\n**Next steps**\n1. Write the manual."]
    assert extract([], max_tokens=300, earlier=earlier).splitlines()[1:] == [
        *("## Earlier notes", "- Goal: Ship the importer.", "- Next steps: Write the manual."),
    ]


def test_the_words_of_a_focus_bring_in_what_would_be_left_out():
    messages = [*chat(20), user("The invoices go to Lyon."), *chat(40)[82:]]
    assert "Lyon" not in extract(messages, max_tokens=200)
    assert "Lyon" in extract(messages, max_tokens=200, focus="Keep the invoices")
