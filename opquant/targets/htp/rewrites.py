"""The rewrites that HTP needs: the general ones, and those that steer around its own faults."""

import math

import torch
from torch.fx import Node

from opquant.core import graph as fx
from opquant.core.formats import Granularity
from opquant.core.schemes import Scheme
from opquant.rewrites import elementwise, indexing, layers, movement, pooling, rank, reductions
from opquant.rewrites.engine import Rewrite, pattern, replaces
from opquant.targets.htp import rules, table

aten = torch.ops.aten


def _pools_correctly(node: Node, scheme: Scheme) -> bool:
    """At 16 bits the native pool is wrong for large windows."""
    return scheme.activation_bits != 16 or math.prod(fx.arguments(node)["kernel_size"]) <= 4


def _max_rank(node: Node, scheme: Scheme) -> int:
    rows = table.TABLE.rows(rules.BACKEND_OPS.get(node.target, ""))
    return min((row.ports["input"].max_rank or table.MAX_RANK for row in rows), default=table.MAX_RANK)


def for_version(version: int) -> tuple[Rewrite, ...]:
    def takes_blocks(node: Node, scheme: Scheme) -> bool:
        """The compiler sometimes gets a blockwise linear layer wrong, and the same layer as a conv never."""
        if scheme.granularity is not Granularity.BLOCK or version < table.BLOCKS_SINCE:
            return False
        width = fx.value(fx.arguments(node)["weight"]).shape[1]
        return any(width % size == 0 for size in table.BLOCK_SIZES)

    return (
        *reductions.REWRITES,
        *elementwise.REWRITES,
        *layers.REWRITES,
        *movement.REWRITES,
        *indexing.REWRITES,
        *pooling.REWRITES,
        pattern(*pooling.AVERAGE)(pooling.average_pool(_pools_correctly)),
        replaces(aten.linear.default, when=takes_blocks)(layers.linear_as_conv),
        rank.within(_max_rank),
    )
