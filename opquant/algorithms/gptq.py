"""GPTQ: rounding with error feedback, layer by layer, on inputs from the layers that are already quantized."""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from opquant.algorithms import hessian, yaqa
from opquant.algorithms.clipping import Lapq, tunable
from opquant.algorithms.hessian import Moments
from opquant.algorithms.weight_rounding import Refit, WeightRounding, in_parts
from opquant.analysis.losses import KLDivergence
from opquant.analysis.metrics import decibels
from opquant.analysis.outline import source_of
from opquant.calibration.blueprint import Activation, Weight
from opquant.calibration.encodings import Choice, Choices
from opquant.core import graph as fx
from opquant.core.formats import Granularity
from opquant.core.traits import Trait, has
from opquant.engine.executor import IN_FLOAT, Values
from opquant.engine.fisher import Positions
from opquant.engine.held import on_grids
from opquant.engine.layers import Layer, by_weight
from opquant.engine.simulation import Simulation
from opquant.engine.steps import Step, register
from opquant.engine.streams import Stream, cacheable
from opquant.engine.thresholds import (
    LOW_BITS,
    ONE_CHECK_IN,
    USUAL_BITS,
)
from opquant.engine.workbench import Workbench

# Above this many decibels, the asymmetric fit gains nothing that a task's score shows, and takes twice as long.
_ASYMMETRIC_BELOW = 20.0
_ASYMMETRIC_BITS = USUAL_BITS - 1  # with fewer, the weights' own error leads; a backend may give up one of its 8
# GPTQ removes about half of the weights' error. If they cause less than this share of the loss, it gains under 0.2 dB.
_LEAST_SHARE = 0.1
# The share of a refit that a low-bit weight takes. The whole would shrink it, as any regression on noisy inputs does,
# and those losses add up over the layers.
_REFIT_SHARE = 0.5
_WIDE = 4  # outputs per input, beyond which it is cheaper to refit the inputs than the outputs
_FEWEST_OUTPUTS = 128  # for `yaqa`; a layer with fewer has little freedom, and most of its time goes into each turn
# Positions with less than this share of the mean sensitivity, such as padding, are not drawn as rows of the Hessian.
_NEGLIGIBLE = 0.02
# The cost grows with the cube of the columns, so a wider layer gets a block-diagonal Hessian. At 8 bits, blocks of the
# usual size lose little. At 4 bits they grow up to twice the number of rows, beyond which the Hessian is mostly noise.
_USUAL_COLUMNS, _MOST_COLUMNS = 1200, 2**13


@register
@dataclass(frozen=True)
class Gptq(Step):
    """Round the weights with error feedback, and cancel each layer's remaining mean error in its bias.

    Attributes:
        asymmetric: whether each layer aims at the float model's result, as in GPTAQ, and so also makes up for the
            errors in its input. Otherwise it aims at what its float weights make of that input.
        two_sided: whether the outputs of a low-bit layer also make up for each other's errors, as in YAQA.
    """

    name, cost = "gptq", 6.0
    asymmetric: bool = False
    two_sided: bool = True

    def why_not(self, sim: Simulation, loss: float) -> str | None:
        if self.name in sim.state.steps:
            return "the weights are rounded already"
        bits = {point.name: point.format.bits for point in sim.points.values() if isinstance(point, Weight)}
        narrowest, is_large = min(bits.values(), default=0), sim.context.policy.is_large
        narrow = [layer for layer in sim.layers.values() if layer.weight_point.format.bits <= LOW_BITS]
        if self.asymmetric and not (is_large and narrow and all(layer.taps == 1 for layer in narrow)):
            if not is_large or narrowest < _ASYMMETRIC_BITS or decibels(loss) >= _ASYMMETRIC_BELOW or not tunable(sim):
                return "its asymmetric form is for a large model with low-bit linear layers or coarse activations"
            return "its asymmetric form cannot repair clipped outliers" if Lapq.name in sim.state.steps else None
        if is_large and narrowest > LOW_BITS and (share := sim.loss(sim.quantizing(bits)) / (loss or 1)) < _LEAST_SHARE:
            return f"the weights cause only {share:.0%} of the error"
        return None

    def apply(self, bench: Workbench) -> str | None:
        if not (jobs := _jobs(bench.simulation, self.asymmetric)):
            return None
        rounding = _Rounding(bench, jobs, self)
        for job in bench.simulation.context.progress.track(jobs):
            bench.decide(job.calls[0].node.name, functools.partial(rounding.rounded, job))
        return f"{sum(1 + len(job.siblings) for job in jobs)} weights" + (", asymmetric" if self.asymmetric else "")


