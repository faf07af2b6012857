"""The values beyond which all readers of a tensor give the same result, so that its range need not hold them."""

import math

import torch
from torch.fx import Node

from opquant.core import graph as fx
from opquant.core.traits import Trait, has
from opquant.planning.plan import Group

aten = torch.ops.aten

_ALL = (-math.inf, math.inf)
# Each op is flat beyond these inputs. The smooth ops change there by less than a quarter of an 8-bit step size.
_FLAT_BEYOND: dict[object, tuple[float, float]] = {
    aten.hardswish.default: (-3.0, math.inf),
    aten.hardsigmoid.default: (-3.0, 3.0),
    aten.sigmoid.default: (-7.0, 7.0),
    aten.tanh.default: (-3.5, 3.5),
    aten.gelu.default: (-4.5, math.inf),
}


def what_matters(group: Group) -> tuple[float, float]:
    """Return the bounds beyond which no reader of `group` tells its values apart.

    Only a reader in the group's own encoding can set a bound. One in float or with more bits tells more values apart.
    """
    members = {slot for slot in group.slots if isinstance(slot, Node)}
    edges = {(tensor, reader) for tensor in members for reader in fx.readers(tensor)}
    edges |= (tied_edges := {slot for slot in group.slots if not isinstance(slot, Node)})
    ends = [
        _FLAT_BEYOND.get(reader.target, _ALL) if (tensor, reader) in tied_edges else _ALL
        for tensor, reader in edges
        if not (reader in members and has(reader, Trait.MOVE))
    ]
    return (min(low for low, _ in ends), max(high for _, high in ends)) if ends else _ALL
