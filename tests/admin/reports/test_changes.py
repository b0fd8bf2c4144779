from hypothesis import given, settings
from hypothesis import strategies as st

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
