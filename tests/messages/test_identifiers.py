import pytest

from transcript.messages.identifiers import identifiers


@pytest.mark.parametrize(
    "name",
    [
        *("https://example.com/a?b=1", "src/app.py", "/etc/app/hosts", "db.internal:5432"),
        *("9f8e7d6c5b", "12345678", "ERR_4021", "OPS-12", "ZX81QP", "user@example.com"),
    ],
)
def test_an_identifier_is_found_whole_in_any_script(name):
    assert identifiers(f"See ({name}), then {name}.") == [name]
    assert identifiers(f"请看{name}。") == [name]


def test_ordinary_words_and_huge_blobs_are_not_identifiers():
    assert identifiers("Read and/or write, e.g. 12.50 at 10:30 in 2024. " + "a1/" * 2_000_000) == []
