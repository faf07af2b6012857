"""The checks that the runner makes on every edit, whatever it gains: sharing, kept codes, fallbacks and size."""

import math

from opquant.core.diagnostics import Kind, departures, place
from opquant.core.provenance import module_path
from opquant.engine.held import held
from opquant.engine.offers import least_bytes, size_of
from opquant.engine.sharing import split_weight
from opquant.engine.simulation import Simulation
from opquant.engine.tying import tied


def fault(before: Simulation, after: Simulation) -> str | None:
    """Return why the edit that leads from `before` to `after` cannot be kept, or `None` if it can."""
    if after.plan is before.plan:
        return None
    faults = (check(before, after) for check in (_split_weight, _lost_codes, _new_fallback, _excess_size))
    return next(filter(None, faults), None)


def _split_weight(before: Simulation, after: Simulation) -> str | None:
    still_tied = {lookup.name for lookup, _ in tied(after.plan)}
    untied = (head for lookup, head in tied(before.plan) if lookup.name not in still_tied)
    read = split_weight(before.plan, after.state)
    reader = read[1] if read else next(untied, None)
    if reader is None:
        return None
    return f"it would store the shared weight of {place(reader.name, module_path(reader))} more than once"


def _lost_codes(before: Simulation, after: Simulation) -> str | None:
    """Refuse an edit of the graph that moves a weight off the grid which its format holds."""
    if after.state.graph is before.state.graph:
        return None
    still_held = {reader.name for _, reader in held(after.plan, after.floats)}
    for reader in sorted(reader for _, reader in held(before.plan, before.floats) if reader.name not in still_held):
        return f"the weight of {place(reader.name, module_path(reader))} would lose the codes that it has"
    return None


def _new_fallback(before: Simulation, after: Simulation) -> str | None:
    """Refuse an edit after which the target rejects another op, or cannot run an added layer as it was proposed."""
    known = {(finding.node, finding.kind) for finding in before.plan.diagnostics}
    for finding in departures(after.plan.diagnostics):
        # One of the model's own ops may get the nearest format that the target has, as under any scheme.
        is_tolerable = finding.kind is Kind.CHANGED and finding.node not in after.state.added
        if (finding.node, finding.kind) not in known and not is_tolerable:
            return f"the target would not run {place(finding.node, finding.module)}: {finding.reason}"
    return None


def _excess_size(before: Simulation, after: Simulation) -> str | None:
    """Refuse an edit that breaks `max_bytes`. One that adds constants may count on narrower weights later."""
    if math.isinf(limit := after.context.max_bytes) or (size := size_of(after.plan)) <= limit:
        return None
    is_same_graph = after.state.graph is before.state.graph
    fits = size <= size_of(before.plan) if is_same_graph else least_bytes(after) <= limit
    return None if fits else "the constants would take more than max_bytes"
