"""Starting a run: reading the batches, and choosing the policy and the criterion that suit the model."""

import functools
from dataclasses import replace

from torch.fx import GraphModule

from opquant.analysis.outline import Outline
from opquant.analysis.tasks import ROWS_TO_TELL
from opquant.calibration import statistics
from opquant.calibration.batches import Batches
from opquant.calibration.blueprint import Activation
from opquant.core import constants
from opquant.core import graph as fx
from opquant.engine import intake, outputs, samples, shifts
from opquant.engine.batching import with_batching
from opquant.engine.context import Context, Criterion, Policy, Setup
from opquant.engine.executor import Executor
from opquant.engine.float_model import FloatModel, executor_for, measure_sizes
from opquant.engine.reading import source_of
from opquant.engine.reserving import Reserve, call_of, reserve
from opquant.engine.simulation import Simulation
from opquant.engine.thresholds import LOW_BITS, MEDIUM_SHARE, ONE_CHECK_IN, USUAL_BITS
from opquant.planning.planner import Planner
from opquant.planning.state import State

_HEAD_LAYERS = 2  # the last layer alone is too few: it mostly reads the same few numbers that it writes
_FEWEST_JUDGED = 256  # with fewer output values in all validation samples, the head's inputs are judged too


def start(graph: GraphModule, planner: Planner, batches: Batches, setup: Setup) -> Simulation:
    """Plan a rewritten graph, read the batches, and return the simulation that the first step works on."""
    plan = planner.plan(graph)
    planner.require_given(plan)
    for name, node in plan.constant_nodes.items():
        if not isinstance(point := plan.blueprint.points[name], Activation):
            statistics.require_finite(point, fx.held(node))
    sim = _with_samples(State(graph, planner, plan), batches, setup)
    return _with_criterion(_with_shortcuts(sim, is_quick=True) if setup.fast else sim, setup.objective)


def resume(state: State, batches: Batches, setup: Setup) -> Simulation:
    """Return a simulation on new batches that goes on from the final `state` of an earlier run."""
    sim = _with_shortcuts(_with_samples(state, batches, setup), is_quick=False)
    sim = sim.choosing(shifts.absorbed(sim.plan, sim.encodings, sim.all_layers, undo=True).choices)
    return _with_criterion(sim, setup.objective)


def resume_to_judge(state: State, batches: Batches, setup: Setup, has_reference: bool) -> Simulation:
    """Return a simulation of a final `state` in which the batches serve only the verdict.

    It takes as many of them as there is room for their outputs.
    """
    sim = resume(state, batches, setup)
    context, seen = sim.context, set[int]()
    held, outline = list(context.all_samples), with_batching(context.outline, sim.executor, context.all_samples)
    judged = [(sample, call_of(sample, outline, seen)) for sample in held[: sim.room_for_outputs]]
    reserved = Reserve(held, judged, spent=setup.spent, source=source_of(state.graph, outline, batches, setup.spent))
    return replace(sim, context=replace(context, outline=outline, reserve=reserved, has_reference=has_reference))


def _with_samples(state: State, batches: Batches, setup: Setup) -> Simulation:
    """Read the batches, and split them into those for the verdict, those to learn from and those to judge by."""
    graph, device = state.graph, setup.device or fx.device_of(state.graph)
    executor = Executor(graph, device, setup.budget)
    setup.progress.stage("read the batches", 0.2)
    held, unheld, batch_sizes = intake.taken_in(
        graph, state.plan, executor, batches, setup.seed, setup.budget.samples, setup.progress
    )
    outline, reserved, runs = Outline.of(graph), Reserve(held), functools.partial(intake.runs, executor)
    if setup.reserves:
        outline = with_batching(outline, executor, held)
        # Steps need one batch to learn from and one to be checked on.
        reserved = reserve(held, outline, runs, 2 if setup.fast else 1, setup.spent)
    sizes = measure_sizes(executor, reserved.left[0])
    fit, validation = samples.split(reserved.left, runs)
    context = Context(
        seed=setup.seed,
        device=device,
        budget=setup.budget,
        progress=setup.progress,
        journal=setup.journal,
        processes=batches.processes,
        max_bytes=setup.max_bytes,
        batch_sizes=batch_sizes,
        outline=outline,
        all_samples=held,
        reserve=reserved,
        work_per_input=sum(sizes.values()) / max(reserved.left[0].elements, 1),
        fit=fit,
        criterion=Criterion(setup.objective),
    )
    # Where the steps use only a part of much data, they are judged on a like part.
    context = replace(context, all_validation=validation and context.fit_subset(1 / (ONE_CHECK_IN - 1), validation))
    return Simulation.of(context, state, FloatModel(executor, sizes, unheld))


def _with_shortcuts(sim: Simulation, is_quick: bool) -> Simulation:
    """Return the simulation under the policy for a large model, unless a pass over all samples costs little."""
    context, graph, layers = sim.context, sim.state.graph, sim.all_layers.values()
    if context.work(context.reserve.left) <= context.budget.free_work:
        return sim
    most = intake.pack_size(sim.executor, layers, sim.points, sim.sizes, context.budget)
    # A medium share of the samples must fill a pack. The user's own objective expects unpacked batches.
    pack_size = 1 if callable(context.criterion.spec) else max(min(most, int(len(context.fit) * MEDIUM_SHARE)), 1)
    narrow = sum(layer.shape.numel() for layer in layers if layer.weight_point.format.bits <= LOW_BITS)
    skips_wide = 2 * narrow > sum(layer.shape.numel() for layer in layers)
    context = replace(
        context,
        fit=samples.packed(context.fit, pack_size),
        all_validation=samples.packed(context.all_validation, pack_size),
        policy=Policy(is_large=True, is_quick=is_quick, pack_size=pack_size, skips_wide=skips_wide),
    )
    widest = max((layer.weight_point.format.bits for layer in layers), default=32)
    # The errors of float16 lie 30 dB below those of 8-bit weights.
    if sim.executor.is_streaming and widest <= USUAL_BITS and constants.is_borrowing(graph):
        constants.borrow(graph, halves=True)
    sim.executor.weights.clear()
    return Simulation.of(context, sim.state, replace(sim.floats, executor=executor_for(sim.state, context)))


def _with_criterion(sim: Simulation, spec: outputs.ObjectiveSpec) -> Simulation:
    """Choose a loss for each output. Every process chooses from the same few samples, and so gets the same."""
    context, seen, rows = sim.context, [], 0
    for sample in (*context.all_validation, *context.fit):
        seen.append(sim.executor.outputs(sim.executor.run(sample)))
        rows += max((output.shape[:-1].numel() for output in seen[-1]), default=1)
        if rows >= ROWS_TO_TELL:
            break
    terms, description = outputs.terms(sim.outline, sim.outputs, seen, outputs.MSE if callable(spec) else spec)
    if callable(spec):
        criterion = Criterion(spec, terms, "your own function")
    else:
        values = sum(sim.sizes.get(output, 0) for output in sim.outputs)
        has_few = values * context.relative_size(context.all_validation or context.fit) < _FEWEST_JUDGED
        own = [node.name for node in sim.all_layers if node.name not in sim.state.added]
        criterion = Criterion(spec, terms, description, own[-_HEAD_LAYERS:] if has_few else ())
    return replace(sim, context=replace(context, criterion=criterion))
