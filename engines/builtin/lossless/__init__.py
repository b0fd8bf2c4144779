"""`lossless`: a graph of summaries over the originals, and tools that lead back down to them."""

from engines.builtin.lossless.engine import Lossless

__all__ = ["Lossless"]
