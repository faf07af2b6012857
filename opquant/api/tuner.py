"""`Tuner`: the steps one by one, for a script that calls torchao itself."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import torch
from torch.fx import GraphModule

from opquant.api.settings import working_device
from opquant.calibration.batches import Batches
from opquant.core.constants import copy_of
from opquant.core.errors import QuantizationError, require_number
from opquant.core.progress import Progress
from opquant.core.torch_private import adopt_contents
from opquant.engine import outputs
from opquant.engine.context import Setup
from opquant.engine.finishing import final_state, finalized
from opquant.engine.isolation import isolated
from opquant.engine.runner import Runner
from opquant.engine.starting import start
from opquant.engine.steps import Step
from opquant.quantizer import OpQuantizer
from opquant.quantizer.handover import HANDOVER
from opquant.quantizer.quantizer import planner_of
from opquant.report.data import StepResult


class Tuner:
    """Calibrates an exported graph for a quantizer, and improves on that one step at a time.

    The graph is changed in place. Pass it and the quantizer to `prepare_pt2e` and `convert_pt2e` afterwards, with no
    calibration in between. `steps` lists the outcome of each `run`. The other arguments are those of `quantize`.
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
        objective: outputs.ObjectiveSpec = None,
    ) -> None:
        if not isinstance(graph, GraphModule) or not isinstance(quantizer, OpQuantizer):
            raise QuantizationError(
                f"Tuner takes an exported graph and an OpQuantizer, not {type(graph).__name__} and "
                f"{type(quantizer).__name__}. Pass torch.export.export(model, example).module()."
            )
        if quantizer.qat:
            raise QuantizationError("Tuner works before training. Pass quantize's result to prepare, with qat=True.")
        outputs.require_objective(objective)
        seed = int(require_number("seed", seed, 0, 2**63 - 1, whole=True))
        with isolated(seed):
            data = Batches(batches, inputs, graph, distributed)
            self._graph = quantizer.transform_for_annotation(graph)
            with Progress(progress and not data.processes.rank) as shown:
                setup = Setup(seed, working_device(device), progress=shown, objective=objective)
                self._runner = Runner(start(copy_of(graph), planner_of(quantizer), data, setup))
                self._runner.use_all_samples()
                self._hand_over()
        self.steps: list[StepResult] = self._runner.results

    def run(self, step: Step) -> StepResult:
        """Try a step from `opquant.steps` or one of your own, and keep it if it does well on validation batches.

        A step that changes weights or adds ops drops the ranges and codes that earlier steps chose, so run it first.
        """
        if not isinstance(step, Step):
            raise QuantizationError(f"run takes a step, such as opquant.steps.Equalize(), not {step!r}.")
        if HANDOVER not in self._graph.meta:
            raise QuantizationError("The graph is prepared already. Call the Tuner's steps before prepare_pt2e.")
        context = self._runner.simulation.context
        with context.progress, isolated(context.seed):
            result = self._runner.run(step)
            self._hand_over()
        return result

    def _hand_over(self) -> None:
        """Bring the user's graph to the present state, and leave that state in it for `prepare_pt2e`."""
        state, handover = final_state(finalized(self._runner.simulation)), self._graph.meta[HANDOVER]
        if handover.state is not None and handover.state.graph is not state.graph:
            adopt_contents(self._graph, copy_of(state.graph))
        self._graph.meta[HANDOVER] = replace(handover, state=state)
