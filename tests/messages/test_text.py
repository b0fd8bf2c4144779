import pytest

from transcript.messages import abridge, clip, count_text, valid_text


def test_clipping_keeps_both_ends_and_counts_what_it_leaves_out():
    short = clip("a" * 5000 + "z" * 5000, 300, note="See #7.")
    head, marker, tail = short.split("\n")
    assert (set(head), set(tail)) == ({"a"}, {"z"})
    assert marker == f"[… {10_000 - len(head) - len(tail):,} characters left out. See #7.]"
    assert clip(short, 300) == short


def test_clipping_and_abridging_never_exceed_their_limits():
    for limit in range(90):
        assert len(clip("word " * 100, limit, note="See entry 7.")) <= limit
        assert count_text(abridge("鑫龘 word " * 100, limit)) <= limit


@pytest.mark.parametrize("character", ["👩‍👩‍👧", "e\u0301", "🇳🇿", "👍🏽", "\ud83d\ude00"])
def test_clipping_never_splits_what_reads_as_one_character(character):
    for limit in range(60, 80):
        head, _, tail = clip(character * 200, limit).split("\n")
        assert head.replace(character, "") == tail.replace(character, "") == ""


def test_only_lone_surrogates_are_replaced():
    assert valid_text("😀 \ud83d") == "😀 \ufffd"
