"""The schema, and the two backends that run the log's operations."""
