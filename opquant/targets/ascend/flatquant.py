"""FlatQuant: a Kronecker transform before each 4-bit dynamic input, with its inverse in the weights that read it.

One backward pass measures how much each token and each direction matters to the outputs. Each transform is then fitted
by itself, with a scale per channel and a clip ratio; `factors` has the arithmetic.
"""

import functools
import math
import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Node
from torch.nn import functional

from opquant import steps
from opquant.backend import Scheme, add_constant, arguments, inherit, require_number, stored, value
from opquant.steps import IN_FLOAT, Invalidates, Layer, Option, Sample, Simulation, Site, Slot, Step, Stream, Workbench
from opquant.targets.ascend import factors
from opquant.targets.ascend.factors import Rows
from opquant.targets.ascend.layer import TRANSFORM
from opquant.targets.ascend.ops.kronecker import factor_sizes, transform
from opquant.targets.ascend.serving import DYNAMIC
from opquant.validators import Format, Granularity

_WIDEST = 4
_WIDE = Format(8, True, True, Granularity.TOKEN, dynamic=True)
_STANDS_OUT = 2.0  # a tensor gets 8 bits only if that saves this many times the mean; a typical one saves too little
_MOST_TOKENS, _MOST_GRADIENTS = 8192, 1024  # rows per transform, which has only a few thousand numbers to fit
_GRADIENTS_SHARE = 1 / 4  # the share of the activations' budget that the gradients may take


@steps.register
@dataclass(frozen=True)
class FlatQuant(Step):
    """The FlatQuant step, which fits a Kronecker transform to each 4-bit dynamic input.

    Given `spare_bits` per weight, the few layers that lose far more than the rest get 8 bits and no transform instead.
    `updates` is the number of gradient steps per transform.
    """

    name, invalidates, rough, cost = "flatquant", Invalidates.STATISTICS, True, 12.0
    updates: int = 160
    spare_bits: float = 0.0

    def __post_init__(self) -> None:
        require_number("updates", self.updates, 0, math.inf, whole=True)
        require_number("spare_bits", self.spare_bits, 0, 8)

    def apply(self, bench: Workbench) -> str | None:
        sim = bench.simulation
        readers: dict[Node, list[Layer]] = {}
        for layer in bench.layers.values():
            format = sim.plan.ops[layer.node].formats.get("input")
            if format and format.dynamic and format.bits <= _WIDEST and factor_sizes(layer.columns):
                readers.setdefault(layer.input, []).append(layer)
        if not readers or self.name not in sim.state.target.steps:
            return None
        sites = {frozenset(layer.node for layer in site.readers): site for site in steps.sites(sim)}
        flats = [_Flat(calls, sites.get(frozenset(call.node for call in calls))) for calls in readers.values()]
        fitting = _Fitting(sim, flats, self.updates)
        learned = {
            flat: bench.remembered(flat.first.node.name, functools.partial(fitting.learned, flat))
            for flat in sim.context.progress.track(flats, share=0.7)
        }
        wide = _widened(sim, {flat: float(fit["saving"]) for flat, fit in learned.items()}, self.spare_bits)
        bench.widen(wide)
        narrow = {flat: fit for flat, fit in learned.items() if flat.first.node not in wide}
        for flat, fit in narrow.items():
            flat.fold_scales(bench, fit["log_scales"])
        bench.choose(dict(pair for flat, fit in narrow.items() for pair in flat.insert(bench, fit)))
        kept_wide = len(flats) - len(narrow)
        return f"{len(narrow)} transforms" + (f", and {kept_wide} tensors at 8 bits" if kept_wide else "")


def _widened(sim: Simulation, savings: dict["_Flat", float], spare_bits: float) -> dict[Node, Scheme]:
    """Return 8-bit schemes for the layers whose inputs gain far more from them than the rest, within the spare bits.

    All layers that read one tensor are widened together, since a server fuses them.
    """
    least, options = _STANDS_OUT * max(statistics.fmean(savings.values()), 0), {}
    for flat, saving in savings.items():
        if saving > least and all(sim.state.scheme_of(call.node) for call in flat.calls):
            bits = sum(call.shape.numel() for call in flat.calls) * (_WIDE.bits - _WIDEST)
            options[flat] = [Option({}, 0, saving), Option({call.node: DYNAMIC for call in flat.calls}, bits, 0)]
    return steps.schemes_after(list(steps.ranked(options, steps.bits_left(sim, spare_bits))))


