"""Refusing a language model whose weights would not be quantized, or would not run in a program."""

from typing import Any

from torch import nn

from opquant.core.errors import QuantizationError
from opquant.llm._experts import is_stacked

_QAT_PACKAGES = ("torchao.quantization.qat.", "torchao.prototype.qat.", "torch.ao.nn.qat.")


def require_plain(model: Any) -> None:
    """Refuse a model that is prepared for QAT, is quantized already, or has experts of an unknown form."""
    for path, module in model.named_modules():
        if any(kind.__module__.startswith(_QAT_PACKAGES) for kind in type(module).__mro__):
            raise QuantizationError(
                f"The model is prepared for quantization-aware training: {path!r} is a {type(module).__name__}, which "
                "rounds its weight anew in each call, so the program would store that weight in float. Put the plain "
                "layers back first. In torchao, that is quantize_(model, QATConfig(step='convert'))."
            )
    for path, weight in model.named_parameters():
        if type(weight) is not nn.Parameter or not weight.is_floating_point() or weight.element_size() == 1:
            raise QuantizationError(
                f"The model is quantized or sharded already: {path!r} is a {type(weight).__name__} of {weight.dtype}. "
                "Pass the model with plain weights in float32, bfloat16 or float16."
            )
    for path, module in model.get_decoder().named_modules():
        for name, weight in module.named_parameters(path, recurse=False):
            if (
                weight.dim() == 3
                and min(weight.shape) > 1
                and not isinstance(module, nn.Conv1d)
                and not is_stacked(module)
            ):
                raise QuantizationError(
                    f"This {model.config.model_type} model has a stack of {len(weight)} matrices, {name!r}, which no "
                    "quantized layer reads. Only experts in transformers' experts interface can. Use another model."
                )
