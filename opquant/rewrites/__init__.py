"""Exact graph rewrites. A backend lists the rewrites that it wants in its `Target`, and may write its own."""

from opquant.rewrites.engine import Rewrite, pattern, replaces
from opquant.rewrites.general import PLAIN_OPS, average_pools, only_where
from opquant.rewrites.layers import PLAIN_LAYERS
from opquant.rewrites.lengths import exact_lengths
from opquant.rewrites.pooling import upsampling_by_lookups
from opquant.rewrites.rank import within as within_rank
from opquant.rewrites.splice import Call

__all__ = [
    "PLAIN_LAYERS",
    "PLAIN_OPS",
    "Call",
    "Rewrite",
    "average_pools",
    "exact_lengths",
    "only_where",
    "pattern",
    "replaces",
    "upsampling_by_lookups",
    "within_rank",
]
