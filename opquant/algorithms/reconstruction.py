"""Block reconstruction, as in BRECQ: gradient descent on the ranges, biases, scales and codes of one block at a time.

A block's quantized result is fitted to the float one, on inputs from the blocks that are already quantized. The codes
are learned as real numbers behind a straight-through estimator, where AdaRound learns a choice between two.
"""

import functools
import math
from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from opquant.algorithms.clipping import tunable
from opquant.analysis.losses import Cosine, as_if_pooled, without_padding
from opquant.calibration.blueprint import Activation, Tie
from opquant.calibration.encodings import Choice, Choices, Rounded
from opquant.core.errors import require_number
from opquant.core.fake_quant import fake_quantize_within, round_codes
from opquant.engine import fisher
from opquant.engine.blocks import Block, blocks
from opquant.engine.executor import IN_FLOAT, Treatment
from opquant.engine.fake_quantizer import FakeQuantizer
from opquant.engine.layers import Layer, as_rows, by_weight
from opquant.engine.simulation import Simulation
from opquant.engine.steps import Step, register
from opquant.engine.streams import Stream, cacheable
from opquant.engine.workbench import Workbench
from opquant.planning.plan import Edge, Slot, node_of

_MOST_AS_ONE = 5e7  # activation elements in one sample, up to which a model can be trained as a whole
_ONE_CHECK_IN = 6  # one sample in this many is kept from training, to check the result on
_RANGES_SHARE = 2 / 3  # of the samples; ranges and biases are few numbers to fit
_PER_ELEMENT = 100  # this many multiplications take about as long as one element of an activation, with its rounding
# The multiplications that training a whole model may take, and the limits on the updates that they pay for.
_PRODUCTS, _FEWEST_UPDATES, _MOST_UPDATES = 5e11, 50, 200
# How far each parameter could move over all updates. Codes move by a share of their range, and biases by a share of
# their size. The scales' and ranges' figures apply to logarithms.
_CODE_TRAVEL, _BIAS_TRAVEL, _SCALE_TRAVEL, _RANGE_TRAVEL = 0.1, 0.1, 0.2, 2.0
_WIDEST_LEARNED = 8  # bits of a weight; a layer with more is not trained
_EARLY_SHARE = 0.6  # the share of the updates after which the ranges stop moving


@register
@dataclass(frozen=True)
class LearnRanges(Step):
    """Train the ranges and biases block by block."""

    name, cost = "learn_ranges", 6.0
    updates: int = 50

    def __post_init__(self) -> None:
        require_number("updates", self.updates, 1, math.inf, whole=True)

    def apply(self, bench: Workbench) -> str | None:
        sim = bench.simulation
        return _learn(bench, [block for block in _blocks(sim) if _within(sim, block)], self.updates, False)


@register
@dataclass(frozen=True)
class RefineRanges(Step):
    """Train the ranges and biases of a small model all at once. By default, cheaper updates mean more of them."""

    name, cost = "refine_ranges", 6.0
    updates: int | None = None

    def __post_init__(self) -> None:
        require_number("updates", 1 if self.updates is None else self.updates, 1, math.inf, whole=True)

    def apply(self, bench: Workbench) -> str | None:
        sim = bench.simulation
        if not trains_as_one(sim) or (whole := _whole(sim)) is None or not _within(sim, whole):
            return None
        return _learn(bench, [whole], self.updates or affordable_updates(sim) or _FEWEST_UPDATES, False)


@register
@dataclass(frozen=True)
class LearnRounding(Step):
    """Train the codes, scales, biases and ranges block by block."""

    name, cost = "learn_rounding", 30.0
    updates: int = 200

    def __post_init__(self) -> None:
        require_number("updates", self.updates, 1, math.inf, whole=True)

    def apply(self, bench: Workbench) -> str | None:
        return _learn(bench, _blocks(bench.simulation), self.updates, True)


