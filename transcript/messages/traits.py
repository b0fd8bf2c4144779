"""What sets a message apart from plain talk, when it comes to sending it again."""

import re
from typing import Literal, NamedTuple

from transcript.messages.parts import first, string
from transcript.models import Message

Fault = Literal["length", "refusal", "error"]

# Servers keep coining stop reasons, so these go by what the word says.
_FAULTS: dict[Fault, re.Pattern[str]] = {
    "length": re.compile("length|max_|window|deadline|steered|timeout|incomplete", re.I),
    "refusal": re.compile(
        "refus|filter|safety|sensitive|block|prohibited|recitation|spii|armor", re.I
    ),
    "error": re.compile("error|fail|abort|cancel|resource|malformed", re.I),
}


class Traits(NamedTuple):
    """`reasoning` is "bound" if it is signed over all that was sent before it.

    `broken` says why a reply stopped short, whose calls must then not run. A `boundary` is the
    provider's own compaction. `hosted` and `hosted_results` are the ids of calls that the provider
    runs, and `running` those of calls whose result here is not their last.
    """

    reasoning: Literal["plain", "bound"] | None = None
    broken: Fault | None = None
    boundary: bool = False
    hosted: tuple[str, ...] = ()
    hosted_results: tuple[str, ...] = ()
    running: tuple[str, ...] = ()
    images: tuple[int, ...] = ()  # the longer side of each, or 0 if it is unknown
    files: int = 0  # with the images
    file_bytes: int = 0  # as they are sent
    heaviest_image: int = 0  # likewise
    pages: int = 0  # of its PDFs


PLAIN = Traits()


def fault_of(stop_reason: str) -> Fault | None:
    return next((fault for fault, words in _FAULTS.items() if words.search(stop_reason)), None)


def stop_of(message: Message) -> str:
    return string(first(message, "stop_reason", "stopReason", "finish_reason"))
