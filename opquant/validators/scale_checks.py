"""Checks of a converted operator that only its scales can answer."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.fx import Node

from opquant.core.demand import OUTPUT, Demand, Role
from opquant.core.formats import Encoding, Format, Granularity
from opquant.core.graph import is_constant, readers, stored
from opquant.core.qdq import holds_constant, is_dequantize, is_quantize, read_encoding
from opquant.core.scales import bias_limit
from opquant.validators.schema import Row

_TOLERANCE = 1e-5
_REQUANTIZE = "Quantize the float model again with opquant, and leave the scales as they are"

Violation = tuple[str, str]  # the broken constraint and a remedy


@dataclass(frozen=True)
class ConvertedOp:
    """An operator of a converted graph, with the encoding of each operand and result that has one."""

    demand: Demand
    encodings: Mapping[Node, Encoding]

    @classmethod
    def read(cls, demand: Demand) -> "ConvertedOp":
        sources = (operand.node for operand in demand.inputs)
        encodings = {source: read_encoding(source) for source in sources if is_dequantize(source)}
        for output in demand.outputs:
            if quantizers := [user for user in readers(output) if is_quantize(user)]:
                encodings[output] = read_encoding(quantizers[0])
        return cls(demand, encodings)

    def ports(self) -> list[tuple[str, Encoding | None]]:
        tensors = [(operand.port, operand.node) for operand in self.demand.inputs]
        tensors += [(OUTPUT, output) for output in self.demand.outputs]
        return [(port, self.encodings.get(tensor)) for port, tensor in tensors]


def fits(wanted: Format | None, encoding: Encoding | None) -> bool:
    """Tell whether a port of format `wanted` takes a tensor with the encoding `found`."""
    if wanted is None or encoding is None:
        return encoding is None and (wanted is None or wanted.stays_float)
    given = encoding.format
    layout = ("bits", "signed", "granularity", "axis", "block_size", "dynamic")
    return all(getattr(wanted, name) == getattr(given, name) for name in layout) and given.symmetric >= wanted.symmetric


def encoding_violations(encoding: Encoding, may_be_negative: bool = False) -> Iterator[Violation]:
    scale = encoding.scale.abs() if may_be_negative else encoding.scale
    if not (scale.isfinite() & (scale > 0)).all():
        yield "a scale is not finite and positive", "Look for NaN, infinities or all-zero tensors in the calibration"
    format, zeros = encoding.format, encoding.zero_points
    if len(outside := zeros[(zeros < format.qmin) | (zeros > format.qmax)]):
        yield f"the zero point {int(outside[0])} lies outside {encoding.format}", _REQUANTIZE


def row_violations(row: Row, op: ConvertedOp) -> Iterator[Violation]:
    """Yield the constraints that the scales of `op` break, given that its formats are those of `row`."""
    quantized = [(name, encoding) for name, encoding in op.ports() if encoding is not None]
    if (row.equal or op.demand.shared) and not all(encoding.matches(quantized[0][1]) for _, encoding in quantized):
        yield f"{row.op} needs equal encodings on its inputs and outputs, and their scales differ", _REQUANTIZE
    for name, encoding in quantized:
        port = row.ports[name]
        if port.fixed is not None:
            scale, zero_point = port.fixed
            if not math.isclose(encoding.scale, scale, rel_tol=_TOLERANCE) or encoding.zero_point != zero_point:
                yield f"{row.op}'s {name} needs the fixed scale {scale:g} and zero point {zero_point}", _REQUANTIZE
        if port.format is not None and not port.format.holds_scale(encoding.scale):
            precision = "float16" if port.format.half_scales else f"{port.format.scale_bits} significant bits"
            yield f"{row.op}'s {name} needs scales of {precision}", _REQUANTIZE
        if (encoding.scale.abs() < port.min_scale).any():
            yield f"{row.op}'s {name} needs a scale of at least {port.min_scale:g}", _REQUANTIZE
        if port.max_refinement is not None:
            varying = (operand.node for operand in op.demand.inputs if not holds_constant(operand.node))
            coarsest = max((float(op.encodings[tensor].scale) for tensor in varying), default=0.0)
            if coarsest > float(encoding.scale) * port.max_refinement * (1 + _TOLERANCE):
                yield (
                    f"{row.op}'s {name} may be {port.max_refinement:g} times finer than an operand at most",
                    _REQUANTIZE,
                )
        if port.format is not None and (steps := port.format.block_steps) is not None:
            multiples = encoding.scale / (encoding.scale.amax(1, keepdim=True) / steps)
            if not _close(multiples, multiples.round().clamp_min(1)):
                yield f"{row.op}'s block scales are off the grid of {steps} steps per channel", _REQUANTIZE
    yield from _bias_violations(row, op)


def _bias_violations(row: Row, op: ConvertedOp) -> Iterator[Violation]:
    operands = [op.demand.with_role(role) for role in (Role.ACTIVATION, Role.WEIGHT, Role.BIAS)]
    quantized = [operand for operand in operands if operand is not None and operand.node in op.encodings]
    if len(quantized) < len(operands):
        return
    if (wanted := row.ports[quantized[2].port].format) is None or wanted.own_scale:
        return
    activation, weight, bias = (op.encodings[operand.node] for operand in quantized)
    weight = Encoding(row.ports[quantized[1].port].format or weight.format, weight.scale)
    step = activation.scale * weight.channel_scale
    if weight.format.granularity is not Granularity.TENSOR and step.shape != bias.scale.shape:
        yield f"the bias has {bias.scale.numel()} scales for {step.numel()} weight scales", _REQUANTIZE
        return
    if not _close(bias.scale, step):
        yield "the bias's scale is not the input's scale times the weight's", _REQUANTIZE
    codes = quantized[2].node.args[0]
    if is_constant(codes):
        # The backend holds the bias at the accumulator's scale. A saturated code has already lost its value.
        held = stored(codes).double().abs().cpu() * bias.scale.cpu() / step.cpu()
        if (held >= max(bias.format.qmax * (1 - _TOLERANCE), bias_limit(wanted) + 0.5)).any():
            yield (
                f"the bias does not fit {bias.format} at the input's scale times the weight's",
                f"Raise the weight's scale to abs(bias) / (input scale * {bias_limit(wanted)}), as opquant does, "
                "or use fewer bits",
            )


def _close(a: Tensor, b: Tensor) -> bool:
    return torch.allclose(a.cpu(), b.cpu(), rtol=_TOLERANCE, atol=0)
