"""The float model's outputs, against which a diagnosis measures converted graphs."""

import math
from collections.abc import Container, Sequence

import torch
from torch import Tensor, nn
from torch.fx import Node

from opquant.analysis import metrics
from opquant.analysis.outline import Outline, nodes_of
from opquant.calibration.batches import explaining
from opquant.core.constants import is_half
from opquant.core.errors import QuantizationError
from opquant.core.inputs import Inputs
from opquant.core.process_group import ProcessGroup
from opquant.core.torch_private import pytree
from opquant.diagnosis.twin import Twin
from opquant.engine import outputs
from opquant.engine.objective import Objective, Term
from opquant.quantizer import capture
from opquant.runtimes.reference import MASK


class Baseline:
    """A float model with some batches, and an `objective` that compares with its outputs on them."""

    def __init__(self, model: nn.Module, twin: Twin, data: Sequence[Inputs]) -> None:
        """Run the model on `data`, and check that `twin` gives results of the same shapes."""
        self.model, self.data = model, data
        reference = capture.export_open(model, data, None) if is_half(model) else model
        expected, samples = [], []
        for index, batch in enumerate(data):
            with explaining(index, batch, data[0]):
                expected.append(_float_outputs(reference, batch))
                samples.append(twin.sample(batch))
                got = twin.outputs(twin.run(samples[-1]))
                if [tensor.shape for tensor in got] != [tensor.shape for tensor in expected[-1]]:
                    raise QuantizationError(
                        "The graph's results have other shapes than the model's. Pass the model it came from."
                    )
        results = nodes_of(twin.executor.output)
        if len(results) == len(expected[0]):
            outline = Outline.of(twin.module).with_limits([(MASK, math.inf)] * len(results))
            terms, _ = outputs.terms(outline, results, expected, outputs.MSE)
        else:
            terms = list(map(Term, range(len(expected[0]))))
        self.objective = Objective(samples, terms, ProcessGroup()).measured(lambda _: expected)
        self._on_first = Objective(samples[:1], terms, ProcessGroup()).measured(lambda _: expected[:1])

    def sqnr(self, twin: Twin, exact: Container[Node] = (), only_first: bool = False) -> float:
        """Return the SQNR of the twin's outputs with no rounding at the `exact` points, on all batches or the first."""
        objective, data = (self._on_first, self.data[:1]) if only_first else (self.objective, self.data)
        return metrics.decibels(
            objective.loss(lambda _: (twin.outputs(twin.run(twin.sample(batch), exact)) for batch in data))
        )


def _float_outputs(model: nn.Module, batch: Inputs) -> list[Tensor]:
    if any(tensor.isnan().any() for tensor in batch.tensors()):
        raise QuantizationError("It holds NaN. Remove or repair that batch.")
    buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}  # the model may write them
    result = torch.func.functional_call(model, buffers, *batch.map(torch.clone))
    return [leaf for leaf in pytree.tree_leaves(result) if isinstance(leaf, Tensor)]
