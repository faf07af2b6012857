"""The one module that holds a prepared model's training state, switches its mode and ends its training."""

import operator
import types
from collections.abc import Container, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule, Node
from torchao.quantization.pt2e import FakeQuantizeBase

from opquant.calibration.encodings import Choice
from opquant.calibration.ranges import NotCalibrated
from opquant.calibration.statistics import Statistics
from opquant.core import graph as fx
from opquant.core.errors import QuantizationError
from opquant.core.process_group import ProcessGroup
from opquant.core.torch_private import EXPORTED_MODE
from opquant.observers.observer import Session
from opquant.training import losses
from opquant.training.activations import ActivationStandin
from opquant.training.dropout import Dropout, InnerDropout
from opquant.training.grids import ActivationGrid, Grid, Mode
from opquant.training.layers import Constants, LiveNorm

FORMAT_VERSION = 1
_WARM_UP = 8  # steps that the ranges pool, and after which a learned scale is left to the optimizer
_DENSE_STEPS, _THEN_EVERY = 64, 8


class Control(FakeQuantizeBase):
    """Runs first in each step. torchao's `disable_observer` and `disable_fake_quant` reach it too."""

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
        self.register_buffer("format_version", torch.tensor(FORMAT_VERSION))
        self.register_buffer("steps", torch.tensor(0))
        self.register_buffer("norms_enabled", torch.ones(1, dtype=torch.uint8))
        self.register_load_state_dict_pre_hook(_check_version)
        self.register_load_state_dict_post_hook(_read_switches)

    def forward(self, exported_mode: bool) -> None:
        """torchao's `move_exported_model_to_eval` leaves submodules alone, and sets the attribute passed here."""
        if exported_mode != self._exported_mode:
            self._exported_mode = self.mode.training = exported_mode

    def train(self, mode: bool = True) -> "Control":
        self.mode.training = mode
        return super().train(mode)

    @torch.no_grad()
    def enable_observer(self, enabled: bool = True) -> None:
        for grid in self.grids.values():
            assert isinstance(grid, Grid)
            grid.absorb()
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
        """Update the ranges, from the same values in every process."""
        if self._processes is None and self.mode.training:
            self._processes = ProcessGroup.assembled()
        processes = self._processes if self._processes and self.mode.training else ProcessGroup()
        if not self.mode.norms_frozen:
            processes.average(statistics)
        if self.mode.observes:
            self._observe(processes)
        self.steps += self.mode.training or not self.mode.calibrated
        _read_switches(self)

    def fit(self, warming_up: bool = True, only: Container[str] | None = None) -> None:
        encodings = self._session.encodings()
        for grid in (grid for key, grid in self.grids.items() if only is None or key in only):
            if isinstance(grid, ActivationGrid) and (warming_up or grid.log_stretch is None):
                grid.fit(encodings[grid.tie.name])

    def start_calibrated(self) -> None:
        self.fit()
        self.steps.fill_(_WARM_UP)
        _read_switches(self)

    def _observe(self, processes: ProcessGroup) -> None:
        excerpts = [standin.excerpt for standin in self.sources]
        for standin in self.sources:
            standin.excerpt = None
        everyone = processes.gather([None if excerpt is None else excerpt.cpu() for excerpt in excerpts])
        for standin, *parts in zip(self.sources, *everyone, strict=True):
            if seen := [part for part in parts if part is not None]:
                values, earlier = torch.cat(seen).to(self.steps.device), standin.observer.statistics
                if self.mode.calibrated and not (any(earlier.beyond) or values.isfinite().all()):
                    continue  # a step that overflowed, which a gradient scaler will skip too
                standin.observer.observe(
                    values, Statistics() if standin.point.is_constant else earlier.faded(_WARM_UP - 1)
                )
        self._session.merge(processes, peaks_only=True)
        self.fit(int(self.steps) < _WARM_UP)

    @torch.no_grad()
    def convert(self, model: GraphModule, node: Node) -> None:
        """torchao's hook. What it leaves is a calibrated graph with constant weights, for the observers to convert."""
        if not self.mode.calibrated:
            raise NotCalibrated(
                "The model is not calibrated. Train it, or run it on some batches, before convert_pt2e."
            )
        self.mode.training = False
        grids = (grid for grid in self.grids.values() if isinstance(grid, ActivationGrid))
        self._session.choices = choices = {
            **self._session.choices,
            **{grid.tie.name: grid.encoding() for grid in grids},
        }
        for each in list(model.graph.find_nodes(op="call_module")):
            module = fx.stored(each)
            if isinstance(module, Constants):
                _settle(model, each, module, choices)
            elif isinstance(module, LiveNorm | Dropout):
                each.replace_all_uses_with(each.all_input_nodes[0])
            elif isinstance(module, InnerDropout):
                fx.replace_with_number(each, module.off)
            if isinstance(module, Constants | LiveNorm | Dropout | InnerDropout | EndOfStep) or module is self:
                model.graph.erase_node(each)
        losses.remove(model)


class EndOfStep(nn.Module):
    _is_impure = True

    def __init__(self, control: Control) -> None:
        super().__init__()
        self._control = (control,)  # in a tuple, so that it does not become a submodule

    def forward(self, *statistics: Tensor) -> None:
        (control,), mode = self._control, self._control[0].mode
        if mode.tracks or mode.observes or (mode.training and statistics and not mode.norms_frozen):
            control.end_step(statistics)


def switch_together(prepared: GraphModule) -> None:
    """Keep torchao's note of the mode true under `train()` and `eval()`, since it skips a switch that it deems done."""

    def train(module: GraphModule, mode: bool = True) -> GraphModule:
        setattr(module, EXPORTED_MODE, mode)
        return nn.Module.train(module, mode)

    prepared.train = types.MethodType(train, prepared)  # type: ignore[method-assign]


def _settle(model: GraphModule, node: Node, constants: Constants, choices: dict[str, Choice]) -> None:
    operands: Any = torch.fx.map_arg(node.args, lambda operand: fx.stored(operand).detach())
    settled = constants.settle(choices, *operands)
    for item in [user for user in node.users if user.target is operator.getitem]:
        values = settled[fx.result_index(item)]
        assert values is not None
        with model.graph.inserting_before(node):
            fx.replace(item, fx.add_constant(model, f"{item.name}_trained", values))
        model.graph.erase_node(item)


def _check_version(control: Control, state: Mapping[str, Tensor], prefix: str, *rest: Any) -> None:
    if (version := int(state.get(f"{prefix}format_version", FORMAT_VERSION))) > FORMAT_VERSION:
        raise QuantizationError(
            f"The checkpoint has format version {version}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade opquant."
        )


def _read_switches(control: Control, *rest: Any) -> None:
    """The buffers are what a checkpoint stores, and `mode` is what the steps read."""
    mode, steps = control.mode, int(control.steps)
    mode.calibrated = steps > 0
    mode.observing = steps < _DENSE_STEPS or steps % _THEN_EVERY == 0
    mode.ranges_frozen, mode.norms_frozen = not control.observer_enabled, not control.norms_enabled
    mode.rounds = bool(control.fake_quant_enabled)
