"""Moving transcripts in and out of a store."""
