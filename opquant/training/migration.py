"""Loading a checkpoint from a release that rewrote the graph in fewer places.

An op that a rewrite has added since only moves or bounds values, so it takes the range of the op that it came from.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn
from torch.fx import Node

from opquant.calibration.blueprint import Activation, Point
from opquant.core import graph as fx
from opquant.core.provenance import is_rewritten, origin
from opquant.planning.plan import Slot, tensor_of
from opquant.training.control import Control
from opquant.training.grids import ActivationGrid

_DERIVED = re.compile(r"(.*\.)?_\w+_(operand|value)(_\d+)?_*")  # the numbers that rewrites store


def key_of(slot: Slot) -> str:
    """Under which a point's state is stored. It is a part of the checkpoint's format."""
    return f"{slot.name}_result" if isinstance(slot, Node) else f"{slot[1].name}_reads_{slot[0].name}"


@dataclass
class Migration:
    """`earlier` lists, for each key, those that may hold its state. `derived` are buffers that rewrites have made.

    The keys of those are `constant`. They need no stored state, since their values are known.
    """

    earlier: Mapping[str, Sequence[str]]
    derived: frozenset[str]
    constant: frozenset[str]
    _unfitted: set[str] = field(default_factory=set)

    @classmethod
    def of(cls, module: nn.Module, points: Mapping[Slot, Point]) -> "Migration":
        ties: dict[str, list[Slot]] = {}
        for slot, point in points.items():
            if isinstance(point, Activation):
                ties.setdefault(point.tie, []).append(slot)
        earlier_keys: dict[str, list[str]] = {}
        for slots in ties.values():
            readers = (reader for slot in slots for reader in fx.readers(tensor_of(slot)))
            if (shared := [key for slot in slots for key in _earlier(slot)]) or any(map(is_rewritten, readers)):
                shared = list(dict.fromkeys([*map(key_of, slots), *shared]))
                earlier_keys |= {key_of(slot): [*_earlier(slot), *shared] for slot in slots}
        derived = frozenset(name for name, _ in module.named_buffers() if _DERIVED.fullmatch(name))
        constant = frozenset(key_of(slot) for slot in points if tensor_of(slot).target in derived)
        return cls(earlier_keys, derived, constant)

    def before(self, control: nn.Module, state: dict[str, Tensor], prefix: str, *rest: Any) -> None:
        own = control.state_dict(prefix=prefix)
        for name in own.keys() - state.keys():
            table, key, entry = (*name.removeprefix(prefix).split(".", 2), "", "")[:3]
            found = (f"{prefix}{table}.{other}.{entry}" for other in self.earlier.get(key, ()))
            # A grid is taken over if it was only renamed. Any other is fitted to the statistics.
            stored = [state[each] for each in found if each in state and not (table == "grids" and each in own)]
            if stored and stored[0].shape == own[name].shape:
                state[name] = stored[0]
            elif stored or key in self.constant or (table == "grids" and key in self.earlier):
                state[name] = own[name]
                self._unfitted.add(key)
        moved = {other for others in self.earlier.values() for other in others}
        for name in state.keys() - own.keys():
            if moved.intersection(name.removeprefix(prefix).split(".")[1:2]):
                del state[name]

    def after(self, control: Control, keys: Any) -> None:
        if self._unfitted and control.mode.calibrated:
            clamped = {
                key for key, grid in control.grids.items() if isinstance(grid, ActivationGrid) and grid.is_clamped
            }
            control.fit(only=self._unfitted | clamped)
        self._unfitted = set()
        keys.missing_keys[:] = [key for key in keys.missing_keys if key.rpartition(".")[2] not in self.derived]


def _earlier(slot: Slot) -> Iterator[str]:
    """If a rewrite has made the slot: the keys of the op that it replaced, and of the tensors before it."""
    nodes = [slot] if isinstance(slot, Node) else list(slot)
    if not any(map(is_rewritten, nodes)):
        return
    tensor = tensor_of(slot)
    yield f"{origin(tensor).name}_result"
    while True:
        yield key_of(tensor)
        if not is_rewritten(tensor) or not (
            sources := [each for each in fx.float_sources(tensor) if not fx.is_constant(each)]
        ):
            return
        tensor = sources[0]
