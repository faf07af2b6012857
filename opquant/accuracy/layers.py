"""Linear layers and every kind of convolution, seen as matrices that multiply rows."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from opquant.core import graph as fx
from opquant.core.demand import Role
from opquant.observers.weight import BiasObserver, WeightObserver
from opquant.quantizer.draft import Draft

aten = torch.ops.aten

NORMS = (aten.layer_norm.default, aten.rms_norm.default)
_CONVS = (aten.conv1d.default, aten.conv2d.default, aten.conv3d.default)
_TRANSPOSED = (aten.conv_transpose1d.default, aten.conv_transpose2d.input, aten.conv_transpose3d.input)


@dataclass(frozen=True, eq=False)
class Layer:
    """One call of a weight. Its matrices are (groups, outputs per group, columns), and its rows (groups, n, ...)."""

    node: Node
    input: Node
    weight: Node
    bias: Node | None
    weight_observer: WeightObserver
    bias_observer: BiasObserver | None

    @property
    def channel_axis(self) -> int:
        """Of the input and of the result."""
        return -1 if self.node.target is aten.linear.default else 1

    @property
    def groups(self) -> int:
        return fx.arguments(self.node).get("groups", 1)

    @property
    def taps(self) -> int:
        return self.values.shape[2:].numel()

    @property
    def is_pointwise(self) -> bool:
        """Whether each position of the result reads one of the input, and never padding."""
        padding = fx.per_axis(fx.arguments(self.node).get("padding", 0), self.values.dim() - 2)
        return self.node.target not in _TRANSPOSED and self.taps == 1 and not any(padding)

    @property
    def values(self) -> Tensor:
        return fx.stored(self.weight).detach()

    def matrices(self, weight: Tensor) -> Tensor:
        by_group = weight.unflatten(0, (self.groups, -1))
        return (by_group.transpose(1, 2) if self.node.target in _TRANSPOSED else by_group).flatten(2)

    def from_matrices(self, matrices: Tensor) -> Tensor:
        by_group = matrices.reshape(*matrices.shape[:2], -1, *self.values.shape[2:])
        return (by_group.transpose(1, 2) if self.node.target in _TRANSPOSED else by_group).flatten(0, 1).contiguous()

    def by_input(self, weight: Tensor) -> Tensor:
        """As (groups, outputs per group, input channels per group, taps)."""
        return self.matrices(weight).unflatten(2, (-1, self.taps))

    def apply(self, x: Tensor, weight: Tensor) -> Tensor:
        """The layer's result with another weight and no bias."""
        op: Any = self.node.target
        return op(x, weight, None, *list(fx.arguments(self.node).values())[3:])

    def windows(self, x: Tensor) -> Tensor:
        """What each position of the result reads, as a view of shape (*positions, channels, *kernel)."""
        if self.node.target is aten.linear.default:
            return x
        kernel, named = self.values.shape[2:], fx.arguments(self.node)
        stride, padding, dilation, spare = (
            fx.per_axis(named.get(name, 0), len(kernel)) for name in ("stride", "padding", "dilation", "output_padding")
        )
        reach = [step * (size - 1) for step, size in zip(dilation, kernel, strict=True)]
        if self.node.target in _TRANSPOSED:
            # The same as a plain conv, with the kernel reversed, over the input spread out by the stride.
            spread = x.new_zeros(*x.shape[:2], *(s * (n - 1) + 1 for s, n in zip(stride, x.shape[2:], strict=True)))
            every = [slice(None, None, step) for step in (1, 1, *stride)]
            spread[tuple(every)] = x
            x, stride = spread, [1] * len(kernel)
            padding = [far - side for far, side in zip(reach, padding, strict=True)]
        x = aten.constant_pad_nd(
            x, [n for side, more in zip(padding[::-1], spare[::-1], strict=True) for n in (side, side + more)]
        )
        for axis in range(len(kernel)):
            x = x.unfold(2 + axis, reach[axis] + 1, stride[axis])[..., :: dilation[axis]]
        return x.movedim(1, 1 + len(kernel))

    def positions(self, windows: Tensor) -> torch.Size:
        return windows.shape[: windows.dim() - self.values.dim() + 1]

    def rows(self, windows: Tensor, picks: Tensor) -> Tensor:
        """The windows at some flat positions, one row per group."""
        picked = windows[torch.unravel_index(picks, self.positions(windows))]
        if self.node.target in _TRANSPOSED:
            picked = picked.flip(list(range(2, picked.dim())))
        return picked.flatten(1).unflatten(1, (self.groups, -1)).transpose(0, 1)


def layers(draft: Draft) -> dict[Node, Layer]:
    """The ops to which the rules give a quantized weight, in the graph's order. A custom op has no known geometry."""
    found = {}
    for node, op in draft.plan.ops.items():
        data, weight, bias = (op.demand.with_role(role) for role in (Role.ACTIVATION, Role.WEIGHT, Role.BIAS))
        if node.target not in (aten.linear.default, *_CONVS, *_TRANSPOSED) or data is None or weight is None:
            continue
        observer = draft.observers.get((weight.node, node))
        offset = draft.observers.get((bias.node, node)) if bias else None
        if isinstance(observer, WeightObserver):
            assert offset is None or isinstance(offset, BiasObserver)
            found[node] = Layer(node, data.node, weight.node, bias.node if bias else None, observer, offset)
    return found


def by_weight(found: Mapping[Node, Layer]) -> list[list[Layer]]:
    """The calls of each weight, in the order of the first."""
    calls: dict[WeightObserver, list[Layer]] = {}
    for layer in found.values():
        calls.setdefault(layer.weight_observer, []).append(layer)
    return list(calls.values())
