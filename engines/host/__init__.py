"""What runs an engine over a store: the host, its turns, and its background work."""
