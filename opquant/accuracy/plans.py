"""Which steps `quantize` takes."""

from collections.abc import Callable

from opquant.accuracy import ranges
from opquant.accuracy.tuner import SPARE_BITS, Tuner
from opquant.quantizer.recipe import Decision, Recipe
from opquant.report.data import Step

_PROMISING = 0.3  # decibels


def tune(tuner: Tuner, recipe: Recipe, promotes: bool) -> None:
    spare_bits = SPARE_BITS * (not recipe.strict) if recipe.spare_bits is None else recipe.spare_bits
    if recipe.steps is not None:
        for decision in recipe.steps:
            _repeat(tuner, decision, spare_bits)
        return
    if recipe.effort != "low":
        tuner.rotate()
        tuner.rotate_shortcuts(spare_bits)
        tuner.equalize()
        if tuner._bench.quantizer.target.kronecker_sizes:
            tuner.flatten()
        tuner.widen_weights(spare_bits)
    # The later steps on ranges cost more, and pay only where the ranges show that they matter.
    ranges_matter = recipe.effort != "low" and tuner.weigh_ranges().gain > _PROMISING
    if ranges_matter or (recipe.effort != "low" and ranges.has_outliers(tuner._bench)):
        ranges_matter |= tuner.search_ranges().gain > _PROMISING
    # After those, so that the wide formats go where no range helps.
    if promotes and recipe.promote:
        tuner.promote(recipe.promote)
    if recipe.effort == "low":
        return
    tuner.round_weights()
    if recipe.effort == "high":
        tuner.round_weights(refit=True)
    if ranges_matter:
        tuner.learn_ranges()
        # Fitted to a few confident scores, a model loses on the inputs that are hard to decide.
        if not tuner._bench.has_few_outputs:
            tuner.refine_ranges()
    else:
        tuner.correct_biases()
    if recipe.effort == "high":
        tuner.learn_rounding()


def _repeat(tuner: Tuner, decision: Decision, spare_bits: float) -> Step:
    if decision.name in ("widen_weights", "promote", "promote_until"):
        return tuner._widen(decision.name, decision.nodes)
    if decision.name == "rotate_shortcuts":
        return tuner._add_shortcuts(spare_bits)
    if decision.name == "refit_weights":
        return tuner.round_weights(refit=True)
    step: Callable[[], Step] = getattr(tuner, decision.name)
    return step()
