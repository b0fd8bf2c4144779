"""The plugin in a real gateway: what the model received, and what the store holds."""

import os
import signal
from pathlib import Path

import pytest

from tests.openclaw.gateway import API_KEY, TOKEN, VARIABLE_KEY, shown, until
from tests.openclaw.model import OVERFLOW, REFUSAL, SUMMARY, call, text
from transcript.messages import text_of

pytestmark = pytest.mark.timeout(600)

FACT = "The shed's padlock opens with quince."


def said(entries):
    return [text_of(entry.message) for entry in entries if entry.role]


def roles(entries):
    return [entry.role or entry.kind for entry in entries]


def by_our_engine(request):
    return "look it up: history_search" in text(request["messages"][0])


def fill(gateway, key):
    """Four long turns. The first has a fact in its middle, which no summary repeats."""
    for number in range(4):
        filler = "The beans grow along the south fence and need water. " * 60
        gateway.say(key, f"Note {number}. {filler}{'' if number else FACT} {filler}".strip())
    gateway.entries(key, 8)


def test_a_tool_loop_is_stored_as_one_turn_and_sent_once(gateway):
    key, hello = "agent:main:loop", "Hello from Zürich 🏔, line\u2028two."
    gateway.say(key, hello, "Welcome.")
    search = [call("history_search", query=word) for word in ("Hello", "Welcome")]
    requests = gateway.say(key, "Look twice.", *search, "Found.")

    assert len(requests) == 3 and all(map(by_our_engine, requests))
    assert [shown(each).count("Look twice.") for each in requests] == [1, 1, 1]
    results = [text(each) for each in requests[-1]["messages"] if each["role"] == "tool"]
    assert "Zürich" in results[0] and "Welcome." in results[1]
    entries = gateway.entries(key, 8)
    assert roles(entries) == ["user", "assistant", "user", *["assistant", "tool"] * 2, "assistant"]
    assert said(entries)[0] == hello
    assert len({entry.advancement_key for entry in entries[2:]}) == 1


def test_a_repeated_commit_is_stored_once(gateway):
    key = "agent:main:repeat"
    (gateway.home / "lose-a-commit").touch()
    gateway.say(key, "Commit me.", "Once.")
    (request,) = gateway.say(key, "And next.", "Twice.")

    entries = gateway.entries(key, 4)
    keys = [each.get("params", {}).get("advancementKey") for each in gateway.frames("received")]
    assert keys.count(entries[0].advancement_key) == 2
    assert {"status": "duplicate"} in [each.get("result") for each in gateway.frames("sent")]
    assert said(entries) == ["Commit me.", "Once.", "And next.", "Twice."]
    assert by_our_engine(request) and shown(request).count("Commit me.") == 1


def test_a_failed_turn_is_stored_though_it_is_never_committed(gateway):
    key = "agent:main:gap"
    gateway.say(key, "This fails.", REFUSAL, state="error")
    assert said(gateway.entries(key, 2))[0] == "This fails."
    (request,) = gateway.say(key, "This works.", "Good.")

    entries = gateway.entries(key, 4)
    assert [each for each in said(entries) if each.startswith("This")] == [
        "This fails.",
        "This works.",
    ]
    assert entries[0].advancement_key != entries[-1].advancement_key
    assert shown(request).count("This fails.") == 1


def test_compact_uses_the_gateways_model_and_a_tool_recalls_what_it_covered(gateway):
    key = "agent:main:compact"
    fill(gateway, key)
    gateway.say(key, "/compact keep the beans")
    first, second = gateway.say(
        key, "What opens the shed?", call("history_search", query="padlock"), "Quince."
    )

    assert any("keep the beans" in each for each in gateway.model.summaries)
    assert SUMMARY in gateway.ask_store(lambda store: store.window(key)).summary
    assert [shown(each).count(SUMMARY) for each in (first, second)] == [1, 1]
    assert "quince" not in shown(first) and "quince" in shown(second)
    assert FACT in said(gateway.entries(key))[0]


