"""Making a converted graph ready for torch's ONNX exporter, which knows neither 16 bits, 4 bits nor blocks.

Each static rounding and each quantized constant becomes a marker, and `qdq.py` later writes it out.
"""

import math
import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import CodeGen, Graph, GraphModule, Node

from opquant import backend
from opquant.backend import Encoding, arguments, is_dequantize, is_quantize, read_encoding, value
from opquant.targets.onnx import dynamic, floats, markers, operators
from opquant.targets.onnx.markers import Constant, Marker, Rounding
from opquant.validators import Format, Granularity

aten, _ops = torch.ops.aten, torch.ops.quantized_decomposed

_QUANTIZE, _DEQUANTIZE = _ops.quantize_per_tensor.default, _ops.dequantize_per_tensor.default
_ASYMMETRIC_BYTES = (Format(8), Format(8, signed=True, symmetric=False))
_SOURCE = "opquant_onnx_source"


def marked(module: GraphModule, for_cpu: bool) -> tuple[GraphModule, list[Marker]]:
    """Return a copy of `module` for the exporter, and what each marker's index means.

    The copy takes and returns flat tuples, and runs only under export. After the model's results it returns the new
    contents of the inputs that the model writes. `for_cpu` chooses the CPU provider's spellings over QNN's.
    """
    marking = _Marking(backend.copy_of(module), for_cpu)
    _return_written_inputs(marking.graph)
    for node in filter(backend.makes_tensors, marking.graph.nodes):
        if not (is_quantize(node) or is_dequantize(node)):
            backend.set_mark(node, _SOURCE, node.name)
    if for_cpu:
        floats.fence(marking.graph)
    floats.respell(marking.module)
    for node in list(marking.graph.nodes):
        marking.visit(node)
    marking.graph.set_codegen(CodeGen())
    marking.graph.eliminate_dead_code()
    return backend.copy_of(marking.module), marking.markers


def source_of(exported: Node) -> str | None:
    """Return the name of the op that a node in the export of a marked graph computes a part of, if any."""
    return exported.meta.get("custom", {}).get(_SOURCE)


def _return_written_inputs(graph: Graph) -> None:
    end = graph.output_node()
    with graph.inserting_before(end):
        contents = [graph.call_function(torch.clone, (holder,)) for holder in backend.written_inputs(graph).values()]
    end.args = ((*backend.pytree.tree_leaves(end.args[0]), *contents),)


