"""Loading a checkpoint from a release that had another format, or made another graph of the same model.

An op that a rewrite has added since only moves or bounds values, so it takes the range of the op that it came from.
"""

import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule, Node

from opquant.calibration.blueprint import Activation, Point
from opquant.core import graph as fx
from opquant.core.errors import QuantizationWarning
from opquant.core.provenance import is_rewritten, origin
from opquant.core.torch_private import adopt_contents
from opquant.core.traits import passes_values
from opquant.planning.floats import guards_a_pole
from opquant.planning.plan import Slot, tensor_of
from opquant.rewrites.layers import RECURRENT
from opquant.training.control import CONTROL, FORMAT_VERSION, Control, version_of
from opquant.training.grids import ActivationGrid, Grid
from opquant.training.running import bind_methods

_DERIVED = re.compile(r"(.*\.)?_\w+_(operand|value)(_\d+)?_*")  # the numbers that rewrites store
_TABLES = ("grids", "observers")


def key_of(slot: Slot) -> str:
    """Return the key under which a point's state is stored. These keys are part of the checkpoint's format."""
    return f"{slot.name}_result" if isinstance(slot, Node) else f"{slot[1].name}_reads_{slot[0].name}"


@dataclass
class Migration:
    """The hooks that adapt an older checkpoint to the present graph while it is loaded.

    `earlier` maps each key to the keys that may hold its state in an older checkpoint. `derived` names the buffers that
    rewrites have made, and `constant` holds the keys of their points. These need no stored state, since their values
    are known. `unquantized` holds the keys of points that the planner has since left in float.
    """

    earlier: Mapping[str, Sequence[str]]
    derived: frozenset[str]
    constant: frozenset[str]
    has_recurrent_layers: bool
    unquantized: frozenset[str]
    _unfitted: set[str] = field(default_factory=set)

    @classmethod
    def of(cls, module: GraphModule, points: Mapping[Slot, Point]) -> "Migration":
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
        unrolled = any(origin(tensor_of(slot)).target in RECURRENT for slot in points)
        return cls(earlier_keys, derived, constant, unrolled, frozenset(_around_epsilons(module)))

    def before(self, control: Control, state: dict[str, Tensor], prefix: str, *rest: Any) -> None:
        """Edit `state` before it is loaded: upgrade its format, fill in missing entries and drop stale ones."""
        is_old = version_of(state, prefix) < FORMAT_VERSION
        if is_old:
            _upgrade(state, prefix)
        _take_shapes(control, state, prefix)
        current = control.state_dict(prefix=prefix)
        if is_old and self.has_recurrent_layers and current.keys() - state.keys():
            advice = "Its ranges are dropped: the next pass sets them anew."
            warnings.warn(
                f"The checkpoint's recurrent layers were not unrolled as they are now. {advice}",
                QuantizationWarning,
                stacklevel=1,
            )
            state |= {name: tensor for name, tensor in current.items() if _parts(name, prefix)[0] in _TABLES}
            state[f"{prefix}steps"] = torch.zeros(())
        for name in current.keys() - state.keys():
            table, key, entry = _parts(name, prefix)
            sources = (f"{prefix}{table}.{other}.{entry}" for other in self.earlier.get(key, ()))
            # A grid is taken over if it was only renamed. Any other is fitted to the statistics.
            stored = [
                state[source] for source in sources if source in state and not (table == "grids" and source in current)
            ]
            if stored and stored[0].numel() == current[name].numel():
                state[name] = stored[0].reshape(current[name].shape)
            elif stored or key in self.constant or (table == "grids" and key in self.earlier):
                state[name] = current[name]
                self._unfitted.add(key)
        moved = {other for others in self.earlier.values() for other in others}
        for name in state.keys() - current.keys():
            table, key, _ = _parts(name, prefix)
            is_obsolete = is_old and table in _TABLES  # such as the ops of stochastic depth
            if key in moved or key in self.unquantized or is_obsolete:
                del state[name]

    def after(self, control: Control, keys: Any) -> None:
        """Fit the grids that the checkpoint lacked, and stop reporting derived buffers as missing or unexpected."""
        if self._unfitted and control.mode.calibrated:
            clamped = {
                key for key, grid in control.grids.items() if isinstance(grid, ActivationGrid) and grid.is_clamped
            }
            control.fit(only=self._unfitted | clamped)
        self._unfitted = set()
        keys.missing_keys[:] = [key for key in keys.missing_keys if key.rpartition(".")[2] not in self.derived]
        keys.unexpected_keys[:] = [key for key in keys.unexpected_keys if not _DERIVED.fullmatch(key)]


