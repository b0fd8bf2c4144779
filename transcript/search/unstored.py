"""Searching messages that no index holds, such as those of a draft."""

from collections.abc import Sequence

from transcript.models import Message
from transcript.search.queries import Match, Question
from transcript.search.terms import searchable


def search_messages(
    messages: Sequence[Message], query: str, match: Match = "all"
) -> list[tuple[int, str]]:
    """The index and a snippet of each match. The most distinct words, then the newest, go first."""
    question, found = Question(query, match), []
    for index, message in enumerate(messages):
        if hit := question.snippet(searchable(message)):
            snippet, spans = hit
            found.append(
                (len({snippet[start:end].lower() for start, end in spans}), index, snippet)
            )
    return [(index, snippet) for _, index, snippet in sorted(found, reverse=True)]
