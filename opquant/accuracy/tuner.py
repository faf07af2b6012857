"""Running the algorithms, and keeping only what they improve."""

import contextlib
import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.fx import GraphModule

from opquant.accuracy import (
    biases,
    equalization,
    flattening,
    learning,
    profile,
    promotion,
    ranges,
    rotation,
    rounding,
    shifts,
    shortcuts,
    widening,
)
from opquant.accuracy.layers import layers
from opquant.accuracy.measure import decibels
from opquant.accuracy.workbench import Workbench
from opquant.core import diagnostics
from opquant.core.diagnostics import Diagnostic, Kind
from opquant.core.errors import QuantizationError, require_number, suggest
from opquant.quantizer import OpQuantizer
from opquant.quantizer.calibration import Batches
from opquant.quantizer.recipe import Decision
from opquant.quantizer.reporting import Measured
from opquant.report.data import Step

_WORTHWHILE = 0.99
_WORTH_MORE_OPS = 0.5
SPARE_BITS = 0.25


class Tuner:
    """Calibrates an exported graph for a quantizer, and improves on that one step at a time.

    The graph is changed in place; pass it and the quantizer to `prepare_pt2e` and `convert_pt2e` afterwards, with no
    calibration in between. A step is kept only if it lowers the outputs' error on batches that are held out from it.
    Where those hold few values, the error at the inputs of the last two layers counts too.
    The steps up to `flatten` change the weights and so undo the other steps: call the methods in the order in which
    they stand here. The other arguments are those of `quantize`.
    """

    def __init__(
        self,
        graph: GraphModule,
        quantizer: OpQuantizer,
        batches: Iterable[Any] | Batches,
        *,
        inputs: Callable[[Any], Any] | None = None,
        seed: int = 0,
        progress: bool = True,
        distributed: bool = True,
    ) -> None:
        if not isinstance(graph, GraphModule) or not isinstance(quantizer, OpQuantizer):
            raise QuantizationError(
                f"Tuner takes an exported graph and an OpQuantizer, not {type(graph).__name__} and "
                f"{type(quantizer).__name__}. Pass torch.export.export(model, example).module()."
            )
        if quantizer.qat:
            raise QuantizationError("Tuner works before training. Pass quantize's result to prepare, with qat=True.")
        self.steps: list[Step] = []
        self._seed = int(require_number("seed", seed, 0, 2**63 - 1, whole=True))
        self._decisions: list[Decision] = []
        self._error: float | None = None
        self._shortfall: list[Diagnostic] = []
        with self._isolated():
            data = batches if isinstance(batches, Batches) else Batches(batches, inputs, graph, distributed)
            self._bench = Workbench(graph, quantizer, data, seed, progress)
        self._restore_biases = shifts.absorb_rounding(self._bench.draft)
        self._progress = quantizer._progress(graph)
        self._notes = self._progress.notes
        self._hand_over()

    def rotate(self) -> Step:
        """Rotate each residual stream that only layers and norms read, to spread its outliers."""
        return self._try("rotate", rotation.rotate)

    def rotate_shortcuts(self, spare_bits: float = SPARE_BITS) -> Step:
        """Rotate an 8-bit stream whose norms lie on the shortcuts, as in BERT, by adding a small layer to each.

        Those take at most `spare_bits` per weight of the model, and are kept only if they halve the error.
        """
        require_number("spare_bits", spare_bits, 0, 8)
        return self._try("rotate_shortcuts", lambda bench: shortcuts.rotate_shortcuts(bench, spare_bits), adds_ops=True)

    def equalize(self) -> Step:
        """Move scale between a layer or norm and the layers that read it, channel by channel."""
        return self._try("equalize", equalization.equalize)

    def flatten(self, updates: int = 100) -> Step:
        """FlatQuant, on a target that has the operator: a learned transform before each 4-bit dynamic input."""
        require_number("updates", updates, 0, math.inf, whole=True)
        return self._try("flatten", lambda bench: flattening.flatten(bench, updates))

    def widen_weights(self, spare_bits: float = SPARE_BITS) -> Step:
        """Widen the weights below 8 bits that gain most, by `spare_bits` per weight less what added layers take."""
        require_number("spare_bits", spare_bits, 0, 8)
        return self._try("widen_weights", lambda bench: widening.widen_weights(bench, spare_bits))

    def weigh_ranges(self) -> Step:
        """Choose each 8-bit range by the effect of its values on the outputs."""
        return self._try("weigh_ranges", ranges.weigh_ranges)

    def search_ranges(self) -> Step:
        """Try narrower ranges for the tensors whose rounding costs most."""
        return self._try("search_ranges", ranges.search_ranges)

    def promote(self, share: float) -> Step:
        """Widen to 16 bits the activations that gain most per element, up to `share` of all elements."""
        require_number("promote", share, 0, 1)
        return self._try("promote", lambda bench: promotion.promote(bench, share), learns=False)

    def round_weights(self, refit: bool = False) -> Step:
        """Round each weight so that its errors make up for each other, on its quantized inputs.

        With `refit`, each layer also makes up for the errors of the layers before it.
        """
        return self._try(
            "refit_weights" if refit else "round_weights", lambda bench: rounding.round_weights(bench, refit)
        )

    def correct_biases(self) -> Step:
        """Give each layer's result the mean that it has in float."""
        return self._try("correct_biases", biases.correct_biases)

    def learn_ranges(self, updates: int = 50) -> Step:
        """Train the ranges and biases block by block."""
        require_number("updates", updates, 1, math.inf, whole=True)
        return self._try("learn_ranges", lambda bench: learning.learn(bench, updates, with_weights=False))

    def refine_ranges(self, updates: int | None = None) -> Step:
        """Train the ranges and biases of a small model all at once, on the error of its outputs.

        By default, the less an update costs, the more there are: from 50 to 200.
        """
        with self._working():
            updates = learning.affordable_updates(self._bench) if updates is None else updates
        require_number("updates", updates, 1, math.inf, whole=True)
        return self._try("refine_ranges", lambda bench: learning.learn(bench, updates, with_weights=False, as_one=True))

    def learn_rounding(self, updates: int = 200) -> Step:
        """Train the codes, scales, biases and ranges block by block, on the model's device."""
        require_number("updates", updates, 1, math.inf, whole=True)
        return self._try("learn_rounding", lambda bench: learning.learn(bench, updates, with_weights=True))

    def promote_until(self, metric: promotion.Metric, goal: float, share: float = 1.0) -> Step:
        """Widen as few activations as it takes for `metric` of the converted graph to reach `goal`; higher is better.

        If `share` of the elements is not enough, that much is widened and a diagnostic says so.
        """
        require_number("promote", share, 0, 1)
        require_number("The metric's goal", goal, -math.inf, math.inf)

        def search(bench: Workbench) -> str | None:
            detail, score = promotion.promote_until(bench, metric, goal, share)
            reason = f"the metric reaches {score:.6g} and not {goal:.6g}, with all the 16-bit activations it may have"
            remedy = "Allow a larger share or loss, or choose a scheme with wider weights"
            node = bench.graph.graph.output_node()
            self._shortfall = [] if score >= goal else [diagnostics.at(node, Kind.CHANGED, reason, remedy)]
            return detail and f"{detail}; the metric is {score:.6g}"

        return self._try("promote_until", search, learns=False, judged=False)

    def _add_shortcuts(self, spare_bits: float) -> Step:
        """Repeat `rotate_shortcuts` whatever it gains, since later steps may name the nodes that it adds."""
        return self._try(
            "rotate_shortcuts", lambda bench: shortcuts.rotate_shortcuts(bench, spare_bits), learns=False, judged=False
        )

    def _widen(self, name: str, schemes: Mapping[str, str]) -> Step:
        """Repeat a step that has widened these nodes."""

        def widen(bench: Workbench) -> str:
            nodes = {node.name: node for node in bench.draft.plan.ops}
            for missing in schemes.keys() - nodes.keys():
                raise QuantizationError(
                    f"The recipe's step {name!r} widens the node {missing!r}, which this graph lacks. "
                    f"{suggest(missing, nodes)} For another model or other overrides, remove the steps."
                )
            open_to_it = {node: scheme for node, scheme in schemes.items() if bench.scheme_of(nodes[node])}
            bench.widened |= {nodes[node]: bench.quantizer.target.scheme(scheme) for node, scheme in open_to_it.items()}
            bench.redraft(keep_tuned=True)
            return f"{len(open_to_it)} nodes, as the recipe says"

        return self._try(name, widen, learns=False, judged=False)

    def _try(
        self,
        name: str,
        algorithm: Callable[[Workbench], str | None],
        *,
        learns: bool = True,
        judged: bool = True,
        adds_ops: bool = False,
    ) -> Step:
        bench, started = self._bench, time.perf_counter()
        if bench.quantizer._has_annotated(bench.graph):
            raise QuantizationError("The graph is prepared already. Call the Tuner's steps before prepare_pt2e.")
        bench.generator.manual_seed(self._seed)  # so that a step does not depend on those that were dropped
        widened, share = dict(bench.widened), _WORTH_MORE_OPS if adds_ops else _WORTHWHILE
        with self._working():
            before = after = self._error = bench.error() if self._error is None else self._error
            detail: str | None = "needs a second batch, to check the result on"
            kept = False
            if bench.holds_out or not learns:
                with bench.trial() as keep:
                    if (detail := algorithm(bench)) is not None:
                        after = bench.error()
                        if kept := after < before * share or not judged:
                            keep()
                            self._error = after
        if kept:
            nodes = {node.name: scheme.name for node, scheme in bench.widened.items() if widened.get(node) != scheme}
            self._decisions.append(Decision.model_validate({"name": name, "nodes": nodes}))
        seconds = time.perf_counter() - started
        self.steps.append(Step(name, kept, decibels(before), decibels(after), seconds, detail or "nothing to do"))
        self._hand_over()
        return self.steps[-1]

    def _measured(self) -> dict[str, Measured]:
        with self._working():
            return profile.measure(self._bench)

    def _hand_over(self) -> None:
        bench, remedy = self._bench, "To keep to the scheme, pass promote=0 and spare_bits=0"
        self._progress.draft = bench.draft
        self._progress.notes = self._notes + self._shortfall
        added = [node for node in layers(bench.draft) if node not in bench.own_layers]
        self._progress.notes += [
            diagnostics.at(node, Kind.NOTE, f"it gains much from more bits, so it runs at {scheme}", remedy)
            for node, scheme in bench.widened.items()
            if not bench.draft.plan.ops[node].demand.shared and node not in added
        ]
        reason = "this small layer was added, so that the stream around it can be rotated"
        self._progress.notes += [diagnostics.at(node, Kind.NOTE, reason, remedy) for node in added]

    @contextlib.contextmanager
    def _working(self) -> Iterator[None]:
        """Between steps the biases are ready to convert, and within one they are as the simulation expects."""
        with self._isolated():
            self._restore_biases()
            try:
                yield
            finally:
                self._restore_biases = shifts.absorb_rounding(self._bench.draft)

    @contextlib.contextmanager
    def _isolated(self) -> Iterator[None]:
        """The caller's random state, autocast and gradient mode neither matter nor change."""
        with (
            torch.inference_mode(False),
            torch.no_grad(),
            torch.random.fork_rng(),
            torch.autocast("cpu", enabled=False),
        ):
            torch.manual_seed(self._seed)
            yield
