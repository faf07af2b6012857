"""Scaling channels between an op and the layers that read it, which leaves the float model's function as it is.

One family of scales covers cross-layer equalisation, SmoothQuant and AWQ: each channel's magnitude in the activations
to one power, over its magnitude in the readers' weights to another. The powers with the least predicted error win.
"""

import functools
import itertools
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.fx import Node

from opquant.algorithms.channels import Site, sites
from opquant.algorithms.gates import split_gates
from opquant.algorithms.rotation import QuaRot
from opquant.calibration.blueprint import Activation, Dynamic, Weight
from opquant.core import graph as fx
from opquant.core.errors import require_number
from opquant.core.formats import Format, Granularity
from opquant.engine.layers import Layer, as_rows
from opquant.engine.samples import Sample
from opquant.engine.sharing import Changes, in_step
from opquant.engine.simulation import Simulation
from opquant.engine.steps import Invalidates, Step, register
from opquant.engine.summaries import summaries
from opquant.engine.thresholds import (
    CLEAR_GAIN,
    LOW_BITS,
    MEDIUM_SHARE,
    SAMPLED_ROWS,
    WIDE_BITS,
)
from opquant.engine.workbench import Workbench
from opquant.planning.plan import Edge

_POWERS = (0.0, 0.25, 0.5, 0.75, 1.0)  # the error is flat around the best, so finer steps gain nothing
# The least magnitude that a channel is taken to have, as a share of the median channel's. A channel that calibration
# hardly saw must not be scaled up hugely.
_QUIETEST = 1 / 32
_CREST = 3  # a dynamic range is modelled as this many times the RMS, on each side, as for normal values
_LOUDEST = 4  # caps a position's power, in upper quartiles; a model's first token may have a thousand times more


@dataclass(frozen=True)
class _Spread:
    """The minimum, maximum and mean square of each channel of one tensor."""

    low: Tensor
    high: Tensor
    power: Tensor

    @property
    def reach(self) -> Tensor:
        return torch.maximum(-self.low, self.high)

    def noise(self, scales: Tensor, format: Format | None) -> Tensor:
        """Return the variance of each channel's rounding error, if it is rounded while divided by its scale."""
        if format is None:
            return torch.zeros_like(scales)
        # A dynamic range has to hold a typical token, not the largest.
        low, high = (_CREST * sign * self.power.sqrt() for sign in (-1, 1)) if format.dynamic else (self.low, self.high)
        span = (high / scales).max().clamp_min(0) - (low / scales).min().clamp_max(0)
        return (scales * span / 2**format.bits).square() / 12


@register
@dataclass(frozen=True)
class Equalize(Step):
    """Move a scale per channel between each op and the layers that read it, where that lowers the predicted error.

    Attributes:
        spare_activations: if above 0, the step first puts a conv before the gates of hardswish and SiLU, so that the
            scales can pass them, and does nothing if no gate gains. The added tensors have at most this share of the
            elements that the model quantizes.
    """

    name, invalidates, rough = "equalize", Invalidates.STATISTICS, True
    spare_activations: float = 0.0

    def __post_init__(self) -> None:
        require_number("spare_activations", self.spare_activations, 0, 1)

    @property
    def adds_ops(self) -> bool:
        return self.spare_activations > 0

    def why_not(self, sim: Simulation, loss: float) -> str | None:
        if self.name in sim.state.steps:
            return "the channels are equalized already"
        has_only_narrow_weights = sim.context.policy.skips_wide and all(
            point.format.bits >= WIDE_BITS for point in sim.points.values() if isinstance(point, Activation | Dynamic)
        )
        if has_only_narrow_weights and QuaRot.name in sim.state.steps:
            return "after a rotation, it would gain such weights only a tenth of a decibel"
        return None

    def apply(self, bench: Workbench) -> str | None:
        if not self.adds_ops:
            return _equalize(bench, bench.simulation)
        split = split_gates(bench, self.spare_activations)
        return split if split and _equalize(bench, bench.preview()) else None


