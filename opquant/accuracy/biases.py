"""Bias correction: each layer's quantized result gets the mean of the float one."""

import torch
from torch import Tensor
from torch.fx import Node

from opquant.accuracy.layers import Layer, layers
from opquant.accuracy.sensitivity import as_rows
from opquant.accuracy.simulation import evaluate, in_float, operands
from opquant.accuracy.streams import Stream, Streams
from opquant.accuracy.workbench import Workbench

_ELEMENTS = 5e8


def correct_biases(bench: Workbench) -> str | None:
    biased = [layer for layer in layers(bench.draft).values() if layer.bias_observer]
    if not biased:
        return None
    streams = Streams(bench, [layer.node for layer in biased], _ELEMENTS)
    for layer in bench.progress(biased, "Correcting biases", unit="layer"):
        streams.advance(layer.node)
        _correct(bench, streams, layer)
    return f"{len(biased)} biases"


def _is_rectified(node: Node) -> bool:
    """Then only the errors above zero count. In a sparse layer the others are most, and unlike them."""
    return all(reader.target is torch.ops.aten.relu.default for reader in node.users)


def _correct(bench: Workbench, streams: Streams, layer: Layer) -> None:
    def sums(stream: Stream) -> tuple[Tensor, Tensor]:
        exact = evaluate(layer.node, operands(layer.node, stream.exact, in_float))
        rounded = evaluate(layer.node, operands(layer.node, stream.rounded, bench.simulation.quantized))
        exact, rounded = (as_rows(each, layer.channel_axis) for each in (exact, rounded))
        weights = stream.weights(layer.node, exact.new_ones(len(exact)))
        counted = (exact + rounded > 0).float() if _is_rectified(layer.node) else torch.ones_like(exact)
        return weights @ ((exact - rounded) * counted), weights @ counted

    errors, count = (torch.stack(each).sum(0) for each in zip(*streams.map(sums), strict=True))
    observer, mean = layer.bias_observer, (errors / count).nan_to_num(0, 0, 0)
    assert observer is not None
    observer.tuned = mean if observer.tuned is None else observer.tuned + mean
    bench.simulation.forget([observer])
