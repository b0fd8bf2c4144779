"""The newest messages of a live session, and the cache that makes reading them quick."""
