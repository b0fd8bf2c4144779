"""The default backend: a file of our own, which any number of processes may share."""
