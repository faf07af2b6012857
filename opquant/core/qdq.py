"""Writing and reading the quantize and dequantize nodes of a converted graph."""

import operator
from typing import Any, TypeGuard

import torch
import torchao.quantization.pt2e.quantize_pt2e  # noqa: F401  (registers the operators below)
from torch import Tensor
from torch.fx import GraphModule, Node

from opquant.core.constants import kept
from opquant.core.formats import Encoding, Format, Granularity
from opquant.core.graph import add_constant, is_constant, stored, value
from opquant.core.torch_private import schema

_ops = torch.ops.quantized_decomposed

QUANTIZE = _ops.quantize_per_tensor.default
DEQUANTIZE = _ops.dequantize_per_tensor.default
_DEQUANTIZE_CHANNELS = _ops.dequantize_per_channel.default
_DEQUANTIZE_BLOCKS = torch.ops.torchao.dequantize_affine.default
_QUANTIZERS = {QUANTIZE, _ops.quantize_per_channel.default, torch.ops.torchao.quantize_affine.default}
_DEQUANTIZERS = {DEQUANTIZE, _DEQUANTIZE_CHANNELS, _DEQUANTIZE_BLOCKS}
_QUANTIZERS |= {_ops.quantize_per_token.default, _ops.quantize_per_tensor.tensor}
_DEQUANTIZERS |= {_ops.dequantize_per_token.default, _ops.dequantize_per_tensor.tensor}


def _overload(node: Node) -> Any:
    # torchao's own block observers call the operator's packet instead of its one overload.
    return getattr(node.target, "default", node.target)


def is_quantize(node: object) -> TypeGuard[Node]:
    """Tell whether `node` is one of PT2E's quantize ops."""
    return isinstance(node, Node) and _overload(node) in _QUANTIZERS


def is_dequantize(node: object) -> TypeGuard[Node]:
    """Tell whether `node` is one of PT2E's dequantize ops."""
    return isinstance(node, Node) and _overload(node) in _DEQUANTIZERS


def is_private_to_each_reader(node: Node) -> bool:
    """Tell whether torchao would give each quantized reader a copy of this dequantize node."""
    source = node.args[0] if node.target is _ops.dequantize_per_tensor.tensor else None
    is_symmetric = isinstance(source, Node) and source.all_input_nodes[1].target is not operator.getitem
    return node.target in (DEQUANTIZE, _DEQUANTIZE_CHANNELS) or is_symmetric


def holds_constant(node: object) -> bool:
    """Tell whether `node` is a constant, in float or as codes that it dequantizes."""
    return is_constant(node.args[0] if is_dequantize(node) else node)


def round_trip(module: GraphModule, source: Node, encoding: Encoding) -> Node:
    """Quantize and dequantize `source` per tensor, at the graph's insertion point."""
    settings = _per_tensor(encoding)
    codes = module.graph.call_function(QUANTIZE, (source, *settings))
    return _like(module.graph.call_function(DEQUANTIZE, (codes, *settings)), source)


def through_cast(module: GraphModule, dequantized: Node) -> Node:
    """Return a node with the values of `dequantized`, after a cast that lowering keeps as a conversion."""
    wide = module.graph.call_function(DEQUANTIZE, dequantized.args, {"out_dtype": torch.float64})
    cast = module.graph.call_function(torch.ops.aten.to.dtype, (_like(wide, dequantized), torch.float32))
    return _like(cast, dequantized)


def is_requantizing_cast(node: Node) -> bool:
    """Tell whether `node` is a cast that `through_cast` has added."""
    source = node.all_input_nodes[0] if node.target is torch.ops.aten.to.dtype else None
    return is_dequantize(source) and source.kwargs.get("out_dtype") is torch.float64


def quantized_constant(module: GraphModule, source: Node, values: Tensor, encoding: Encoding) -> Node:
    """Store `values`, the codes that stand for `source`, and dequantize them at the graph's insertion point."""
    format = encoding.format
    codes = add_constant(module, f"{source.name}_codes", kept(module, values.contiguous()), as_it_is=True)
    call = module.graph.call_function
    if format.granularity is Granularity.TENSOR:
        return _like(call(DEQUANTIZE, (codes, *_per_tensor(encoding))), source)

    scales = encoding.scale.to(values.device)
    if format.granularity is Granularity.BLOCK:
        scales = scales.reshape(*scales.shape, *[1] * (values.dim() - 2))
    scale = add_constant(module, f"{source.name}_scale", scales)
    zero = add_constant(module, f"{source.name}_zero", encoding.zero_points.reshape(scales.shape).to(values.device))
    if format.granularity is Granularity.CHANNEL:
        limits = (format.axis, format.qmin, format.qmax, format.dtype)
        return _like(call(_DEQUANTIZE_CHANNELS, (codes, scale, zero, *limits)), source)
    block = [1, format.block_size, *values.shape[2:]]
    return _like(call(_DEQUANTIZE_BLOCKS, (codes, block, scale, zero, format.dtype, format.qmin, format.qmax)), source)


def read_encoding(node: Node) -> Encoding:
    """Return the encoding that a quantize or dequantize node applies, whichever quantizer wrote it."""
    names = [spec.name for spec in schema(_overload(node)).arguments]
    given: dict[str, Any] = dict(zip(names, node.args, strict=False)) | dict(node.kwargs)
    qmin, qmax = given["quant_min"], given["quant_max"]
    bits, chosen = max(2, (qmax - qmin).bit_length()), given.get("zero_point", given.get("zero_points"))
    if isinstance(chosen, Node) and chosen.op != "get_attr":
        granularity = Granularity.TOKEN if "scales" in given else Granularity.TENSOR
        symmetric = chosen.target is torch.ops.aten.zeros_like.default
        return Encoding(Format(bits, qmin < 0, symmetric, granularity, dynamic=True), torch.ones(()))
    scale, zero = (
        torch.as_tensor(stored(operand) if isinstance(operand, Node) else operand or 0).detach()
        for operand in (given.get("scale", given.get("scales")), chosen)
    )
    layout: dict[str, Any] = {}
    if "axis" in given:
        layout = {"granularity": Granularity.CHANNEL, "axis": given["axis"]}
    elif "block_size" in given:
        layout = {"granularity": Granularity.BLOCK, "block_size": given["block_size"][1]}
        scale = scale.reshape(len(scale), -1)
    symmetric = qmin < 0 and not zero.any()
    format = Format(bits, qmin < 0, symmetric, **layout)
    varies = bool((zero != zero.flatten()[0]).any())
    return Encoding(format, scale.float(), zero.reshape(scale.shape).int() if varies else int(zero.flatten()[0]))


def _per_tensor(encoding: Encoding) -> tuple[float, int, int, int, torch.dtype]:
    format = encoding.format
    return float(encoding.scale), int(encoding.zero_point), format.qmin, format.qmax, format.dtype


def _like(node: Node, source: Node) -> Node:
    """Give `node` the fake value of `source`, and return it."""
    node.meta["val"] = value(source)
    return node