class _Job(NamedTuple):
    """Weights that are rounded by one Hessian: the `calls` of one weight, and `siblings` that read the same input."""

    calls: list[Layer]
    siblings: list[Layer]

    @property
    def layers(self) -> list[Layer]:
        """One call of each weight."""
        return [self.calls[0], *self.siblings]

    @property
    def is_narrow(self) -> bool:
        return any(layer.weight_point.format.bits <= LOW_BITS for layer in self.layers)

    @property
    def refits_inputs(self) -> bool:
        """Whether a refit predicts the float inputs from the quantized ones, which serves any number of outputs."""
        return bool(self.siblings) or self.calls[0].outputs // self.calls[0].groups > _WIDE * self.calls[0].columns


class _Rows(NamedTuple):
    """Some positions of a layer's input, as rows for its `Moments`."""

    inputs: Tensor  # quantized
    missed: Tensor  # the wanted result, minus what the float weights make of `inputs`; see `refits_inputs`
    weights: Tensor  # how much each row counts


def _jobs(sim: Simulation, asymmetric: bool) -> list[_Job]:
    """Return the weights that GPTQ can round, in the graph's order, grouped by the Hessian that they need."""
    jobs: dict[object, _Job] = {}
    is_low_bit = any(layer.weight_point.format.bits <= LOW_BITS for layer in sim.layers.values())
    for first, *others in by_weight(sim.layers):
        key = first if others or (asymmetric and not is_low_bit) else _input_of(sim, first)
        if key in jobs:
            jobs[key].siblings.append(first)
        elif _has_scales_by_output(first):
            jobs[key] = _Job([first, *others], [])
    return list(jobs.values())


def _input_of(sim: Simulation, layer: Layer) -> object:
    """Return a key that is equal for layers with the same input rows, such as a query, a key and a value projection."""
    tensor, moves = layer.input, []
    while has(tensor, Trait.RESHAPE | Trait.PERMUTE):
        moves.append((str(fx.value(tensor).shape), tensor.args[1:] if has(tensor, Trait.PERMUTE) else ()))
        tensor = tensor.all_input_nodes[0]
    point = sim.plan.points.get((layer.input, layer.node))
    grid = point and (point.tie if isinstance(point, Activation) else (point.format, sim.encodings.clip(point.name)))
    geometry = str([layer.node.target, layer.shape[1:], layer.columns, *list(fx.arguments(layer.node).values())[3:]])
    return tensor, str(moves), grid, geometry, layer.bias_point is None


def _has_scales_by_output(layer: Layer) -> bool:
    granularity = layer.weight_point.format.granularity
    return (
        not layer.is_transposed
        or granularity is Granularity.TENSOR
        or (granularity is Granularity.CHANNEL and layer.groups == 1)
    )


def _share_without_moves(sim: Simulation) -> float:
    """Return the share of a pass that has the budget's work if reshapes and transposes count for nothing.

    They are half of the elements where linear layers have become convs, and low-bit weights need every sample.
    """
    moved = sum(size for node, size in sim.sizes.items() if has(node, Trait.RESHAPE | Trait.PERMUTE))
    return sum(sim.sizes.values()) / max(sum(sim.sizes.values()) - moved, 1)


def _suits_two_sides(layer: Layer) -> bool:
    format = layer.weight_point.format
    is_plain = layer.groups == 1 and not layer.is_transposed and format.granularity is not Granularity.TENSOR
    return is_plain and format.bits <= LOW_BITS and layer.outputs >= _FEWEST_OUTPUTS