class _Marking:
    def __init__(self, module: GraphModule, for_cpu: bool) -> None:
        self.module, self.graph, self._for_cpu = module, module.graph, for_cpu
        self.markers: list[Marker] = []
        self._indices: dict[int, int] = {}
        self._meanings: dict[Node, Marker | Format] = {}  # of the markers, and the formats of dynamic roundings

    def visit(self, node: Node) -> None:
        """Mark or respell one node.

        Nodes must come in the graph's order, so that their operands are already markers.
        """
        first = self._meanings.get(node.all_input_nodes[0]) if node.all_input_nodes else None
        if node.target is _QUANTIZE:
            self._round(node)
        elif is_quantize(node) and read_encoding(node).format.dynamic:
            self._round_dynamically(node)
        elif is_dequantize(node) and backend.is_constant(codes := node.args[0]):
            name = codes.name.strip("_").replace("_codes", "")
            node.replace_all_uses_with(self._stored(node, Constant(name, read_encoding(node), backend.stored(codes))))
        elif node.target is aten.linear.default:
            self._linear(node)
        elif node.target is aten.embedding.default and isinstance(first, Constant):
            self._lookup(node, first)
        elif node.target in (aten.conv1d.default, aten.conv2d.default) and isinstance(first, Rounding):
            self._conv(node, first)
        elif node.target is aten.to.dtype and first and node.args[1] is torch.float32:  # it carries a requantization
            node.replace_all_uses_with(node.all_input_nodes[0])
        elif first and (function := operators.as_one_node(node)):
            self._replace(node, function, *arguments(node).values())

    def _round(self, quantize: Node) -> None:
        source, rounding = quantize.all_input_nodes[0], _rounding(quantize)
        if self._for_cpu and (clip := _clip_of_codes(source, rounding)):
            source, rounding = source.all_input_nodes[0], replace(rounding, clip=clip)
        elif self._for_cpu and self._is_shift_of_codes(source, rounding):
            three = Encoding(rounding.encoding.format, torch.tensor(3.0))
            offset = self._stored(source, Constant("three", three, three.quantize(torch.tensor(3.0))))
            self._replace(source, aten.add.Tensor, source.args[0], offset)
            rounding = replace(rounding, divisor=6.0)
        result = self._rounded(quantize, source, rounding)
        for reader in list(quantize.users):
            if reader.target is _DEQUANTIZE and read_encoding(reader) == rounding.encoding:
                reader.replace_all_uses_with(result)

    def _is_shift_of_codes(self, node: Node, rounding: Rounding) -> bool:
        """Tell whether `node` is a quantized hardsigmoid that is `(x + 3) / 6`, since `rounding` does its clamping.

        onnxruntime has an integer kernel for that sum, and none for a hardsigmoid.
        """
        if node.target is not aten.hardsigmoid.default or backend.is_off_chip(node) or len(node.users) > 1:
            return False
        before = self._meanings.get(node.all_input_nodes[0])
        is_alike = isinstance(before, Rounding) and before.encoding.format == rounding.encoding.format
        return is_alike and rounding.encoding.format in _ASYMMETRIC_BYTES and _saturates_within((0.0, 1.0), rounding)

    def _round_dynamically(self, quantize: Node) -> None:
        (source, scale, *_), format = quantize.all_input_nodes, read_encoding(quantize).format
        chooser = scale.all_input_nodes[0].target if scale.target is operator.getitem else None
        if chooser is _ops.choose_qparams_per_token_asymmetric.default:
            result = self._call(quantize, dynamic.per_token, source)
        elif chooser is _ops.choose_qparams.tensor and format.bits == 8:
            result = self._call(quantize, dynamic.per_tensor, source)
        else:
            result = self._call(quantize, dynamic.with_scales, *quantize.args)
        result.meta["val"], self._meanings[result] = value(source), format
        for reader in filter(is_dequantize, list(quantize.users)):
            reader.replace_all_uses_with(result)

    def _linear(self, node: Node) -> None:
        x, weight, bias = arguments(node).values()
        before, matrix = self._meanings.get(x), self._meanings.get(weight)
        if not isinstance(matrix, Constant) or matrix.codes.dim() != 2:
            return
        format = matrix.encoding.format
        if before == Format(8, dynamic=True) and _is_by_row(format):
            columns, scale = self._plain(node, matrix.name, quantized=matrix.codes.T, scale=matrix.encoding.scale)
            self._replace(node, dynamic.integer_linear, x.args[0], columns, scale, bias)
        elif not isinstance(before, Rounding) or format.granularity is Granularity.BLOCK:
            self._replace(node, operators.product, x, self._stored(node, replace(matrix, transposed=True)), bias)
        elif value(node).dim() != 2:
            indices = (self._index(before), (after := _sole_rounding(node)) and self._index(after))
            self._replace(node, operators.linear_on_rows, x, weight, bias, *indices)

    def _lookup(self, node: Node, table: Constant) -> None:
        """Dequantize only the rows that are read. The QNN provider instead fuses a lookup with a rounding after it."""
        if _is_by_row(table.encoding.format) and (self._for_cpu or not _sole_rounding(node)):
            codes, scale = self._plain(node, table.name, quantized=table.codes, scale=table.encoding.scale[:, None])
            self._replace(node, operators.lookup, codes, scale, node.args[1])

    def _conv(self, node: Node, before: Rounding) -> None:
        """Merge a preceding pad into the conv's own padding.

        After a separate pad, the QNN provider leaves the last column's fill undefined.
        """
        x, *rest = arguments(node).values()
        pad = x.all_input_nodes[0]
        if pad.target is aten.constant_pad_nd.default and (pads := operators.joint_padding(pad, node)):
            self._replace(node, operators.conv, self._rounded(node, pad.all_input_nodes[0], before), *rest, pads)

    def _rounded(self, place: Node, source: Node, rounding: Rounding) -> Node:
        while _is_saturated_anyway(source, rounding):
            source = source.all_input_nodes[0]
        earlier, fake = self._meanings.get(source), value(source)
        if earlier == rounding:
            return source
        if isinstance(earlier, Rounding) and _would_merge(earlier, rounding):
            # onnxruntime would merge the two into a third grid, which neither a bias nor a tied tensor fits.
            unit = Encoding(earlier.encoding.format, torch.tensor(2.0 ** (2 - earlier.encoding.format.bits)))
            one = self._stored(place, Constant("one", unit, unit.quantize(torch.tensor(1.0))))
            source = self._call(place, torch.mul, source, one)
        node = self._call(place, markers.rounded, source, self._index(rounding))
        node.meta["val"], self._meanings[node] = fake, replace(rounding, divisor=1.0)  # as its readers may repeat it
        return node

    def _stored(self, place: Node, constant: Constant) -> Node:
        shape = list(constant.codes.shape)[:: -1 if constant.transposed else 1]
        node = self._call(place, markers.constant, shape, self._index(constant))
        node.meta, self._meanings[node] = {"val": value(place)}, constant
        return node

    def _plain(self, place: Node, name: str, **tensors: Tensor) -> list[Node]:
        with self.graph.inserting_before(place):
            return [backend.add_constant(self.module, f"{name}_{part}", tensor) for part, tensor in tensors.items()]

    def _index(self, marker: Marker) -> int:
        """Return the index of `marker`, and add it to the list if it is new.

        A marker keeps its index, so that layers that read one input can also share its reshaping and rounding.
        """
        if id(marker) not in self._indices:
            self._indices[id(marker)] = len(self.markers)
            self.markers.append(marker)
        return self._indices[id(marker)]

    def _call(self, place: Node, function: Callable[..., Tensor], *args: Any) -> Node:
        with self.graph.inserting_before(place):
            return self.graph.create_node("call_function", function, args, name=place.name)

    def _replace(self, node: Node, function: Callable[..., Tensor], *args: Any) -> None:
        node.target, node.args, node.kwargs = function, args, {}


