"""What `search.scores` answers."""

from collections.abc import Mapping, Sequence

from transcript.search import ranking


class Scores(dict[tuple[str, int], float]):
    """BM25 scores by session key and `seq`, best first."""

    def __init__(self, rarities: Mapping[str, float] | None = None) -> None:
        self._rarities = rarities or {}

    def of(self, texts: Sequence[str]) -> list[float]:
        """Scores for other texts, such as parts of those messages, that compare with one another.

        A word counts for as much as it did in the search. It reads nothing, but takes CPU in
        proportion to the texts.
        """
        return ranking.of_texts(self._rarities, texts)
