"""The runner: it calls each step, checks the edit that the step proposes, and alone replaces the state."""

import gc
import itertools
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import pydantic
import torch

from opquant.analysis.metrics import decibels
from opquant.core import diagnostics, memory
from opquant.core.diagnostics import Diagnostic, Kind
from opquant.core.errors import QuantizationError, suggest
from opquant.core.provenance import result_name
from opquant.core.schemes import FLOAT
from opquant.engine import checks
from opquant.engine.edits import Edit, applied, settled
from opquant.engine.executor import IN_FLOAT
from opquant.engine.finishing import on_all_samples
from opquant.engine.isolation import isolated
from opquant.engine.journal import Journal
from opquant.engine.samples import Sample
from opquant.engine.simulation import Simulation
from opquant.engine.steps import Invalidates, Step
from opquant.engine.tying import tied
from opquant.engine.workbench import Workbench
from opquant.planning.state import State
from opquant.report.data import StepResult

SchemeNames = Mapping[str, str]  # the name of a scheme for each of some nodes, as a recipe holds them


class Kept(NamedTuple):
    """A step that was kept, with the scheme of each node that it widened."""

    step: Step
    nodes: SchemeNames


@pydantic.with_config(ser_json_inf_nan="constants")
@dataclass(frozen=True)
class _Outcome:
    """The outcome of trying a step, with the losses `before` and `after` it. A `work_dir` stores it."""

    before: float
    after: float
    detail: str
    kept: bool = False
    nodes: SchemeNames = field(default_factory=dict)
    findings: tuple[Diagnostic, ...] = ()
    seconds: float = 0.0


_OUTCOME = pydantic.TypeAdapter(_Outcome)


class Runner:
    """Runs steps one after the other. `simulation` shows the present state, and `results` has a line for each step."""

    def __init__(self, simulation: Simulation) -> None:
        self.simulation = simulation
        self.results: list[StepResult] = []
        self.kept: list[Kept] = []
        self._loss: float | None = None
        self._notes: dict[str, Sequence[Diagnostic]] = {"earlier runs": simulation.state.notes}

    def run(
        self, step: Step, *, may_decline: bool = False, judged: bool = True, nodes: SchemeNames | None = None
    ) -> StepResult:
        """Try `step`, and keep its edit if that passes the `checks` and lowers the loss, or is not `judged`.

        If the step `may_decline`, its `why_not` is asked first. With `nodes`, which come from a recipe, the step
        does not run, and those nodes get their schemes in its place.
        """
        if not step.rough:
            self.use_all_samples()
        context, key = self.simulation.context, f"{len(self.results):02}-{step.name}"
        context.progress.stage(step.name, step.cost)
        with isolated(context.seed):
            if (outcome := _stored(context.journal, key, step)) is None:
                started = time.perf_counter()
                outcome = self._try(step, key, may_decline, judged and step.judged, nodes)
                _store(context.journal, key, outcome := replace(outcome, seconds=time.perf_counter() - started))
            elif outcome.kept:  # the journal holds only the outcome, so the edit is made again
                recorded = nodes or (outcome.nodes if step.invalidates is Invalidates.PLAN else None) or None
                self._keep(step, applied(self.simulation, self._proposal(step, key, recorded)[0]))
            had_candidate = outcome.kept or outcome.after != outcome.before
            if had_candidate and step.invalidates is Invalidates.STATISTICS:
                self._release_other_graph()
        memory.release()
        self.report(f"step {step.name}", outcome.findings)
        self._loss = outcome.after if outcome.kept else outcome.before
        if outcome.kept:
            self.kept.append(Kept(step, outcome.nodes))
        levels = decibels(outcome.before), decibels(outcome.after)
        self.results.append(StepResult(step.name, outcome.kept, *levels, outcome.seconds, outcome.detail))
        return self.results[-1]

    def report(self, subject: str, notes: Sequence[Diagnostic]) -> None:
        """Put `notes` into the state, in place of the earlier ones on the same `subject`."""
        self._notes[subject] = notes
        every = tuple(itertools.chain.from_iterable(self._notes.values()))
        self.simulation = replace(self.simulation, state=replace(self.simulation.state, notes=every))

    @property
    def loss(self) -> float:
        """The loss of the present state on the validation samples."""
        if self._loss is None:
            self._loss = self.simulation.loss()
        return self._loss

    def use_all_samples(self) -> None:
        """Calibrate and judge on all samples from now on, instead of the quick subset."""
        quick, self.simulation = self.simulation, on_all_samples(self.simulation)
        if self.simulation.floats is not quick.floats:
            self._loss = None

    def _try(self, step: Step, key: str, may_decline: bool, judged: bool, nodes: SchemeNames | None) -> _Outcome:
        sim, before = self.simulation, self.loss
        if judged and step.learns and not sim.context.all_validation:
            return _Outcome(before, before, "needs a second batch, to check the result on")
        if step.invalidates is Invalidates.STATISTICS and sim.state.target.takes_only_codes:
            return _Outcome(before, before, f"{sim.state.target.name} takes only the weights' codes")
        if may_decline and (reason := step.why_not(sim, before)):
            return _Outcome(before, before, reason)
        edit, detail = self._proposal(step, key, nodes)
        dropped = _Outcome(before, before, detail or "nothing to do", findings=edit.findings)
        if detail is None:
            return dropped
        candidate = applied(sim, edit)
        if nodes is None and (fault := checks.fault(sim, candidate)):  # a recipe's nodes are the user's own choice
            return replace(dropped, detail=fault, findings=(*edit.findings, *_unmet(step, sim, fault)))
        after = candidate.loss()
        if judged and not step.is_gain(sim, before, after):
            return replace(dropped, after=after)
        self._keep(step, candidate)
        # The nodes stand in for the step in a recipe, which they cannot if the step has also chosen something.
        widened = {} if edit.choices and not edit.graph else _newly_widened(sim.state, candidate.state)
        return replace(dropped, after=after, kept=True, nodes=widened)

    def _proposal(self, step: Step, key: str, nodes: SchemeNames | None) -> tuple[Edit, str | None]:
        """Return the edit that `step` proposes, or that a recipe's `nodes` stand for, and a few words on it."""
        sim = self.simulation
        if nodes is not None:
            edit = _from_recipe(sim.state, step.name, nodes)
            return edit, f"{len(edit.schemes)} nodes, as the recipe says"
        # Measuring these takes all processes together, so a step must not be the first to ask in work that they share.
        _ = sim.objective, sim.quantized
        bench = Workbench(sim, key)
        try:
            detail = step.apply(bench)
        except (AssertionError, IndexError, RuntimeError):
            # A batch that the model cannot take is the likelier cause, and running it raises a clear error.
            for _ in sim.executor.run_all(sim.context.all_samples, lambda _: IN_FLOAT, around=Sample.explained):
                pass
            raise
        _require_valid(step, bench.edit, sim.state)
        return bench.edit, detail

    def _keep(self, step: Step, candidate: Simulation) -> None:
        before, state = self.simulation.state, candidate.state
        self.simulation = replace(candidate, state=replace(state, steps=(*state.steps, step.name)))
        for note in _notes(step, before, state):
            self.report(f"node {note.node}", [note])

    def _release_other_graph(self) -> None:
        """Free the graph that was replaced or dropped, and then rescale the weights, so that none is held twice."""
        if self.simulation.context.policy.is_large:
            gc.collect()  # a graph is a reference cycle
        self.simulation = settled(self.simulation)


