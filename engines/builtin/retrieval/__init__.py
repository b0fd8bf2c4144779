"""Recent messages, and older passages chosen for the prompt."""

from engines.builtin.retrieval.engine import Retrieval
from engines.builtin.retrieval.memory import Recall

__all__ = ["Recall", "Retrieval"]
