"""Which steps `quantize` takes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from opquant.algorithms.bias_correction import CorrectBiases
from opquant.algorithms.byte_budget import FitBytes
from opquant.algorithms.clipping import SearchRanges, WeighRanges, has_outliers, tunable
from opquant.algorithms.equalization import Equalize
from opquant.algorithms.gates import EqualizeGates
from opquant.algorithms.gptq import RefitWeights, RoundWeights
from opquant.algorithms.heads import RotateHead, tall_layers
from opquant.algorithms.joins import JoinInFloat, uneven
from opquant.algorithms.keys import CenterKeys
from opquant.algorithms.layer_scale import FoldScales, foldable
from opquant.algorithms.mixed_precision import Promote
from opquant.algorithms.reconstruction import (
    LearnRanges,
    LearnRounding,
    RefineRanges,
    affordable_updates,
    trains_as_one,
)
from opquant.algorithms.rotation import Rotate
from opquant.algorithms.shortcuts import RotateShortcuts
from opquant.algorithms.widening import WidenWeights
from opquant.calibration.blueprint import Activation, Dynamic
from opquant.engine import steps
from opquant.engine.runner import Runner
from opquant.engine.simulation import Simulation
from opquant.engine.steps import Invalidates, Step
from opquant.report.data import StepResult

_FIRST_UPDATES = 20  # per block; training the whole model afterwards makes up for any more
_HIGH_UPDATES = 200  # updates of the whole model at high effort
_PROMISING = 0.3  # decibels that a step on ranges must gain for the costlier ones to be tried
_REFITTED_BELOW = 20.0  # decibels; above them, refitting gains nothing that a task's score shows
# GPTQ is skipped if the weights cause less than this share of the loss. It removes about half of their error, so at
# this share it gains 0.2 dB.
_LEAST_WEIGHTS_SHARE = 0.1


@dataclass(frozen=True)
class Allowance:
    """What the steps may spend. `spare_bits` is the user's own figure, and `usual_bits` is the default without one."""

    promote: float
    spare_bits: float | None
    usual_bits: float
    max_bytes: int | None


def tune(runner: Runner, effort: str, allowed: Allowance) -> None:
    """Choose and run the steps for `effort`, within what is `allowed`."""
    is_high = effort == "high"
    promotion = [Promote(allowed.promote)] if allowed.promote else []
    fitting: list[Step] = [FitBytes(allowed.max_bytes, allowed.spare_bits)] if allowed.max_bytes else []
    if effort == "low":
        for step in (*fitting, *promotion):
            runner.run(step)
        return
    if uneven(runner.simulation):
        runner.run(JoinInFloat())
    spare_bits = allowed.usual_bits if allowed.spare_bits is None else allowed.spare_bits
    # Ascend's checkpoints hold the model's own modules, so no op may go or come. FlatQuant transforms the head too.
    flattens = runner.simulation.state.target.kronecker_sizes is not None
    folding = [FoldScales()] if not flattens and foldable(runner.simulation) else []
    rotated = [runner.run(step) for step in (*folding, CenterKeys(), Rotate())][-1].kept
    first: list[Step] = [RotateShortcuts(spare_bits)]
    first += [RotateHead(spare_bits)] if not (rotated or flattens) and tall_layers(runner.simulation) else []
    first += [EqualizeGates(runner.simulation.state.target.spare_activations)] if spare_bits else []
    # After a rotation, equalization gains such a model a tenth of a decibel for a tenth of the time.
    first += (
        [Equalize()]
        if is_high
        or (not runner.simulation.context.policy.is_large)
        or not rotated
        or not _has_only_narrow_weights(runner.simulation)
        else []
    )
    first += [steps.build("flatten", {"spare_bits": 0.0 if fitting else spare_bits})] if flattens else []
    first += [*(fitting or [WidenWeights(spare_bits)]), WeighRanges()]
    # Promotion follows the steps on ranges, so that the wide formats go where no range helps.
    middle = [*promotion, RoundWeights(0 if is_high else _LEAST_WEIGHTS_SHARE), *[RefitWeights()] * is_high]
    last = [LearnRounding()] * is_high
    runner.simulation.context.progress.expect(
        sum(step.cost for step in (*first, SearchRanges(), *middle, CorrectBiases(), *last))
    )
    weighed = [runner.run(step) for step in first][-1]
    # The other steps on ranges cost more. They pay where outliers stretch a range, and on a small model cost nothing.
    ranges_matter = (_trains_for_free(runner.simulation) or is_high) and weighed.gain > _PROMISING
    searched = runner.run(SearchRanges()) if ranges_matter or has_outliers(runner.simulation) else weighed
    ranges_matter |= searched is not weighed and searched.gain > _PROMISING
    learning = _learning(runner.simulation, is_high) if ranges_matter else [CorrectBiases()]
    if not is_high and _wants_refitting(runner.simulation, searched):
        middle, learning = [*promotion, RefitWeights()], [CorrectBiases()]
    runner.simulation.context.progress.expect(sum(step.cost for step in (*middle, *learning, *last)))
    for step in (*middle, *learning, *last):
        if not runner.run(step).kept and isinstance(step, RefitWeights) and not is_high:
            runner.run(RoundWeights(_LEAST_WEIGHTS_SHARE))


