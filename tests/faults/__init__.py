"""The fault campaign: `make test-faults` runs it short and seeded, and `make chaos` long."""
