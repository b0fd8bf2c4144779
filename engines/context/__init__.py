"""Turning messages into a request that is valid and fits."""
