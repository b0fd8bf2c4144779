"""Moving a cut out of a group, while reading no more of the log than that takes."""

from collections.abc import Iterable, Iterator
from itertools import islice, pairwise

from transcript.messages.pairing import Links, groups, is_fresh, pair


def nearest_cuts(behind: Iterator[Links], ahead: Iterable[Links]) -> tuple[int, int]:
    """How many messages back, and how many forward, the nearest cuts that split no group lie.

    Both sequences lead away from the cut.
    """
    links = list(islice(behind, 1))
    if not links:
        return 0, 0
    for current in ahead:
        if is_fresh(links[-1], current):
            break
        links.append(current)
    if not links[0].leads and not any(each.results for each in links[1:]):
        return 0, 0  # nothing ahead answers what is behind
    cut, stride = 1, 4
    while len(links) > cut:
        group = next(group for group in groups(links) if cut - 1 in group)
        settled = any(is_fresh(*two) for two in pairwise(links[:cut])) or (
            group.start > 0 and all(index < group.start for index, _ in pair(links).orphans)
        )
        if settled or not (older := list(islice(behind, stride))):
            return (0, 0) if group.stop == cut else (cut - group.start, group.stop - cut)
        links[:0] = reversed(older)
        cut, stride = cut + len(older), stride * 2
    return 0, 0
