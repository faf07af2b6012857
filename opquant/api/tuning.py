"""The work of `quantize`: from an exported graph through the steps to a measured result."""

import copy
import gc
from dataclasses import replace

from torch import nn
from torch.fx import GraphModule

from opquant.algorithms import scale_distillation
from opquant.algorithms.bit_allocation import Promote, require_reachable
from opquant.algorithms.joins import uneven_joins
from opquant.algorithms.keeping import KeepCodes
from opquant.algorithms.presets import PRESETS, Allowance, Entry
from opquant.api import recipe as recipes
from opquant.api import recipe_migration
from opquant.api.examples import Samples, sketches_of
from opquant.api.identity import identity_of
from opquant.api.recipe import Recipe
from opquant.api.result import Result, state_of
from opquant.calibration.batches import Batches
from opquant.calibration.findings import findings
from opquant.core import constants, memory
from opquant.core.diagnostics import departures, place, summary
from opquant.core.errors import QuantizationError
from opquant.core.ownership import part_from
from opquant.core.provenance import module_path
from opquant.engine.context import Setup
from opquant.engine.held import on_grids
from opquant.engine.offers import size_of
from opquant.engine.runner import Runner
from opquant.engine.simulation import Simulation
from opquant.engine.starting import start
from opquant.engine.steps import Invalidates
from opquant.export.lineage import LINEAGE, Lineage
from opquant.judging import attribution, profile, remedies, verdict
from opquant.observers.observer import FINDINGS
from opquant.planning.planner import Planner
from opquant.quantizer import OpQuantizer, adapter, reporting
from opquant.quantizer.handover import HANDOVER
from opquant.quantizer.quantizer import planner_of
from opquant.quantizer.validation import validate


def run(
    model: nn.Module,
    exported: GraphModule,
    quantizer: OpQuantizer,
    data: Batches,
    recipe: Recipe,
    setup: Setup,
    until: Promote | None,
) -> Result:
    """Run the steps on a copy of `exported`, convert it, and return the measured result.

    `exported` shares its tensors with `model`, and the result does not.
    """
    runner = Runner(start(rewritten(exported, planner := planner_of(quantizer)), planner, data, setup))
    _require_feasible(runner.simulation, recipe)
    setup.journal.open(lambda: identity_of(runner.simulation, recipe, bool(until)))
    if recipe.steps is None:
        _run_preset(runner, recipe, may_promote=until is None)
    else:
        _repeat(runner, recipe)
    if until:
        runner.run(until)

    if (size := size_of(runner.simulation.plan)) > setup.max_bytes:
        raise QuantizationError(f"The recipe's steps give {size} bytes, more than its max_bytes. Remove the steps.")

    # A score that the search has reached holds only for the ranges that it was reached with.
    result = finish(runner, exported, quantizer, data, recipe, reporting.name_of(model), until is None)
    part_from(model, state_of(result).graph)
    return result


def _run_preset(runner: Runner, recipe: Recipe, may_promote: bool) -> None:
    """Try the steps of the recipe's effort."""
    promote = recipe.promote if may_promote else 0.0
    allowed = Allowance(promote, recipes.spare_bits_of(recipe), recipe.spare_bits, recipe.max_bytes)
    entries = list(PRESETS[recipe.effort](runner.simulation.state.target, allowed))
    if on_grids(runner.simulation.plan, runner.simulation.floats):
        entries.insert(0, Entry(KeepCodes(), always=True))
    runner.simulation.context.progress.expect(sum(step.cost for step, *_ in entries))
    for step, always, outdone in entries:
        if not (outdone and scale_distillation.suits(runner.simulation)):
            runner.run(step, may_decline=not always)


def _repeat(runner: Runner, recipe: Recipe) -> None:
    """Run just the steps that the recipe records. One that widens takes its recorded nodes, if it has any."""
    recorded, names = recipes.recorded_steps(recipe), [step.name for step in recipe.steps or ()]
    runner.report("recipe", list(recipe_migration.notes(names, runner.simulation.executor.output)))
    runner.simulation.context.progress.expect(sum(step.cost for step, _ in recorded))
    for step, nodes in recorded:
        if step.invalidates is Invalidates.PLAN and nodes:
            runner.run(step, judged=False, nodes=nodes)
        else:
            runner.run(step, judged=not step.adds_ops)


def rewritten(exported: GraphModule, planner: Planner) -> GraphModule:
    """Return a copy of the graph in the ops that the target has, without the tensors that the rewrites replaced."""
    adapter.transform(graph := constants.copy_of(exported), planner)
    del graph.meta[HANDOVER]
    return constants.copy_of(graph)


def _require_feasible(sim: Simulation, recipe: Recipe) -> None:
    """Refuse, before any step has taken time, a run that cannot meet `strict` or `max_bytes`."""
    if recipe.strict and (problems := departures(sim.plan.diagnostics)):
        raise QuantizationError(f"With strict=True, {summary(problems, 'a run without it')}")
    if recipe.strict and recipe.effort != "low" and not sim.state.target.runs_float and (joins := uneven_joins(sim)):
        raise QuantizationError(
            f"With strict=True, {place(joins[0].name, module_path(joins[0]))} cannot be quantized: it joins values of "
            "very different size, and would have to run on the CPU. Return those tensors apart, or name the node in "
            "overrides=."
        )
    if recipe.max_bytes:
        require_reachable(sim, recipe.max_bytes)


def finish(
    runner: Runner,
    exported: GraphModule,
    quantizer: OpQuantizer,
    data: Batches,
    recipe: Recipe,
    name: str,
    may_recalibrate: bool,
) -> Result:
    """Convert the runner's state, judge it against the float graph `exported`, and return the result."""
    runner.use_all_samples()
    sim, context, planner = runner.simulation, runner.simulation.context, runner.simulation.state.planner
    context.progress.stage("convert", 1)
    _free_weights(sim)
    costs, no_shares = attribution.measure(sim)
    _free_weights(sim)
    measured = profile.measure(sim)
    _free_weights(sim)
    converted, state, encodings, measurement, judged, poor, cures = verdict.judge(sim, exported, costs, may_recalibrate)
    converted.meta[FINDINGS] = findings(encodings, forecasts=False)
    converted.meta[LINEAGE] = Lineage(state.target, state, recipe.effort != "low")
    invalid = validate(converted, state.target, rules=planner.rules)
    all_findings = [*state.notes, *state.plan.diagnostics, *invalid, *poor, *no_shares]
    untried = remedies.untried(
        state.target, planner.selection.default, recipe.effort, recipe.promote, recipes.spare_bits_of(recipe)
    )
    report = replace(
        reporting.report(planner, state.plan, all_findings, encodings, measured, attribution.shares(sim.plan, costs)),
        steps=tuple(runner.results),
        objective=context.criterion.description,
        run=reporting.run_of(name, context.batch_sizes, recipe.effort, recipe.seed),
        suggestions=(*cures, *untried),
    ).with_measurement(measurement)
    example = data.first[0].map(lambda tensor: tensor.detach().to("cpu", copy=True))
    samples = Samples(example, False, sketches_of(state.graph, context.all_samples), judged, context.reserve.spent)
    static = copy.deepcopy(encodings.static())
    return Result(
        converted, all_findings, report, recipes.with_steps(recipe, runner.kept), state, quantizer, static, samples
    )


def _free_weights(sim: Simulation) -> None:
    """Free the cached weights, so that the passes over a large model do not add up their memory."""
    sim.executor.weights.clear()
    if sim.executor.is_streaming:
        gc.collect()  # the codes of a dropped step may hang in a reference cycle
    memory.release()
