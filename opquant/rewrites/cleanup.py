"""Removing operators that do nothing. These rewrites apply to the whole graph, float parts included."""

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from opquant.core import graph as fx
from opquant.core.graph import DROPOUTS
from opquant.core.schemes import Scheme
from opquant.core.traits import Trait, ops
from opquant.rewrites.engine import pattern
from opquant.rewrites.splice import Call

__all__ = ["CASTS", "RESHAPES", "same_shape"]

aten = torch.ops.aten

CASTS = (
    aten.to.dtype,
    aten.to.device,
    aten.to.dtype_layout,
    aten.to.other,
    aten._to_copy.default,
    aten.type_as.default,
)
RESHAPES = ops(Trait.RESHAPE)
_READ_STRIDES = (aten.as_strided.default, aten.view_as_complex.default, aten.view.dtype)


def same_shape(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Tell whether the shapes are equal for every value of the dynamic sizes."""
    return a.dim() == b.dim() and all(statically_known_true(m == n) for m, n in zip(a.shape, b.shape, strict=True))


@pattern(
    *(aten.clone.default, aten.contiguous.default, aten.alias.default, aten.detach.default),
    *(aten.lift_fresh_copy.default, aten.alias_copy.default, aten.detach_copy.default, aten.detach_.default),
)
def copies(node: Node, scheme: Scheme) -> Node | None:
    """Drop a copy or an alias, unless one of its readers depends on its strides."""
    return None if any(user.target in _READ_STRIDES for user in node.users) else node.all_input_nodes[0]


@pattern(*DROPOUTS)
def idle_dropout(node: Node, scheme: Scheme) -> Node | None:
    """Remove a dropout that is in eval mode or has a rate of zero."""
    source, rate, training = fx.arguments(node).values()
    return None if training and rate else source


@pattern(*CASTS)
def idle_cast(node: Node, scheme: Scheme) -> Node | None:
    """Remove a cast that changes neither type nor device."""
    source = node.all_input_nodes[0]
    before, after = fx.value(source), fx.value(node)
    return source if (before.dtype, before.device) == (after.dtype, after.device) else None


@pattern(*RESHAPES, aten.slice.Tensor, aten.expand.default, aten.repeat.default)
def idle_move(node: Node, scheme: Scheme) -> Node | None:
    """Remove a reshape, slice, expand or repeat that leaves the shape as it is."""
    source = node.all_input_nodes[0]
    return source if same_shape(fx.value(source), fx.value(node)) else None


@pattern(aten.view.default, aten._unsafe_view.default, aten.view_copy.default)
def view_as_reshape(node: Node, scheme: Scheme) -> Call:
    """Replace a view by a reshape. Rewrites and quantization change strides, which can make a view fail."""
    return Call(aten.reshape.default, *node.args)


REWRITES = (copies, idle_dropout, idle_cast, idle_move, view_as_reshape)
