"""Scaling channels between an op and the layers that read it, which leaves the float model's function as it is.

One family of scales covers cross-layer equalization, SmoothQuant and AWQ: `activation**alpha / weight**beta`. Those
are a channel's magnitudes in the activations and in the readers' weights. The step searches both exponents.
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
from opquant.analysis.metrics import decibels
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
    GOOD_ENOUGH,
    LOW_BITS,
    MEDIUM_SHARE,
    SAMPLED_ROWS,
    WIDE_BITS,
)
from opquant.engine.workbench import Workbench
from opquant.planning.plan import Edge

_EXPONENTS = (0.0, 0.25, 0.5, 0.75, 1.0)  # the error is flat around the best, so finer steps gain nothing
# The least magnitude that a channel is taken to have, as a share of the median channel's. A channel that calibration
# hardly saw must not be scaled up hugely.
_LEAST_MAGNITUDE = 1 / 32
_CREST = 3  # under dynamic quantization, a token's range is taken as this many times the RMS, as for normal values
# A position's squared norm is capped at this many times the upper quartile. A first token may have a thousand times it.
_MOST_ENERGY = 4


@dataclass(frozen=True)
class _Spread:
    """The minimum, maximum and mean square of each channel of one tensor."""

    low: Tensor
    high: Tensor
    mean_square: Tensor

    @property
    def absmax(self) -> Tensor:
        return torch.maximum(-self.low, self.high)

    def noise(self, scales: Tensor, format: Format | None) -> Tensor:
        """Return the variance of each channel's rounding error, if it is rounded while divided by its scale."""
        if format is None:
            return torch.zeros_like(scales)
        # A dynamic range has to hold a typical token, not the largest.
        low, high = (
            (_CREST * sign * self.mean_square.sqrt() for sign in (-1, 1)) if format.dynamic else (self.low, self.high)
        )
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

    @property
    def note(self) -> tuple[str, str]:
        return "it is a part of an equalized gate, which is fastest in {}", "To add no ops, pass spare_bits=0"

    def why_not(self, sim: Simulation, loss: float) -> str | None:
        if self.name in sim.state.steps:
            return "the channels are equalized already"
        if self.adds_ops and sim.state.target.runs_float and decibels(loss) >= GOOD_ENOUGH:
            return "the model loses too little for the time that added gates take on a CPU"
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
        if split is None or not _equalize(bench, bench.preview()):
            return None
        detail, gates = split
        if bench.simulation.state.target.floats_gates:
            bench.widen(dict.fromkeys(gates))
        return detail


def _equalize(bench: Workbench, sim: Simulation) -> str | None:
    """Propose scales for the sites of `sim` that gain enough. Return how many in words, or `None` for none."""
    all_sites, known = sites(sim), sim.layers
    tensors = {layer.input: layer.channel_axis for site in all_sites for layer in site.readers}
    tensors |= {
        _source_output(site): known[site.source].channel_axis if site.source in known else -1 for site in all_sites
    }
    spreads = _spreads(sim, tensors) if all_sites else {}
    groups = [
        [all_sites[i] for i in group] for group in in_step(sim.plan, [_changes(site, known) for site in all_sites])
    ]
    best = [(group, *outcome) for group in groups if (outcome := _best(sim, group, known, spreads))]
    chosen = [(site, scales) for group, scales, before, after in best if after < CLEAR_GAIN * before for site in group]
    # With streamed weights, judging the edit is slow, so a small total gain is not worth proposing.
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


def _source_output(site: Site) -> Node:
    """Return the site's source, or the ReLU after it if that is its only reader."""
    first, *others = fx.readers(site.source)
    return first if not others and first.target is torch.ops.aten.relu.default else site.source


def _spreads(sim: Simulation, axes: dict[Node, int]) -> dict[Node, _Spread]:
    def extremes_and_mean_square(_: Sample, tensor: Node, value: Tensor) -> Tensor:
        rows = as_rows(value, axes[tensor])
        rows = rows if rows.numel() else rows.new_zeros(1, rows.shape[1])
        return torch.stack((rows.amin(0), rows.amax(0), _capped_mean_square(rows)))

    stacked = summaries(sim, axes, extremes_and_mean_square, MEDIUM_SHARE)
    return {tensor: _Spread(x[:, 0].amin(0), x[:, 1].amax(0), x[:, 2].mean(0)) for tensor, x in stacked.items()}


