"""The work of `quantize`: from an exported graph through the steps to a measured result."""

import copy
import gc
from dataclasses import replace

from torch import nn
from torch.fx import GraphModule

from opquant.algorithms import schedule
from opquant.algorithms.byte_budget import require_reachable
from opquant.algorithms.joins import uneven
from opquant.algorithms.offers import size_of
from opquant.algorithms.schedule import Allowance
from opquant.algorithms.tolerance import PromoteUntil
from opquant.api import recipe as recipes
from opquant.api.identity import identity_of
from opquant.api.recipe import Recipe
from opquant.api.result import Result, tuned_of
from opquant.api.tuned import Tuned, handover_of, sketches_of
from opquant.calibration.batches import Batches
from opquant.calibration.findings import findings
from opquant.core import constants, memory
from opquant.core.diagnostics import Diagnostic, departures, place, summary
from opquant.core.errors import QuantizationError
from opquant.core.ownership import part_from
from opquant.core.provenance import module_path
from opquant.engine import profile, verdict
from opquant.engine.runner import Runner
from opquant.engine.shares import shares
from opquant.engine.workbench import Setup, Workbench
from opquant.export.float_graph import FLOAT_GRAPH, FloatGraph
from opquant.observers.observer import FINDINGS
from opquant.quantizer import OpQuantizer, adapter, reporting
from opquant.quantizer.handover import HANDOVER
from opquant.quantizer.quantizer import planner_of
from opquant.quantizer.validation import validate
from opquant.report import suggestions


def run(
    model: nn.Module,
    graph: GraphModule,
    quantizer: OpQuantizer,
    data: Batches,
    recipe: Recipe,
    setup: Setup,
    until: PromoteUntil | None,
) -> Result:
    """Run the steps on `graph`, convert it, and return the measured result.

    `graph` shares its tensors with `model`, and the result does not.
    """
    planner, exported = planner_of(quantizer), constants.copy_of(graph)
    adapter.transform(graph, planner)
    del graph.meta[HANDOVER]
    bench = Workbench(graph, planner, data, setup)
    if recipe.strict and (problems := departures(bench.plan.diagnostics)):
        raise QuantizationError(f"With strict=True, {summary(problems, 'a run without it')}")
    if recipe.strict and recipe.effort != "low" and not planner.target.runs_float and (joins := uneven(bench)):
        raise QuantizationError(
            f"With strict=True, {place(joins[0].name, module_path(joins[0]))} cannot be quantized: it joins values of "
            "very different size, and would have to run on the CPU. Return those tensors apart, or name the node in "
            "overrides=."
        )
    if recipe.max_bytes:
        require_reachable(bench, recipe.max_bytes)
    setup.journal.open(lambda: identity_of(bench, recipe, bool(until), setup.objective))
    runner = Runner(bench)
    if recipe.steps is not None:
        schedule.repeat(runner, recipes.recorded_steps(recipe))
    else:
        promote, usual_bits = 0 if until else recipe.promote, recipes.spare_bits_of(recipe)
        schedule.tune(runner, recipe.effort, Allowance(promote, recipe.spare_bits, usual_bits, recipe.max_bytes))
    if until:
        runner.run(until)

    if (size := size_of(bench.plan)) > bench.max_bytes:
        raise QuantizationError(f"The recipe's steps give {size} bytes, more than its max_bytes. Remove the steps.")

    # A score that the search has reached holds only for the ranges that it was reached with.
    result = finish(runner, exported, quantizer, data, recipe, reporting.name_of(model), until is None)
    part_from(model, tuned_of(result).graph)
    return result


def finish(
    runner: Runner,
    exported: GraphModule,
    quantizer: OpQuantizer,
    data: Batches,
    recipe: Recipe,
    name: str,
    may_recalibrate: bool,
    notes: tuple[Diagnostic, ...] = (),
) -> Result:
    """Convert what the steps have left, and judge it against `exported`. `notes` are those of an earlier run."""
    bench, graph, planner = runner.bench, runner.bench.graph, runner.bench.planner
    bench.begin("finish", "convert", 1)
    bench.use_all_samples()
    _free_weights(bench)
    own_shares, no_shares = shares(bench)
    _free_weights(bench)
    measured = profile.measure(bench)
    _free_weights(bench)
    levels = {node: at_op.decibels for node, at_op in measured.items()}
    converted, encodings, measurement, judged, poor, remedies = verdict.judge(
        bench, exported, levels, bool(runner.kept), may_recalibrate
    )
    handover = handover_of(bench, notes)
    converted.meta[FINDINGS] = findings(encodings, forecasts=False)
    found = [*handover.notes, *bench.plan.diagnostics, *validate(converted, planner.target, rules=planner.rules), *poor]
    found += no_shares
    untried = suggestions.untried(
        planner.target, planner.selection.default, recipe.effort, recipe.promote, recipes.spare_bits_of(recipe)
    )
    report = replace(
        reporting.report(planner, bench.plan, found, encodings, measured, own_shares),
        steps=tuple(runner.results),
        objective=bench.objective_said,
        run=reporting.run_of(name, bench.batch_sizes, recipe.effort, recipe.seed),
        suggestions=(*remedies, *untried),
    ).with_measurement(measurement)
    example = data.first[0].map(lambda tensor: tensor.detach().to("cpu", copy=True))
    tuned = Tuned(constants.copy_of(graph), quantizer, handover, copy.deepcopy(encodings.static()), example)
    tuned = replace(tuned, judged=judged, spent=bench.reserve.spent, sketches=sketches_of(graph, bench.all_samples))
    converted.meta[FLOAT_GRAPH] = FloatGraph(tuned.graph, planner.target, recipe.effort != "low")
    return Result(converted, found, report, recipes.with_steps(recipe, runner.kept), tuned)


def _free_weights(bench: Workbench) -> None:
    """Free the cached weights, so that the passes over a large model do not add up their memory."""
    bench.executor.weights.clear()
    if bench.executor.is_streaming:
        gc.collect()  # the codes of a dropped step may hang in a reference cycle
    memory.release()
