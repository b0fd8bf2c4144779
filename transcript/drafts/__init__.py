"""Turns under way: durable, outside the log, and written by one attempt at a time."""
