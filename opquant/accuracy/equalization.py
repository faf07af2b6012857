"""Scaling channels between an op and the layers that read it, which leaves the float model's function as it is.

One family of scales covers cross-layer equalisation, SmoothQuant and AWQ: each channel's reach in the activations to
one power, over its reach in the readers' weights to another. The powers with the least predicted error win.
"""

import itertools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from opquant.accuracy.channels import Site, sites
from opquant.accuracy.layers import Layer, layers
from opquant.accuracy.samples import Sample
from opquant.accuracy.workbench import Workbench
from opquant.core import graph as fx
from opquant.core.formats import Format, Granularity
from opquant.quantizer.plan import Slot

_ELEMENTS = 5e8
_POWERS = (0.0, 0.25, 0.5, 0.75, 1.0)
_QUIETEST = 1 / 32  # of the median channel; one that calibration hardly saw must not be blown up
_CREST = 3
_LOUDEST = 4
_WORTHWHILE = 0.9
_MOST_ROWS = 256


@dataclass(frozen=True)
class _Spread:
    """Per channel of one tensor."""

    low: Tensor
    high: Tensor
    power: Tensor

    @property
    def reach(self) -> Tensor:
        return torch.maximum(-self.low, self.high)

    def noise(self, scales: Tensor, format: Format | None) -> Tensor:
        """The variance of the rounding error in each channel, were it rounded while divided by its scale."""
        if format is None:
            return torch.zeros_like(scales)
        # A dynamic range holds a usual token, not the loudest.
        low, high = (_CREST * sign * self.power.sqrt() for sign in (-1, 1)) if format.dynamic else (self.low, self.high)
        span = (high / scales).max().clamp_min(0) - (low / scales).min().clamp_max(0)
        return (scales * span / 2**format.bits).square() / 12


def equalize(bench: Workbench) -> str | None:
    found, known = sites(bench), layers(bench.draft)
    tensors = {layer.input: layer.channel_axis for site in found for layer in site.readers}
    tensors |= {site.source: known[site.source].channel_axis if site.source in known else -1 for site in found}
    spreads = _spreads(bench, tensors) if found else {}
    chosen = [(site, scales) for site in found if (scales := _best(bench, site, known, spreads)) is not None]
    if not chosen:
        return None
    outputs = {site.source: scales for site, scales in chosen}
    inputs: dict[Node, Tensor] = {}
    for site, scales in chosen:
        for layer, channels in site.readers.items():
            inputs[layer.node] = _at(scales, channels) * inputs.get(layer.node, 1)
    for node in inputs | outputs:
        rescale(bench, node, known.get(node), inputs.get(node), outputs.get(node))
    bench.redraft()
    return f"{len(chosen)} of {len(found)} sites"


def _spreads(bench: Workbench, axes: dict[Node, int]) -> dict[Node, _Spread]:
    def measured(sample: Sample) -> list[Tensor]:
        found = {}

        def noting(slot: Slot, value: Any) -> Any:
            if isinstance(slot, Node) and slot in axes:
                rows = value.movedim(axes[slot], 0).flatten(1) if value.dim() > 1 else value[:, None]
                rows = rows if rows.numel() else rows.new_zeros(len(rows), 1)
                found[slot] = torch.stack((rows.amin(1), rows.amax(1), _usual_power(rows))).cpu()
            return value

        bench.simulation.run(sample, noting)
        return [found[tensor] for tensor in axes]

    samples = bench.affordable(_ELEMENTS)
    each = zip(*bench.progress(bench.team.map(measured, samples), "Measuring channels", len(samples)), strict=True)
    stacked = dict(zip(axes, map(torch.stack, each), strict=True))
    return {tensor: _Spread(x[:, 0].amin(0), x[:, 1].amax(0), x[:, 2].mean(0)) for tensor, x in stacked.items()}


