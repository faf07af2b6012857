"""What the algorithms work on: a graph, its calibrated draft, the samples, and a way to undo their changes."""

import contextlib
import functools
import itertools
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
from tqdm.auto import tqdm

from opquant.accuracy import samples
from opquant.accuracy.layers import NORMS, Layer, layers
from opquant.accuracy.measure import Reference
from opquant.accuracy.samples import Sample
from opquant.accuracy.shifts import absorb_rounding
from opquant.accuracy.simulation import Simulation, Treatment, Values, in_float
from opquant.accuracy.tuned import Tuned
from opquant.core import graph as fx
from opquant.core.diagnostics import Kind
from opquant.core.errors import QuantizationWarning
from opquant.core.inputs import digest
from opquant.core.provenance import inherit, mark_changed
from opquant.core.schemes import Scheme
from opquant.core.torch_private import pytree
from opquant.observers.activation import ActivationObserver, FollowingObserver
from opquant.observers.base import EncodingObserver
from opquant.observers.dynamic import DynamicObserver
from opquant.observers.merging import merge
from opquant.observers.weight import BiasObserver, WeightObserver
from opquant.quantizer import OpQuantizer, choice
from opquant.quantizer.calibration import Batches, explaining
from opquant.quantizer.draft import Draft
from opquant.quantizer.masks import SOFTMAXES
from opquant.quantizer.plan import Slot, tensor_of

Item = TypeVar("Item")


_HELD_OUT_ELEMENTS = 1e9
_HEAD_LAYERS = 2  # the last alone mostly reads the same few numbers that it writes
_FEWEST_JUDGED = 256  # values in the outputs of all held-out samples