def _equalize(bench: Workbench, sim: Simulation) -> str | None:
    """Propose scales for the sites of `sim` that gain enough. Return how many in words, or `None` for none."""
    all_sites, known = sites(sim), sim.layers
    tensors = {layer.input: layer.channel_axis for site in all_sites for layer in site.readers}
    tensors |= {_made(site): known[site.source].channel_axis if site.source in known else -1 for site in all_sites}
    spreads = _spreads(sim, tensors) if all_sites else {}
    groups = [
        [all_sites[i] for i in group] for group in in_step(sim.plan, [_changes(site, known) for site in all_sites])
    ]
    best = [(group, *outcome) for group in groups if (outcome := _best(sim, group, known, spreads))]
    chosen = [(site, scales) for group, scales, before, after in best if after < CLEAR_GAIN * before for site in group]
    # The trial is most of the cost where the weights are many.
    is_slight = sum(after for *_, after in best) > CLEAR_GAIN * sum(before for *_, before, _ in best)
    if not chosen or (is_slight and sim.executor.is_streaming):
        return None
    outputs = {site.source: scales for site, scales in chosen}
    inputs: dict[Node, Tensor] = {}
    for site, scales in chosen:
        for layer, channels in site.readers.items():
            inputs[layer.node] = _at(scales, channels) * inputs.get(layer.node, 1)
    for node in inputs | outputs:
        rescale(bench, node, known.get(node), inputs.get(node), outputs.get(node))
    return f"{len(chosen)} of {len(all_sites)} sites"


def _changes(site: Site, known: Mapping[Node, Layer]) -> Changes:
    """Describe which of the site's scales each weight takes, on its inputs or on its outputs."""
    count = len(site.free)
    changes: dict[Edge, Hashable] = {
        (layer.weight, layer.node): (count, layer.is_transposed, tuple(channels.tolist()))
        for layer, channels in site.readers.items()
    }
    if source := known.get(site.source):
        changes[source.weight, source.node] = (count, source.is_transposed)
    return changes


def _made(site: Site) -> Node:
    """Return the site's source, or the ReLU after it if that is its only reader."""
    first, *others = fx.readers(site.source)
    return first if not others and first.target is torch.ops.aten.relu.default else site.source


def _spreads(sim: Simulation, axes: dict[Node, int]) -> dict[Node, _Spread]:
    def extremes_and_power(_: Sample, tensor: Node, value: Tensor) -> Tensor:
        rows = as_rows(value, axes[tensor])
        rows = rows if rows.numel() else rows.new_zeros(1, rows.shape[1])
        return torch.stack((rows.amin(0), rows.amax(0), _usual_power(rows)))

    stacked = summaries(sim, axes, extremes_and_power, MEDIUM_SHARE)
    return {tensor: _Spread(x[:, 0].amin(0), x[:, 1].amax(0), x[:, 2].mean(0)) for tensor, x in stacked.items()}


