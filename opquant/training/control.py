"""The one module that holds a prepared model's training state, switches its mode and ends its training."""

import math
import operator
from collections.abc import Callable, Container, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx import GraphModule, Node
from torchao.quantization.pt2e import FakeQuantizeBase

from opquant.calibration.encodings import Choice
from opquant.calibration.ranges import NotCalibrated
from opquant.calibration.statistics import Statistics
from opquant.core import graph as fx
from opquant.core.errors import QuantizationError
from opquant.core.formats import Encoding
from opquant.core.process_group import ProcessGroup
from opquant.observers.observer import Session
from opquant.training import losses, sharding, state
from opquant.training.activations import ActivationStandin, Excerpt, joined
from opquant.training.dropout import Dropout, InnerDropout
from opquant.training.grids import ActivationGrid, Grid, Mode
from opquant.training.layers import Constants, LiveNorm

CONTROL = "quantization"  # its name in the prepared model, and so the prefix of its keys in a checkpoint
FORMAT_VERSION = 2
_WARM_UP = 8  # steps that each range is averaged over, and after which a learned scale is left to the optimizer
# The ranges are updated at each of the first `_DENSE_STEPS` steps, and then at one step in `_THEN_EVERY`.
_DENSE_STEPS, _THEN_EVERY = 64, 8


class Folded(NamedTuple):
    """The name of a layer, and its weight and bias with its batch norm folded in, by the paths of the unfolded ones."""

    layer: str
    operands: dict[str, Tensor | None]


class Control(FakeQuantizeBase):
    """The module that holds all training state. It runs first in each step.

    torchao's `disable_observer` and `disable_fake_quant` apply to it too. All its buffers are floats, since the loops
    that average a model truncate integers, or skip them.
    """

    _is_impure = True
    format_version: Tensor
    steps: Tensor
    norms_enabled: Tensor

    def __init__(self, mode: Mode, session: Session, distributed: bool) -> None:
        super().__init__()
        self.mode, self._session = mode, session
        self.grids, self.observers = nn.ModuleDict(), nn.ModuleDict()
        self.sources: list[ActivationStandin] = []
        self._processes = None if distributed else ProcessGroup()
        self._exported_mode = True
        self.prepare_as_before: Callable[[], GraphModule] | None = None  # see `migration`
        self.register_buffer("format_version", torch.tensor(float(FORMAT_VERSION)))
        self.register_buffer("steps", torch.zeros(()))
        for switch in ("fake_quant_enabled", "observer_enabled", "norms_enabled"):
            self.register_buffer(switch, torch.ones(1))
        self.register_load_state_dict_pre_hook(_check_version)
        self.register_load_state_dict_post_hook(_read_switches)

    def forward(self, exported_mode: bool) -> None:
        """Update the mode at the start of a step.

        torchao's `move_exported_model_to_eval` does not switch submodules. It only sets an attribute of the graph,
        which is passed here as `exported_mode`.
        """
        if self.steps.dtype in (torch.float16, torch.bfloat16):
            raise QuantizationError(
                f"The prepared model was cast to {self.steps.dtype}, which rounds its scales. "
                "Prepare it again, leave it in float32, and train under torch.autocast."
            )
        if exported_mode != self._exported_mode:
            self._exported_mode = self.mode.training = exported_mode
        # Reading the switches waits for the device, so a training step does that only at its end.
        if not (self.mode.training and self.mode.calibrated) and not torch.compiler.is_compiling():
            _read_switches(self)

    def train(self, mode: bool = True) -> "Control":
        if not (mode and self.mode.training):  # some loops call this at every step
            _read_switches(self)
        self.mode.training = mode
        return super().train(mode)

    @torch.no_grad()
    def enable_observer(self, enabled: bool = True) -> None:
        _read_switches(self)
        self._hold()
        super().enable_observer(enabled)
        _read_switches(self)

    def enable_fake_quant(self, enabled: bool = True) -> None:
        super().enable_fake_quant(enabled)
        _read_switches(self)

    def enable_norms(self, enabled: bool) -> None:
        self.norms_enabled.fill_(enabled)
        _read_switches(self)

    def calculate_qparams(self, **settings: Any) -> None:
        raise QuantizationError("This module has no scale of its own. Read the scales from the converted graph.")

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    @torch.no_grad()
    def end_step(self, statistics: tuple[Tensor, ...]) -> None:
        """Average the norms' `statistics` across processes, and update the ranges from the same values in each."""
        if self._processes is None and self.mode.training:
            self._processes = ProcessGroup.assembled()
        processes = self._processes if self._processes and self.mode.training else ProcessGroup()
        if not self.mode.norms_frozen:
            processes.average(statistics)
        if self.mode.observes:
            self._observe(processes)
        if self.mode.tracks:
            self._hold()
        self.prepare_as_before = None  # it keeps the float model alive
        self.steps += self.mode.training or not self.mode.calibrated
        _read_switches(self)

    def fit(self, warming_up: bool = True, only: Container[str] | None = None) -> None:
        """Set the activation grids, or `only` those with these keys, from the observers' statistics.

        A grid with a learned scale is set only while `warming_up`.
        """
        encodings = self._session.encodings()
        for grid in (grid for key, grid in self.grids.items() if only is None or key in only):
            if isinstance(grid, ActivationGrid) and (warming_up or grid.log_stretch is None):
                grid.fit(encodings[grid.tie.name])

    def start_calibrated(self) -> None:
        """Fit the grids to statistics that were collected before training, and skip the warm-up."""
        self.fit()
        self.steps.fill_(_WARM_UP)
        _read_switches(self)

    def _hold(self) -> None:
        for grid in self.grids.values():
            assert isinstance(grid, Grid)
            grid.hold()

    def _observe(self, processes: ProcessGroup) -> None:
        """Add this step's excerpts from all processes to the statistics, and fit the grids again."""
        excerpts = [standin.excerpt for standin in self.sources]
        for standin in self.sources:
            standin.excerpt = None
        by_process = processes.gather([excerpt and Excerpt(*(part.cpu() for part in excerpt)) for excerpt in excerpts])
        for standin, *parts in zip(self.sources, *by_process, strict=True):
            if seen := [part for part in parts if part is not None]:
                values, earlier = joined(seen).to(self.steps.device), standin.observer.statistics
                if self.mode.calibrated and not (any(earlier.beyond) or values.isfinite().all()):
                    continue  # a step that overflowed, which a gradient scaler will skip too
                standin.observer.observe(
                    values, Statistics() if standin.point.is_constant else earlier.faded(_WARM_UP - 1)
                )
        self._session.merge(processes, peaks_only=True)
        self.fit(int(self.steps) < _WARM_UP)

    def _require_calibrated(self) -> None:
        _read_switches(self)
        if not self.mode.calibrated:
            raise NotCalibrated("The model is not calibrated. Train it, or run it on some batches, before converting.")

    def _encodings(self) -> dict[str, Encoding]:
        return {grid.tie.name: grid.encoding() for grid in self.grids.values() if isinstance(grid, ActivationGrid)}

    @torch.no_grad()
    def outcome(self, model: GraphModule) -> tuple[dict[str, Choice], list[Folded]]:
        """Return the ranges and codes, and the layers with batch norms, as `convert` would settle them now."""
        self._require_calibrated()
        choices, layers = {**self._session.choices, **self._encodings()}, []
        was_training, self.mode.training = self.mode.training, False
        try:
            for call in model.graph.find_nodes(op="call_module"):
                if isinstance(constants := fx.stored(call), Constants):
                    settled = constants.settle(choices, *_operands(call))
                    paths = (str(operand.target) for operand in call.all_input_nodes)
                    layers += (
                        [Folded(constants.layer, dict(zip(paths, settled, strict=False)))] if constants.folding else []
                    )
        finally:
            self.mode.training = was_training
        return choices, layers

    @torch.no_grad()
    def convert(self, model: GraphModule, node: Node) -> None:
        """Remove the training modules from the graph. torchao's `convert_pt2e` calls this hook.

        The result is a calibrated graph with constant weights, which the observers then convert.
        """
        self._require_calibrated()
        self.mode.training = False
        sharding.gather(model)
        trained = self._encodings()
        self._session.choices = choices = {**self._session.choices, **trained}
        # Do not ask torchao's own observers again: their buffers start as infinities, which spoil a model's average.
        self._session.foreign = {
            name: (float(encoding.scale), int(encoding.zero_point)) for name, encoding in trained.items()
        }
        for call in list(model.graph.find_nodes(op="call_module")):
            module = fx.stored(call)
            if isinstance(module, Constants):
                _settle(model, call, module, choices)
            elif isinstance(module, LiveNorm | Dropout | state.OldContents):
                call.replace_all_uses_with(call.all_input_nodes[0])
            elif isinstance(module, InnerDropout):
                fx.replace_with_number(call, module.off)
            elif not isinstance(module, EndOfStep | Control):
                continue
            model.graph.erase_node(call)
        state.attach_writes(model)
        losses.remove(model)


