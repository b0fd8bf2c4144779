"""The schema, and the two backends that run the log's operations.

`backend` is their contract, and `sqlite` and `postgres` keep it. Where the same step is spelled
differently on each, as in `expressions` and `search_index`, both spellings stand side by side.
"""
