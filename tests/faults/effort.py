"""How hard the campaign tries. A failure prints its seed, and TRANSCRIPT_SEED repeats it."""

import os
import secrets

LONG = bool(os.environ.get("TRANSCRIPT_CHAOS"))
# Kept in the environment, so that child processes agree on it.
SEED = int(os.environ.setdefault("TRANSCRIPT_SEED", str(secrets.randbits(32) if LONG else 0)))


def effort(*, short, long):
    return long if LONG else short
