"""The facade: it checks what callers pass, and hands the log's operations to a backend."""

from transcript.store.attempts import Attempt, Drafts
from transcript.store.consumers import Lease, Progress
from transcript.store.facade import Store
from transcript.store.state import State

__all__ = ["Attempt", "Drafts", "Lease", "Progress", "State", "Store"]
