"""The list of operations, one table for each interface."""

from benchmarks.survey.operations import adapters, admin, hosts, store

OPERATIONS = [*store.TABLE, *hosts.TABLE, *adapters.TABLE, *admin.TABLE]
