"""Reading one quantized layer of a converted graph, in the terms of Ascend's operators."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.fx import Node

import opquant.targets.ascend.ops  # noqa: F401  (registers the operators)
from opquant.backend import (
    Encoding,
    arguments,
    clip_of,
    holds_constant,
    is_dequantize,
    is_quantize,
    read_encoding,
    stored,
)

TRANSFORM = torch.ops.opquant.kronecker_transform.default


@dataclass(frozen=True)
class QuantizedLayer:
    """A layer of a converted graph, with its input's encoding and its weight's codes.

    `source` is the float input, before the `factors` of a Kronecker transform if there is one.
    """

    node: Node
    source: Node
    input: Encoding
    clip: float
    factors: tuple[Tensor, Tensor] | None
    codes: Tensor
    weight: Encoding
    bias: Tensor | None

    @classmethod
    def read(cls, node: Node) -> "QuantizedLayer | None":
        data, weight, bias = list(arguments(node).values())[:3]
        if not (is_dequantize(data) and is_quantize(quantize := data.args[0]) and is_dequantize(weight)):
            return None
        if not holds_constant(weight) or not (bias is None or holds_constant(bias)):
            return None
        source, factors = quantize.all_input_nodes[0], None
        if source.target is TRANSFORM and read_encoding(data).format.bits == 4:
            source, left, right = source.all_input_nodes
            factors = (_constant(left), _constant(right))
        codes, clip = stored(weight.all_input_nodes[0]), clip_of(quantize, read_encoding(data).format)
        return cls(
            node, source, read_encoding(data), clip, factors, codes, read_encoding(weight), bias and _constant(bias)
        )

    @property
    def weight_scale(self) -> Tensor:
        return self.weight.scale.to(self.codes.device).expand(len(self.codes)).contiguous()

    @property
    def accumulator_step(self) -> Tensor:
        """The scale of the int32 accumulator, per output channel. It is meaningful only for a static input."""
        return self.weight_scale * float(self.input.scale)

    @property
    def integer_bias(self) -> Tensor:
        """The bias as integers at the accumulator's scale.

        The operators know no zero point, so the input zero point's share of the accumulator is subtracted here.
        """
        steps = 0 if self.bias is None else (self.bias.double() / self.accumulator_step).round()
        return (steps - self.input.zero_point * self.codes.flatten(1).sum(1)).int()


def _constant(node: Node) -> Tensor:
    if is_dequantize(node):
        return read_encoding(node).dequantize(stored(node.all_input_nodes[0]))
    return stored(node).detach()
