"""Making up for a norm's shift, where the backend rounds that to the steps of the norm's result.

The error is one constant per channel, so the biases behind the norm can take it out exactly. It changes at random
with the range, so the algorithms work with the float shift, and this comes last.
"""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from opquant.accuracy.layers import Layer, layers
from opquant.accuracy.simulation import is_rounded_shift
from opquant.core import graph as fx
from opquant.observers.weight import BiasObserver
from opquant.quantizer.draft import Draft
from opquant.rewrites.cleanup import RESHAPES

aten = torch.ops.aten


def absorb_rounding(draft: Draft) -> Callable[[], None]:
    """Correct the biases for the present ranges. The function that this returns undoes it."""
    linear = {node: layer for node, layer in layers(draft).items() if node.target is aten.linear.default}
    before: dict[BiasObserver, Tensor | None] = {}
    for slot, observer in draft.observers.items():
        if is_rounded_shift(observer) and not isinstance(slot, Node):
            shift = fx.stored(slot[0]).detach()
            encoding = observer.choose()
            error = encoding.dequantize(observer.codes(encoding, shift)) - shift
            for layer, excess in _excesses(slot[1], error, linear):
                if (bias := layer.bias_observer) is not None:
                    before.setdefault(bias, bias.tuned)
                    bias.tuned = -excess if bias.tuned is None else bias.tuned - excess

    def undo() -> None:
        for bias, tuned in before.items():
            bias.tuned = tuned

    return undo


def _excesses(tensor: Node, error: Tensor, linear: dict[Node, Layer]) -> Iterator[tuple[Layer, Tensor]]:
    """The layers that read `tensor` or are added to it, each with what its bias must lose."""
    for reader in fx.readers(tensor):
        if not fx.is_tensor(reader):
            continue
        keeps_channels = any(statically_known_true(size == len(error)) for size in fx.value(reader).shape[-1:])
        if reader in linear and linear[reader].input is tensor:
            yield linear[reader], linear[reader].values @ error
        elif reader.target in RESHAPES and keeps_channels:
            yield from _excesses(reader, error, linear)
        elif reader.target is aten.add.Tensor and fx.arguments(reader)["alpha"] == 1:
            for other in reader.all_input_nodes:
                if other in linear and len(fx.readers(other)) == 1 and len(linear[other].values) == len(error):
                    yield linear[other], error
