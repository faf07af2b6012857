"""Quantized embedding tables. XNNPACK has no lookup, so they run on ExecuTorch's own quantized kernels."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from opquant.backend import (
    Trait,
    add_constant,
    faking,
    has,
    holds_constant,
    inherit,
    is_dequantize,
    read_encoding,
    replace,
    stored,
    tidy,
    value,
)
from opquant.validators import Condition, Format, Granularity, Port, Row

KERNELS = ("embedding_byte", "embedding_4bit")

_GROUP = 32  # a lookup is never the slow part, so the groups are small
_BFLOAT16 = 8  # significant bits of a group's scale
_EVEN = Condition("rows of an even length at 4 bits", lambda node: value(node).shape[-1] % 2 == 0)


def rows(source: str) -> Iterator[Row]:
    """Yield the supported formats of an embedding table."""
    for bits in (8, 4):
        per_row = Format(bits, True, True, Granularity.CHANNEL)
        groups = Format(bits, True, True, Granularity.BLOCK, block_size=_GROUP, scale_bits=_BFLOAT16)
        whole = Condition(f"rows of whole groups of {_GROUP}", lambda node: value(node).shape[-1] % _GROUP == 0)
        for format, conditions in ((per_row, (_EVEN,) if bits == 4 else ()), (groups, (whole,))):
            ports = {"input": Port(None), "weight": Port(format, constant=True), "output": Port(None)}
            yield Row("Embedding", ports, source, conditions=conditions)


def fuse_lookups(module: GraphModule) -> None:
    """Look up the codes, and dequantize only those rows. Otherwise each call would dequantize the whole table."""
    import executorch.kernels.quantized  # noqa: F401  (registers the kernels)
    from executorch.exir import passes  # noqa: F401  (defines their operators)

    for lookup in module.graph.find_nodes(op="call_function", target=torch.ops.aten.embedding.default):
        table, ids = lookup.all_input_nodes
        if is_dequantize(table) and holds_constant(table) and _has_kernel(read_encoding(table).format):
            with module.graph.inserting_before(lookup):
                replace(lookup, _fused(module, lookup, table, ids))
    tidy(module)


def _has_kernel(format: Format) -> bool:
    return (
        format.bits in (4, 8) and format.symmetric and format.granularity is not Granularity.TENSOR and not format.axis
    )


def _fused(module: GraphModule, lookup: Node, table: Node, ids: Node) -> Node:
    encoding, codes, call = read_encoding(table), table.all_input_nodes[0], module.graph.call_function
    format, scales = encoding.format, encoding.scale
    if format.bits == 4:
        codes = add_constant(module, f"{codes.name}_packed", _packed(stored(codes)))
    elif any(has(user, Trait.LINEAR) for values in codes.users for user in values.users):
        # The delegate takes a constant only if nothing else reads it. The file still holds these codes once.
        codes = add_constant(module, f"{codes.name}_rows", stored(codes), as_it_is=True)
    narrow = scales.bfloat16()
    kept_scales = add_constant(module, f"{lookup.name}_scales", narrow if narrow.float().equal(scales) else scales)
    if value(ids).dtype != torch.int64:
        ids, narrow_ids = call(torch.ops.aten.to.dtype, (ids, torch.int64)), value(ids)
        with faking(module):
            ids.meta["val"] = narrow_ids.long()
        inherit(ids, lookup)
    kernel = getattr(torch.ops.quantized_decomposed, KERNELS[format.bits == 4]).dtype
    fused = call(kernel, (codes, kept_scales, None, format.qmin, format.qmax, ids), {"dtype": torch.float32})
    fused.meta["val"] = value(lookup)
    inherit(fused, lookup)
    return fused


def _packed(codes: Tensor) -> Tensor:
    """Pack two 4-bit codes into each byte, each counted from -8, with the first in the high half."""
    unsigned = (codes + 8).view(torch.uint8)
    return unsigned[:, 0::2] << 4 | unsigned[:, 1::2]
