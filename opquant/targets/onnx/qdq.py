"""Writing QuantizeLinear and DequantizeLinear in the place of the markers."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from opquant.backend import Encoding, QuantizationError
from opquant.targets.onnx.markers import DOMAIN, Constant, Marker, Rounding
from opquant.validators import Format, Granularity

_ACTIVATION_BITS = (8, 16)  # QuantizeLinear gives int4 too, but no runtime computes with that
_CONSTANT_BITS = (4, 8, 16, 32)


def expand(model: ir.Model, markers: Sequence[Marker]) -> None:
    """Replace each marker in `model` by the ONNX nodes that it stands for."""
    writer = _Writer(model.graph)
    for node in [node for node in model.graph if node.domain == DOMAIN and node.op_type == "Marker"]:
        marker = markers[node.attributes["index"].as_int()]
        nodes = writer.rounding(marker, node.inputs[0]) if isinstance(marker, Rounding) else writer.constant(marker)
        node.outputs[0].name = nodes[-1].outputs[0].name
        ir.convenience.replace_nodes_and_values(model.graph, node, [node], nodes, node.outputs, nodes[-1].outputs)


def _storage(format: Format, widths: Sequence[int], name: str) -> ir.DataType:
    """Return the narrowest ONNX type, among `widths`, that holds the codes of `format`."""
    bits = next((width for width in widths if format.bits <= width), None)
    if bits is None or (bits == 32 and not format.symmetric):
        raise QuantizationError(
            f"ONNX cannot quantize '{name}' to {format}: activations have up to 16 bits there, and wider constants "
            "are symmetric. Choose a narrower scheme for it, or leave it in float with overrides=."
        )
    return ir.DataType[f"{'' if format.signed else 'U'}INT{bits}"]


class _Writer:
    def __init__(self, graph: ir.Graph) -> None:
        self._graph = graph
        # Equal codes on another grid get a copy: the QNN provider keeps one grid for each initializer.
        self._stored: dict[tuple[int, Encoding, bool], list[ir.Value]] = {}
        self._taken = set(ir.convenience.create_value_mapping(graph))

    def rounding(self, marker: Rounding, source: ir.Value | None) -> list[ir.Node]:
        name, encoding = marker.name, marker.encoding
        dtype = _storage(encoding.format, _ACTIVATION_BITS, name)
        grid, nodes = self._grid(name, encoding.scale, encoding.zero_points, dtype), []
        # A symmetric grid gives up its lowest code only to be symmetric. A clip for that would cost the integer kernel.
        if marker.qmin > dtype.min + dtype.is_signed() or marker.qmax < dtype.max:
            bounds = encoding.dequantize(torch.tensor([marker.qmin, marker.qmax])) * marker.divisor
            limits = [self._initializer(f"{name}_bound", bound, ir.DataType.FLOAT) for bound in bounds]
            nodes.append(self._node("Clip", f"{name}_clipped", [source, *limits]))
            source = nodes[0].outputs[0]
        scale, zero = grid
        if marker.divisor != 1:
            scale = self._initializer(f"{name}_step", encoding.scale * marker.divisor, ir.DataType.FLOAT)
        nodes.append(self._node("QuantizeLinear", f"{name}_quantized", [source, scale, zero]))
        if marker.clip is not None:
            limits = [self._initializer(f"{name}_limit", torch.tensor(code), dtype) for code in marker.clip]
            nodes.append(self._node("Clip", f"{name}_clamped", [*nodes[-1].outputs, *limits]))
        return [*nodes, self._node("DequantizeLinear", f"{name}_dequantized", [*nodes[-1].outputs, *grid])]

    def constant(self, marker: Constant) -> list[ir.Node]:
        name, format = marker.name, marker.encoding.format
        dtype = _storage(format, _CONSTANT_BITS, name)
        tensors, attributes = [marker.codes, *_spread(marker.encoding, marker.codes)], {}
        if format.granularity is not Granularity.TENSOR:
            axis = format.axis % marker.codes.dim() if format.block_size is None else 1
            attributes = {"axis": 1 - axis if marker.transposed else axis}
            attributes |= {"block_size": format.block_size} if format.block_size else {}
        if (key := (id(marker.codes), marker.encoding, marker.transposed)) not in self._stored:
            codes, scale, zero = (tensor.t() if marker.transposed else tensor for tensor in tensors)
            grid = self._grid(name, scale, zero, dtype)
            self._stored[key] = [self._initializer(f"{name}_quantized", codes, dtype), *grid]
        return [self._node("DequantizeLinear", f"{name}_dequantized", self._stored[key], **attributes)]

    def _grid(self, name: str, scale: Tensor, zero: Tensor, dtype: ir.DataType) -> list[ir.Value]:
        return [
            self._initializer(f"{name}_scale", scale, ir.DataType.FLOAT),
            self._initializer(f"{name}_zero_point", zero, dtype),
        ]

    def _initializer(self, name: str, values: Tensor, dtype: ir.DataType) -> ir.Value:
        name = self._fresh(name)
        tensor = ir.Tensor(np.asarray(values.numpy(force=True), dtype.numpy(), order="C"), dtype, name=name)
        value = ir.val(name, dtype, tensor.shape, const_value=tensor)
        self._graph.register_initializer(value)
        return value

    def _node(self, op: str, name: str, inputs: Sequence[ir.Value | None], **attributes: int) -> ir.Node:
        name = self._fresh(name)
        return ir.node(op, inputs, attributes, name=name, outputs=[ir.val(name)])

    def _fresh(self, name: str) -> str:
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        return name


def _spread(encoding: Encoding, codes: Tensor) -> list[Tensor]:
    """Return the scales and zero points as ONNX wants them.

    For blocks, they have the shape of the codes on all axes but the blocked one.
    """
    grid = [encoding.scale, encoding.zero_points]
    if encoding.format.block_size is None:
        return grid
    return [part.reshape(*part.shape, *[1] * (codes.dim() - 2)).expand(-1, -1, *codes.shape[2:]) for part in grid]
