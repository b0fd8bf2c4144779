"""Cutting a message into passages."""

import re
from itertools import pairwise

_WORDS = 34  # of a passage, which goes on for up to half as many to reach the end of a sentence
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u2e80-\U0010ffff"  # two characters to a word
_WORD = rf"\s*+(?:[^\s{_UNSPACED}]{{1,30}}+|[{_UNSPACED}]{{1,2}}+)"
_SENTENCE = rf"(?:{_WORD}){{0,{_WORDS // 2}}}?(?:[ \r]*+\n++|(?<=\D[.!?]) |(?<=[。！？]))"
_REST_OF_WORD = rf'[^\s{_UNSPACED}]{{0,80}}?(?: |,(?="))'  # half an identifier misleads
_PASSAGE = re.compile(rf"(?:{_WORD}){{{_WORDS}}}+(?:{_SENTENCE}|{_REST_OF_WORD})?")


def cut(text: str) -> list[str]:
    """A few sentences each, which join to the text. What is left over goes with the last.

    Stored vectors name a passage by its number, so a change here needs a new `vectors._FORMAT`.
    """
    starts = [0]
    while found := _PASSAGE.match(text, starts[-1]):
        starts.append(found.end())
    return [text[start:end] for start, end in pairwise([*starts[:-1], len(text)])] or [text]
