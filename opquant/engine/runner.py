"""The runner: it calls each step, checks the edit that the step proposes, and alone replaces the state."""

import gc
import json
import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

import torch

from opquant.analysis.metrics import decibels
from opquant.core import diagnostics, memory
from opquant.core.diagnostics import Diagnostic, Kind
from opquant.core.errors import QuantizationError, suggest
from opquant.core.schemes import FLOAT
from opquant.engine import checks
from opquant.engine.edits import Edit, applied, settled
from opquant.engine.executor import IN_FLOAT
from opquant.engine.finishing import on_all_samples
from opquant.engine.isolation import isolated
from opquant.engine.samples import Sample
from opquant.engine.simulation import Simulation
from opquant.engine.steps import Invalidates, Step
from opquant.engine.workbench import Workbench
from opquant.planning.state import State
from opquant.report.data import StepResult

Nodes = Mapping[str, str]  # the name of a scheme for each of some nodes, as a recipe holds them


class Kept(NamedTuple):
    """A step that was kept, with the scheme of each node that it widened."""

    step: Step
    nodes: Nodes


@dataclass(frozen=True)
class _Outcome:
    """The outcome of trying a step, with the losses `before` and `after` it. A `work_dir` stores it as JSON."""

    kept: bool
    before: float
    after: float
    detail: str
    nodes: Nodes
    seconds: float


class Runner:
    """Runs steps one after the other. `simulation` shows the present state, and `results` has a line for each step."""

    def __init__(self, simulation: Simulation) -> None:
        self.simulation = simulation
        self.results: list[StepResult] = []
        self.kept: list[Kept] = []
        self._loss: float | None = None

    def run(self, step: Step, *, asks: bool = False, judged: bool = True, nodes: Nodes | None = None) -> StepResult:
        """Try `step`, and keep its edit if that passes the `checks` and lowers the loss, or is not `judged`.

        If the runner `asks`, the step may decline through `why_not`. With `nodes`, which come from a recipe, the step
        does not run, and those nodes get their schemes in its place.
        """
        if not step.rough:
            self.use_all_samples()
        context, key, graph = (
            self.simulation.context,
            f"{len(self.results):02}-{step.name}",
            self.simulation.state.graph,
        )
        context.progress.stage(step.name, step.cost)
        with isolated(context.seed):
            # A function among its fields, such as a metric, may be another one next time.
            stored = None if any(map(callable, vars(step).values())) else context.journal.read(key)
            if stored is None:
                outcome = self._try(step, key, asks, judged and step.judged, nodes)
                context.journal.write(key, {"json": _to_tensor(asdict(outcome))})
            elif (outcome := _Outcome(**_from_tensor(stored["json"]))).kept:
                recorded = outcome.nodes if step.invalidates is Invalidates.PLAN else None
                self._keep(step, applied(self.simulation, self._proposal(step, key, recorded)[0]))
            is_edited = graph is not self.simulation.state.graph
            del graph
            if context.policy.is_large and (outcome.kept or outcome.after != outcome.before):
                gc.collect()  # a graph is a reference cycle, and the one that was replaced or dropped holds weights
            if is_edited:
                self.simulation = settled(self.simulation)
        memory.release()
        self._loss = outcome.after if outcome.kept else outcome.before
        self.kept += [Kept(step, outcome.nodes)] if outcome.kept else []
        levels = decibels(outcome.before), decibels(outcome.after)
        self.results.append(StepResult(step.name, outcome.kept, *levels, outcome.seconds, outcome.detail))
        return self.results[-1]

    @property
    def loss(self) -> float:
        """The loss of the present state on the held-out samples."""
        if self._loss is None:
            self._loss = self.simulation.loss()
        return self._loss

    def use_all_samples(self) -> None:
        """Calibrate and judge on all samples from now on, instead of the quick subset."""
        quick, self.simulation = self.simulation, on_all_samples(self.simulation)
        if self.simulation.floats is not quick.floats:
            self._loss = None

    def _try(self, step: Step, key: str, asks: bool, judged: bool, nodes: Nodes | None) -> _Outcome:
        sim, started = self.simulation, time.perf_counter()
        before = self.loss

        def dropped(detail: str, after: float = before) -> _Outcome:
            return _Outcome(False, before, after, detail, {}, time.perf_counter() - started)

        if judged and step.learns and not sim.context.all_held_out:
            return dropped("needs a second batch, to check the result on")
        if asks and (reason := step.why_not(sim, before)):
            return dropped(reason)
        edit, detail = self._proposal(step, key, nodes)
        if edit.findings:
            self.simulation = sim = replace(sim, state=_with_notes(sim.state, edit.findings))
        if detail is None:
            return dropped("nothing to do")
        candidate = applied(sim, edit)
        if nodes is None and (fault := checks.fault(sim, candidate)):  # a recipe's nodes are the user's own choice
            return dropped(fault)
        after = candidate.loss()
        if judged and not after < before * step.worthwhile:
            return dropped(detail, after)
        self._keep(step, candidate)
        widened = _newly_widened(sim.state, candidate.state)
        return _Outcome(True, before, after, detail, widened, time.perf_counter() - started)

    def _proposal(self, step: Step, key: str, nodes: Nodes | None) -> tuple[Edit, str | None]:
        """Return the edit that `step` proposes, or that a recipe's `nodes` stand for, and a few words on it."""
        sim = self.simulation
        if nodes is not None:
            edit = _from_recipe(sim.state, step.name, nodes)
            return edit, f"{len(edit.schemes)} nodes, as the recipe says"
        bench = Workbench(sim, key)
        try:
            detail = step.apply(bench)
        except (AssertionError, IndexError, RuntimeError):
            # A batch that the model cannot take is the likelier cause, and running it raises a clear error.
            for _ in sim.executor.run_all(sim.context.all_samples, lambda _: IN_FLOAT, around=Sample.explained):
                pass
            raise
        _require_declared(step, bench.edit)
        return bench.edit, detail

    def _keep(self, step: Step, candidate: Simulation) -> None:
        state = _with_notes(candidate.state, _notes(step, self.simulation.state, candidate.state))
        self.simulation = replace(candidate, state=replace(state, steps=(*state.steps, step.name)))


