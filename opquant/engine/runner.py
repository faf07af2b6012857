"""Running steps, and keeping only what they improve."""

import contextlib
import json
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple

import torch

from opquant.analysis.metrics import decibels
from opquant.core.diagnostics import place
from opquant.core.errors import QuantizationError, suggest
from opquant.core.provenance import module_path
from opquant.core.schemes import FLOAT
from opquant.engine.sharing import Sharing
from opquant.engine.steps import Step
from opquant.engine.workbench import Invalidates, Workbench
from opquant.report.data import StepResult


class Kept(NamedTuple):
    """A step that was kept, with the scheme of each node that it widened."""

    step: Step
    nodes: Mapping[str, str]


@dataclass(frozen=True)
class _Outcome:
    """The outcome of trying a step, with the losses `before` and `after` it."""

    kept: bool
    before: float
    after: float
    detail: str
    nodes: Mapping[str, str] = field(default_factory=dict)
    seconds: float = 0.0


class Runner:
    def __init__(self, bench: Workbench) -> None:
        self.bench = bench
        self.may_keep: Callable[[], bool] = lambda: True  # asked after a step that may add constants
        self.results: list[StepResult] = []
        self.kept: list[Kept] = []
        self._loss: float | None = None

    def run(self, step: Step, *, judged: bool = True, nodes: Mapping[str, str] | None = None) -> StepResult:
        """Try `step`, and keep it if it lowers the loss or is not `judged`, unless it splits a shared weight.

        With `nodes`, which come from a recipe, the step does not run, and those nodes get their schemes in its place.
        """
        bench, name = self.bench, f"{len(self.results):02}-{step.name}"
        judged = judged and step.judged
        if not step.rough and bench.use_all_samples():
            self._loss = None
        bench.begin(name, step.name, step.cost)
        with isolated(bench.seed):
            # A function among its fields, such as a metric, may be another one next time.
            stored = None if any(map(callable, vars(step).values())) else bench.journal.read(name)
            if stored is None:
                outcome = self._tried(step, judged, nodes)
                bench.journal.write(name, {"json": _to_tensor(asdict(outcome))})
            elif (outcome := _Outcome(**_from_tensor(stored["json"]))).kept:
                with bench.trial() as keep:
                    recorded = outcome.nodes if step.invalidates is Invalidates.PLAN else None
                    self._apply(step, recorded, Sharing(bench.plan))
                    keep()
        self._loss = outcome.after if outcome.kept else outcome.before
        bench.notes |= dict.fromkeys(outcome.nodes if outcome.kept else (), step.note)
        self.kept += [Kept(step, outcome.nodes)] if outcome.kept else []
        levels = decibels(outcome.before), decibels(outcome.after)
        self.results.append(StepResult(step.name, outcome.kept, *levels, outcome.seconds, outcome.detail))
        return self.results[-1]

    def _tried(self, step: Step, judged: bool, nodes: Mapping[str, str] | None) -> _Outcome:
        bench, started, widened = self.bench, time.perf_counter(), self.bench.widened
        before = bench.loss() if self._loss is None else self._loss
        outcome = _Outcome(False, before, before, "nothing to do")
        if judged and step.learns and not bench.holds_out:
            outcome = replace(outcome, detail="needs a second batch, to check the result on")
        elif judged and (reason := step.is_futile(bench, before)):
            outcome = replace(outcome, detail=reason)
        else:
            if not step.rough:
                bench.encodings  # noqa: B018  (calibrated inside the trial, the statistics would go if it is undone)
            with bench.trial() as keep:
                sharing = Sharing(bench.plan)
                detail = self._apply(step, nodes, sharing)
                # A recipe's nodes are the user's own choice, and a step that erases nodes cannot be undone.
                is_checked = detail is not None and nodes is None and not step.erases
                if is_checked and (split := sharing.split_weight(bench.plan)):
                    where = place(split[1].name, module_path(split[1]))
                    outcome = replace(outcome, detail=f"it would store the shared weight of {where} more than once")
                elif detail is not None:
                    after = bench.loss()
                    kept = not judged or after < before * step.worthwhile
                    kept = kept and (step.invalidates is not Invalidates.STATISTICS or step.erases or self.may_keep())
                    changed = {
                        node: str(scheme or FLOAT)
                        for node, scheme in bench.widened.items()
                        if (node, scheme) not in widened.items()
                    }
                    outcome = _Outcome(kept, before, after, detail, changed)
                    if kept:
                        keep()
        return replace(outcome, seconds=time.perf_counter() - started)

    def _apply(self, step: Step, nodes: Mapping[str, str] | None, sharing: Sharing) -> str | None:
        bench, earlier = self.bench, self.bench.choices
        try:
            detail = step.apply(bench) if nodes is None else _widen(bench, step.name, nodes)
        except (AssertionError, IndexError, RuntimeError):
            bench.check_samples()  # a batch that the model cannot take is the likelier cause
            raise
        if detail is not None:
            if step.invalidates is Invalidates.STATISTICS:
                sharing.rejoin()
            bench.invalidate(step.invalidates, earlier)
        return detail


@contextlib.contextmanager
def isolated(seed: int) -> Iterator[None]:
    """Run with a fixed seed and without autocast, gradients or TF32, and then restore the caller's settings."""
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        torch.random.fork_rng(range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []),
        torch.autocast("cpu", enabled=False),
        torch.autocast("cuda", enabled=False),
        torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False),
    ):
        torch.default_generator.manual_seed(seed)
        yield


def _widen(bench: Workbench, step: str, schemes: Mapping[str, str]) -> str:
    nodes = {node.name: node for node in bench.plan.ops}
    for missing in schemes.keys() - nodes.keys():
        raise QuantizationError(
            f"The recipe's step {step!r} widens the node {missing!r}, which this graph lacks. "
            f"{suggest(missing, nodes)} For another model or other overrides, remove the steps."
        )
    free = {
        nodes[name]: None if scheme == FLOAT else bench.target.scheme(scheme)
        for name, scheme in schemes.items()
        if bench.scheme_of(nodes[name])
    }
    bench.widen(free)
    return f"{len(free)} nodes, as the recipe says"


def _to_tensor(facts: Mapping[str, Any]) -> torch.Tensor:
    return torch.frombuffer(bytearray(json.dumps(facts).encode()), dtype=torch.uint8)


def _from_tensor(text: torch.Tensor) -> dict[str, Any]:
    return json.loads(text.numpy().tobytes())
