"""`Tuner`: the steps one by one, for a script that calls torchao itself."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.fx import GraphModule

from opquant import steps
from opquant.algorithms.tolerance import Metric, PromoteUntil
from opquant.algorithms.widening import SPARE_BITS
from opquant.api.settings import working_device
from opquant.api.tuned import handover_of
from opquant.calibration.batches import Batches
from opquant.core.errors import QuantizationError, require_number
from opquant.core.progress import Progress
from opquant.engine import outputs
from opquant.engine.runner import Runner, isolated
from opquant.engine.steps import Step
from opquant.engine.workbench import Setup, Workbench
from opquant.quantizer import OpQuantizer
from opquant.quantizer.handover import HANDOVER
from opquant.quantizer.quantizer import planner_of
from opquant.report.data import StepResult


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
        batches: Iterable[Any],
        *,
        inputs: Callable[[Any], Any] | None = None,
        seed: int = 0,
        progress: bool = True,
        distributed: bool = True,
        device: torch.device | str | None = None,
        objective: outputs.Wish = None,
    ) -> None:
        if not isinstance(graph, GraphModule) or not isinstance(quantizer, OpQuantizer):
            raise QuantizationError(
                f"Tuner takes an exported graph and an OpQuantizer, not {type(graph).__name__} and "
                f"{type(quantizer).__name__}. Pass torch.export.export(model, example).module()."
            )
        if quantizer.qat:
            raise QuantizationError("Tuner works before training. Pass quantize's result to prepare, with qat=True.")
        outputs.require_wish(objective)
        seed = int(require_number("seed", seed, 0, 2**63 - 1, whole=True))
        with isolated(seed):
            data = Batches(batches, inputs, graph, distributed)
            self._notes = quantizer.transform_for_annotation(graph).meta[HANDOVER].notes
            with Progress(progress and not data.processes.rank) as shown:
                setup = Setup(seed, working_device(device), progress=shown, objective=objective)
                self._bench = Workbench(graph, planner_of(quantizer), data, setup)
                graph.meta[HANDOVER] = handover_of(self._bench, self._notes)
        self._runner = Runner(self._bench)
        self.steps: list[StepResult] = self._runner.results

    def run(self, step: Step) -> StepResult:
        """Try any step, such as one of your own."""
        if not isinstance(step, Step):
            raise QuantizationError(f"run takes a step, such as opquant.steps.Equalize(), not {step!r}.")
        bench = self._bench
        if HANDOVER not in bench.graph.meta:
            raise QuantizationError("The graph is prepared already. Call the Tuner's steps before prepare_pt2e.")
        with bench.progress, isolated(bench.seed):
            result = self._runner.run(step)
            bench.graph.meta[HANDOVER] = handover_of(bench, self._notes)
        return result

    def rotate(self) -> StepResult:
        """Rotate each residual stream that only layers and norms read, to spread its outliers (QuaRot)."""
        return self.run(steps.Rotate())

    def rotate_shortcuts(self, spare_bits: float = SPARE_BITS) -> StepResult:
        """Rotate an 8-bit stream whose norms lie on the shortcuts, as in BERT, by adding a small layer to each.

        Those take at most `spare_bits` per weight of the model, and are kept only if they halve the error.
        """
        return self.run(steps.RotateShortcuts(spare_bits))

    def equalize(self) -> StepResult:
        """Move scale between a layer or norm and the layers that read it, channel by channel."""
        return self.run(steps.Equalize())

    def flatten(self, updates: int = 160, spare_bits: float = 0.0) -> StepResult:
        """Learn a transform before each 4-bit dynamic input (FlatQuant), on a target that has the operator."""
        return self.run(steps.Flatten(updates, spare_bits))

    def widen_weights(self, spare_bits: float = SPARE_BITS) -> StepResult:
        """Widen the weights below 8 bits that gain most, by `spare_bits` per weight less what added layers take."""
        return self.run(steps.WidenWeights(spare_bits))

    def weigh_ranges(self) -> StepResult:
        """Choose each 8-bit range by the effect of its values on the outputs."""
        return self.run(steps.WeighRanges())

    def search_ranges(self) -> StepResult:
        """Try narrower ranges for the tensors whose rounding costs most."""
        return self.run(steps.SearchRanges())

    def promote(self, share: float) -> StepResult:
        """Widen to 16 bits the activations that gain most per element, up to `share` of all elements."""
        return self.run(steps.Promote(share))

    def round_weights(self, refit: bool = False) -> StepResult:
        """GPTQ: round each weight so that its errors make up for each other, on its quantized inputs.

        With `refit`, each layer also makes up for the errors of the layers before it.
        """
        return self.run(steps.RefitWeights() if refit else steps.RoundWeights())

    def correct_biases(self) -> StepResult:
        """Give each layer's result the mean that it has in float."""
        return self.run(steps.CorrectBiases())

    def learn_ranges(self, updates: int = 50) -> StepResult:
        """Train the ranges and biases block by block."""
        return self.run(steps.LearnRanges(updates))

    def refine_ranges(self, updates: int | None = None) -> StepResult:
        """Train the ranges and biases of a small model all at once, on the error of its outputs.

        By default, the less an update costs, the more there are.
        """
        return self.run(steps.RefineRanges(updates))

    def learn_rounding(self, updates: int = 200) -> StepResult:
        """Train the codes, scales, biases and ranges block by block."""
        return self.run(steps.LearnRounding(updates))

    def promote_until(self, metric: Metric, goal: float, share: float = 1.0) -> StepResult:
        """Widen as few activations and weights as it takes for `metric` of the converted graph to reach `goal`.

        Higher is better. If all weights and `share` of the activations are not enough, a diagnostic says so.
        """
        return self.run(PromoteUntil(share, metric, goal))
