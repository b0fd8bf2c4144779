"""The facade: it checks what callers pass, and hands the log's operations to a backend."""

from transcript.store.attempts import Attempt
from transcript.store.consumers import Lease, Progress
from transcript.store.facade import Store
from transcript.store.state import State
from transcript.store.windows import Window

__all__ = ["Attempt", "Lease", "Progress", "State", "Store", "Window"]
