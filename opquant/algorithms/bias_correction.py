"""Bias correction: each layer's quantized result gets the mean of the float one."""

import functools
import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.fx import Node

from opquant.calibration.encodings import Choices
from opquant.core import graph as fx
from opquant.engine.executor import IN_FLOAT
from opquant.engine.fisher import Positions
from opquant.engine.layers import Layer, as_rows
from opquant.engine.steps import Step, register
from opquant.engine.streams import Stream, cacheable
from opquant.engine.workbench import Workbench

_SHARE = 0.5  # of the samples; a mean needs fewer than a Hessian


@register
@dataclass(frozen=True)
class CorrectBiases(Step):
    """Shift each layer's bias so that its quantized result has the same mean per channel as the float one."""

    name, cost = "correct_biases", 2.0

    def apply(self, bench: Workbench) -> str | None:
        biased = [layer for layer in bench.layers.values() if layer.bias_point]
        if not biased:
            return None
        corrector = _Corrector(bench, biased)
        for layer in bench.simulation.context.progress.track(biased):
            bench.decide(layer.node.name, functools.partial(corrector.corrected, layer))
        return f"{len(biased)} biases"


class _Corrector:
    def __init__(self, bench: Workbench, layers: list[Layer]) -> None:
        self._bench, self._positions = bench, Positions(bench.simulation)
        self._samples = cacheable(
            bench.simulation, _SHARE, (bench.simulation.executor.position[layer.node] for layer in layers)
        )
        self._exact = Stream(bench.simulation, self._samples, lambda: IN_FLOAT)
        self._rounded = Stream(bench.simulation, self._samples, lambda: bench.simulation.quantized)

    def corrected(self, layer: Layer) -> Choices:
        """Return the choice of a bias offset that removes the layer's mean error."""
        bench, position = self._bench, self._bench.simulation.executor.position[layer.node]
        self._positions.prepare()
        low, high = _passed(layer.node)

        def sums(index: int) -> tuple[Tensor, Tensor]:
            exact = self._exact.result(index, position)
            rounded = bench.simulation.executor.result(
                layer.node, self._rounded.at(index, position), bench.simulation.quantized
            )
            weights = self._positions.of(
                self._samples[index], layer.node, exact.movedim(layer.channel_axis, -1).shape[:-1]
            )
            exact, rounded = (as_rows(result, layer.channel_axis) for result in (exact, rounded))
            middle = (exact + rounded) / 2
            counted = ((middle > low) & (middle < high)).float()
            return (weights @ ((exact - rounded) * counted)).cpu(), (weights @ counted).cpu()

        columns = zip(*bench.simulation.context.processes.map(sums, range(len(self._samples))), strict=True)
        errors, count = (torch.stack(parts).sum(0) for parts in columns)
        assert layer.bias_point is not None
        name = layer.bias_point.name
        return {name: bench.encodings.offset(name) + (errors / count).nan_to_num(0, 0, 0)}


def _passed(node: Node) -> tuple[float, float]:
    """Return the range of values that the clamps after the node let pass.

    Only those values count in the mean. In a sparse layer most values are clamped, and these have other errors.
    """
    lows, highs = zip((math.inf, -math.inf), *map(_bounds, node.users), strict=True)
    return min(lows), max(highs)


def _bounds(reader: Node) -> tuple[float, float]:
    return (0, math.inf) if reader.target is torch.ops.aten.relu.default else fx.clamp_bounds(reader)
