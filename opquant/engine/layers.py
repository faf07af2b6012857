"""Linear layers and every kind of convolution, seen as matrices that multiply rows."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from opquant.calibration.blueprint import Bias, Weight
from opquant.core import graph as fx
from opquant.core.demand import Role
from opquant.core.traits import Trait, has
from opquant.planning.plan import Plan

aten = torch.ops.aten


@dataclass(frozen=True, eq=False)
class Layer:
    """One call of a weight, seen as a matrix product for each group.

    Its matrices have the shape (groups, outputs per group, columns), and its rows (groups, n, ...).
    """

    node: Node
    input: Node
    weight: Node
    bias: Node | None
    weight_point: Weight
    bias_point: Bias | None
    device: torch.device

    @property
    def shape(self) -> torch.Size:
        """The shape of the weight."""
        return fx.value(self.weight).shape

    @property
    def is_transposed(self) -> bool:
        return has(self.node, Trait.TRANSPOSED_CONV)

    @property
    def columns(self) -> int:
        """The number of inputs that each output reads."""
        return self.shape.numel() // self.outputs

    @property
    def outputs(self) -> int:
        return self.shape[1] * self.groups if self.is_transposed else self.shape[0]

    @property
    def channel_axis(self) -> int:
        """The channel axis of the input and of the result."""
        return -1 if self.node.target is aten.linear.default else 1

    @property
    def groups(self) -> int:
        return fx.arguments(self.node).get("groups", 1)

    @property
    def taps(self) -> int:
        """The number of positions in the kernel, which is 1 for a linear layer."""
        return self.shape[2:].numel()

    @property
    def is_pointwise(self) -> bool:
        """Whether each position of the result reads one of the input, and never padding."""
        padding = fx.per_axis(fx.arguments(self.node).get("padding", 0), len(self.shape) - 2)
        return not self.is_transposed and self.taps == 1 and not any(padding)

    def values(self, rows: slice | None = None) -> Tensor:
        """Return the weight, or some `rows` along its first axis. Loading it may take time."""
        return fx.stored(self.weight, rows, self.device).detach()

    def some_rows(self, most: int) -> Tensor:
        """Return the weight in the layout of `by_input`, for about `most` evenly spread outputs per group."""
        every = slice(None, None, max(self.outputs // self.groups // most, 1))
        is_plain = self.groups == 1 and not self.is_transposed
        return self.by_input(self.values(every)) if is_plain else self.by_input(self.values())[:, every]

    def per_channel(self, factors: Tensor, of_inputs: bool) -> Tensor:
        """Return `factors`, one per input or output channel, in a shape that broadcasts to the weight's."""
        if of_inputs == self.is_transposed:
            return factors.view(-1, *[1] * (len(self.shape) - 1))
        repeats = self.shape[0] // self.groups if self.groups > 1 else 1
        return factors.view(self.groups, -1, *[1] * (len(self.shape) - 2)).repeat_interleave(repeats, 0)

    def matrices(self, weight: Tensor) -> Tensor:
        by_group = weight.unflatten(0, (self.groups, -1))
        return (by_group.transpose(1, 2) if self.is_transposed else by_group).flatten(2)

    def from_matrices(self, matrices: Tensor) -> Tensor:
        by_group = matrices.reshape(*matrices.shape[:2], -1, *self.shape[2:])
        return (by_group.transpose(1, 2) if self.is_transposed else by_group).flatten(0, 1).contiguous()

    def by_input(self, weight: Tensor) -> Tensor:
        """Return `weight` in the shape (groups, outputs per group, input channels per group, taps)."""
        return self.matrices(weight).unflatten(2, (-1, self.taps))

    def apply(self, x: Tensor, weight: Tensor) -> Tensor:
        """Return the layer's result on `x`, with another weight and no bias."""
        op: Any = self.node.target
        return op(x, weight, None, *list(fx.arguments(self.node).values())[3:])

    def windows(self, x: Tensor) -> Tensor:
        """Return the inputs that each position of the result reads, as a view (*positions, channels, *kernel)."""
        if self.node.target is aten.linear.default:
            return x
        kernel, named = self.shape[2:], fx.arguments(self.node)
        stride, padding, dilation, spare = (
            fx.per_axis(named.get(name, 0), len(kernel)) for name in ("stride", "padding", "dilation", "output_padding")
        )
        reach = [step * (size - 1) for step, size in zip(dilation, kernel, strict=True)]
        if self.is_transposed:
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
        return windows.shape[: windows.dim() - len(self.shape) + 1]

    def rows(self, windows: Tensor, picks: Tensor) -> Tensor:
        """Return the windows at the flat positions `picks`, in the shape (groups, picks, columns)."""
        picked = windows[torch.unravel_index(picks, self.positions(windows))]
        if self.is_transposed:
            picked = picked.flip(list(range(2, picked.dim())))
        return picked.flatten(1).unflatten(1, (self.groups, -1)).transpose(0, 1)


def layers(plan: Plan, device: torch.device) -> dict[Node, Layer]:
    """Return the layers to which the rules give a quantized weight, in the graph's order.

    A custom op is left out, since its geometry is not known.
    """
    by_node = {}
    for node, op in plan.ops.items():
        data, weight, bias = (op.demand.with_role(role) for role in (Role.ACTIVATION, Role.WEIGHT, Role.BIAS))
        if (
            has(node, Trait.LAYER)
            and data
            and weight
            and isinstance(point := plan.points.get((weight.node, node)), Weight)
        ):
            offset = plan.points.get((bias.node, node)) if bias else None
            assert offset is None or isinstance(offset, Bias)
            by_node[node] = Layer(node, data.node, weight.node, bias.node if bias else None, point, offset, device)
    return by_node


def is_coarse(layer: Layer, plan: Plan) -> bool:
    """Tell whether `layer` is linear and has so few bits that bfloat16's errors vanish beside its own."""
    data, weight = plan.ops[layer.node].formats.get("input"), layer.weight_point.format
    is_linear = has(layer.node, Trait.LINEAR) and not layer.node.kwargs
    return is_linear and (weight.bits <= 4 or (data is not None and max(data.bits, weight.bits) <= 8))


def by_weight(by_node: Mapping[Node, Layer]) -> list[list[Layer]]:
    """Group the layers by their weight, in the order of each weight's first call."""
    calls: dict[str, list[Layer]] = {}
    for layer in by_node.values():
        calls.setdefault(layer.weight_point.name, []).append(layer)
    return list(calls.values())


def as_rows(values: Tensor, channel_axis: int) -> Tensor:
    """Return `values` as a matrix with one row per position and one column per channel."""
    return values[None, None].movedim(channel_axis + 2 * (channel_axis >= 0), -1).flatten(0, -2)
