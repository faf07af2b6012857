"""Gradient descent on the ranges, biases, scales and codes of one block of layers at a time.

A block ends where a single tensor carries all that the layers before it have computed, as after a residual add. Its
quantized result is fitted to the float one, on inputs from the blocks that are already quantized.
"""

import functools
from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from opquant.accuracy.layers import Layer, by_weight, layers
from opquant.accuracy.measure import stressed
from opquant.accuracy.ranges import tunable
from opquant.accuracy.sensitivity import as_rows
from opquant.accuracy.simulation import Simulation, Treatment, Values, in_float
from opquant.accuracy.streams import Stream, Streams
from opquant.accuracy.workbench import Workbench
from opquant.core import graph as fx
from opquant.observers.activation import ActivationObserver
from opquant.observers.shared_range import SharedRange
from opquant.observers.weight import Rounded
from opquant.quantizer.plan import Slot
from opquant.training.rounding import rounded, rounded_within

_ELEMENTS = 2e9
_MOST_AS_ONE = 5e7  # activation elements in one sample
_ONE_CHECK_IN = 6
_ROWS_PER_UPDATE = 256
_PRODUCTS, _FEWEST_UPDATES, _MOST_UPDATES = 6e11, 50, 200
# How far each could move over all updates: codes as a share of their range, biases of their size, and logarithms.
_CODE_TRAVEL, _BIAS_TRAVEL, _SCALE_TRAVEL, _RANGE_TRAVEL = 0.1, 0.1, 0.2, 2.0
_WIDEST_LEARNED = 8
_EARLY_SHARE = 0.6


@dataclass(frozen=True)
class Block:
    layers: list[Layer]
    stop: int
    results: list[Node]

    @property
    def axes(self) -> dict[Node, int]:
        """Where the channels of each result lie."""
        last = self.layers[-1]
        rank = fx.value(last.node).dim()
        return {each: last.channel_axis if fx.value(each).dim() == rank else -1 for each in self.results}


def learn(bench: Workbench, updates: int, with_weights: bool, as_one: bool = False) -> str | None:
    """With `as_one`, the whole graph is one block, if its activations fit the memory."""
    found = list(blocks(bench))
    if as_one and found:
        whole = Block([layer for block in found for layer in block.layers], found[-1].stop, found[-1].results)
        found = [whole] if sum(bench.sizes.values()) <= _MOST_AS_ONE else []
    chosen = [block for block in found if with_weights or _within(bench, block)]
    if not chosen:
        return None
    # With few outputs no refinement follows, which leaves time for more samples.
    elements = _ELEMENTS / (1 if with_weights else 2 if bench.has_few_outputs else 5)
    stops = [block.layers[0].node for block in chosen]
    streams = Streams(
        bench, stops, elements, weighed={node: axis for each in chosen for node, axis in each.axes.items()}
    )
    improved = 0
    for block in bench.progress(chosen, "Learning", unit="block"):
        streams.advance(block.layers[0].node)
        improved += _learn(bench, streams, block, updates, with_weights)
    return f"{improved} of {len(chosen)} blocks" if improved else None


def affordable_updates(bench: Workbench) -> int:
    """How often the whole graph can be updated for a fixed amount of arithmetic."""
    found = list(layers(bench.draft).values())
    per_sample = sum(layer.values.numel() * _rows(bench, layer) for layer in found)
    per_update = per_sample * _samples_per_update(bench, found) if found else 0
    return min(max(int(_PRODUCTS / max(per_update, 1)), _FEWEST_UPDATES), _MOST_UPDATES)


def _rows(bench: Workbench, layer: Layer) -> int:
    return bench.sizes[layer.node] // fx.value(layer.node).shape[layer.channel_axis]