def _is_by_row(format: Format) -> bool:
    """Tell whether `format` is stored as int8, with a scale for each row and no zero points."""
    return 4 < format.bits <= 8 and format == Format(format.bits, True, True, Granularity.CHANNEL)


def _rounding(quantize: Node) -> Rounding:
    named = arguments(quantize)
    return Rounding(named["input"].name, read_encoding(quantize), named["quant_min"], named["quant_max"])


def _sole_rounding(node: Node) -> Rounding | None:
    """Return the rounding through which all readers see `node`, perhaps after a clamp that changes no code."""
    match backend.readers(node):
        case [reader] if reader.target is _QUANTIZE:
            return _rounding(reader)
        case [reader] if _bounds(reader) and (following := _sole_rounding(reader)):
            return following if _is_saturated_anyway(reader, following) else None
    return None


def _bounds(node: Node) -> tuple[float, float] | None:
    """Return the bounds of `node` if it clamps floats between two numbers, or else `None`."""
    if len(node.all_input_nodes) != 1 or not backend.is_float(node.all_input_nodes[0]):
        return None
    if node.target in (aten.clamp.default, aten.hardtanh.default):
        _, low, high = arguments(node).values()
        return -math.inf if low is None else low, math.inf if high is None else high
    return (0, math.inf) if node.target is aten.relu.default else None


def _is_saturated_anyway(node: Node, rounding: Rounding) -> bool:
    """Tell whether `node` is a clamp that `rounding` makes needless. It would keep a layer off its integer kernel."""
    bounds = _bounds(node)
    return bounds is not None and _saturates_within(bounds, rounding)


def _saturates_within(bounds: tuple[float, float], rounding: Rounding) -> bool:
    low, high = rounding.encoding.exact_codes(torch.tensor(bounds)).round().tolist()
    return low <= rounding.qmin and high >= rounding.qmax


def _clip_of_codes(node: Node, rounding: Rounding) -> tuple[int, int] | None:
    """Return the bounds as codes if `node` is a quantized clamp that cuts into the 8-bit grid of `rounding`.

    Rounding is monotonic, so the codes can be clamped in place of the floats, and for that onnxruntime has a kernel.
    """
    bounds = _bounds(node)
    if not bounds or backend.is_off_chip(node) or rounding.encoding.format.bits != 8:
        return None
    if _is_saturated_anyway(node, rounding):
        return None
    low, high = rounding.encoding.exact_codes(torch.tensor(bounds)).round().clamp(rounding.qmin, rounding.qmax).tolist()
    return int(low), int(high)


def _would_merge(first: Rounding, second: Rounding) -> bool:
    """Return whether onnxruntime would replace two roundings in a row by one on a third grid."""
    is_same_grid = replace(first, clip=None) == replace(second, clip=None)
    return first.encoding.format.dtype == second.encoding.format.dtype and not is_same_grid