def test_an_overflow_is_compacted_and_the_open_turn_goes_on(gateway):
    key = "agent:main:overflow"
    fill(gateway, key)
    *_, refused, retried = gateway.say(
        key, "Search, then overflow.", call("history_search", query="padlock"), OVERFLOW, "Fits."
    )

    assert "Note 0." in shown(refused) and SUMMARY not in shown(refused)
    assert shown(retried).count(SUMMARY) == shown(retried).count("Search, then overflow.") == 1
    assert len(shown(retried)) < len(shown(refused)) / 2
    results = [text(each) for each in retried["messages"] if each["role"] == "tool"]
    assert len(results) == 1 and "quince" in results[0]
    entries = gateway.entries(key, 13)[8:]
    assert roles(entries) == ["compaction", "user", "assistant", "tool", "assistant"]
    assert len({entry.advancement_key for entry in entries[1:]}) == 1


def test_an_overflow_before_any_step_sends_the_request_once(gateway):
    key = "agent:main:early-overflow"
    fill(gateway, key)
    _, retried = gateway.say(key, "Overflow at once.", OVERFLOW, "Fits.")

    assert shown(retried).count(SUMMARY) == shown(retried).count("Overflow at once.") == 1
    assert said(gateway.entries(key, 11)[8:]) == ["Overflow at once.", "Fits."]


def test_a_long_session_is_summarised_by_the_gateways_model_unasked(gateway):
    key = "agent:main:long"
    for number in range(9):
        (request,) = gateway.say(key, f"Page {number}." + " Rows of leeks, 12 apart." * 1400)

    assert SUMMARY in shown(request) and shown(request).count("Rows of leeks") < 8 * 1400
    assert by_our_engine(request)
    until(lambda: len(said(gateway.entries(key))) == 18, "all nine turns")


def test_new_starts_an_empty_session_and_keeps_the_log(gateway):
    key = "agent:main:new"
    gateway.say(key, "Remember marmalade.")
    gateway.say(key, "/new")
    first, second = gateway.say(
        key, "What was it?", call("history_search", query="remember"), "No idea."
    )

    assert by_our_engine(first) and "marmalade" not in shown(first) + shown(second)
    entries = gateway.entries(key, 7)
    assert roles(entries)[:3] == ["user", "assistant", "reset"]
    assert roles(entries).count("reset") == 1 and said(entries)[0] == "Remember marmalade."


@pytest.mark.parametrize("mode", ["isolated", "fork"])
def test_a_subagent_has_a_conversation_of_its_own(gateway, mode):
    key, task = f"agent:main:parent-{mode}", f"Count the {mode} pears."
    gateway.say(key, f"The {mode} orchard is ours.")
    gateway.model.scripts[task].append(f"Nine {mode} pears.")
    gateway.model.scripts[f"Nine {mode} pears."].append(f"The {mode} child counted.")
    gateway.say(key, f"Delegate, {mode}.", call("sessions_spawn", task=task, context=mode))

    def ended():
        children = gateway.ask_store(lambda store: store.subagents.children(key))
        return [child for child in children if child.reason]

    (child,) = until(ended, "the subagent to end")
    assert (child.mode, child.reason) == (mode, "completed")
    until(lambda: f"Nine {mode} pears." in said(gateway.entries(child.session_key)), "its reply")
    request = next(each for each in gateway.model.requests if task in shown(each))
    assert shown(request).count("orchard is ours") == (mode == "fork")
    assert "reset" not in roles(gateway.entries(child.session_key))

    # The parent's turn on the result is never committed.
    until(lambda: not gateway.model.scripts[f"Nine {mode} pears."], "the parent to hear of it")
    gateway.say(key, f"Thanks, {mode}.")
    until(lambda: f"Thanks, {mode}." in said(gateway.entries(key)), "the last turn")
    assert said(gateway.entries(key)).count(f"The {mode} child counted.") == 1


def test_a_subagent_that_fails_keeps_its_last_turn(gateway):
    key, task = "agent:main:parent-failing", "Count the sloes."
    gateway.model.scripts[task].append(REFUSAL)
    gateway.say(key, "Delegate in vain.", call("sessions_spawn", task=task, context="isolated"))

    (child,) = until(lambda: gateway.ask_store(lambda s: s.subagents.children(key)), "a subagent")
    entries = gateway.entries(child.session_key, 2)
    assert task in said(entries)[0] and entries[-1].message["stopReason"] == "error"


def test_an_incognito_session_never_reaches_the_child(gateway):
    key = gateway.create_session(incognito=True)
    gateway.say(key, "Between us: damsons.")
    (request,) = gateway.say(key, "What did I say?")
    gateway.say("agent:main:open", "For all to see.")

    received = (gateway.home / "received").read_bytes()
    assert b"For all to see." in received and b"damsons" not in received
    assert "damsons" in shown(request) and gateway.entries(key) == []
    assert "history_search" not in [tool["function"]["name"] for tool in request["tools"]]


