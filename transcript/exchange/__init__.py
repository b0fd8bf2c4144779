"""Moving transcripts in and out of a store."""

from transcript.exchange.dump import export, session_keys
from transcript.exchange.importing import import_paths
from transcript.exchange.report import Imported

__all__ = ["Imported", "export", "import_paths", "session_keys"]