class EndOfStep(nn.Module):
    """The graph's last module, which calls `Control.end_step` if there is anything to update."""

    _is_impure = True

    def __init__(self, control: Control) -> None:
        super().__init__()
        self._control = (control,)  # in a tuple, so that it does not become a submodule

    def forward(self, *statistics: Tensor) -> None:
        (control,), mode = self._control, self._control[0].mode
        if mode.tracks or mode.observes or (mode.training and statistics and not mode.norms_frozen):
            control.end_step(statistics)


def _settle(model: GraphModule, node: Node, constants: Constants, choices: dict[str, Choice]) -> None:
    """Replace the results of a `Constants` node by stored constants, and record its codes in `choices`."""
    settled = constants.settle(choices, *_operands(node))
    for item in [user for user in node.users if user.target is operator.getitem]:
        values = settled[fx.result_index(item)]
        assert values is not None
        with model.graph.inserting_before(node):
            fx.replace(item, fx.add_constant(model, f"{item.name}_trained", values))
        model.graph.erase_node(item)


def _operands(node: Node) -> Any:
    return torch.fx.map_arg(node.args, lambda operand: fx.stored(operand).detach())


def version_of(checkpoint: Mapping[str, Tensor], prefix: str) -> int:
    """Return the format version of a checkpoint, or the present version if it records none."""
    return round(float(checkpoint.get(f"{prefix}format_version", FORMAT_VERSION)))


def _check_version(control: Control, checkpoint: Mapping[str, Tensor], prefix: str, *rest: Any) -> None:
    if (version := version_of(checkpoint, prefix)) > FORMAT_VERSION:
        raise QuantizationError(
            f"The checkpoint has format version {version}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade opquant."
        )


def _read_switches(control: Control, *rest: Any) -> None:
    """Copy the switches from the control's buffers to its `mode`, which the modules read.

    The buffers are the source of truth, since loading a checkpoint or averaging the model may have written them.
    """
    if control.steps.is_meta and type(control.steps) is Tensor:  # it has no values
        return
    mode, steps = control.mode, math.ceil(control.steps.item())
    mode.calibrated = steps > 0
    mode.observing = steps < _DENSE_STEPS or steps % _THEN_EVERY == 0
    mode.ranges_frozen, mode.norms_frozen = not control.observer_enabled, not control.norms_enabled
    mode.rounds = bool(control.fake_quant_enabled)
