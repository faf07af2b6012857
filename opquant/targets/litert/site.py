"""One op of a converted graph as it is to be written: on codes if LiteRT has that kernel, and else in float."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from opquant.backend import (
    CLAMPS,
    Encoding,
    Trait,
    arguments,
    clamp_bounds,
    has,
    is_dequantize,
    is_float,
    is_off_chip,
    is_quantize,
    range_encoding,
    read_encoding,
    readers,
    results,
    value,
)
from opquant.targets.litert import table
from opquant.targets.litert.builder import Builder, grid
from opquant.targets.litert.rules import BACKEND_OPS
from opquant.targets.litert.views import UNBOUNDED, View

# The clamps that an operator can apply to its own result, and that are operators of the same names too.
ACTIVATIONS = {(0.0, 6.0): "RELU6", (-1.0, 1.0): "RELU_N1_TO_1", (0.0, math.inf): "RELU"}

_WEIGHTS = ("weight", "bias")
_MOST_REFINEMENT = 128  # XNNPACK refuses to rescale by 256 or more, and a sum's own kernel aborts further on


def activation_encoding(node: Node) -> Encoding:
    """Return the encoding of the activation that a quantize or dequantize node rounds."""
    encoding = read_encoding(node)
    return grid(8 if encoding.format.bits <= 8 else 16, float(encoding.scale), int(encoding.zero_point))


def bounds_of(clamp: Node) -> tuple[float, float]:
    return clamp_bounds(clamp) if clamp.target in CLAMPS else (0.0, math.inf)


def computing_type(dtype: torch.dtype) -> torch.dtype:
    """Return the type in which the kernels compute values of `dtype`."""
    return torch.float32 if dtype.is_floating_point else dtype if dtype == torch.int64 else torch.int32


class Site:
    """An op with its arguments in `named`. `view_of` returns the view that has been written for a node.

    `bits` is the width of the codes on which it runs, or `None`. `encoding` is then that of its float result.
    `is_dynamic` says that it is a layer which quantizes its own input.
    """

    def __init__(self, node: Node, builder: Builder, view_of: Callable[[Node], View], is_dynamic: bool) -> None:
        self.node, self.builder, self.view_of, self.is_dynamic = node, builder, view_of, is_dynamic
        self.op, self.named = BACKEND_OPS[node.target], arguments(node)
        self.first = next(iter(self.named.values()))
        fake = value(node)[0] if isinstance(value(node), tuple | list) else value(node)
        self.shape: tuple[int, ...] = tuple(fake.shape)
        self.dtype = torch.float32 if fake.is_floating_point() else fake.dtype

        self._clamp = _clamp_after(node)
        given = [view_of(operand).encoding for operand in self._activations()]
        wanted = [_encoding_after(own, self._clamp) for own in results(node) if is_float(own) and readers(own)]
        encodings = [encoding for encoding in (*wanted, *given) if encoding is not None]
        is_between_codes = 0 < len(encodings) == len(given) + len(wanted)
        self.is_quantized = is_between_codes and not is_off_chip(node) and not is_dynamic
        bits, *others = {encoding.format.bits for encoding in encodings} if self.is_quantized else {None}
        self.bits = bits if bits and not others and self._has_kernel(bits) else None
        self.encoding = encodings[0] if self.bits else None

    @property
    def kind(self) -> torch.dtype | Encoding:
        """The encoding of the result, or else the type in which it is computed."""
        return self.encoding or computing_type(self.dtype)

    @property
    def activation(self) -> tuple[str, tuple[float, float]]:
        """The name and the bounds of the activation function that does most of the work of the clamp after this op."""
        low, high = bounds_of(self._clamp) if self._clamp and self.dtype == torch.float32 else UNBOUNDED
        fitting = ((name, own) for own, name in ACTIVATIONS.items() if own[0] <= low <= high <= own[1])
        return next(fitting, ("NONE", UNBOUNDED))

    def operand(self, operand: Any, dtype: torch.dtype | None = None) -> View:
        """Return a tensor or a number as the op reads it: as codes, or else in `dtype`, by default the result's."""
        dtype = dtype or computing_type(self.dtype)
        if not isinstance(operand, Node):
            number = self.builder.constant(torch.tensor(operand).to(dtype))
            if not (self.bits and dtype.is_floating_point):
                return number
            own = range_encoding(table.INT8 if self.bits == 8 else table.INT16, operand, operand)
            return self.builder.encoded(number, grid(self.bits, float(own.scale), int(own.zero_point)))
        view = self.view_of(operand)
        return view if self.bits and view.encoding else self.builder.cast(self.builder.encoded(view, None), dtype)

    def like_result(self, operand: Any) -> View:
        """Return an operand in the very encoding or type of the result."""
        return self.builder.encoded(self.operand(operand), self.encoding)

    def kind_for_step(self, step: float) -> torch.dtype | Encoding:
        """Return the result's `kind` for a kernel that computes in this `step`.

        If the result is far finer than that, the kernel gets a coarser one, and the next node requantizes it.
        """
        if self.encoding is None or step <= _MOST_REFINEMENT * float(self.encoding.scale):
            return self.kind
        return grid(self.encoding.format.bits, step / _MOST_REFINEMENT, int(self.encoding.zero_point))

    def has_codes(self, weight: object) -> bool:
        """Tell whether `weight` is a constant with symmetric codes."""
        is_stored = is_dequantize(weight) and weight.all_input_nodes[0].op == "get_attr"
        return is_stored and read_encoding(weight).format.symmetric  # type: ignore[arg-type]

    def _activations(self) -> list[Node]:
        """Return the float operands that are no weight, bias or quantized table, which their kernels read as stored."""
        is_table = self.op == "EMBEDDING_LOOKUP" and self.has_codes(self.first)
        constants = [self.named.get(name) for name in _WEIGHTS] if is_table or has(self.node, Trait.LAYER) else []
        return [own for own in self.node.all_input_nodes if is_float(own) and own not in constants]

    def with_an_axis(self, x: View) -> View:
        """Return an operand, with the shape [1] if it has rank 0."""
        return self.builder.reshaped(x, x.shape or [1])

    def _has_kernel(self, bits: int) -> bool:
        if has(self.node, Trait.LAYER):
            weight = self.named["weight"]
            format = read_encoding(weight).format if self.has_codes(weight) else None
            if format is None or format.bits > 8 or format.block_size:
                return False
        elif not all(
            is_float(own) or value(own).dtype == torch.bool or self.op in _WITH_INTEGERS
            for own in self.node.all_input_nodes
        ):
            return False
        rows = (row for row in table.TABLE.rows(self.op) if row.ports["input"].format == _FORMATS[bits])
        return any(all(condition.holds(self.node) for condition in row.conditions) for row in rows)


_FORMATS = {8: table.INT8, 16: table.INT16}
_WITH_INTEGERS = ("CAST", "GATHER", "EMBEDDING_LOOKUP")  # any other op would have to promote its integer operand


def _clamp_after(node: Node) -> Node | None:
    """Return the clamp that alone reads `node`, perhaps after rounding."""
    while len(users := readers(node)) == 1:
        node = users[0]
        if not (is_quantize(node) or is_dequantize(node)):
            return node if has(node, Trait.CLAMP) else None
    return None


def _encoding_after(result: Node, clamp: Node | None) -> Encoding | None:
    """Return the one encoding to which all readers round `result`. Some quantizers round only after a `clamp`."""
    users = readers(clamp) if clamp and readers(result) == [clamp] and not is_off_chip(clamp) else readers(result)
    if not users or not all(map(is_quantize, users)):
        return None
    first, *others = map(activation_encoding, users)
    return first if all(other == first for other in others) else None