def _capped_mean_square(rows: Tensor) -> Tensor:
    """Return each channel's mean square, with each position's squared norm capped.

    So a few huge positions, such as a language model's first token, count no more than merely large ones.
    """
    squares = rows.square()
    powers = squares.sum(1)
    cap = _MOST_ENERGY * powers.kthvalue(len(powers) * 3 // 4 + 1).values
    return (cap / powers).nan_to_num(1).clamp_max(1) @ squares / len(powers)


def _best(
    sim: Simulation, group: Sequence[Site], known: Mapping[Node, Layer], spreads: dict[Node, _Spread]
) -> tuple[Tensor, float, float] | None:
    """Return one set of scales for all sites of `group`, and the predicted error without and with them."""
    models = [_ErrorModel(sim, site, known.get(site.source), spreads) for site in group]
    weights_of = {layer: weights for model in models for layer, weights in model.weights.items()}
    input_absmax, input_rms, weight_rms = torch.zeros(3, len(group[0].free))
    for layer, channels in (pair for site in group for pair in site.readers.items()):
        from_site = channels >= 0
        weights = weights_of[layer]
        columns = (weights / weights.amax(2, keepdim=True).clamp_min(1e-30)).square().mean(1).sqrt().flatten()
        input_absmax.scatter_reduce_(0, channels[from_site], spreads[layer.input].absmax[from_site], "amax")
        input_rms.scatter_reduce_(0, channels[from_site], spreads[layer.input].mean_square[from_site].sqrt(), "amax")
        weight_rms.scatter_reduce_(0, channels[from_site], columns[from_site], "amax")
    source_absmax = torch.stack([spreads[_source_output(site)].absmax for site in group]).amax(0)
    free = (
        torch.stack([site.free for site in group]).all(0) & (input_absmax > 0) & (weight_rms > 0) & (source_absmax > 0)
    )
    if not free.any():
        return None
    sizes = (input_absmax, input_rms, source_absmax, weight_rms)
    input_absmax, input_rms, source_absmax, weight_rms = (
        magnitudes.clamp_min(magnitudes[free].median() * _LEAST_MAGNITUDE) for magnitudes in sizes
    )

    def scales(size: Tensor, alpha: float, beta: float) -> Tensor:
        raw = size**alpha / weight_rms**beta
        # Normalize them, so that the largest activation stays as it is.
        return torch.where(free, raw * (input_absmax / raw)[free].max() / input_absmax[free].max(), 1)

    error = functools.cache(lambda *trial: sum(model.error(scales(*trial)) for model in models))
    # The exponents 0, 0.5 and 1 are tried first, and then the neighbours of the best.
    size, *coarse = min(
        itertools.product((input_absmax, input_rms, source_absmax), _EXPONENTS[::2], _EXPONENTS[::2]),
        key=lambda trial: error(*trial),
    )
    near = ([other for other in _EXPONENTS if abs(other - exponent) <= _EXPONENTS[1]] for exponent in coarse)
    best = min(itertools.product([size], *near), key=lambda trial: error(*trial))
    return scales(*best), error(input_absmax, 0.0, 0.0), error(*best)


class _ErrorModel:
    """A prediction of a site's noise-to-signal ratio at its readers. It takes all rounding errors to be independent."""

    def __init__(self, sim: Simulation, site: Site, source: Layer | None, spreads: dict[Node, _Spread]) -> None:
        self._site, self._spreads, self._groups = site, spreads, sim.plan.groups
        self._formats = {layer: sim.plan.ops[layer.node].formats["input"] for layer in site.readers}
        # A reader of pooled values, as in squeeze-excitation, counts for little beside one of the whole map.
        largest = max(sim.sizes[layer.input] for layer in site.readers) or 1
        self._shares = {layer: sim.sizes[layer.input] / largest for layer in site.readers}
        self.weights, self._squared_norms = {}, {}
        for layer in site.readers:
            matrices = layer.some_rows(SAMPLED_ROWS).cpu()
            self.weights[layer], self._squared_norms[layer] = (
                matrices.abs().amax(3),
                matrices.square().sum((1, 3)).flatten(),
            )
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
        """Return the sum over the readers of noise over signal in their results, if the channels get these `scales`.

        The noise comes from rounding the source's weights, its result, each reader's input and each reader's weights.
        """
        at_source = self._spreads[_source_output(self._site)]
        source_weight_noise = (
            self._own.noise(scales, self._own_format)
            * at_source.mean_square.sum()
            / self._own.mean_square.sum().clamp_min(1e-30)
        )
        source_group, total = self._groups.get(self._site.source), 0.0
        for layer, channels in self._site.readers.items():
            at_input, factors, group = (
                self._spreads[layer.input],
                _at(scales, channels),
                self._groups.get((layer.input, layer.node)),
            )
            upstream_noise = source_weight_noise + at_source.noise(
                scales, source_group.format if source_group and source_group is not group else None
            )
            noise = at_input.noise(factors, self._formats[layer])
            noise += _at(upstream_noise / at_source.mean_square.clamp_min(1e-30), channels, 0) * at_input.mean_square
            error = noise @ self._squared_norms[layer] + self._weight_error(layer, factors, at_input.mean_square)
            total += self._shares[layer] * float(
                error / (at_input.mean_square @ self._squared_norms[layer]).clamp_min(1e-30)
            )
        return total

    def _weight_error(self, layer: Layer, factors: Tensor, mean_square: Tensor) -> Tensor:
        format, groups = layer.weight_point.format, layer.groups
        absmax = self.weights[layer] * factors.view(groups, 1, -1)
        block = format.block_size or absmax.shape[2]
        steps = absmax.unflatten(2, (-1, block)).amax(3) / format.qmax
        steps = steps.max().expand_as(steps) if format.granularity is Granularity.TENSOR else steps
        if format.bits <= LOW_BITS:
            # GPTQ will make up for much of the error on large channels, since the others predict them well.
            mean_square = (
                mean_square * mean_square.median().clamp_min(mean_square.mean() * _LEAST_MAGNITUDE**2)
            ).sqrt()
        powers = (mean_square / factors.square()).view(groups, 1, -1, block).sum(3)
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
