import pytest

from transcript_admin.web.markdown import markdown


def shown(text):
    return markdown(text) or text


@pytest.mark.parametrize("opening", ["> ", "- ", "1. > "])
def test_no_depth_of_nesting_hides_text(opening):
    assert all("needle" in shown(opening * depth + "needle") for depth in range(40))


def test_a_reference_definition_is_shown():
    assert "needle" in markdown("# Links\n\n[unused]: http://localhost/needle")


def test_an_entity_cannot_turn_the_text_around():
    assert markdown("# a&#x202e;b") == "<h1>a\\u202eb</h1>\n"


@pytest.mark.parametrize("name", ["pkg/__init__.py", "__main__", "2*3*4", "2**3**4", "a/*/b/*/c"])
def test_marks_within_a_name_are_kept_and_emphasis_beside_it_is_rendered(name):
    assert markdown(f"**See** {name} *now*") == f"<p><strong>See</strong> {name} <em>now</em></p>\n"


@pytest.mark.parametrize("quote", ["", "> "])
@pytest.mark.parametrize("row", ["| 1 | 2 | ✓ |", "1 | 2 | ✓", "| `a|b` | ✓ |", "|| 2 | ✓"])
def test_a_table_that_would_lose_a_cell_is_left_as_text(quote, row):
    def table(last):
        return "\n".join(quote + line for line in ("| a | b |", "| - | - |", last))

    assert markdown(table(row)) is None
    assert "<td>1|2</td>" in markdown(table(r"| 1\|2 | 3 |"))