def _require_valid(step: Step, edit: Edit, state: State) -> None:
    """Refuse an edit that changes more than its step declares, or that chooses for a point which does not exist."""
    needed = Invalidates.STATISTICS if edit.graph else Invalidates.PLAN if edit.schemes else Invalidates.NOTHING
    if needed > step.invalidates:
        raise QuantizationError(
            f"The step {step.name!r} changes {'the graph' if edit.graph else 'schemes'} without declaring it. "
            f"Give its class the attribute invalidates = Invalidates.{needed.name}."
        )
    known = state.plan.blueprint.points
    for name in edit.choices.keys() - known.keys() if needed is Invalidates.NOTHING else ():
        raise QuantizationError(
            f"The step {step.name!r} chooses for {name!r}, which is not quantized. {suggest(name, known)}"
        )


def _from_recipe(state: State, step: str, nodes: SchemeNames) -> Edit:
    ops = {name: node for node in state.plan.ops for name in (result_name(node), node.name)}
    for missing in nodes.keys() - ops.keys():
        raise QuantizationError(
            f"The recipe's step {step!r} widens the node {missing!r}, which this graph lacks. "
            f"{suggest(missing, ops)} For another model or other overrides, remove the steps."
        )
    free = {ops[name]: scheme for name, scheme in nodes.items() if state.scheme_of(ops[name])}
    return Edit(schemes={node: None if name == FLOAT else state.target.scheme(name) for node, name in free.items()})


def _newly_widened(before: State, after: State) -> SchemeNames:
    changed = (pair for pair in after.widened.items() if pair not in before.widened.items())
    return {node: str(scheme or FLOAT) for node, scheme in changed}


def _notes(step: Step, before: State, after: State) -> Iterator[Diagnostic]:
    """Yield a note for each layer that the step has added, and for each op that it has given another scheme."""
    widened, (reason, remedy) = _newly_widened(before, after), step.note
    for node in after.plan.requests:
        op = after.plan.ops.get(node)
        if node.name in after.added - before.added and any(node in lookup.users for lookup, _ in tied(after.plan)):
            why = "this small layer lets the lookup read the head's weight, so that a tied table is stored once"
            yield diagnostics.at(node, Kind.NOTE, why, diagnostics.NOTHING_TO_DO)
        elif node.name in after.added - before.added:
            why = "this small layer was added, so that the layers around it lose less by rounding"
            yield diagnostics.at(node, Kind.NOTE, why, "To add no ops, pass spare_bits=0")
        elif node.name in widened and node.name not in after.added and not (op and op.demand.shared):
            yield diagnostics.at(node, Kind.NOTE, reason.format(after.widened[node.name] or "float on the CPU"), remedy)


def _unmet(step: Step, sim: Simulation, fault: str) -> Iterator[Diagnostic]:
    """Yield a finding if a step was refused that changes schemes unconditionally, as for the user's own metric."""
    if step.invalidates is Invalidates.PLAN and not step.judged:
        reason, remedy = f"the step {step.name!r} was dropped, since {fault}", "Choose those schemes with overrides="
        yield diagnostics.at(sim.executor.output, Kind.CHANGED, reason, remedy)


def _stored(journal: Journal, key: str, step: Step) -> _Outcome | None:
    """Return the outcome that an interrupted run stored. A step with a function gets none, as that may have changed."""
    tensors = None if any(map(callable, vars(step).values())) else journal.read(key)
    return None if tensors is None else _OUTCOME.validate_json(tensors["json"].numpy().tobytes())


def _store(journal: Journal, key: str, outcome: _Outcome) -> None:
    journal.write(key, {"json": torch.frombuffer(bytearray(_OUTCOME.dump_json(outcome)), dtype=torch.uint8)})