def fall_back_on(prepared: GraphModule, prepare_as_before: Callable[[], GraphModule]) -> None:
    """Let a model with a dynamic length turn into the fixed-length model when it loads a checkpoint of that model.

    Such a checkpoint stores what depends on the length alone, such as position embeddings, as separate parameters.
    """
    getattr(prepared, CONTROL).prepare_as_before = prepare_as_before
    prepared.register_load_state_dict_pre_hook(_fall_back)


def _fall_back(prepared: GraphModule, state: Mapping[str, Tensor], prefix: str, *rest: Any) -> None:
    def strangers(model: nn.Module) -> int:
        return len(state.keys() - model.state_dict(prefix=prefix).keys())

    control = getattr(prepared, CONTROL)
    if control.prepare_as_before is None or f"{prefix}{CONTROL}.steps" not in state or not strangers(prepared):
        return
    fixed = control.prepare_as_before().to(control.steps.device)
    if strangers(fixed) >= strangers(prepared):
        return
    parameters, fixed_parameters = (dict(model.named_parameters()) for model in (prepared, fixed))
    for name in parameters.keys() & fixed_parameters.keys():  # an optimizer may hold them already
        if parameters[name].shape == fixed_parameters[name].shape:
            path, _, leaf = name.rpartition(".")
            setattr(fixed.get_submodule(path), leaf, parameters[name])
    adopt_contents(prepared, fixed)
    bind_methods(prepared.train(prepared.training))
    warnings.warn(
        "The checkpoint was trained at a fixed length, so the model now takes only the example's length too. "
        "Some of its parameters are new: make the optimizer after loading.",
        QuantizationWarning,
        stacklevel=1,
    )


def _parts(name: str, prefix: str) -> list[str]:
    """Split a name in the state dict into its table, its point's key and its entry."""
    return [*name.removeprefix(prefix).split(".", 2), "", ""][:3]


def _upgrade(state: dict[str, Tensor], prefix: str) -> None:
    """Convert `state` in place from format 1, whose state could not be averaged."""
    calibrated = state[f"{prefix}steps"].bool().float()
    for name, stored in list(state.items()):
        holder, _, entry = name.rpartition(".")
        if entry in ("batches", "lowest_peak"):
            state[f"{holder}.seen"] = stored.bool() * calibrated
        elif entry == "log_stretch":  # with frozen ranges, the factor was part of the scale
            state[f"{holder}.held_stretch"] = stored * state[f"{prefix}observer_enabled"][0]
        elif entry == "scale" and _parts(name, prefix)[0] == "grids" and f"{holder}.reach" not in state:
            state[name], state[f"{holder}.fitted"] = stored * calibrated, calibrated
    state[f"{prefix}format_version"] = torch.tensor(float(FORMAT_VERSION))


def _take_shapes(control: Control, state: Mapping[str, Tensor], prefix: str) -> None:
    """Make a learned factor a scalar if the checkpoint has it as one, as format 1 did.

    The optimizer's stored state has that shape too.
    """
    for key, grid in control.grids.items():
        stored = state.get(f"{prefix}grids.{key}.log_stretch")
        assert isinstance(grid, Grid)
        if stored is not None and grid.log_stretch is not None and stored.dim() < grid.log_stretch.numel() == 1:
            grid.log_stretch.data = grid.log_stretch.data.reshape(())


def _around_epsilons(module: GraphModule) -> Iterator[str]:
    """Yield the keys of each sum with an epsilon, which a CPU now runs in float, and of the tensors that it reads."""
    pending = list(filter(guards_a_pole, module.graph.nodes))
    for node in pending:
        yield key_of(node)
        for source in node.all_input_nodes:
            yield from (key_of(source), key_of((source, node)))
            pending += [source] if passes_values(source) else []


def _earlier(slot: Slot) -> Iterator[str]:
    """If a rewrite has made the slot, yield the keys of the op that it replaced and of the tensors before it."""
    nodes = [slot] if isinstance(slot, Node) else list(slot)
    if not any(map(is_rewritten, nodes)):
        return
    tensor = tensor_of(slot)
    yield f"{origin(tensor).name}_result"
    while True:
        yield key_of(tensor)
        if not is_rewritten(tensor) or not (
            sources := [source for source in fx.float_sources(tensor) if not fx.is_constant(source)]
        ):
            return
        tensor = sources[0]
