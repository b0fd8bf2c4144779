"""What runs engines: the host, its turns, the worker, and the guarding of plugins' code."""