class _Rounding:
    """The rounding of all jobs in turn. It caches the samples' quantized values, and float ones if `asymmetric`."""

    def __init__(self, bench: Workbench, jobs: list[_Job], step: Gptq) -> None:
        self._bench, sim = bench, bench.simulation
        terms = (term for term in sim.objective.terms if isinstance(term.loss, KLDivergence))
        self._logits = {source_of(sim.outputs[term.output]) for term in terms}
        self._is_low_bit, self._on_grids = any(job.is_narrow for job in jobs), on_grids(sim.plan, sim.floats)
        share = _share_without_moves(sim) if self._is_low_bit else 1
        self._samples = cacheable(sim, share, (sim.executor.position[job.calls[0].node] for job in jobs))
        self._rounded = Stream(sim, self._samples, lambda: bench.simulation.quantized)
        self._exact = Stream(sim, self._samples, lambda: IN_FLOAT) if step.asymmetric else None
        single = (layer for job in jobs for layer in job.layers if len(job.calls) == 1)
        two_sided = {layer.node for layer in single if step.two_sided and _suits_two_sides(layer)} - self._logits
        self._gradients = yaqa.Gradients(sim, two_sided, self._samples)
        self._positions = Positions(sim, self._samples if two_sided else ())

    def rounded(self, job: _Job) -> Choices:
        """Round the job's weights, and return the choices of their codes and of their bias offsets."""
        sim, layer, layers = self._bench.simulation, job.calls[0], job.layers
        gradients = [self._gradients.take(member.node) for member in layers]  # which also measures the positions
        self._positions.prepare()
        # If the bias can take the mean error, the weights need only fit the inputs' deviations from their mean.
        subtracts_mean, parts = layer.bias_point is not None and len(job.calls) == 1, self._parts(job)
        fit, check, origin = self._gathered(job, parts, subtracts_mean)
        if fit is None or not (moments := fit if check is None else fit + check).hessian.isfinite().all():
            return {}
        if subtracts_mean:
            fit, check = fit.centred(), check and check.centred()
        generator = sim.context.generator(f"probes {layer.node.name}")
        ridge, separation, damping = hessian.choose_damping(fit, check, layer.taps, generator, not self._is_low_bit)
        ridge = damping if self._is_low_bit and moments.cross.numel() else ridge
        del fit, check
        centred = moments.centred() if subtracts_mean else moments
        # The asymmetric form first changes the float weights, to make up for the errors in their input.
        change = None if ridge is None else hessian.refit(centred, ridge).nan_to_num_(0, 0, 0)
        change = change.mul_(_REFIT_SHARE) if change is not None and self._is_low_bit else change
        coherence = min(self._positions.coherence(call.node) for call in (*job.calls, *job.siblings))
        regularized = hessian.regularized(centred.hessian, layer.taps, separation, damping, coherence)
        mean, missed = origin + moments.inputs / moments.count, moments.missed / moments.count
        rounders = functools.cache(functools.partial(hessian.Rounder, regularized))
        chosen: dict[str, Choice] = {}
        for member, at_outputs in zip(layers, gradients, strict=True):
            is_undersampled_head = member.node in self._logits and member.taps == 1 and moments.count < member.columns
            weight = WeightRounding(
                member,
                rounders(member.weight_point.format),
                regularized.diagonal(0, 1, 2),
                is_undersampled_head,
                sim.context.budget.weights,
                at_outputs,
            )
            # A weight that lies on a grid loses more by leaving it than a refit gains.
            refit = Refit(None if (member.weight, member.node) in self._on_grids else change, missed, job.refits_inputs)
            floor = sim.encodings.floor(member.weight_point)
            chosen[member.weight_point.name], offset = weight.rounded(floor, refit, mean.view(member.groups, -1))
            if subtracts_mean and member.bias_point is not None:
                chosen[member.bias_point.name] = offset
        return chosen

    def _parts(self, job: _Job) -> int:
        """Return the number of independent parts into which the layers' columns are split."""
        layer, sim = job.calls[0], self._bench.simulation
        rows = sim.sizes[layer.node] / layer.outputs * sim.context.relative_size(self._samples)
        most = min(max(2 * rows, _USUAL_COLUMNS), _MOST_COLUMNS) if job.is_narrow else _USUAL_COLUMNS
        if self._exact:  # the asymmetric fit needs the whole Hessian, and a layer that is still split gets none
            most = min(max(2 * rows, _USUAL_COLUMNS), _MOST_COLUMNS) if self._is_low_bit else _MOST_COLUMNS
        channels = layer.columns // layer.taps
        fitting = (parts for parts in range(1, channels + 1) if not channels % parts and layer.columns / parts <= most)
        return next(fitting, channels)

    def _gathered(self, job: _Job, parts: int, subtracts_mean: bool) -> tuple[Moments | None, Moments | None, Tensor]:
        """Return the moments to fit on, the moments to check on, and the origin that both are taken about.

        With `subtracts_mean` the origin is near the inputs' mean, which avoids a cancellation in float32.
        """
        layer, context = job.calls[0], self._bench.simulation.context
        wanted = hessian.ROWS_PER_COLUMN * max(
            layer.columns // parts, _USUAL_COLUMNS
        )  # a narrow layer's rows cost little
        most = math.ceil(wanted / (len(self._samples) * len(job.calls)))
        sums: list[Moments | None] = [None, None]
        waiting: list[list[_Rows]] = [[], []]
        origin = (
            None if subtracts_mean else torch.zeros(layer.groups * parts, layer.columns // parts, device=layer.device)
        )

        def add(side: int) -> None:
            inputs, missed, weights = (
                torch.cat(pieces, pieces[0].dim() // 2) for pieces in zip(*waiting[side], strict=True)
            )
            more, before = Moments.of(inputs, missed, weights), sums[side]
            sums[side], waiting[side] = more if before is None else before + more, []

        def rows_of(index: int) -> list[_Rows]:
            return [self._rows(index, call, job, most, parts) for call in job.calls]

        for index, of_sample in enumerate(context.processes.map(rows_of, range(len(self._samples)))):
            side = int(not (index + 1) % ONE_CHECK_IN)
            for rows in (rows for rows in of_sample if len(rows.weights)):
                origin = rows.inputs.mean(1) if origin is None else origin
                waiting[side].append(rows._replace(inputs=rows.inputs.sub_(origin[:, None])))
            # Adding a few rows at a time to a Hessian would be bound by memory traffic.
            if sum(rows.inputs.nbytes for rows in waiting[side]) > context.budget.weights // 4:
                add(side)
        for side in (side for side in range(2) if waiting[side]):
            add(side)
        return sums[0], sums[1], torch.zeros(()) if origin is None else origin

    def _rows(self, index: int, layer: Layer, job: _Job, most: int, parts: int) -> _Rows:
        """Return up to `most` random rows of the layer's input, from the sample at `index`."""
        sim, sample, edge = self._bench.simulation, self._samples[index], (layer.input, layer.node)

        def reached(stream: Stream) -> Values:
            position = sim.executor.position[layer.node]
            return stream.at(index, position) if layer is job.calls[0] else stream.ahead(index, position)

        windows = layer.windows(sim.executor.operand(edge, rounded := reached(self._rounded), sim.quantized))
        positions = layer.positions(windows)
        weights = torch.stack(
            [self._positions.of(sample, member.node, positions) for member in (layer, *job.siblings)]
        ).mean(0)
        picks = torch.randperm(len(weights), generator=sample.generator(layer.node.name)).to(windows.device)
        picks = picks[weights[picks] > _NEGLIGIBLE][:most]
        inputs = layer.rows(windows, picks)
        if self._exact is None or parts > 1:
            inputs = in_parts(inputs, parts)
            return _Rows(inputs, inputs.new_zeros(*inputs.shape[:2], 0), weights[picks])
        exact = reached(self._exact)
        wanted = layer.rows(layer.windows(sim.executor.operand(edge, exact, IN_FLOAT)), picks)
        if job.refits_inputs:
            return _Rows(inputs, wanted - inputs, weights[picks])
        missed = (wanted - inputs) @ layer.matrices(sim.executor.weights.load(layer.weight)).mT
        if (drift := _drift(sim, layer, exact, rounded, len(weights))) is not None:
            missed += drift[picks].unflatten(1, (layer.groups, -1)).transpose(0, 1)
        return _Rows(inputs, missed, weights[picks])


def _drift(sim: Simulation, layer: Layer, exact: Values, rounded: Values, count: int) -> Tensor | None:
    """Return the error of the shortcut that the layer's result is added to, if that sum is its only use.

    The layer can make up for that error too.
    """
    tensor, ops = layer.node, sim.plan.ops
    while len(readers := fx.readers(tensor)) == 1 and readers[0] in ops and ops[readers[0]].demand.shared:
        tensor = readers[0]
    if len(readers) != 1 or readers[0].target is not torch.ops.aten.add.Tensor:
        return None
    shortcut: Node | None = next((other for other in readers[0].all_input_nodes if other is not tensor), None)
    if shortcut not in exact or not fx.is_float(shortcut):
        return None
    drift = (exact[shortcut] - rounded[shortcut]).movedim(layer.channel_axis if tensor is layer.node else -1, -1)
    fits = (drift.shape[-1], drift.numel()) == (layer.outputs, count * layer.outputs)
    return drift.reshape(count, layer.outputs) if fits else None