class Descent:
    """Gradient descent on blocks, in the graph's order. `treat` returns the treatment of the blocks that are done."""

    def __init__(self, sim: Simulation, found: list[Block], treat: Callable[[], Treatment], share: float = 1) -> None:
        self._sim = sim
        self.samples = cacheable(sim, share, (block.start for block in found))
        self.inputs, self._targets = Stream(sim, self.samples, treat), Stream(sim, self.samples, lambda: IN_FLOAT)

    def descend(
        self,
        block: Block,
        travels: Mapping[Tensor, float],
        treat: Callable[[], Treatment],
        cost: Callable[[int, Node, Tensor], Tensor],
        updates: int,
        early: Container[Tensor] = (),
    ) -> bool:
        """Train the tensors in `travels`, and tell whether that lowers the error on samples kept from training.

        If it does not, their values are put back. `travels` says how far each may move over all updates. `treat`
        applies their present values, and `cost` gives the loss for the error in one result of the sample at an index.
        The tensors in `early` stop moving before the others.
        """
        sim, indices = self._sim, range(len(self.samples))
        checks = indices[::_ONE_CHECK_IN]
        fits = [index for index in indices if index not in checks] or list(checks)
        starts = {tensor.requires_grad_(): tensor.detach().clone() for tensor in travels}

        def loss(index: int, treatment: Treatment) -> Tensor:
            got = sim.executor.run(self.inputs.at(index, block.start), treatment, block.start, block.stop)
            wanted = self._targets.at(index, block.stop)
            errors = {node: (got[node] - wanted[node]).where(wanted[node].isfinite(), 0) for node in block.results}
            return torch.stack([cost(index, node, difference) for node, difference in errors.items()]).sum()

        def checked() -> float:
            treatment = treat()
            return sum(sim.context.processes.pick(lambda index: float(loss(index, treatment)), checks))

        @torch.enable_grad()
        def gradients(index: int) -> tuple[Tensor, ...]:
            if not (error := loss(index, treat())).requires_grad:
                return tuple(map(torch.zeros_like, travels))
            return torch.autograd.grad(error, list(travels), materialize_grads=True)

        before, generator = checked(), sim.context.generator(f"updates {block.layers[0].node.name} {updates}")
        spans = {tensor: updates * (_EARLY_SHARE if tensor in early else 1) for tensor in travels}
        alike: dict[tuple[float, float], list[Tensor]] = {}
        for trained, far in travels.items():
            alike.setdefault((far, spans[trained]), []).append(trained)
        groups = [{"params": members, "lr": 2 * far / span} for (far, span), members in alike.items()]
        optimizer = torch.optim.Adam(groups, eps=1e-20, fused=True)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, [functools.partial(faded, span) for _, span in alike])
        for _ in range(updates):
            picks = [
                fits[at] for at in torch.randperm(len(fits), generator=generator)[: _samples_per_update(sim, block)]
            ]
            for parameter, parts in zip(
                travels, zip(*sim.context.processes.pick(gradients, picks), strict=True), strict=True
            ):
                parameter.grad = functools.reduce(torch.add, parts).nan_to_num(0, 0, 0).contiguous()
            optimizer.step()
            schedule.step()
        improved = checked() < before
        for tensor, start in starts.items():
            tensor.requires_grad_(False).copy_(tensor if improved else start)
        return improved


def trains_as_one(sim: Simulation) -> bool:
    return sum(sim.sizes.values()) <= _MOST_AS_ONE


def affordable_updates(sim: Simulation) -> int:
    """Return how many updates of the whole model fit the limit on work, or 0 if they would be too few to help."""
    if (whole := _whole(sim)) is None:
        return 0
    products = sum(sim.sizes[layer.node] * layer.columns for layer in whole.layers)
    work = (
        (products + _PER_ELEMENT * sum(sim.sizes.values())) * sim.context.fit[0].count * _samples_per_update(sim, whole)
    )
    updates = min(int(_PRODUCTS / work), _MOST_UPDATES)
    return updates if updates >= _FEWEST_UPDATES else 0


