"""Moving transcripts in and out of a store."""

from transcript.exchange.importing import import_paths
from transcript.exchange.report import Imported

__all__ = ["Imported", "import_paths"]