def _usual_power(rows: Tensor) -> Tensor:
    """Return each channel's mean square, with the power of each position capped.

    So a few huge positions, such as a language model's first token, count no more than merely large ones.
    """
    squares = rows.square()
    powers = squares.sum(1)
    cap = _LOUDEST * powers.kthvalue(len(powers) * 3 // 4 + 1).values
    return (cap / powers).nan_to_num(1).clamp_max(1) @ squares / len(powers)


def _best(
    sim: Simulation, group: Sequence[Site], known: Mapping[Node, Layer], spreads: dict[Node, _Spread]
) -> tuple[Tensor, float, float] | None:
    """Return one set of scales for all sites of `group`, and the predicted error without and with them."""
    models = [_ErrorModel(sim, site, known.get(site.source), spreads) for site in group]
    weights_of = {layer: weights for model in models for layer, weights in model.weights.items()}
    in_data, usual, in_weights = torch.zeros(3, len(group[0].free))
    for layer, channels in (pair for site in group for pair in site.readers.items()):
        from_site = channels >= 0
        weights = weights_of[layer]
        columns = (weights / weights.amax(2, keepdim=True).clamp_min(1e-30)).square().mean(1).sqrt().flatten()
        in_data.scatter_reduce_(0, channels[from_site], spreads[layer.input].reach[from_site], "amax")
        usual.scatter_reduce_(0, channels[from_site], spreads[layer.input].power[from_site].sqrt(), "amax")
        in_weights.scatter_reduce_(0, channels[from_site], columns[from_site], "amax")
    at_source = torch.stack([spreads[_made(site)].reach for site in group]).amax(0)
    free = torch.stack([site.free for site in group]).all(0) & (in_data > 0) & (in_weights > 0) & (at_source > 0)
    if not free.any():
        return None
    sizes = (in_data, usual, at_source, in_weights)
    data, usual, made, weights = (magnitudes.clamp_min(magnitudes[free].median() * _QUIETEST) for magnitudes in sizes)

    def scales(size: Tensor, alpha: float, beta: float) -> Tensor:
        raw = size**alpha / weights**beta
        return torch.where(free, raw * (data / raw)[free].max() / data[free].max(), 1)

    error = functools.cache(lambda *powers: sum(model.error(scales(*powers)) for model in models))
    # Every other power is tried, and then the neighbours of the best.
    size, *coarse = min(
        itertools.product((data, usual, made), _POWERS[::2], _POWERS[::2]), key=lambda trial: error(*trial)
    )
    near = ([other for other in _POWERS if abs(other - power) <= _POWERS[1]] for power in coarse)
    best = min(itertools.product([size], *near), key=lambda trial: error(*trial))
    return scales(*best), error(data, 0.0, 0.0), error(*best)


class _ErrorModel:
    """A prediction of a site's noise-to-signal ratio at its readers. It takes all rounding errors to be independent."""

    def __init__(self, sim: Simulation, site: Site, source: Layer | None, spreads: dict[Node, _Spread]) -> None:
        self._site, self._spreads, self._groups = site, spreads, sim.plan.groups
        self._formats = {layer: sim.plan.ops[layer.node].formats["input"] for layer in site.readers}
        # A reader of pooled values, as in squeeze-excitation, counts for little beside one of the whole map.
        largest = max(sim.sizes[layer.input] for layer in site.readers) or 1
        self._shares = {layer: sim.sizes[layer.input] / largest for layer in site.readers}
        self.weights, self._gains = {}, {}
        for layer in site.readers:
            matrices = layer.some_rows(SAMPLED_ROWS).cpu()
            self.weights[layer], self._gains[layer] = matrices.abs().amax(3), matrices.square().sum((1, 3)).flatten()
        # Where one scale serves all of the source's own weights, they are rounded more coarsely when spread apart.
        own = fx.arguments(site.source)["weight"]
        point = sim.plan.points.get((own, site.source))
        format = point.format if isinstance(point, Activation | Weight) else None
        self._own_format, self._own = None, _Spread(*torch.ones(3, len(site.free)))
        if format is not None and format.granularity is Granularity.TENSOR:
            rows = (
                source.matrices(source.values()).flatten(0, 1) if source else fx.stored(own).detach()[:, None]
            ).cpu()
            self._own_format, self._own = format, _Spread(rows.amin(1), rows.amax(1), rows.square().mean(1))

    def error(self, scales: Tensor) -> float:
        made = self._spreads[_made(self._site)]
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
            total += self._shares[layer] * float(error / (read.power @ self._gains[layer]).clamp_min(1e-30))
        return total

    def _weight_error(self, layer: Layer, factors: Tensor, power: Tensor) -> Tensor:
        format, groups = layer.weight_point.format, layer.groups
        reach = self.weights[layer] * factors.view(groups, 1, -1)
        block = format.block_size or reach.shape[2]
        steps = reach.unflatten(2, (-1, block)).amax(3) / format.qmax
        steps = steps.max().expand_as(steps) if format.granularity is Granularity.TENSOR else steps
        if format.bits <= LOW_BITS:
            # GPTQ will make up for much of the error on large channels, since the others predict them well.
            power = (power * power.median().clamp_min(power.mean() * _QUIETEST**2)).sqrt()
        powers = (power / factors.square()).view(groups, 1, -1, block).sum(3)
        return (steps.square() * powers).sum() * layer.taps / 12


def _at(values: Tensor, channels: Tensor, elsewhere: float = 1) -> Tensor:
    """Return `values` indexed by `channels`, with `elsewhere` where the channel is -1."""
    return torch.where(channels >= 0, values[channels], elsewhere)


def rescale(bench: Workbench, node: Node, layer: Layer | None, inputs: Tensor | None, outputs: Tensor | None) -> None:
    """Multiply the weights on each input channel by its scale, and divide each output channel by its own."""
    given = [(inputs, True)] if inputs is not None else []
    if outputs is not None:
        given.append((outputs.reciprocal(), False))
        if (bias := fx.arguments(bench.draft(node)).get("bias")) is not None:
            bench.replace_constant(node, "bias", fx.stored(bias).cpu() / outputs.cpu())
    factors = (layer.per_channel(scales, of_inputs) if layer else scales for scales, of_inputs in given)
    bench.replace_constant(node, "weight", None, *factors)
