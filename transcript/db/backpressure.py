"""The work that a store has taken on and not finished. Past its limits, more is refused."""

from transcript import limits
from transcript.errors import Busy


class Backpressure:
    """Work counts until the database is done with it, even if its caller has stopped waiting."""

    def __init__(self, of: str) -> None:
        self._of = of
        self.operations = self.bytes = 0

    def enter(self, size: int = 0) -> None:
        too_many = self.operations >= limits.WAITING_OPERATIONS
        # One that is too large by itself is let in alone, or no retry would ever help it.
        too_large = size and self.bytes and self.bytes + size > limits.WAITING_BYTES
        if too_many or too_large:
            raise Busy(
                f"{self.operations:,} {self._of} are waiting, with {self.bytes // limits.MIB} MiB. "
                "Retry once some have been answered."
            )
        self.operations += 1
        self.bytes += size

    def leave(self, size: int = 0) -> None:
        self.operations -= 1
        self.bytes -= size
