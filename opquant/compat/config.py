"""`QnnQuantizer`'s settings."""

import enum
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from opquant.compat import qconfig
from opquant.core.errors import QuantizationError

aten = torch.ops.aten

_CONV_AXES = {
    **dict.fromkeys((aten.conv1d.default, aten.conv2d.default, aten.conv3d.default), 0),
    **dict.fromkeys((aten.conv_transpose2d.input, aten.conv_transpose3d.input), 1),
}


class QuantDtype(enum.IntEnum):
    """The schemes, numbered as ExecuTorch numbers them, so that either enum serves in both libraries."""

    use_16a16w = 0
    use_16a8w = 1
    use_16a4w = 2
    use_16a4w_block = 3
    use_8a8w = 4
    use_8a4w = 5
    use_fp16a8w = 6
    use_16a2w = 7


_TYPES = {
    QuantDtype.use_16a16w: (torch.uint16, torch.int16),
    QuantDtype.use_16a8w: (torch.uint16, torch.int8),
    QuantDtype.use_16a4w: (torch.uint16, qconfig.INT4),
    QuantDtype.use_16a4w_block: (torch.uint16, qconfig.INT4),
    QuantDtype.use_8a8w: (torch.uint8, torch.int8),
    QuantDtype.use_8a4w: (torch.uint8, qconfig.INT4),
    QuantDtype.use_fp16a8w: (None, torch.int8),
    QuantDtype.use_16a2w: (torch.uint16, qconfig.INT2),
}


def _makers(dtype: QuantDtype, qat: bool) -> tuple[Any, Any, Any]:
    """Return the functions that make a scheme's config per tensor, per channel and, if it has blocks, per block."""
    is_unsigned = dtype is QuantDtype.use_16a8w and not qat
    return (
        qconfig.get_16a8w_qnn_ptq_config if is_unsigned else qconfig.per_tensor(*_TYPES[dtype], qat),
        functools.partial(qconfig.per_channel(qat), *_TYPES[dtype]),
        functools.partial(qconfig.per_channel(qat, in_blocks=True), *_TYPES[dtype])
        if dtype is QuantDtype.use_16a4w_block
        else None,
    )


# By scheme and `is_qat`: the functions that make a config per tensor, per channel and perhaps per block.
QUANT_CONFIG_DICT = {(dtype, qat): _makers(dtype, qat) for dtype in QuantDtype for qat in (False, True)}


@dataclass
class ModuleQConfig:
    """The precision of some nodes. Weights are per tensor unless a switch or the table says otherwise.

    Without `act_observer`, each range is chosen for the least error. You may replace `quant_config` and the lists of
    configs per channel and per block, which are indexed by axis. The new configs' bit widths and activation observer
    then apply.
    """

    quant_dtype: QuantDtype = QuantDtype.use_8a8w
    is_qat: bool = False
    is_conv_per_channel: bool = False
    is_linear_per_channel: bool = False
    is_embedding_per_channel: bool = False
    act_observer: Any = None
    act_symmetric: bool = False
    eps: float | None = None

    def __post_init__(self) -> None:
        if self.quant_dtype not in list(QuantDtype):
            raise QuantizationError(f"{self.quant_dtype!r} is no QuantDtype. Pass one such as QuantDtype.use_8a8w.")
        per_tensor, per_channel, per_block = QUANT_CONFIG_DICT[self.quant_dtype, bool(self.is_qat)]
        settings: dict[str, Any] = {"act_symmetric": self.act_symmetric, "eps": self.eps}
        if hasattr(self.act_observer, "with_args"):  # and is not one of opquant's own methods
            settings["act_observer"] = self.act_observer
        self.quant_config = per_tensor(**settings)
        self.per_channel_quant_config_list = [per_channel(ch_axis=axis, **settings) for axis in (0, 1)]
        for config in self.per_channel_quant_config_list:
            config.per_channel_embedding = self.is_embedding_per_channel
        if per_block is not None:
            self.per_block_quant_config_list = [per_block(ch_axis=axis, **settings) for axis in (0, 1)]
        switches = dict.fromkeys(_CONV_AXES, self.is_conv_per_channel)
        switches |= {
            aten.linear.default: self.is_linear_per_channel,
            aten.embedding.default: self.is_embedding_per_channel,
        }
        self.op_axis_dict = {op: _CONV_AXES.get(op, 0) for op in switches}
        self.use_per_channel_weight_quant_ops = {op: axis for op, axis in self.op_axis_dict.items() if switches[op]}


def get_submodule_type_predicate(module_type_str: str) -> Callable[[Node], bool]:
    """Return a predicate that selects the nodes inside a module whose qualified class name contains the text."""
    return _Contains(module_type_str, lambda stack: [str(kind) for _, kind in stack.values()])


def get_submodule_name_predicate(module_name_str: str) -> Callable[[Node], bool]:
    """Return a predicate that selects the nodes inside a module whose path contains the text."""
    return _Contains(module_name_str, lambda stack: [*stack, *(path for path, _ in stack.values())])


@dataclass(frozen=True)
class _Contains:
    text: str
    candidates: Callable[[dict[str, tuple[str, Any]]], list[str]]

    def __call__(self, node: Node) -> bool:
        return any(self.text in name for name in self.candidates(node.meta.get("nn_module_stack") or {}))

    def __str__(self) -> str:
        return repr(self.text)