def _require_declared(step: Step, edit: Edit) -> None:
    needed = Invalidates.STATISTICS if edit.graph else Invalidates.PLAN if edit.schemes else Invalidates.NOTHING
    if needed > step.invalidates:
        raise QuantizationError(
            f"The step {step.name!r} changes {'the graph' if edit.graph else 'schemes'} without declaring it. "
            f"Give its class the attribute invalidates = Invalidates.{needed.name}."
        )


def _from_recipe(state: State, step: str, nodes: Nodes) -> Edit:
    ops = {node.name: node for node in state.plan.ops}
    for missing in nodes.keys() - ops.keys():
        raise QuantizationError(
            f"The recipe's step {step!r} widens the node {missing!r}, which this graph lacks. "
            f"{suggest(missing, ops)} For another model or other overrides, remove the steps."
        )
    free = {ops[name]: scheme for name, scheme in nodes.items() if state.scheme_of(ops[name])}
    return Edit(schemes={node: None if name == FLOAT else state.target.scheme(name) for node, name in free.items()})


def _newly_widened(before: State, after: State) -> Nodes:
    changed = (pair for pair in after.widened.items() if pair not in before.widened.items())
    return {node: str(scheme or FLOAT) for node, scheme in changed}


def _notes(step: Step, before: State, after: State) -> Iterator[Diagnostic]:
    """Yield a note for each layer that the step has added, and for each op that it has given another scheme."""
    widened, (reason, remedy) = _newly_widened(before, after), step.note
    for node in after.plan.requests:
        op = after.plan.ops.get(node)
        if node.name in after.added - before.added:
            why = "this small layer was added, so that the layers around it lose less by rounding"
            yield diagnostics.at(node, Kind.NOTE, why, "To add no ops, pass spare_bits=0")
        elif node.name in widened and node.name not in after.added and not (op and op.demand.shared):
            yield diagnostics.at(node, Kind.NOTE, reason.format(after.widened[node.name] or "float on the CPU"), remedy)


def _with_notes(state: State, notes: Iterable[Diagnostic]) -> State:
    """Return the state with these notes. A note replaces an earlier one of its kind at the same node."""
    return replace(state, notes=tuple({(note.node, note.kind): note for note in (*state.notes, *notes)}.values()))


def _to_tensor(facts: Mapping[str, Any]) -> torch.Tensor:
    return torch.frombuffer(bytearray(json.dumps(facts).encode()), dtype=torch.uint8)


def _from_tensor(text: torch.Tensor) -> dict[str, Any]:
    return json.loads(text.numpy().tobytes())
