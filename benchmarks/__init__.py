"""The store beside its peers, and against its own targets. Run `make bench`."""
