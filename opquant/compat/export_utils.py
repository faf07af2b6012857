"""The two functions through which most of Qualcomm's example scripts reach a quantizer."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn
from torch.fx import GraphModule, Node

from opquant.compat.config import ModuleQConfig, QuantDtype
from opquant.compat.quantizer import QnnQuantizer
from opquant.targets.htp import scripts


def make_quantizer(
    quant_dtype: QuantDtype = QuantDtype.use_8a8w,
    custom_annotations: Sequence[Callable[[GraphModule], Any]] = (),
    per_channel_conv: bool = True,
    per_channel_linear: bool = False,
    per_channel_embedding: bool = False,
    act_observer: Any = None,
    act_symmetric: bool = False,
    is_qat: bool = False,
    submodule_qconfig_list: Sequence[tuple[Callable[[Node], bool], ModuleQConfig]] | None = None,
    backend: Any = "kHtpBackend",
    soc_model: Any = "SM8750",
    eps: float | None = None,
) -> QnnQuantizer:
    """Return a `QnnQuantizer` with these settings. Without `act_observer`, each range is chosen for the least error."""
    quantizer, switches = (
        QnnQuantizer(backend, soc_model),
        (per_channel_conv, per_channel_linear, per_channel_embedding),
    )
    quantizer.set_default_quant_config(quant_dtype, is_qat, *switches, act_observer, act_symmetric, eps)
    quantizer.set_submodule_qconfig_list(submodule_qconfig_list or [])
    quantizer.add_custom_quant_annotations(custom_annotations)
    return quantizer


def build_executorch_binary(
    model: nn.Module,
    qnn_config: Any,
    file_name: str,
    dataset: Sequence[tuple[Tensor, ...]],
    quant_dtype: QuantDtype | None = None,
    custom_quantizer: Any = None,
    metadata: Any = None,
    qnn_intermediate_debugger: Any = None,
    passes_job: Any = None,
    passes_dependency: Any = None,
    qat_training_data: Any = None,
    op_package_options: Any = None,
) -> None:
    """Call ExecuTorch's function of this name, with opquant's quantizer for `quant_dtype` unless another is given."""
    if custom_quantizer is None and quant_dtype is not None:
        chip = {"backend": qnn_config.backend, "soc_model": qnn_config.soc_model}
        custom_quantizer = make_quantizer(quant_dtype, is_qat=bool(qat_training_data), **chip)
    scripts.build_executorch_binary(
        *(model, qnn_config, file_name, dataset, quant_dtype, custom_quantizer, metadata),
        *(qnn_intermediate_debugger, passes_job, passes_dependency, qat_training_data, op_package_options),
    )
