"""`QnnQuantizer`'s settings, and what they mean in opquant's terms."""

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch.fx import Node

from opquant.calibration import methods
from opquant.core.errors import QuantizationError
from opquant.core.formats import Granularity
from opquant.core.graph import arguments, value
from opquant.core.schemes import Scheme
from opquant.core.torch_private import OpOverload
from opquant.targets import Target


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


@dataclass
class ModuleQConfig:
    """The precision of some nodes. Weights are per tensor unless a switch or the table says otherwise.

    Without `act_observer`, ranges are chosen by error. An embedding's table always takes the activations' format.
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


def scheme_for(config: Any, node: Node, target: Target, block: Sequence[int] | None, any_blocks: bool) -> Scheme:
    """`config` is this module's `ModuleQConfig` or ExecuTorch's. `any_blocks`: the script names its own blocks."""
    scheme = target.scheme(QuantDtype(config.quant_dtype).name.removeprefix("use_"))
    if block is not None:
        return with_block(scheme, node, block)
    if scheme.granularity is Granularity.BLOCK and not any_blocks:
        return scheme
    per_channel = config.is_conv_per_channel if "conv" in str(node.target) else config.is_linear_per_channel
    # The weights that stand for a pool or a norm are opquant's own choice, and per channel suits them.
    has_switch = "conv" in str(node.target) or "linear" in str(node.target)
    per_channel = per_channel or not has_switch or scheme.weight_bits == 2 or scheme.activation_bits is None
    return replace(scheme, granularity=Granularity.CHANNEL if per_channel else Granularity.TENSOR)


def with_block(scheme: Scheme, node: Node, block: Sequence[int]) -> Scheme:
    weight = arguments(node).get("weight") if isinstance(node.target, OpOverload) else None
    if weight is None:
        return scheme
    if len(block) < 2 or block[0] != 1:
        raise QuantizationError(
            f"The block {tuple(block)} does not suit node '{node.name}', whose weight is {list(value(weight).shape)}. "
            "A block holds some inputs of one output channel, as (1, 32) or (1, 32, 1, 1) does."
        )
    return replace(scheme, granularity=Granularity.BLOCK, block_size=block[1])


def method_for(config: Any) -> methods.Method:
    observer = config.act_observer
    if observer is not None and config.eps:
        observer = observer.with_args(eps=config.eps)
    return methods.Adjusted(methods.resolve(observer or methods.LEAST_ERROR), config.act_symmetric, config.eps or 0.0)


def get_submodule_type_predicate(module_type_str: str) -> Callable[[Node], bool]:
    """Selects the nodes inside a module whose qualified class name contains the text."""
    return _Contains(module_type_str, lambda stack: [str(kind) for _, kind in stack.values()])


def get_submodule_name_predicate(module_name_str: str) -> Callable[[Node], bool]:
    """Selects the nodes inside a module whose path contains the text."""
    return _Contains(module_name_str, lambda stack: [*stack, *(path for path, _ in stack.values())])


@dataclass(frozen=True)
class _Contains:
    text: str
    candidates: Callable[[dict[str, tuple[str, Any]]], list[str]]

    def __call__(self, node: Node) -> bool:
        return any(self.text in each for each in self.candidates(node.meta.get("nn_module_stack") or {}))

    def __str__(self) -> str:
        return repr(self.text)
