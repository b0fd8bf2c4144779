"""The operations on the log, each written once, as a plain function of a Core connection.

Nothing here waits or knows a backend. Begin with `turns.commit`, which is the write path.

- The log: `heads` (the lock), `append`, `entries` and `packs` (reading), `events`, `ids`, `inputs`.
- Turns: `turns`, `drafts`, `calls`, `notes`.
- Reading: `cursors`, `tails` (for windows), `lineage`, `conversations`, `moments`.
- Maintenance: `rewrites`, `retractions`, `sessions`, `forks`, `subagents`.
- Consumers: `consumers`, `due`, `state`, `derived`, `notices`.
- Search: `indexing`, `shares`, `ranking`, `search`.
- Removal: `deletion`, `retention` and `sizes`, `erasure` and `cells`, `scopes`.
- Checks and figures: `verify`, `index_check`, `stats`.
"""
