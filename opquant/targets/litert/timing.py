"""The time of each operator. LiteRT's Python package has no profiler, so each is timed as a model of its own."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from opquant.runtimes import OpTime, in_turns
from opquant.targets.litert.flatbuffer import serialized
from opquant.targets.litert.graph import Operator, Subgraph, Tensor
from opquant.targets.litert.interpreter import Session

_SIGNATURE = "alone"
_SECONDS = 0.01  # for each operator, so that a profile of hundreds takes a few seconds


def op_times(subgraph: Subgraph, feed: Mapping[str, Any], kernels: str) -> Iterator[OpTime]:
    """Yield the time of each operator on the values that it has for `feed`. Variables count as zeros, and take none."""
    values = {subgraph.inputs[name]: array for name, array in feed.items()}
    of_weights: dict[Tensor, Operator] = {}  # the operators that the delegate runs once, as it loads the file
    for op in subgraph.operators:
        operands = [tensor for tensor in op.inputs if tensor is not None]
        if not op.outputs or any(tensor.dtype is None for tensor in (*operands, *op.outputs)):
            values |= {own: torch.zeros(own.shape, dtype=own.dtype).numpy() for own in op.outputs if own.dtype}
        elif op.code == "DEQUANTIZE" and operands[0].data is not None:
            of_weights[op.outputs[0]] = op
        else:
            inputs = {f"in{place}": own for place, own in enumerate(dict.fromkeys(operands)) if own in values}
            outputs = {f"out{place}": own for place, own in enumerate(op.outputs)}
            operators = [*(of_weights[own] for own in operands if own in of_weights), op]
            session = Session(serialized([Subgraph(operators, inputs, outputs, _SIGNATURE)], {}), kernels, 1)
            results = session.run(_SIGNATURE, {name: values[own] for name, own in inputs.items()})
            values |= {outputs[name]: array for name, array in results.items()}
            yield OpTime(op.code, in_turns([session.repeat], _SECONDS)[0], op.module)
