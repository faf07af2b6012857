"""Keeping a float op from being taken for an integer one."""

import operator

import torch
from torch.fx import GraphModule

from opquant.backend import is_dequantize, is_off_chip, is_quantize, lowered_ops, value

# On integers, these need one encoding for operands and result. With several, the program would not load.
_NEED_ONE_ENCODING = ("aten.cat.", "aten.max_pool2d")


def part_from_next_rounding(module: GraphModule) -> None:
    """Multiply by one after each float op that the partitioner would run on the integers around it, and could not."""
    for node in filter(is_off_chip, list(module.graph.nodes)):
        if not any(map(is_dequantize, node.all_input_nodes)):
            continue
        for result in (node, *(item for item in node.users if item.target is operator.getitem)):
            roundings = list(filter(is_quantize, result.users))
            if roundings and any(op.startswith(_NEED_ONE_ENCODING) for op in lowered_ops(node)):
                with module.graph.inserting_after(result):
                    product = module.graph.call_function(torch.ops.aten.mul.Tensor, (result, 1.0))
                product.meta["val"] = value(result)
                for rounding in roundings:
                    rounding.replace_input_with(result, product)