class Workbench:
    """Algorithms learn from `fit` alone. `sizes` holds each tensor's elements in one sample."""

    def __init__(self, graph: GraphModule, quantizer: OpQuantizer, batches: Batches, seed: int, progress: bool) -> None:
        self.graph = quantizer.transform_for_annotation(graph)
        self.quantizer = quantizer
        self.team = batches.team
        self.generator = torch.Generator().manual_seed(seed)
        self.shows_progress = progress and not self.team.rank
        self.widened: dict[Node, Scheme] = {}
        self.simulation = Simulation(graph, quantizer._draft(graph))
        self.own_layers = set(layers(self.draft))
        quantizer._enforce(self.draft.plan.diagnostics)
        start = [*graph.graph.find_nodes(op="placeholder"), *samples.state(graph)]
        self._samples = samples.pooled(samples.drawn(self._first_calibration(batches, seed)), start, self.team)
        self._merge()
        self.fit, held_out = samples.split(self._samples, self._runs)
        self.holds_out = bool(held_out)
        self.held_out = self.affordable(_HELD_OUT_ELEMENTS, held_out) if held_out else self.fit

    @property
    def draft(self) -> Draft:
        return self.simulation.draft

    @functools.cached_property
    def sizes(self) -> dict[Node, int]:
        sizes = {}

        def noting(slot: Slot, value: Any) -> Any:
            if isinstance(slot, Node) and isinstance(value, Tensor) and not fx.is_constant(slot):
                sizes[slot] = value.numel()
            return value

        self.simulation.run(self.fit[0], noting)
        return sizes

    @property
    def outputs(self) -> list[Node]:
        return [leaf for leaf in pytree.tree_leaves(self.simulation.output.args) if fx.is_tensor(leaf)]

    @functools.cached_property
    def poolable(self) -> list[int]:
        """The indices of the outputs that the model takes straight from a norm: hidden states, and not scores."""
        return [index for index, output in enumerate(self.outputs) if output.target in NORMS]

    @functools.cached_property
    def has_few_outputs(self) -> bool:
        """Then their error on the held-out samples is mostly chance, as with a classifier of two classes."""
        sizes = (output.numel() for sample in self.held_out for output in self.simulation.outputs(sample, in_float))
        return all(count < _FEWEST_JUDGED for count in itertools.accumulate(sizes))

    @property
    def head(self) -> list[Layer]:
        """The model's own last layers, if their inputs are judged beside the outputs."""
        own = [layer for node, layer in layers(self.draft).items() if node in self.own_layers]
        return own[-_HEAD_LAYERS:] if self.has_few_outputs else []

    @functools.cached_property
    def reference(self) -> Reference:
        return self.reference_on(self.held_out)

    def judged(self, values: Values, treat: Treatment, start: int = 0) -> list[Tensor]:
        """The outputs, then the head's inputs, each channel as loud as its layer hears it. Start before the head."""
        head: dict[Slot, Layer] = {(layer.input, layer.node): layer for layer in self.head}
        heard = []

        def noting(slot: Slot, value: Any) -> Any:
            value = treat(slot, value)
            if layer := head.get(slot):
                gains = layer.by_input(layer.values).square().sum((1, 3)).flatten().sqrt()
                # A pooled input has no tokens, though its channels may be as many as those of the padding.
                louder = value.movedim(layer.channel_axis, -1) * gains
                heard.append(louder if louder.dim() > 2 else louder.flatten())
            return value

        return self.simulation.outputs(values, noting if head else treat, start) + heard

    def reference_on(self, chosen: Sequence[Sample]) -> Reference:
        return Reference(chosen, lambda sample: self.judged(sample, in_float), self.team, self.poolable)

    def error(self) -> float:
        """That of the quantized model, on the held-out samples."""
        reference = self.reference
        if self.head:  # a step that keeps the float outputs may still have rotated its inputs
            reference = self.reference_on(self.held_out)
        return reference.error(lambda index: self.judged(self.held_out[index], self.simulation.quantized))

    def affordable(self, elements: float, among: Sequence[Sample] = ()) -> list[Sample]:
        """As many samples to fit on as make about so many activation elements in one pass, and at least one."""
        inputs = sum(self.sizes.get(node, 0) for node in self.fit[0])
        per_input = sum(self.sizes.values()) / max(inputs, 1)
        chosen: list[Sample] = []
        for sample in among or self.fit:
            elements -= per_input * sum(value.numel() for value in sample.values() if isinstance(value, Tensor))
            if elements < 0 and chosen:
                break
            chosen.append(sample)
        return chosen

    def progress(
        self, items: Iterable[Item], label: str, total: int | None = None, unit: str = "batch"
    ) -> Iterable[Item]:
        return tqdm(items, label, total, unit=unit, leave=False, delay=1, disable=not self.shows_progress)

    def scheme_of(self, node: Node) -> Scheme | None:
        """The scheme of a node whose precision is left to the algorithms: one that no selector names."""
        request = self.quantizer._selection.request(node)
        return self.widened.get(node, request.scheme) if request.setting is None else None

    def accepts(self, node: Node, scheme: Scheme) -> bool:
        """Whether the target's table has a row that runs `node` at `scheme`."""
        rule, demand = self.quantizer.rules[node.target], self.draft.plan.ops[node].demand
        return choice.choose(node, demand, rule, scheme, self.quantizer.target).kind in (None, Kind.NOTE)

    def replace_constant(self, reader: Node, operand: Node | str, values: Tensor) -> None:
        """Give one reader other values for a constant, or for the argument of that name.

        The old tensor may be the user's own, or have other readers.
        """
        old = operand if isinstance(operand, Node) else fx.arguments(reader)[operand]
        with self.graph.graph.inserting_before(reader):
            new = fx.add_constant(self.graph, old.name, values.detach().requires_grad_(fx.stored(old).requires_grad))
        inherit(new, old)
        mark_changed(new)
        if isinstance(operand, Node):
            reader.replace_input_with(old, new)
        else:
            fx.set_argument(reader, operand, new)

    def redraft(self, *, keep_tuned: bool = False) -> None:
        """Plan and calibrate again, after a change to the constants or to `widened`."""
        before = self.draft.observers
        self.simulation.forget(before.values())
        plan = self.quantizer._solve(self.graph, self.widened)
        self.simulation = Simulation(self.graph, self.quantizer._draft(self.graph, plan))
        for sample in self.progress(self._samples[self.team.rank :: self.team.size], "Calibrating"):
            self.simulation.run(sample, self._observing())
        self._merge()
        for slot, observer in self.draft.observers.items() if keep_tuned else ():
            old = before.get(slot) or before.get(tensor_of(slot))
            if old is not None and old.format == observer.format and (part := _tunable(observer)) and _tunable(old):
                part.tuned = _tunable(old).tuned if _covers_the_same(old, observer) else None

    @property
    def tuned(self) -> Tuned:
        return Tuned(self.graph, self.quantizer, self.draft, self.widened)

    def converted(self) -> GraphModule:
        """A converted copy of the graph as it stands."""
        with warnings.catch_warnings(action="ignore", category=QuantizationWarning), contextlib.ExitStack() as stack:
            stack.callback(absorb_rounding(self.draft))
            return convert_pt2e(prepare_pt2e(self.tuned.copy(), self.quantizer))

    @contextlib.contextmanager
    def trial(self) -> Iterator[Callable[[], None]]:
        """Everything that changes in this context is undone, unless the function that it gives is called."""
        arguments = {node: (node.args, node.kwargs) for node in self.graph.graph.nodes}
        tuned = {part: part.tuned for part in map(_tunable, self.draft.observers.values()) if part is not None}
        draft, widened, kept = self.draft, dict(self.widened), []
        try:
            yield lambda: kept.append(True)
        finally:
            if not kept:
                for node, (args, kwargs) in arguments.items():
                    node.args, node.kwargs = args, kwargs
                changed = [part for part, before in tuned.items() if part.tuned is not before]
                for part in changed:
                    part.tuned = tuned[part]
                self.widened = widened
            if len(self.graph.graph.nodes) != len(arguments):
                fx.tidy(self.graph)
                self.simulation = Simulation(self.graph, self.draft if kept else draft)
                vars(self).pop("sizes", None)
            elif not kept and (changed or draft is not self.draft):
                self.simulation = Simulation(self.graph, draft)

    def _first_calibration(self, batches: Batches, seed: int) -> Iterator[Sample]:
        """Each sample holds the buffers as the batches before it left them."""
        state = samples.state(self.graph)
        widths = {layer.matrices(layer.values).shape[:2].numel() for layer in layers(self.draft).values()}

        def noting(slot: Slot, value: Any) -> Any:
            if isinstance(slot, Node) and isinstance(value, Tensor):
                if fx.is_state_write(slot) and (holder := slot.all_input_nodes[0]) in state:
                    state[holder] = value.to(state[holder].dtype).expand_as(state[holder])
            elif not isinstance(slot, Node) and slot[1].target in SOFTMAXES:
                sample.note_scores(value)
            return observing(slot, value)

        for index, batch in batches.numbered(self.shows_progress):
            with explaining(index, batch, batches.first[0]):
                sample, observing = Sample(samples.arguments(self.graph, batch) | state), self._observing()
                outputs = self.simulation.outputs(sample, noting)
            # An output of the padding's shape may hold a pooled vector's channels, and none of those may be given up.
            vectors = [output for output in outputs if output.dim() == 2 and output.shape[1] in widths]
            if any(sample.padding_in(output.shape) is not None for output in vectors):
                sample.padding = None
            sample.key = digest(list(sample.values()), seed)
            yield sample

    def _runs(self, sample: Sample) -> bool:
        """Export may have put conditions on an open size."""
        try:
            self.simulation.run(sample, in_float)
        except (AssertionError, RuntimeError):
            return False
        return True

    def _merge(self) -> None:
        merge((part for observer in self.draft.observers.values() for part in observer.modules()), self.team)

    def _observing(self) -> Callable[[Slot, Any], Any]:
        points, seen = self.simulation.points, set()

        def observing(slot: Slot, value: Any) -> Any:
            observer = points.get(slot)
            if isinstance(observer, FollowingObserver) and observer not in seen:
                seen.add(observer)
                observer.forward(value)
            return value

        return observing


def _tunable(observer: EncodingObserver) -> Any:
    if isinstance(observer, ActivationObserver):
        return observer.shared
    return observer if isinstance(observer, WeightObserver | BiasObserver | DynamicObserver) else None


def _covers_the_same(old: EncodingObserver, new: EncodingObserver) -> bool:
    if not isinstance(old, ActivationObserver) or not isinstance(new, ActivationObserver):
        return True
    return {source.node for source in old.shared.sources} == {source.node for source in new.shared.sources}
