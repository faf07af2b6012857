"""Making up for a norm's shift, where the backend rounds that to the steps of the norm's result.

The error is one constant per channel, so the biases behind the norm can take it out exactly. It changes at random
with the range, so the algorithms work with the float shift, and this comes last.
"""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from opquant.calibration.blueprint import Activation, Point
from opquant.calibration.encodings import Encodings
from opquant.core import graph as fx
from opquant.core.traits import Trait, has
from opquant.engine.layers import Layer
from opquant.planning.plan import Plan

aten = torch.ops.aten


def is_rounded_shift(plan: Plan, point: Point) -> bool:
    return isinstance(point, Activation) and plan.blueprint.ties[point.tie].steps_of is not None


def absorbed(plan: Plan, encodings: Encodings, layers: Mapping[Node, Layer], undo: bool = False) -> Encodings:
    """Return `encodings` with the biases corrected for the rounded shifts at the present ranges.

    With `undo`, the correction is taken out again.
    """
    linear, choices = {node: layer for node, layer in layers.items() if has(node, Trait.LINEAR)}, {**encodings.choices}
    for slot, point in plan.points.items():
        if is_rounded_shift(plan, point) and not isinstance(slot, Node) and fx.value(slot[0]).dim() == 1:
            error = (
                encodings[point.name].dequantize(encodings.codes(point.name)).cpu() - fx.stored(slot[0]).detach().cpu()
            )
            for layer, excess in _excesses(slot[1], -error if undo else error, linear):
                if (bias := layer.bias_point) is not None:
                    choices[bias.name] = encodings.choosing(choices).offset(bias.name) - excess
    return encodings.choosing(choices)


def _excesses(tensor: Node, error: Tensor, linear: dict[Node, Layer]) -> Iterator[tuple[Layer, Tensor]]:
    """Yield the layers that read `tensor` or are added to it, each with the amount to subtract from its bias."""
    for reader in fx.readers(tensor):
        if not fx.is_tensor(reader):
            continue
        keeps_channels = any(statically_known_true(size == len(error)) for size in fx.value(reader).shape[-1:])
        if reader in linear and linear[reader].input is tensor:
            if (layer := linear[reader]).bias_point:
                yield layer, (layer.values() @ error.to(layer.device)).cpu()
        elif has(reader, Trait.RESHAPE) and keeps_channels:
            yield from _excesses(reader, error, linear)
        elif reader.target is aten.add.Tensor and fx.arguments(reader)["alpha"] == 1:
            for other in reader.all_input_nodes:
                if other in linear and len(fx.readers(other)) == 1 and linear[other].outputs == len(error):
                    yield linear[other], error