class _Flat:
    """The layers that read one tensor, and so share one transform.

    The tensor's channels are scaled too, if the scales can be folded into the op that produces it.
    """

    def __init__(self, calls: list[Layer], site: Site | None) -> None:
        self.calls, self.first, self._site = calls, calls[0], site
        self.channels, self.scales = torch.full((self.first.columns,), -1), len(site.free) if site else 0
        if site is not None:
            indices = next(read for reader, read in site.readers.items() if reader.node is self.first.node)
            self.channels = indices.where(site.free[indices], -1)

    def fold_scales(self, bench: Workbench, log_scales: Tensor) -> None:
        if self._site is not None:
            source, scales = self._site.source, log_scales.cpu().exp().where(self._site.free, 1)
            steps.rescale(bench, source, bench.layers.get(source), None, scales)

    def insert(self, bench: Workbench, learned: dict[str, Tensor]) -> Iterator[tuple[str, float]]:
        """Insert the learned transform and fold its inverse into the weights.

        Yield each new edge's name and clip ratio.
        """
        # Both 16-bit types hold these factors exactly.
        sim = bench.simulation
        left, right = (learned[side].to(sim.context.device).bfloat16().half().float() for side in ("left", "right"))
        scales = factors.spread(learned["log_scales"].cpu(), self.channels).to(sim.context.device)
        tensor, first = bench.draft(self.first.input), bench.draft(self.first.node)
        graph = first.graph.owning_module
        assert graph is not None
        with graph.graph.inserting_before(first):
            constants = [
                add_constant(graph, f"{first.name}_{side}", x.to(value(tensor).device))
                for side, x in (("left", left), ("right", right))
            ]
            flat = graph.graph.create_node("call_function", TRANSFORM, (tensor, *constants), name=f"{first.name}_flat")
        flat.meta["val"] = value(tensor)
        inherit(flat, first)
        for call in self.calls:
            weight = stored(arguments(layer := bench.draft(call.node))["weight"], device=sim.context.device) * scales
            bench.replace_constant(call.node, "weight", transform(weight, left.inverse().T, right.inverse().T))
            layer.replace_input_with(tensor, flat)
            yield steps.edge_name(flat, call.node), float(learned["clip"])


class _Sensitivity(NamedTuple):
    """What one sample's gradients say about the layers of one transform."""

    tokens: Tensor  # per token, the squared norm of its gradient times its own squared norm
    gradients: Tensor  # sums of the input's gradients, with random signs so that they keep their covariance
    outputs: Tensor  # the squared gradient of each output of the layers


