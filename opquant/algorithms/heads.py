"""Steps for a low-bit layer with far more outputs than inputs, such as a language model's head."""

from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from opquant.algorithms import hessian, rotation
from opquant.algorithms.weight_options import SPARE_BITS, bits_left, with_8_bit_weights
from opquant.core import constants
from opquant.core import graph as fx
from opquant.core.errors import require_number
from opquant.core.scales import weight_encoding
from opquant.engine.layers import Layer, as_rows, by_weight
from opquant.engine.simulation import Simulation
from opquant.engine.steps import Invalidates, Step, register
from opquant.engine.thresholds import LARGE_SHARE, LOW_BITS, USUAL_BITS
from opquant.engine.workbench import Workbench
from opquant.rewrites.splice import Call, emit, splice

_TALL = 16  # outputs per input; from here on, the added layer takes at most an eighth of the head's bytes
_WHITENING = 0.25  # the power of the weight's Gram matrix; a half would whiten it fully, and blow up the inputs
# The shares of a vocabulary at which its head is cut. A word's frequency falls with its rank, so the parts grow.
_CUTS = (0, 1 / 16, 1 / 4, 1)


@register
@dataclass(frozen=True)
class RotateHead(Step):
    """Put a square layer before a tall, low-bit head, which makes the head's weight easier to round.

    That layer partly whitens the weight and then rotates it, and the inverse is folded into the weight. The rows become
    evenly spread, which suits a few bits. The added layer is small only because the head is so tall.

    The gain shows only under GPTQ, so it is predicted from the Hessian and not judged by plain rounding.
    """

    name, invalidates, adds_ops, rough, judged = "rotate_head", Invalidates.STATISTICS, True, True, False
    spare_bits: float = SPARE_BITS

    def __post_init__(self) -> None:
        require_number("spare_bits", self.spare_bits, 0, 8)

    def why_not(self, sim: Simulation, loss: float) -> str | None:
        return "the stream is rotated, and the head with it" if rotation.QuaRot.name in sim.state.steps else None

    def apply(self, bench: Workbench) -> str | None:
        sim = bench.simulation
        heads = [] if sim.state.target.keeps_ops else _tall_layers(sim)
        if not heads or (head := heads[-1]).columns ** 2 * USUAL_BITS > bits_left(sim, self.spare_bits):
            return None
        rows, inputs = head.some_rows(hessian.ROWS_PER_COLUMN * head.columns)[0, ..., 0], _hessian(sim, head)
        powers, axes = torch.linalg.eigh(hessian.damped((rows.T @ rows)[None], hessian.DAMPINGS[0])[0].double())
        turn = rotation.spreading(head.columns, sim.context.generator("head")).to(axes)
        factors = (powers / powers.mean()) ** _WHITENING
        forth, back = (((axes * diagonal) @ axes.T @ turn).float() for diagonal in (factors, 1 / factors))
        left = _error(head, rows @ back, forth.T @ inputs @ forth) / (_error(head, rows, inputs) or 1e-30)
        if not left < self.max_loss_ratio:
            return None
        _insert(bench, head, forth, back)
        return f"1 layer added; GPTQ should leave {left:.0%} of the head's error"


@register
@dataclass(frozen=True)
class SplitHead(Step):
    """Cut a tall, low-bit head into a few layers by its rows, so that `AllocateBits` can widen the rows that matter.

    A logit's error counts only while its token is likely. Most tokenizers number their tokens by frequency, so the
    first few rows cause most of the head's error, and take few bytes at 8 bits.
    """

    name, invalidates, adds_ops, rough, judged = "split_head", Invalidates.STATISTICS, True, True, False
    spare_bits: float = SPARE_BITS

    def __post_init__(self) -> None:
        require_number("spare_bits", self.spare_bits, 0, 8)

    def apply(self, bench: Workbench) -> str | None:
        heads = [head for head in _tall_layers(bench.simulation) if len(head.shape) == 2] if self.spare_bits else []
        if not heads:
            return None
        layer, ends = bench.draft(heads[-1].node), [round(share * heads[-1].outputs) for share in _CUTS]
        tensor, *whole = fx.arguments(layer).values()
        values = [fx.stored(constant).detach() for constant in whole if constant is not None]
        parts = [[constant[start:stop] for constant in values] for start, stop in pairwise(ends)]
        splice(fx.owner(layer), layer, Call(_side_by_side, tensor, parts))
        return f"cut after the rows {' and '.join(map(str, ends[1:-1]))}"


def _side_by_side(tensor: Tensor, parts: list[list[Tensor]]) -> Tensor:
    return torch.cat([torch.nn.functional.linear(tensor, *part) for part in parts], -1)


def _tall_layers(sim: Simulation) -> list[Layer]:
    return [layer for layer, *others in by_weight(sim.layers) if not others and _is_tall(sim, layer)]


def _is_tall(sim: Simulation, layer: Layer) -> bool:
    is_plain = (
        layer.groups == 1 and layer.is_pointwise and len(layer.shape) in (2, 4) and sim.state.scheme_of(layer.node)
    )
    return bool(is_plain) and layer.weight_point.format.bits <= LOW_BITS and layer.outputs >= _TALL * layer.columns


def _hessian(sim: Simulation, head: Layer) -> Tensor:
    def of(index: int) -> Tensor:
        position = sim.executor.position[head.node]
        rows = as_rows(sim.executor.run(samples[index], stop=position)[head.input], head.channel_axis)
        return (rows.T @ rows).cpu()

    samples = sim.context.fit_subset(LARGE_SHARE)
    total = torch.stack(list(sim.context.processes.map(of, range(len(samples))))).sum(0).nan_to_num(0, 0, 0)
    return total.to(head.device)


def _error(head: Layer, rows: Tensor, inputs: Tensor) -> float:
    """Predict the error that GPTQ leaves in the weight's `rows`, given the Hessian `inputs`.

    Error feedback leaves each column's rounding noise times the part of its input that the others cannot predict.
    """
    encoding = weight_encoding(head.weight_point.format, rows)
    noise = (encoding.dequantize(encoding.quantize(rows)) - rows).square().mean(0)
    order = inputs.diagonal().argsort()  # the largest is rounded first, and so factored last
    pivots = hessian.factor(hessian.damped(inputs[order][:, order][None], hessian.DAMPINGS[1]))[0].diagonal()
    return float(noise[order] @ pivots.square())


def _insert(bench: Workbench, head: Layer, forth: Tensor, back: Tensor) -> None:
    ones = [1] * (len(head.shape) - 2)
    op = torch.ops.aten.conv2d.default if ones else torch.ops.aten.linear.default
    weight = forth.T.reshape(*forth.shape, *ones).to(fx.held(head.weight).device)
    layer, tensor = bench.draft(head.node), bench.draft(head.input)
    with layer.graph.inserting_before(layer):
        results = emit(fx.owner(layer), Call(op, tensor, weight), layer)
    assert results is not None
    layer.replace_input_with(tensor, results[0])
    turned = constants.by_rows(head.weight, lambda rows: (rows.flatten(1) @ back).view_as(rows), head.device)
    bench.replace_constant(head.node, "weight", turned)
    bench.widen(with_8_bit_weights(bench.simulation.state, results))