def _trains_for_free(sim: Simulation) -> bool:
    """Tell whether training the ranges takes negligible time.

    Having little data is not enough for that, since the number of updates does not shrink with it.
    """
    return (not sim.context.policy.is_large) and sum(
        sim.sizes.values()
    ) * LearnRanges().updates <= sim.context.budget.free_work


def _has_only_narrow_weights(sim: Simulation) -> bool:
    """Tell whether some weights have 4 bits or fewer, and all activations have 16."""
    activations = (point.format.bits for point in sim.points.values() if isinstance(point, Activation | Dynamic))
    return min(activations, default=16) >= 16 and any(
        layer.weight_point.format.bits <= 4 for layer in sim.layers.values()
    )


def _wants_refitting(sim: Simulation, latest: StepResult) -> bool:
    """Tell whether much is lost in the activations, and not to a few outliers, which a linear fit cannot repair."""
    is_outliers = latest.name == SearchRanges.name and latest.gain > _PROMISING
    has_narrow_weights = any(layer.weight_point.format.bits < 8 for layer in sim.layers.values())
    is_poor = max(latest.before, latest.after) < _REFITTED_BELOW
    return (
        is_poor and bool(tunable(sim)) and not ((not sim.context.policy.is_large) or is_outliers or has_narrow_weights)
    )


def _learning(sim: Simulation, is_high: bool) -> list[Step]:
    """Return the steps that train the ranges: block by block, and then as a whole where that suits the model."""
    # Fitted to a few confident scores, a whole model loses on the inputs that are hard to decide.
    if sim.context.criterion.head or not trains_as_one(sim):
        return [LearnRanges()]
    if not (is_high or _trains_for_free(sim) or affordable_updates(sim)):
        return [LearnRanges()]
    if is_high:
        return [LearnRanges(), RefineRanges(_HIGH_UPDATES)]
    return [LearnRanges() if _trains_for_free(sim) else LearnRanges(_FIRST_UPDATES), RefineRanges()]


def repeat(runner: Runner, recorded: Sequence[tuple[Step, Mapping[str, str]]]) -> None:
    """Run just the `recorded` steps of a recipe, each of which comes with the nodes that it has widened.

    A step that widens takes those nodes, and chooses its own if there are none. A step that adds nodes adds them
    whatever it gains, since later steps may name them.
    """
    runner.simulation.context.progress.expect(sum(step.cost for step, _ in recorded))
    for step, nodes in recorded:
        widens = step.invalidates is Invalidates.PLAN and bool(nodes)
        runner.run(step, judged=not (widens or step.adds_ops), nodes=nodes if widens else None)