def test_a_child_that_dies_is_started_again(gateway):
    key = "agent:main:death"
    gateway.say(key, "Before the crash.", "One.")
    gateway.entries(key, 2)
    pid = int((gateway.home / "pid").read_text())
    os.kill(pid, signal.SIGKILL)
    (request,) = gateway.say(key, "After the crash.", "Two.")

    assert by_our_engine(request) and shown(request).count("Before the crash.") == 1
    assert said(gateway.entries(key, 4)) == [
        "Before the crash.",
        "One.",
        "After the crash.",
        "Two.",
    ]
    assert int((gateway.home / "pid").read_text()) != pid


def test_a_tool_call_is_not_repeated_after_the_child_dies(gateway):
    key = "agent:main:tool-death"
    (gateway.home / "die-in-a-tool").touch()
    _, after = gateway.say(key, "Search and die.", call("history_search", query="medlars"), "Oh.")

    used = [each.get("params", {}).get("arguments") for each in gateway.frames("received")]
    assert used.count({"query": "medlars"}) == 1
    (result,) = [text(each) for each in after["messages"] if each["role"] == "tool"]
    assert "ended" in result and said(gateway.entries(key, 4))[-1] == "Oh."


def test_while_no_child_can_start_the_gateway_replies_and_the_store_catches_up(gateway):
    key = "agent:main:outage"
    gateway.say(key, "Before the outage.", "One.")
    gateway.entries(key, 2)
    (gateway.home / "broken").touch()
    try:
        os.kill(int((gateway.home / "pid").read_text()), signal.SIGKILL)
        (during,) = gateway.say(key, "During the outage.", "Two.")
    finally:
        (gateway.home / "broken").unlink()
    (after,) = gateway.say(key, "After the outage.", "Three.")

    assert not by_our_engine(during) and "Before the outage." in shown(during)
    assert shown(after).count("During the outage.") == 1
    gateway.say(key, "Later still.", "Four.")
    assert said(gateway.entries(key, 8))[1::2] == ["One.", "Two.", "Three.", "Four."]


def test_a_restart_keeps_the_summary_and_repeats_nothing(gateway):
    key = "agent:main:restart"
    fill(gateway, key)
    gateway.say(key, "/compact")
    gateway.stop()
    gateway.start()
    (request,) = gateway.say(key, "Still there?", "Yes.")

    assert shown(request).count(SUMMARY) == 1 and FACT not in shown(request)
    until(lambda: said(gateway.entries(key))[-1] == "Yes.", "the turn")
    notes = [each[:6] for each in said(gateway.entries(key)) if each.startswith("Note ")]
    assert notes == ["Note 0", "Note 1", "Note 2", "Note 3"]


def test_a_providers_error_stays_out_of_a_failed_reply(gateway):
    key = "agent:main:quoted"
    gateway.say(key, "Be refused.", (400, "The account of rowanberry may not."), state="error")

    (failed,) = [each.message for each in gateway.entries(key, 2) if "stopReason" in each.message]
    assert failed["stopReason"] == "error" and "errorMessage" not in failed
    assert b"rowanberry" not in (gateway.home / "received").read_bytes()


def test_the_installed_settings_are_private(gateway):
    (settings,) = (gateway.home / "state/extensions").glob("*/settings.js")
    assert settings.stat().st_mode & 0o077 == 0


def test_no_key_reaches_the_child_or_the_store(gateway):
    key = "agent:main:secrets"
    fill(gateway, key)
    gateway.model.summary_error = (400, f"The key {API_KEY} may not do that.")
    try:
        gateway.say(key, "/compact")
    finally:
        gateway.model.summary_error = None
    assert "compaction" in roles(gateway.entries(key, 9))
    gateway.stop()  # so that the store's files can be read as bytes

    files = [gateway.home / "received", gateway.home / "environment"]
    files += Path(gateway.home).glob("store.db*")
    everything = b"".join(file.read_bytes() for file in files)
    assert everything.count(FACT.encode()) > 1 and b"TRANSCRIPT_DB" in everything
    assert [each for each in (API_KEY, TOKEN, VARIABLE_KEY) if each.encode() in everything] == []
