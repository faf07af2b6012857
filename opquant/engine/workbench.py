"""What a step works on: a graph, its plan and encodings, the samples, and a way to undo its changes."""

import contextlib
import enum
import functools
import itertools
import math
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from opquant.analysis.outline import Outline, as_returned, nodes_of
from opquant.analysis.tasks import ROWS_TO_TELL
from opquant.calibration import statistics, storage
from opquant.calibration.batches import Batches
from opquant.calibration.blueprint import Activation, Bias, Point
from opquant.calibration.encodings import Choices, Encodings, Fitted
from opquant.calibration.statistics import Calibration
from opquant.core import constants, memory
from opquant.core import graph as fx
from opquant.core.diagnostics import Diagnostic
from opquant.core.inputs import digest
from opquant.core.progress import Progress
from opquant.core.provenance import inherit, mark_changed
from opquant.core.schemes import Scheme
from opquant.core.torch_private import name_restorer
from opquant.engine import intake, outputs, passing, samples, shifts
from opquant.engine.batching import with_batching
from opquant.engine.budget import Budget
from opquant.engine.calibrating import Collector
from opquant.engine.executor import IN_FLOAT, Executor, Then, Treatment, Values, has_fast_bfloat16
from opquant.engine.journal import Journal
from opquant.engine.layers import Layer, is_coarse, layers
from opquant.engine.listening import listened
from opquant.engine.objective import Objective, OwnObjective, Term
from opquant.engine.reserving import Reserve, reserve
from opquant.engine.samples import Sample
from opquant.engine.simulation import FakeQuantizer, rounding_points, uncalibrated
from opquant.engine.staleness import Unchanged, stays
from opquant.planning.plan import Plan, Slot
from opquant.planning.planner import Planner, Widened

_HELD_OUT_SHARE = 1 / 4  # of a pass, at most
_ROUGH_SHARE = 1 / 8  # the rough steps gain several decibels or nothing, which fewer samples can tell
_FEWEST_ROUGH = 4  # samples; on two windows of text, chance hides a gain of some tenths of a decibel
_WIDEST_FROM_HALVES = 8  # bits of a weight; the errors of float16 lie 30 dB below those of 8 bits
_NARROW, _WIDE = 4, 16  # bits of a weight, and of an activation whose error vanishes beside it
_HEAD_LAYERS = 2  # the last layer alone is too few: it mostly reads the same few numbers that it writes
_FEWEST_JUDGED = 256  # with fewer output values in all held-out samples, the head's inputs are judged too


class Invalidates(enum.Enum):
    """What a step leaves out of date. Each level includes the levels before it."""

    NOTHING = enum.auto()  # it only chooses ranges, codes or corrections
    PLAN = enum.auto()  # it changes formats; statistics stay, and so do the choices for tensors that keep theirs
    STATISTICS = enum.auto()  # it changes constants or adds nodes; the choices of earlier steps are dropped


@dataclass(frozen=True)
class Setup:
    """The settings of a workbench.

    Without `fast`, the statistics are those that stock calibration gives, to the last bit. With `reserves`, some
    samples are set aside for a verdict. `spent` holds the digests of the rows that an earlier run has used, which
    cannot serve for the verdict.
    """

    seed: int = 0
    device: torch.device | None = None
    fast: bool = True
    budget: Budget = field(default_factory=Budget)
    progress: Progress = field(default_factory=lambda: Progress(False))
    journal: Journal = field(default_factory=Journal)
    objective: outputs.Wish = None
    max_bytes: float = math.inf
    reserves: bool = False
    spent: frozenset[int] = frozenset()