def _whole(sim: Simulation) -> Block | None:
    """Return all blocks joined into one, or `None` if there are none."""
    parts = _blocks(sim)
    layers = [layer for block in parts for layer in block.layers]
    return Block(layers, parts[0].start, parts[-1].stop, parts[-1].results) if parts else None


def faded(span: float, update: int) -> float:
    """Return the factor on the learning rate at `update`, which falls linearly to 0 over `span` updates."""
    return max(1 - update / span, 0)


def _samples_per_update(sim: Simulation, block: Block) -> int:
    rows = max(sim.sizes[layer.node] // layer.outputs for layer in block.layers) * sim.context.fit[0].count
    return max(sim.context.budget.rows // max(rows, 1), 1)


def _blocks(sim: Simulation) -> list[Block]:
    """Return the blocks to train. A weight with several calls is left out, since it would change other blocks too."""
    single = (first for first, *others in by_weight(sim.layers) if not others)
    return list(blocks(sim, {layer.node for layer in single if layer.weight_point.format.bits <= _WIDEST_LEARNED}))


def _within(sim: Simulation, block: Block) -> list[Tie]:
    """Return the ties that may be tuned and whose tensors are all made in the block."""
    ties = tunable(sim)
    outside = {
        tie.name for slot, tie in ties.items() if not block.start <= sim.executor.position[node_of(slot)] < block.stop
    }
    return list({tie.name: tie for tie in ties.values() if tie.name not in outside}.values())


def _learn(bench: Workbench, found: list[Block], updates: int, with_weights: bool) -> str | None:
    if not found:
        return None
    descent, improved = (
        Descent(bench.simulation, found, lambda: bench.simulation.quantized, 1 if with_weights else _RANGES_SHARE),
        0,
    )
    for block in bench.simulation.context.progress.track(found):
        learned = functools.partial(_learned, bench.simulation, descent, block, updates, with_weights)
        improved += bool(bench.decide(block.layers[0].node.name, learned))
    return f"{improved} of {len(found)} blocks" if improved else None


def _learned(sim: Simulation, descent: Descent, block: Block, updates: int, with_weights: bool) -> Choices:
    """Train one block, and return the choices that result, or none if it does not improve."""
    trainees = [_Trainee(sim, layer, with_weights) for layer in block.layers]
    ranges = {tie.name: LearnedRange(sim, tie) for tie in _within(sim, block)}
    pooled = {sim.outputs[term.output] for term in sim.objective.terms if isinstance(term.loss, Cosine)}
    emphases = [] if pooled.issuperset(block.results) else fisher.emphases(sim, descent.samples)

    def cost(index: int, result: Node, errors: Tensor) -> Tensor:
        """Return the squared error, with each position and channel weighed by its effect on the model's outputs."""
        if result in pooled or (emphasis := emphases[index].get(result.name)) is None:
            return (
                (as_if_pooled if result in pooled else without_padding)(descent.samples[index], errors).square().sum()
            )
        return (
            emphasis.positions.to(errors) @ as_rows(errors.square(), block.axes[result]) @ emphasis.channels.to(errors)
        )

    def treat() -> Treatment:
        return StraightThrough(sim.quantized, dict(pair for trainee in trainees for pair in trainee.operands()), ranges)

    # Any move of a range rounds each value anew, so the biases need updates on ranges that stand still.
    early = {learned.stretch: _RANGE_TRAVEL for learned in ranges.values()}
    travels = early | {tensor: far for trainee in trainees for tensor, far in trainee.travels.items()}
    if not travels or not descent.descend(block, travels, treat, cost, updates, early):
        return {}
    chosen: dict[str, Choice] = {name: learned.bounds() for name, learned in ranges.items()}
    return chosen | {name: choice for trainee in trainees for name, choice in trainee.choices()}


class LearnedRange:
    """A trainable range, which rounds values when called. `stretch` holds the logarithm of a factor on each bound."""

    def __init__(self, sim: Simulation, tie: Tie) -> None:
        self._steps = tie.format.qmax - tie.format.qmin
        self._bounds = torch.tensor(sim.encodings[tie.name].bounds, device=sim.context.device)
        self.stretch = torch.zeros(1 if tie.format.symmetric else 2, device=sim.context.device)

    def __call__(self, values: Tensor) -> Tensor:
        low, high = self._bounds * self.stretch.exp()
        return fake_quantize_within(values, low, high, self._steps)

    def bounds(self) -> tuple[float, float]:
        low, high = (self._bounds * self.stretch.exp()).tolist()
        return low, high


class _Trainee:
    """The trainable parameters of one layer.

    They are a change to its bias and, with `with_weight`, its codes as real numbers and a factor on each channel's
    scale.
    """

    def __init__(self, sim: Simulation, layer: Layer, with_weight: bool) -> None:
        self._layer, self._encodings = layer, sim.encodings
        self.travels: dict[Tensor, float] = {}
        self._codes = self._stretch = self._shift = None
        if with_weight:
            self._encoding = sim.encodings[layer.weight_point.name].to(layer.device)
            codes = sim.encodings.codes(layer.weight_point.name).to(layer.device, torch.float32)
            self._codes = (codes + (self._encoding.exact_codes(layer.values()) - codes).clamp(-0.45, 0.45)).contiguous()
            self._stretch = torch.zeros_like(self._encoding.channel_scale)
            self.travels[self._codes] = max(_CODE_TRAVEL * self._encoding.format.qmax, 2)
            self.travels[self._stretch] = _SCALE_TRAVEL
        if layer.bias_point is not None:
            self._bias = sim.quantized.rounded_constant(layer.bias_point)
            self._shift = torch.zeros_like(self._bias)
            self.travels[self._shift] = _BIAS_TRAVEL * float(self._bias.square().mean().sqrt())

    def operands(self) -> Iterator[tuple[Edge, Tensor]]:
        format, layer = self._layer.weight_point.format, self._layer
        if self._codes is not None and self._stretch is not None:
            codes = round_codes(self._codes, format.qmin, format.qmax)
            yield (layer.weight, layer.node), self._encoding.stretched(self._stretch.exp()).dequantize(codes)
        if layer.bias is not None and self._shift is not None:
            yield (layer.bias, layer.node), self._bias + self._shift

    def choices(self) -> Iterator[tuple[str, Choice]]:
        weight, bias = self._layer.weight_point, self._layer.bias_point
        if self._codes is not None and self._stretch is not None:
            codes = self._codes.round().clamp(weight.format.qmin, weight.format.qmax).to("cpu", weight.format.dtype)
            yield weight.name, Rounded(self._encoding.stretched(self._stretch.exp()).to("cpu"), codes)
        if bias is not None and self._shift is not None:
            yield bias.name, self._encodings.offset(bias.name) + self._shift.cpu()


class StraightThrough(Treatment):
    """A treatment that quantizes the model for training.

    Gradients reach what is learned, and pass all other rounding.
    """

    def __init__(
        self, quantized: FakeQuantizer, operands: Mapping[Edge, Tensor], ranges: Mapping[str, LearnedRange]
    ) -> None:
        self._quantized, self._operands, self._ranges = quantized, operands, ranges

    def __call__(self, slot: Slot, value: Any) -> Any:
        point = self._quantized.points.get(slot)
        if isinstance(point, Activation) and point.tie in self._ranges:
            return self._ranges[point.tie](value)
        return self._quantized(slot, value)

    def constant(self, edge: Edge) -> Tensor | None:
        return self._operands[edge] if edge in self._operands else self._quantized.constant(edge)
