"""The facade: it checks what callers pass, and hands the log's operations to a backend."""

from transcript.store.attempts import Attempt, Drafts
from transcript.store.facade import Store

__all__ = ["Attempt", "Drafts", "Store"]