def _usual_power(rows: Tensor) -> Tensor:
    """Per channel. A few huge positions, such as a language model's first token, count no more than loud ones."""
    squares = rows.square()
    powers = squares.sum(0)
    return (
        squares
        @ (_LOUDEST * powers.kthvalue(len(powers) * 3 // 4 + 1).values / powers).nan_to_num(1).clamp_max(1)
        / len(powers)
    )


def _best(bench: Workbench, site: Site, known: dict[Node, Layer], spreads: dict[Node, _Spread]) -> Tensor | None:
    model = _ErrorModel(bench, site, known.get(site.source), spreads)
    in_data, usual, in_weights = torch.zeros(3, len(site.free))
    for layer, channels in site.readers.items():
        own = channels >= 0
        weights = model.weights[layer]
        columns = (weights / weights.amax(2, keepdim=True).clamp_min(1e-30)).square().mean(1).sqrt().flatten()
        in_data.scatter_reduce_(0, channels[own], spreads[layer.input].reach[own], "amax")
        usual.scatter_reduce_(0, channels[own], spreads[layer.input].power[own].sqrt(), "amax")
        in_weights.scatter_reduce_(0, channels[own], columns[own], "amax")
    free = site.free & (in_data > 0) & (in_weights > 0)
    if not free.any():
        return None
    data, usual, weights = (each.clamp_min(each[free].median() * _QUIETEST) for each in (in_data, usual, in_weights))

    def scales(size: Tensor, alpha: float, beta: float) -> Tensor:
        raw = size**alpha / weights**beta
        return torch.where(free, raw * (data / raw)[free].max() / data[free].max(), 1)

    best = min((scales(*powers) for powers in itertools.product((data, usual), _POWERS, _POWERS)), key=model.error)
    return best if model.error(best) < _WORTHWHILE * model.error(scales(data, 0, 0)) else None


class _ErrorModel:
    """Predicts the readers' noise over their signal, taking all rounding errors to be independent."""

    def __init__(self, bench: Workbench, site: Site, source: Layer | None, spreads: dict[Node, _Spread]) -> None:
        self._site, self._spreads, self._groups = site, spreads, bench.draft.plan.groups
        self._formats = {layer: bench.draft.plan.ops[layer.node].formats["input"] for layer in site.readers}
        self.weights, self._gains = {}, {}
        for layer in site.readers:
            matrices = layer.by_input(layer.values)
            matrices = matrices[:, :: max(matrices.shape[1] // _MOST_ROWS, 1)].cpu()
            self.weights[layer], self._gains[layer] = matrices.abs().amax(3), matrices.square().sum((1, 3)).flatten()
        # Where one scale serves all of the source's own weights, they are rounded more coarsely when spread apart.
        own = fx.arguments(site.source)["weight"]
        rows = (source.matrices(source.values).flatten(0, 1) if source else fx.stored(own).detach()[:, None]).cpu()
        observer = bench.draft.observers.get((own, site.source))
        self._own_format = observer.format if observer and observer.format.granularity is Granularity.TENSOR else None
        self._own = _Spread(rows.amin(1), rows.amax(1), rows.square().mean(1))

    def error(self, scales: Tensor) -> float:
        made = self._spreads[self._site.source]
        early = self._own.noise(scales, self._own_format) * made.power.sum() / self._own.power.sum().clamp_min(1e-30)
        first, total = self._groups.get(self._site.source), 0.0
        for layer, channels in self._site.readers.items():
            read, factors, group = (
                self._spreads[layer.input],
                _at(scales, channels),
                self._groups.get((layer.input, layer.node)),
            )
            before = early + made.noise(scales, first.format if first and first is not group else None)
            noise = read.noise(factors, self._formats[layer])
            noise += _at(before / made.power.clamp_min(1e-30), channels, 0) * read.power
            error = noise @ self._gains[layer] + self._weight_error(layer, factors, read.power)
            total += float(error / (read.power @ self._gains[layer]).clamp_min(1e-30))
        return total

    def _weight_error(self, layer: Layer, factors: Tensor, power: Tensor) -> Tensor:
        format, groups = layer.weight_observer.format, layer.groups
        reach = self.weights[layer] * factors.view(groups, 1, -1)
        block = format.block_size or reach.shape[2]
        steps = reach.unflatten(2, (-1, block)).amax(3) / format.qmax
        steps = steps.max().expand_as(steps) if format.granularity is Granularity.TENSOR else steps
        powers = (power / factors.square()).view(groups, 1, -1, block).sum(3)
        return (steps.square() * powers).sum() * layer.taps / 12


def _at(values: Tensor, channels: Tensor, elsewhere: float = 1) -> Tensor:
    return torch.where(channels >= 0, values[channels], elsewhere)


def rescale(bench: Workbench, node: Node, layer: Layer | None, inputs: Tensor | None, outputs: Tensor | None) -> None:
    """Multiply the weights on each input channel by its scale, and divide each output channel by its own."""
    weight, bias = (fx.arguments(node).get(name) for name in ("weight", "bias"))
    assert isinstance(weight, Node)
    values = fx.stored(weight).detach()
    matrices = layer.by_input(values) if layer else values.view(1, -1, 1, 1)
    if inputs is not None:
        matrices = matrices * inputs.to(values).view(len(matrices), 1, -1, 1)
    if outputs is not None:
        matrices = matrices / outputs.to(values).view(len(matrices), -1, 1, 1)
        if bias is not None:
            bench.replace_constant(node, "bias", fx.stored(bias) / outputs.to(values))
    bench.replace_constant(node, "weight", layer.from_matrices(matrices.flatten(2)) if layer else matrices.flatten())