class Workbench:
    """The graph, plan, encodings and samples that a step works on.

    A step learns only from the samples in `fit`. It acts through `choose`, `widen` and `replace_constant`, and may add
    nodes.

    No attribute is changed in place, so a trial is undone by putting the old ones back.
    """

    def __init__(self, graph: GraphModule, planner: Planner, batches: Batches, setup: Setup) -> None:
        self.graph, self.planner, self.target, self.processes = graph, planner, planner.target, batches.processes
        self.seed, self.budget, self.progress, self.journal = setup.seed, setup.budget, setup.progress, setup.journal
        self.device = setup.device or fx.device_of(graph)
        self.widened: Widened = {}
        self.choices: Choices = {}
        self.findings: dict[str, list[Diagnostic]] = {}  # by step; undoing a trial keeps them
        self.notes: dict[str, tuple[str, str]] = {}  # by widened node, the `note` of its step
        self.max_bytes = setup.max_bytes
        self.memo: dict[Any, Any] = {}  # for what stays true until the statistics are invalidated
        self._step, self._fast, self._count, self._calibration = "", False, 1, Calibration()
        self._skips_wide = False
        self._held_out: list[Sample] = []
        self._fitted: Fitted = {}
        self._wish, self.objective_said = setup.objective, ""
        self.executor = Executor(graph, self.device, self.budget)
        self.plan = planner.plan(graph)
        planner.require_given(self.plan)
        for name, node in self.plan.constant_nodes.items():
            if not isinstance(point := self.plan.blueprint.points[name], Activation):
                statistics.require_finite(point, fx.held(node))
        self.own_layers = set(self.layers)
        self._read(batches, setup)
        self.is_small = self._work(self.samples) <= self.budget.free_work
        self._is_rough = not self.is_small
        if setup.fast and not self.is_small:
            self._speed_up()
        self._objective: Objective | None = None
        self._is_head_stale = False

    # What follows from the plan and the choices.

    @functools.cached_property
    def layers(self) -> dict[Node, Layer]:
        return layers(self.plan, self.device)

    @functools.cached_property
    def points(self) -> dict[Slot, Point]:
        """The points at which rounding changes values, by slot."""
        return rounding_points(self.plan)

    @functools.cached_property
    def encodings(self) -> Encodings:
        """The present encodings. Reading them first calibrates whatever lacks statistics."""
        collector, rough = Collector(self.plan, self._calibration), self._is_rough
        chosen = self.held_out if rough else samples.packed(self.samples, self._count)
        collector.collect(self.executor, chosen[self.processes.rank :: self.processes.size], self.progress)
        seen, of_constants = collector.total(self.processes)
        self._calibration |= (seen if rough else seen + self._dropped.only(seen.tensors, seen.peaks)) | of_constants
        load = functools.partial(_constant, self.plan, self.device)
        return Encodings(self.plan.blueprint, self._calibration, load, self.choices, self._fitted)

    @functools.cached_property
    def quantized(self) -> FakeQuantizer:
        """The treatment with which the steps simulate the quantized model.

        In a large model with mostly narrow weights, it leaves the 16-bit activations unrounded.
        """
        if not self._skips_wide:
            return self.quantizing(None)
        points = {slot: point for slot, point in self.points.items() if not _is_wide(point)}
        if not self._is_rough or self._needs_ranges:
            return FakeQuantizer(points, self.encodings, self.executor.weights)
        load = functools.partial(_constant, self.plan, self.device)
        return uncalibrated(points, load, self.choices, self._fitted, self.executor.weights)

    @property
    def _needs_ranges(self) -> bool:
        return any(
            isinstance(point, Activation) and not (self._skips_wide and _is_wide(point))
            for point in self.points.values()
        )

    def quantizing(self, only: Container[str] | None) -> FakeQuantizer:
        """Return a treatment that rounds only at the points with these names, or at all points for `None`."""
        return FakeQuantizer(self.points, self.encodings, self.executor.weights, only)

    def final_encodings(self) -> Encodings:
        """Return the encodings to convert with, calibrated on all samples."""
        self.use_all_samples()
        return shifts.absorbed(self.plan, passing.shared(self.graph, self.plan, self.encodings), self.layers)

    def scheme_of(self, node: Node) -> Scheme | None:
        """Return the scheme of a node whose precision is left to the steps, or `None` if a selector names it."""
        request = self.planner.selection.request(node)
        return self.widened.get(node.name, request.scheme) if request.setting is None else None

    def is_given(self, tensor: Node) -> bool:
        """Tell whether the user has set the encoding of `tensor`, or of a tensor that is tied to it."""
        group = self.plan.groups.get(tensor)
        return group is not None and any(self.plan.points[slot].name in self.planner.given for slot in group.slots)

    # The samples, and the objective on them.

    @functools.cached_property
    def sizes(self) -> dict[Node, int]:
        """The number of elements of each tensor, for the first sample."""
        sizes = {}

        def noting(slot: Slot, value: Any) -> Any:
            if isinstance(slot, Node) and isinstance(value, Tensor):
                sizes[slot] = value.numel()
            return value

        with self.samples[0].explained():
            self.executor.run(self.samples[0], Then(IN_FLOAT, noting))
        return sizes

    def some(self, share: float, among: Sequence[Sample] = ()) -> list[Sample]:
        """Return the first samples that make up `share` of a pass, and at least one.

        They come from `among`, or by default from `fit`.
        """
        among = among or self.fit
        left = max(share * min(self._work(self.fit), self.budget.longest_pass), self.budget.free_work)
        sums = itertools.accumulate(self._work([sample]) for sample in among)
        return list(among[: max(sum(total <= left * 1.001 for total in sums), 1)])

    @property
    def held_out(self) -> list[Sample]:
        """The samples on which steps are judged. A large model uses only some during the rough steps."""
        if not self._is_rough:
            return self._held_out
        return self._held_out[: max(len(self.some(_ROUGH_SHARE, self._held_out)), -(-_FEWEST_ROUGH // self._count))]

    @property
    def outputs(self) -> list[Node]:
        return nodes_of(self.executor.output)

    @functools.cached_property
    def has_few_outputs(self) -> bool:
        """Whether the outputs hold so few values that their held-out error is mostly chance.

        A classifier of two classes is an example.
        """
        per_sample = sum(self.sizes.get(output, 0) for output in self.outputs)
        return per_sample * self._work(self._held_out) / self._work(self.samples[:1]) < _FEWEST_JUDGED

    @property
    def head(self) -> list[Layer]:
        """The model's own last layers, if their inputs are judged beside the outputs."""
        own = [layer for node, layer in self.layers.items() if node in self.own_layers]
        return own[-_HEAD_LAYERS:] if self.has_few_outputs and not callable(self._wish) else []

    @property
    def objective(self) -> Objective:
        """The objective on the held-out samples. Its reference outputs predate the steps that it judges."""
        if self._objective is None:
            self._objective = self.objective_on(self.held_out)
        elif self._is_head_stale and self.head:  # a step that keeps the outputs may still rotate the head's inputs
            self._objective = self._objective.measured(functools.partial(self.judged, IN_FLOAT), len(self.outputs))
        self._is_head_stale = False
        return self._objective

    def objective_on(self, chosen: Sequence[Sample]) -> Objective:
        terms = [*self.terms, *(Term(len(self.outputs) + place) for place in range(len(self.head)))]
        objective, wish, graph = Objective(chosen, terms, self.processes), self._wish, self.graph
        if callable(wish):

            def function(*both: Sequence[Tensor]) -> Any:
                return wish(*(as_returned(graph, side) for side in both))

            objective = OwnObjective(chosen, terms, self.processes, function=function)
        return objective.measured(functools.partial(self.judged, IN_FLOAT))

    @functools.cached_property
    def terms(self) -> list[Term]:
        """The objective's terms. Every process chooses them from the same few samples, and so gets the same."""
        seen, rows = [], 0
        for sample in (*self._held_out, *self.fit):
            seen.append(self.executor.outputs(self.executor.run(sample)))
            rows += max((output.shape[:-1].numel() for output in seen[-1]), default=1)
            if rows >= ROWS_TO_TELL:
                break
        wish = outputs.MSE if callable(self._wish) else self._wish
        terms, said = outputs.terms(self.outline, self.outputs, seen, wish)
        self.objective_said = "your own function" if callable(self._wish) else said
        return terms

    @property
    def outline(self) -> Outline:
        """What the model's own graph says about its outputs, with the limits that calibration has found for them."""
        return self._outline.with_limits(map(self.limits, self.outputs))

    @property
    def named_objective(self) -> str | None:
        """The user's `objective=`, if that is a name."""
        return None if callable(self._wish) else self._wish

    def limits(self, tensor: Node) -> tuple[float, float]:
        """Return the bounds beyond which calibration has taken the values of `tensor` for masks."""
        point, unbounded = self.plan.points.get(tensor), (-torch.inf, torch.inf)
        tie = self.plan.blueprint.ties[point.tie] if isinstance(point, Activation) else None
        return tie.limits if tie and tie.fill and any(self.encodings.ranges.pooled(tie).beyond) else unbounded

    def loss(self, treat: Treatment | None = None) -> float:
        """Return the loss on the held-out samples under `treat`, which by default simulates the quantized model."""
        return self.objective.loss(functools.partial(self.judged, treat or self.quantized))

    def judged(self, treat: Treatment, chosen: Sequence[Values], start: int = 0) -> Iterator[list[Tensor]]:
        """Yield, for each sample, the outputs followed by the inputs of the `head` layers."""
        return listened(self.executor.exact if treat is IN_FLOAT else self.executor, self.head, treat, chosen, start)

    def generator(self, purpose: str) -> torch.Generator:
        """Return a generator that depends only on the seed and `purpose`, so a resumed run draws the same."""
        return torch.Generator().manual_seed(digest([], f"{self.seed} {purpose}"))

    # How a step acts.

    def choose(self, choices: Choices) -> None:
        self.choices = {**self.choices, **choices}
        if "encodings" in vars(self):
            self.encodings = self.encodings.choosing(self.choices)
        self._forget("quantized")

    def decide(self, part: object, compute: Callable[[], Choices]) -> Choices:
        """Compute the choices of one part of the step, `choose` them and return them.

        They are read from the work folder instead if an earlier run got that far.
        """
        choices = storage.to_choices(self.remembered(part, lambda: storage.from_choices(compute())))
        self.choose(choices)
        return choices

    def remembered(self, part: object, compute: Callable[[], dict[str, Tensor]]) -> dict[str, Tensor]:
        return self.journal.remembered(f"{self._step}-{part}", compute)

    def widen(self, schemes: Mapping[Node, Scheme | None]) -> None:
        self.widened = {**self.widened, **{node.name: scheme for node, scheme in schemes.items()}}

    def replace_constant(self, reader: Node, operand: Node | str, values: Tensor | None, *factors: Tensor) -> None:
        """Give one reader other values for a constant, or for the argument of that name.

        If `values` is `None`, the old values are scaled by `factors`. That takes no memory until the step is kept.
        """
        old = operand if isinstance(operand, Node) else fx.arguments(reader)[operand]
        held = fx.held(old)
        data = held if values is None else constants.to_store(self.graph, values.to(held.device))
        with self.graph.graph.inserting_before(reader):
            new = fx.add_constant(self.graph, old.name, data.detach().requires_grad_(held.requires_grad), as_it_is=True)
        inherit(new, old)
        mark_changed(new)
        if values is None:
            constants.scale_lazily(new, old, *(factor.to(held.device) for factor in factors))
        if isinstance(operand, Node):
            reader.replace_input_with(old, new)
        else:
            fx.set_argument(reader, operand, new)

    # What the runner calls.

    def resume(self, widened: Widened, calibration: Calibration, choices: Choices) -> None:
        """Go on from the `final_encodings` of an earlier bench on this graph."""
        self.widened = widened
        self.invalidate(Invalidates.PLAN)
        self._renew_executor()
        self._is_rough, self._calibration, self.choices = False, calibration, choices
        self.choose(shifts.absorbed(self.plan, self.encodings, self.layers, undo=True).choices)

    def begin(self, step: str, label: str, cost: float) -> None:
        self._step = step
        memory.release()
        self.progress.stage(label, cost)

    def use_all_samples(self) -> bool:
        """Calibrate on all samples from now on, instead of the few that the rough steps use.

        Return whether that changes the loss.
        """
        if not self._is_rough:
            return False
        if not self._needs_ranges and 2 * len(self.held_out) >= len(self._held_out):
            self._held_out = self.held_out
        else:
            self._objective = None
        self._is_rough, self._calibration = False, Calibration()
        self._forget("encodings", "quantized")
        return self._objective is None

    def calibrate_on_reserve(self) -> None:
        """Recalibrate with the reserved samples added.

        A range that a step has chosen is dropped where those samples exceed the earlier extremes.
        """
        before, known = self.encodings.ranges, self._calibration
        self.samples, self._calibration = self.all_samples, Calibration()
        if self.reserve.is_whole and not known.foreign:
            collector, own = Collector(self.plan, Calibration()), [sample for sample, _ in self.reserve.reserved]
            collector.collect(self.executor, own[self.processes.rank :: self.processes.size])
            self._calibration = known + collector.total(self.processes)[0]
        self._forget("encodings", "quantized")
        ties, after = self.plan.blueprint.ties, self.encodings.ranges
        chosen = (name for name, choice in self.choices.items() if isinstance(choice, tuple))
        outgrown = {name for name in chosen if after.extremes(ties[name]) != before.extremes(ties[name])}
        self.choices = {name: choice for name, choice in self.choices.items() if name not in outgrown}
        self.choose({})

    def check_samples(self) -> None:
        """Run the float graph on all samples, so that a batch which it cannot take raises a clear error."""
        for _ in self.executor.run_all(self.all_samples, lambda _: IN_FLOAT, around=Sample.explained):
            pass

    def invalidate(self, what: Invalidates, earlier: Choices | None = None) -> None:
        """Plan again, and drop whatever a change of the kind `what` has made stale.

        `earlier` holds the choices from before the change, which by default are all. Newer choices are kept.
        """
        if what is Invalidates.NOTHING:
            return
        earlier, before = self.choices if earlier is None else earlier, self.plan.blueprint
        self.plan = self.planner.plan(self.graph, self.widened)
        self._forget("layers", "points", "encodings", "quantized")
        self.choices = {
            name: choice
            for name, choice in self.choices.items()
            if earlier.get(name) is not choice
            or (what is Invalidates.PLAN and stays(name, before, self.plan.blueprint))
        }
        if what is Invalidates.STATISTICS:
            self._forget_statistics(self._changed())
            self._renew_executor()

    @contextlib.contextmanager
    def trial(self) -> Iterator[Callable[[], None]]:
        """Undo everything that changes in this context, unless the function that it yields is called."""
        self.objective  # noqa: B018  (its reference must come from the graph as it is)
        arguments = {node: (node.target, node.args, node.kwargs) for node in self.graph.graph.nodes}
        before, kept, free_names = dict(vars(self)), [], name_restorer(self.graph.graph)
        try:
            yield lambda: kept.append(True)
        finally:
            if not kept:
                for node, call in arguments.items():
                    node.target, node.args, node.kwargs = call
                vars(self).clear()
                vars(self).update(before)
            del before
            if arguments.keys() != set(self.graph.graph.nodes):
                fx.tidy(self.graph)
                scaled = constants.settle_factors(self.graph)
                if scaled and constants.stores_halves(self.graph):  # which rounds them
                    self._forget_statistics(scaled)
                self._renew_executor()
            if not kept:
                free_names()

    def _read(self, batches: Batches, setup: Setup) -> None:
        self.progress.stage("read the batches", 0.2)
        self.all_samples, self._dropped, self.batch_sizes = intake.taken_in(
            self.graph, self.plan, self.executor, batches, self.seed, self.budget.samples, self.progress
        )
        self._outline, runs = Outline.of(self.graph), functools.partial(intake.runs, self.executor)
        self.reserve = Reserve(self.all_samples)
        if setup.reserves:
            self._outline = with_batching(self._outline, self.executor, self.all_samples)
            # Steps need one batch to learn from and one to be checked on.
            self.reserve = reserve(self.all_samples, self._outline, runs, 2 if setup.fast else 1, setup.spent)
        self.samples = self.reserve.left
        self._work_per_input = sum(self.sizes.values()) / max(self.samples[0].elements, 1)
        self.fit, held_out = samples.split(self.samples, runs)
        self.holds_out = bool(held_out)
        self._held_out = self.some(_HELD_OUT_SHARE, held_out) if held_out else self.fit

    def _speed_up(self) -> None:
        all_layers = self.layers.values()
        count = (
            1
            if callable(self._wish)
            else intake.pack_size(self.executor, all_layers, self.points, self.sizes, self.budget)
        )
        count = max(min(count, len(self.fit) // 8), 1)  # the steps want some samples to draw from
        self.fit, self._held_out = (samples.packed(each, count) for each in (self.fit, self._held_out))
        self._count = count
        self._fast = self.device.type == "cpu"
        widest = max((layer.weight_point.format.bits for layer in all_layers), default=32)
        narrow = sum(layer.shape.numel() for layer in all_layers if layer.weight_point.format.bits <= _NARROW)
        self._skips_wide = 2 * narrow > sum(layer.shape.numel() for layer in all_layers)
        if self.executor.is_streaming and widest <= _WIDEST_FROM_HALVES and constants.is_borrowing(self.graph):
            constants.borrow(self.graph, halves=True)
        self._renew_executor()

    def _work(self, chosen: Sequence[Sample]) -> float:
        return self._work_per_input * max(sum(sample.elements for sample in chosen), 1)

    def _renew_executor(self) -> None:
        self.executor.weights.clear()
        self.executor = Executor(self.graph, self.device, self.budget, self._fast)
        if self._fast and has_fast_bfloat16(self.device):
            self.executor.in_bfloat16 = {node for node, layer in self.layers.items() if is_coarse(layer, self.plan)}
        self._forget("quantized")
        if any(node not in self.sizes for node in self.layers):
            self._forget("sizes")

    def _changed(self) -> list[Node]:
        """Return the nodes that are new, or have other operands, since the executor was made."""
        known = self.executor.arguments
        return [node for node in self.graph.graph.nodes if known.get(node) != (node.args, node.kwargs)]

    def _forget_statistics(self, changed: Iterable[Node]) -> None:
        """Drop the statistics of the `changed` nodes and of all nodes that depend on them."""
        unchanged = Unchanged(self.graph.graph, self.plan, changed)
        self._calibration, self._dropped = map(unchanged.statistics, (self._calibration, self._dropped))
        self._fitted, self.memo = unchanged.scales(self._fitted), {}
        self._is_head_stale = True
        self._forget("encodings", "quantized")

    def _forget(self, *names: str) -> None:
        for name in names:
            vars(self).pop(name, None)


def _constant(plan: Plan, device: torch.device, name: str) -> Tensor:
    node, is_bias = plan.constant_nodes[name], isinstance(plan.blueprint.points[name], Bias)
    return fx.stored(node).detach() if is_bias else constants.compact(node, device)


def _is_wide(point: Point) -> bool:
    return isinstance(point, Activation) and point.format.bits >= _WIDE