def _samples_per_update(bench: Workbench, among: list[Layer]) -> int:
    return max(_ROWS_PER_UPDATE // max(1, *(_rows(bench, layer) for layer in among)), 1)


def blocks(bench: Workbench, shared_too: bool = False) -> Iterator[Block]:
    simulation, found = bench.simulation, layers(bench.draft)
    # A weight with several calls would change the blocks before and after.
    learned = {call.node for calls in by_weight(found) for call in calls if len(calls) == 1 or shared_too}
    learned = {node for node in learned if found[node].weight_observer.format.bits <= _WIDEST_LEARNED}
    alive: dict[Node, None] = {}
    held: list[Layer] = []
    latest: tuple[int, list[Node]] | None = None
    for position, node in enumerate(simulation.nodes):
        if held and (len(alive) == 1 or node is simulation.output):
            latest = position, [tensor for tensor in alive if fx.is_float(tensor)]
        if latest and (node in found or node is simulation.output):
            if latest[1]:
                yield Block(held, *latest)
            held, latest = [], None
        if node in learned:
            held.append(found[node])
        carries = fx.makes_tensors(node) or fx.is_tensor(node)
        if node in found or (carries and any(tensor in alive for tensor in node.all_input_nodes)):
            alive[node] = None
        for tensor in simulation.released[node]:
            alive.pop(tensor, None)


class _Range:
    """The logarithms of a factor on each bound."""

    def __init__(self, shared: SharedRange, device: torch.device) -> None:
        self._shared = shared
        self._bounds = torch.tensor(shared.choose().bounds, device=device)
        self.stretch = torch.zeros(1 if shared.format.symmetric else 2, device=device, requires_grad=True)

    def __call__(self, values: Tensor) -> Tensor:
        low, high = self._bounds * self.stretch.exp()
        return rounded_within(values, low, high, self._shared.format.qmax - self._shared.format.qmin)

    def settle(self) -> None:
        low, high = (self._bounds * self.stretch.exp()).tolist()
        self._shared.tuned = (low, high)


class _Trainee:
    """A change to one layer's bias and, `with_weight`, its codes as real numbers and a factor on each channel."""

    def __init__(self, layer: Layer, simulation: Simulation, with_weight: bool) -> None:
        self._layer, self._encoding = layer, layer.weight_observer.choose()
        self.travels: dict[Tensor, float] = {}
        self._codes = self._stretch = self._shift = None
        if with_weight:
            codes = layer.weight_observer.codes(self._encoding, layer.values).float()
            self._codes = codes + (self._encoding.in_steps(layer.values) - codes).clamp(-0.45, 0.45)
            self._stretch = torch.zeros_like(self._encoding.channel_scale)
            self.travels[self._codes] = max(_CODE_TRAVEL * self._encoding.format.qmax, 2)
            self.travels[self._stretch] = _SCALE_TRAVEL
        if layer.bias is not None and layer.bias_observer is not None:
            self._bias = simulation.constant(layer.bias_observer, fx.stored(layer.bias).detach())
            self._shift = torch.zeros_like(self._bias)
            self.travels[self._shift] = _BIAS_TRAVEL * float(self._bias.square().mean().sqrt())

    def operands(self) -> Iterator[tuple[Slot, Tensor]]:
        format, layer = self._encoding.format, self._layer
        if self._codes is not None and self._stretch is not None:
            bounded = self._codes.clamp(format.qmin, format.qmax)
            codes = bounded + (bounded.round() - bounded).detach()
            yield (layer.weight, layer.node), self._encoding.stretched(self._stretch.exp()).dequantize(codes)
        if layer.bias is not None and self._shift is not None:
            yield (layer.bias, layer.node), self._bias + self._shift

    def settle(self) -> None:
        format, bias = self._encoding.format, self._layer.bias_observer
        if self._codes is not None and self._stretch is not None:
            codes = self._codes.round().clamp(format.qmin, format.qmax).to(format.dtype)
            self._layer.weight_observer.tuned = Rounded(self._encoding.stretched(self._stretch.exp()), codes)
        if bias is not None and self._shift is not None:
            bias.tuned = self._shift + (0 if bias.tuned is None else bias.tuned)


def _learn(bench: Workbench, streams: Streams, block: Block, updates: int, with_weights: bool) -> bool:
    simulation, axes = bench.simulation, block.axes
    trainees = [_Trainee(layer, simulation, with_weights) for layer in block.layers]
    ranges = {shared: _Range(shared, block.layers[0].values.device) for shared in _within(bench, block)}
    pooled = [bench.outputs[index] for index in bench.poolable]
    operands: dict[Slot, Tensor] = {}

    def refresh() -> None:
        operands.update(pair for trainee in trainees for pair in trainee.operands())

    def treat(slot: Slot, value: Any) -> Any:
        if slot in operands:
            return operands[slot]
        observer = simulation.points.get(slot)
        if isinstance(observer, ActivationObserver) and observer.shared in ranges:
            return ranges[observer.shared](value)
        if not isinstance(observer, ActivationObserver) or not value.requires_grad:
            return simulation.quantized(slot, value)
        scale, lowest, highest = simulation.grid(observer)
        return rounded(value, value.new_tensor(scale), lowest, highest, clips=True)

    def cost(stream: Stream, result: Node, errors: Tensor) -> Tensor:
        """Each position and channel counts as much as it matters to the model's outputs."""
        emphasis, poolable = stream.emphasis.get(result), result in pooled
        if emphasis is None or poolable:
            return stressed(stream.sample, errors, poolable).square().sum()
        return emphasis.positions @ as_rows(errors.square(), axes[result]) @ emphasis.channels

    travels = {each.stretch: _RANGE_TRAVEL for each in ranges.values()}
    travels |= {tensor: far for trainee in trainees for tensor, far in trainee.travels.items()}
    # Any move of a range rounds each value anew, so the biases need updates on ranges that stand still.
    early = {each.stretch for each in ranges.values()}
    if not descend(bench, streams, block, travels, refresh, treat, cost, updates, early):
        return False
    for trainee in trainees:
        trainee.settle()
    for learned in ranges.values():
        learned.settle()
    simulation.forget(layer.weight_observer for layer in block.layers)
    return True


def descend(
    bench: Workbench,
    streams: Streams,
    block: Block,
    travels: Mapping[Tensor, float],
    refresh: Callable[[], None],
    treat: Treatment,
    cost: Callable[[Stream, Node, Tensor], Tensor],
    updates: int,
    early: Container[Tensor] = (),
) -> bool:
    """Train the tensors of `travels`, and put them back unless that lowers the error on samples kept from it.

    `treat` applies them, after `refresh` has taken note of their values. `cost` prices the error in one result. Those
    in `early` come to rest before the others.
    """
    simulation = bench.simulation
    indices = range(len(streams.samples))
    checks = indices[::_ONE_CHECK_IN]
    fits = [index for index in indices if index not in checks] or list(checks)
    at_once = _samples_per_update(bench, block.layers)
    starts = {tensor.requires_grad_(): tensor.detach().clone() for tensor in travels}
    wanted: dict[int, Values] = {}

    def loss(stream: Stream) -> Tensor:
        if id(stream) not in wanted:
            with torch.no_grad():
                exact = simulation.run(stream.exact, in_float, stream.at, block.stop)
            wanted[id(stream)] = {each: exact[each] for each in block.results}
        got = simulation.run(stream.rounded, treat, stream.at, block.stop)
        return torch.stack(
            [
                cost(stream, node, torch.where(each.isfinite(), got[node] - each, 0))
                for node, each in wanted[id(stream)].items()
            ]
        ).sum()

    def checked() -> float:
        refresh()
        return sum(streams.map(lambda stream: float(loss(stream)), checks))

    @torch.enable_grad()
    def gradients(stream: Stream) -> tuple[Tensor, ...]:
        refresh()
        if not (error := loss(stream)).requires_grad:
            return tuple(map(torch.zeros_like, travels))
        return torch.autograd.grad(error, list(travels), materialize_grads=True)

    before = checked()
    spans = [updates * (_EARLY_SHARE if each in early else 1) for each in travels]
    groups = [{"params": [each], "lr": 2 * travels[each] / span} for each, span in zip(travels, spans, strict=True)]
    optimizer = torch.optim.Adam(groups, eps=1e-20)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, [functools.partial(_fading, span) for span in spans])
    for _ in range(updates):
        picks = [fits[index] for index in torch.randperm(len(fits), generator=bench.generator)[:at_once]]
        for parameter, parts in zip(travels, zip(*streams.map(gradients, picks), strict=True), strict=True):
            parameter.grad = torch.stack(parts).sum(0).nan_to_num_(0, 0, 0)
        optimizer.step()
        schedule.step()
    if checked() < before:
        return True
    for tensor, start in starts.items():
        tensor.copy_(start)
    return False


def _fading(span: float, update: int) -> float:
    return max(1 - update / span, 0)


def _within(bench: Workbench, block: Block) -> list[SharedRange]:
    """The ranges that may be tuned and whose tensors are all made in the block."""
    start, stop = bench.simulation.position[block.layers[0].node], block.stop
    inside: dict[SharedRange, bool] = {}
    for slot, shared in tunable(bench).items():
        position = bench.simulation.position[slot if isinstance(slot, Node) else slot[1]]
        inside[shared] = inside.get(shared, True) and start <= position < stop
    return [shared for shared in inside if inside[shared]]