class _Fitting:
    """The fitting of all transforms. Call `learned` for them in the graph's order, from all processes together."""

    def __init__(self, sim: Simulation, flats: list[_Flat], updates: int) -> None:
        self._sim, self._flats, self._updates = sim, flats, updates
        self._samples = steps.cacheable(sim, 1, (sim.executor.position[flat.first.node] for flat in flats))
        self._stream = Stream(sim, self._samples, lambda: IN_FLOAT)
        row = sum(flat.first.columns for flat in flats) * torch.bfloat16.itemsize
        self._gradients = math.ceil(
            min(_MOST_GRADIENTS, _GRADIENTS_SHARE * sim.context.budget.activations / row) / len(self._samples)
        )

    def learned(self, flat: _Flat) -> dict[str, Tensor]:
        sim, first, generator = self._sim, flat.first, self._sim.context.generator(flat.first.node.name)
        measured, indices = (
            [by_name.pop(first.node.name) for by_name in self._sensitivities],
            flat.channels.to(sim.context.device),
        )
        picks = sim.context.processes.map(
            lambda index: self._tokens(index, first, measured[index].tokens), range(len(measured))
        )
        tokens = Rows.of(*map(torch.cat, zip(*picks, strict=True)))
        # The noise of the input propagates along the gradients, and that of each weight row along its own output.
        outputs = torch.stack([sample.outputs for sample in measured]).mean(0).to(sim.context.device)
        weights = torch.cat([call.values() for call in flat.calls]) * (outputs + (not outputs.any())).sqrt()[:, None]
        gradients = torch.cat([sample.gradients for sample in measured]).to(weights)
        readers = Rows.of(torch.cat([rows / rows.norm().clamp_min(1e-30) for rows in (gradients, weights)]))

        shape, format = factor_sizes(first.columns), sim.plan.ops[first.node].formats["input"]
        assert shape and format
        best = factors.start(tokens.evened(), readers, shape, indices, flat.scales, generator)
        best = factors.descend(best, tokens.evened(), readers, indices, self._updates, generator)
        clip = factors.best_clip(best, tokens, indices, format, generator)
        plain = factors.Transform(torch.zeros_like(best.log_scales), *(torch.eye(size).to(weights) for size in shape))
        narrow, wide = (
            factors.noise(candidate, tokens, readers, indices, *rounding, generator)
            for candidate, rounding in ((best, (format, clip)), (plain, (_WIDE, 1.0)))
        )
        return vars(best) | {"clip": torch.tensor(clip), "saving": torch.tensor(narrow - wide, dtype=torch.float64)}

    def _tokens(self, index: int, layer: Layer, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Return an evenly spaced subset of the layer's input vectors for one sample, with their weights."""
        rows = self._stream.at(index, self._sim.executor.position[layer.node])[layer.input].reshape(-1, layer.columns)
        every = max(len(rows) * len(self._samples) // _MOST_TOKENS, 1)
        return rows[::every], weights[::every] if len(weights) else torch.zeros(len(rows))[::every]

    @functools.cached_property
    def _sensitivities(self) -> list[dict[str, _Sensitivity]]:
        passes = self._sim.context.processes.map(self._measured, self._samples)
        return list(self._sim.context.progress.track(passes, len(self._samples), 0.3))

    def _measured(self, sample: Sample) -> dict[str, _Sensitivity]:
        """Return each transform's sensitivity on one sample, by the name of its first layer.

        Where no gradient arrives, the sensitivity is zero.
        """
        sim, calls = self._sim, [call for flat in self._flats for call in flat.calls]
        inputs: dict[Node, tuple[Tensor, Tensor]] = {}
        outputs = {call.node: torch.zeros(call.outputs) for call in calls}

        def note(slot: Slot, values: Tensor, gradient: Tensor) -> None:
            rows = gradient.reshape(-1, gradient.shape[-1]).nan_to_num(0, 0, 0)
            if isinstance(slot, Node):
                outputs[slot] = rows.square().sum(0).cpu()
            else:
                total = rows.cpu() + inputs[slot[0]][1] if slot[0] in inputs else rows.cpu()
                inputs[slot[0]] = values.norm(dim=-1).flatten().cpu(), total

        slots: set[Slot] = {*outputs, *((call.input, call.node) for call in calls)}
        steps.backward(sim, sample, slots, note)
        sensitivities = {}
        for flat in self._flats:
            lengths, gradients = inputs.get(flat.first.input, (torch.zeros(0), torch.zeros(0, flat.first.columns)))
            weights = (gradients.norm(dim=1) * lengths).square()
            evened = Rows.of(gradients, weights).evened() if weights.any() else Rows(gradients, weights)
            signs = torch.randint(2, weights.shape, generator=sample.generator("signs")) * 2 - 1
            rows = evened.directions * (evened.weights.sqrt().float() * signs)[:, None]
            sums = (
                functional.pad(rows, (0, 0, 0, -len(rows) % self._gradients)).unflatten(0, (-1, self._gradients)).sum(0)
            )
            sensitivities[flat.first.node.name] = _Sensitivity(
                weights, sums.bfloat16(), torch.cat([outputs[call.node] for call in flat.calls])
            )
        return sensitivities
