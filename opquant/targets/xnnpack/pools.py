"""Max pools in a form that XNNPACK takes at dynamic sizes."""

import torch
from torch.fx import GraphModule

from opquant.backend import (
    arguments,
    is_dequantize,
    read_encoding,
    round_trip,
    set_argument,
    value,
)
from opquant.rewrites.pooling import windows

aten = torch.ops.aten


def pad_for_ceil_mode(module: GraphModule) -> None:
    """Write each quantized max pool with `ceil_mode` as a pad and a plain pool, which XNNPACK takes at any size.

    XNNPACK pads with zeros, so this needs a grid without negative values, as a ReLU's result has.
    """
    for pool in module.graph.find_nodes(op="call_function", target=aten.max_pool2d.default):
        source = pool.all_input_nodes[0]
        if not arguments(pool)["ceil_mode"] or not is_dequantize(source) or read_encoding(source).bounds[0] < 0:
            continue
        kernel, stride, padding, dilation = windows(pool, 2).values()
        if max(dilation) > 1 or any(size - pad < step for size, pad, step in zip(kernel, padding, stride, strict=True)):
            continue  # the last window could start in the padding, and torch leaves that one out
        with module.graph.inserting_before(pool):
            padded = module.graph.call_function(
                aten.constant_pad_nd.default, (source, [0, stride[1] - 1, 0, stride[0] - 1], 0.0)
            )
            padded.meta["val"] = value(source)  # only its type counts, since the graph is exported next
            pool.replace_input_with(source, round_trip(module, padded, read_encoding(source)))
        set_argument(pool, "ceil_mode", False)
    module.recompile()
