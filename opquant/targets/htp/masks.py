"""Computing a decoder's sliding-window masks on the chip, so that the app passes only the causal one."""

from collections.abc import Sequence

import torch
from torch.fx import GraphModule, Node

from opquant.backend import (
    QuantizationError,
    Signature,
    add_constant,
    is_quantize,
    quantized_constant,
    read_encoding,
    readers,
    round_trip,
    value,
)
from opquant.language import named_inputs, set_ports

aten = torch.ops.aten


def derive_from_first(module: GraphModule, windows: Sequence[int | None]) -> None:
    """Make a method that takes a mask for each of the `windows` take a single mask, which has no window."""
    inputs = named_inputs(module)
    given = [_dequantized(mask) for mask in inputs["masks"]]
    with module.graph.inserting_before(next(node for node in module.graph.nodes if node.op != "placeholder")):
        causal = round_trip(module, inputs["masks"][0], read_encoding(given[0][0]))
        for window, uses in zip(windows, given, strict=True):
            mask = _windowed(module, causal, inputs["input_pos"], window, uses[0]) if window else causal
            for use in uses:
                use.replace_all_uses_with(mask)
    outputs = Signature.of(module).results(module.graph.output_node().args[0])
    set_ports(module, inputs | {"masks": inputs["masks"][:1]}, outputs)


def _dequantized(mask: Node) -> list[Node]:
    if not all(map(is_quantize, readers(mask))):
        raise QuantizationError("overrides= leaves a mask in float, which the runner cannot pass. Quantize attention.")
    return [use for rounding in readers(mask) for use in readers(rounding)]


def _windowed(module: GraphModule, causal: Node, positions: Node, window: int, like: Node) -> Node:
    """Add the nodes that hide all but the `window` in the `causal` mask, and return one with the encoding of `like`."""
    *_, length, context = value(like).shape
    # A query sees a column while its position lies below that column's limit. A past row's position is its index.
    new = torch.arange(length)
    is_near = new[:, None] - new[None, :] < window
    limits = torch.cat([(torch.arange(context - length) + window).expand(length, -1), is_near * 2 * context], 1)
    call, encoding = module.graph.call_function, read_encoding(like)
    column = call(aten.reshape.default, (positions, [1, 1, length, 1]))
    is_seen = call(aten.lt.Tensor, (column, add_constant(module, "window_limits", limits.int()[None, None])))
    hidden = quantized_constant(module, like, encoding.quantize(torch.full((1, 1, 1, 1), encoding.bounds[0])), encoding)
    selected = call(aten.where.self, (is_seen, module.graph.node_copy(causal), hidden))
    selected.meta["val"] = value(like)
    return round_trip(module, selected, encoding)
