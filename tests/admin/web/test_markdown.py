import pytest

from transcript_admin.web.markdown import markdown


@pytest.mark.parametrize("opening", ["> ", "- ", "1. > "])
def test_no_depth_of_nesting_hides_text(opening):
    assert all("needle" in markdown(opening * depth + "needle") for depth in range(40))


def test_a_reference_definition_is_shown():
    assert "needle" in markdown("[unused]: http://localhost/needle")


def test_an_entity_cannot_turn_the_text_around():
    assert markdown("a&#x202e;b") == "<p>a\\u202eb</p>\n"
