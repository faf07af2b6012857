"""The `get_*_config` functions. Their torchao specs are for annotation callbacks, and for editing a `ModuleQConfig`."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torchao.quantization.pt2e import (
    FakeQuantize,
    MinMaxObserver,
    MovingAverageMinMaxObserver,
    PerChannelMinMaxObserver,
)
from torchao.quantization.pt2e.quantizer import DerivedQuantizationSpec, QuantizationSpec

from opquant.core import graph as fx
from opquant.core.errors import QuantizationError
from opquant.core.scales import BIAS_CODE_LIMIT

Observer = Any  # a torchao observer class, perhaps with arguments bound by `with_args`

INT2, INT4 = torch.int2, torch.int4  # type: ignore[attr-defined]  # torch's stubs lack them
_LEAST_RANGE = 1e-4  # the narrowest range of a tensor, unless `eps` gives the least scale
# How each type is stored, and its codes. torchao has no uint16, and centres uint8 on 128 only if given no limits.
_ACTIVATIONS = {
    torch.uint8: (torch.uint8, 0, 255),
    torch.int8: (torch.int8, -128, 127),
    torch.uint16: (torch.int32, 0, 65535),
    torch.int16: (torch.int16, -32768, 32767),
}
_WEIGHTS = {
    INT2: (torch.int8, -2, 1),
    INT4: (torch.int8, -7, 7),
    torch.int8: (torch.int8, -127, 127),
    torch.uint8: (torch.uint8, None, None),
    torch.int16: (torch.int16, -32767, 32767),
}
_BIAS = (torch.int32, -BIAS_CODE_LIMIT, BIAS_CODE_LIMIT)


@dataclass
class QuantizationConfig:
    """The specs of one op. `bias` may be a function of the node."""

    input_activation: QuantizationSpec | None
    output_activation: QuantizationSpec | None
    weight: QuantizationSpec | None
    bias: QuantizationSpec | Callable[[Node], DerivedQuantizationSpec] | None
    block_size: tuple[int, ...] | None = None
    per_channel_embedding: bool = False


class InBlocks(PerChannelMinMaxObserver):
    """A marker for a weight with per-block scales. opquant's planner makes those, since they must lie on HTP's grid."""

    def __init__(self, **settings: Any) -> None:
        raise QuantizationError("This per-block config works only with the QnnQuantizer of opquant.compat.")


def _spec(codes: Any, qscheme: Any, observer: Observer, eps: float, qat: bool, axis: int | None = None) -> Any:
    dtype, *limits = codes
    observer = observer.with_args(eps=eps)
    return QuantizationSpec(
        dtype, FakeQuantize.with_args(observer=observer) if qat else observer, *limits, qscheme, axis
    )


def _config(
    activations: torch.dtype | None,
    weights: torch.dtype,
    qat: bool,
    symmetric: bool,
    observer: Observer,
    eps: float | None,
    axis: int | None = None,
) -> QuantizationConfig:
    """Return the specs for these types. Weights are per channel along `axis`, or per tensor if that is `None`."""
    if activations not in (None, *_ACTIVATIONS) or weights not in _WEIGHTS:
        raise QuantizationError(
            f"There is no config for {activations} activations with {weights} weights. "
            f"act_dtype is one of {list(_ACTIVATIONS)}, and weight_dtype one of {list(_WEIGHTS)}."
        )
    eps, data = eps or _LEAST_RANGE / (2 ** torch.iinfo(activations or torch.int8).bits - 1), None
    if activations is not None:
        codes = _WEIGHTS[torch.uint8] if symmetric and activations is torch.uint8 else _ACTIVATIONS[activations]
        observer = _centred(observer) if symmetric and activations is torch.uint16 else observer
        data = _spec(codes, torch.per_tensor_symmetric if symmetric else torch.per_tensor_affine, observer, eps, qat)
    if axis is not None:
        weight = _spec(_WEIGHTS[weights], torch.per_channel_symmetric, PerChannelMinMaxObserver, eps, qat, axis)
        return QuantizationConfig(data, data, weight, data and _bias_in_accumulator_steps)
    weight, bias = (
        _spec(stored, torch.per_tensor_symmetric, MinMaxObserver, eps, qat) for stored in (_WEIGHTS[weights], _BIAS)
    )
    return QuantizationConfig(data, data, weight, bias)


@functools.cache
def _centred(observer: Observer) -> Observer:
    """Return a variant of `observer` that centres symmetric uint16 on 32768.

    torchao holds uint16 as int32, so it would centre it on 0 and clip all negative values.
    """
    if not isinstance(observer, type):
        return _centred(observer.p.func).with_args(**observer.p.keywords)

    class Centred(observer):
        def calculate_qparams(self) -> tuple[Tensor, Tensor]:
            scale, zero_point = super().calculate_qparams()
            is_symmetric_uint16 = self.qscheme is torch.per_tensor_symmetric and self.dtype is torch.int32
            return scale, zero_point + (2**15 if is_symmetric_uint16 else 0)

    return Centred


def _bias_in_accumulator_steps(node: Node) -> DerivedQuantizationSpec:
    """Return the spec of a bias whose scales are the input's scale times the weight's."""
    data, weight, bias = node.args[:3]
    channels = len(fx.value(bias))

    def product(observers: list[Any]) -> tuple[Tensor, Tensor]:
        first, second = (observer.calculate_qparams()[0].float() for observer in observers)
        # The groups of a transposed conv share their scales.
        return (first * second).repeat(channels // len(second)), second.new_zeros(channels, dtype=torch.int32)

    return DerivedQuantizationSpec([(data, node), (weight, node)], product, *_BIAS, torch.per_channel_symmetric, 0)


def per_tensor(activations: torch.dtype | None, weights: torch.dtype, qat: bool) -> Callable[..., QuantizationConfig]:
    """Return a `get_*_config` function for these types, with weights per tensor."""

    def get_config(
        act_symmetric: bool = False, act_observer: Observer = MovingAverageMinMaxObserver, eps: float | None = None
    ) -> QuantizationConfig:
        """Return the specs for one scheme, with weights per tensor."""
        return _config(activations, weights, qat, act_symmetric, act_observer, eps)

    return get_config


def per_channel(qat: bool, in_blocks: bool = False) -> Callable[..., QuantizationConfig]:
    """Return a `get_*_config` function for weights per channel or, with `in_blocks`, per block."""

    def get_config(
        act_dtype: torch.dtype | None = torch.uint8,
        weight_dtype: torch.dtype = torch.int8,
        act_observer: Observer = MovingAverageMinMaxObserver,
        act_symmetric: bool = False,
        ch_axis: int = 0,
        eps: float | None = None,
    ) -> QuantizationConfig:
        """Return the specs for a layer whose weight has scales along `ch_axis`."""
        config = _config(act_dtype, weight_dtype, qat, act_symmetric, act_observer, eps, ch_axis)
        if in_blocks and config.weight is not None:
            config.weight = replace(config.weight, observer_or_fake_quant_ctr=InBlocks.with_args())
        return config

    return get_config


def _float_per_channel(qat: bool) -> Callable[..., QuantizationConfig]:
    def get_config(
        act_observer: Observer = MovingAverageMinMaxObserver,
        act_symmetric: bool = False,
        ch_axis: int = 0,
        eps: float | None = None,
    ) -> QuantizationConfig:
        """Return the specs for float16 activations and 8-bit weights with scales along `ch_axis`."""
        return _config(None, torch.int8, qat, act_symmetric, act_observer, eps, ch_axis)

    return get_config


get_8a4w_qnn_ptq_config = per_tensor(torch.uint8, INT4, False)
get_8a8w_qnn_ptq_config = per_tensor(torch.uint8, torch.int8, False)
get_8a8w_qnn_qat_config = per_tensor(torch.uint8, torch.int8, True)
get_16a2w_qnn_ptq_config = per_tensor(torch.uint16, INT2, False)
get_16a4w_qnn_ptq_config = per_tensor(torch.uint16, INT4, False)
get_16a4w_qnn_qat_config = per_tensor(torch.uint16, INT4, True)
# Callbacks give this weight spec to the second operand of a matmul, which must be unsigned.
get_16a8w_qnn_ptq_config = per_tensor(torch.uint16, torch.uint8, False)
get_16a8w_qnn_qat_config = per_tensor(torch.uint16, torch.int8, True)
get_16a16w_qnn_ptq_config = get_default_16bit_qnn_ptq_config = per_tensor(torch.uint16, torch.int16, False)
get_fp16a8w_qnn_ptq_config = per_tensor(None, torch.int8, False)
get_fp16a8w_qnn_qat_config = per_tensor(None, torch.int8, True)
get_fp16a8w_per_channel_quant_config = _float_per_channel(False)
get_fp16a8w_qat_per_channel_quant_config = _float_per_channel(True)
get_ptq_per_channel_quant_config = per_channel(False)
get_qat_per_channel_quant_config = per_channel(True)
get_ptq_per_block_quant_config = per_channel(False, in_blocks=True)
get_qat_per_block_quant_config = per_channel(True, in_blocks=True)
