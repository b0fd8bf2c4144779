import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from transcript_admin.reports import changes as report
from transcript_admin.reports.changes import changes

texts = st.text("ab \n", max_size=30)


@settings(derandomize=True, deadline=None)
@given(texts, texts)
def test_changes_spell_both_revisions(old, new):
    found = changes(old, new)

    assert "".join(text for step, text in found if step != "added") == old
    assert "".join(text for step, text in found if step != "removed") == new


def test_one_word_is_found_in_a_long_text():
    filler = "word " * 5000

    found = changes(f"{filler}old {filler}", f"{filler}new {filler}")

    assert found[1:-1] == [("removed", " old"), ("added", " new")]


@pytest.mark.parametrize("vocabulary", [1, 7, 3000])
@pytest.mark.parametrize("length", [3000, 300_000])
def test_each_of_three_distant_edits_is_shown_alone(vocabulary, length):
    old = [f" w{number % vocabulary}" for number in range(length)]
    new, expected = old.copy(), []
    for place in (50, length // 2, length - 100):
        new[place] = " edited"
        expected += [("removed", old[place]), ("added", " edited")]

    found = changes("".join(old), "".join(new))

    assert [change for change in found if change[0] != "same"] == expected


def test_insertions_deletions_and_close_edits_mark_little_else():
    chance = random.Random(1)
    old = [f" w{chance.randrange(500)}" for _ in range(5000)]
    new = old[:100] + [" new"] * 700 + old[100:2000] + old[3000:]
    new[-300:-200:2] = [" close"] * 50

    found = changes("".join(old), "".join(new))

    marked = [word for step, text in found if step != "same" for word in text.split()]
    assert len(marked) <= 700 + 1000 + 2 * 50


def test_what_is_left_when_the_effort_is_spent_is_one_replacement(monkeypatch):
    monkeypatch.setattr(report, "_EFFORT", 100)
    old, new = ("".join(f" {mark}{number} and" for number in range(1000)) for mark in "ab")

    assert [step for step, _ in changes(old, new)] == ["removed", "added", "same"]
