"""The general rewrites, gathered for a backend that runs no float and so must take every op in a plain form."""

from collections.abc import Callable

from torch.fx import Node

from opquant.core.schemes import Scheme
from opquant.rewrites import elementwise, indexing, layers, movement, pooling, reductions
from opquant.rewrites.engine import Rewrite, pattern

Question = Callable[[Node, Scheme], bool]

# Scalars become constants, operands get one rank, rare functions are composed, and irregular pools become lookups.
PLAIN_OPS = (
    *reductions.REWRITES,
    *elementwise.REWRITES,
    *layers.REWRITES,
    *movement.REWRITES,
    *indexing.REWRITES,
    *pooling.REWRITES,
)


def only_where(applies: Question, rewrite: Rewrite) -> Rewrite:
    """Restrict `rewrite` to the nodes that `applies` accepts, so that a backend can keep an op that it has."""
    return Rewrite(rewrite.ops, lambda node, scheme: rewrite.match(node, scheme) if applies(node, scheme) else None)


def average_pools(is_native: Question) -> Rewrite:
    """Return the rewrite for average pools.

    It keeps the unpadded 2D pools that `is_native` accepts, and turns the others into convs or linear layers.
    """
    return pattern(*pooling.AVERAGE)(pooling.average_pool(is_native))
