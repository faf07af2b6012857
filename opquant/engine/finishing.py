"""From a simulation to the final state, whose encodings the converted graph gets."""

from dataclasses import replace

from torch.fx import GraphModule

from opquant.calibration.statistics import Calibration
from opquant.engine import passing, shifts
from opquant.engine.calibrating import Collector
from opquant.engine.reserving import Reserve
from opquant.engine.simulation import Simulation
from opquant.export.emit import emit
from opquant.planning.state import State


def on_all_samples(sim: Simulation) -> Simulation:
    """Return the simulation with ranges and losses from all samples, instead of the quick subset."""
    quick = sim.context
    if not quick.policy.is_quick:
        return sim
    context = replace(quick, policy=replace(quick.policy, is_quick=False))
    floats = sim.floats
    # Without ranges, only the validation samples would change. Twice as many are not worth another float reference.
    if not sim.needs_ranges and 2 * len(quick.validation) >= len(context.validation):
        context = replace(context, all_validation=quick.all_validation and quick.validation)
    else:
        floats = floats.without_objective()
    return Simulation.of(context, replace(sim.state, calibration=Calibration()), floats)


def with_reserve(sim: Simulation) -> Simulation:
    """Return the simulation with ranges that also cover the samples which were set aside for the verdict.

    A range that a step has chosen is dropped where those samples exceed the earlier extremes.
    """
    context, before, calibration = sim.context, sim.encodings.ranges, Calibration()
    if context.reserve.is_whole and not before.calibration.foreign:
        collector, processes = Collector(sim.plan, Calibration()), context.processes
        reserved = [sample for sample, _ in context.reserve.reserved]
        collector.collect(sim.executor, reserved[processes.rank :: processes.size])
        calibration = before.calibration + collector.total(processes)[0]
    on_everything = replace(context, reserve=Reserve(list(context.all_samples)))
    after = Simulation.of(on_everything, replace(sim.state, calibration=calibration), sim.floats).encodings.ranges
    ties = sim.plan.blueprint.ties
    choices = {
        name: choice
        for name, choice in sim.state.choices.items()
        if not isinstance(choice, tuple) or after.extremes(ties[name]) == before.extremes(ties[name])
    }
    return Simulation.of(context, replace(sim.state, calibration=after.calibration, choices=choices), sim.floats)


def finalized(sim: Simulation) -> Simulation:
    """Return the simulation with the encodings to convert with. `sim` must be calibrated on all samples.

    A tensor that passes between methods gets one encoding, and the biases make up for the norms' rounded shifts.
    """
    shared = passing.shared(sim.state.graph, sim.plan, sim.encodings)
    return sim.choosing(shifts.absorbed(sim.plan, shared, sim.all_layers).choices)


def final_state(final: Simulation) -> State:
    """Return the state that a result keeps: that of a `finalized` simulation, with complete statistics."""
    return replace(final.state, calibration=final.encodings.ranges.calibration)


def converted(sim: Simulation) -> GraphModule:
    """Return the converted graph of a simulation that is calibrated on all samples."""
    return emit(sim.state.graph, sim.plan, finalized(sim).encodings)
