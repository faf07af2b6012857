"""Exact graph rewrites. A backend lists those that it wants in its `Target`, and may write its own."""

from opquant.rewrites.engine import Rewrite, pattern, replaces
from opquant.rewrites.layers import PLAIN_LAYERS
from opquant.rewrites.splice import Call

__all__ = ["PLAIN_LAYERS", "Call", "Rewrite", "pattern", "replaces"]
