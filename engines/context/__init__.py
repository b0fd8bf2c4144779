"""Turning messages into a request that is valid and fits. These parts are for any engine."""

from engines.context.fit import newest_that_fit, tokens
from engines.context.pieces import is_request
from engines.context.plan import fenced
from engines.context.preparation import prepare
from transcript.messages import clip, shorten

__all__ = ["clip", "fenced", "is_request", "newest_that_fit", "prepare", "shorten", "tokens"]
