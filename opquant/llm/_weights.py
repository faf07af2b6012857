"""Bringing a language model's layers into plain ones, and refusing weights that would not be quantized.

A layer that is quantized already, or prepared for QAT, becomes a plain one with the values that it computes with.
Those values lie on its grid, which the steps find again.
"""

import copy
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from opquant.analysis.metrics import sqnr
from opquant.core import spill
from opquant.core.diagnostics import Diagnostic, Kind
from opquant.core.errors import QuantizationError, first_line
from opquant.core.grids import Grid, grid_of
from opquant.core.ownership import copy_with
from opquant.core.torch_private import shallow_copy
from opquant.engine.thresholds import SAMPLED_ROWS
from opquant.llm._experts import is_stacked

_QAT_PACKAGES = ("torchao.quantization.qat.", "torchao.prototype.qat.", "torch.ao.nn.qat.")
_UNPACKED = "opquant_unpacked"  # an attribute of the layers that were quantized
_LEAST_DECIBELS = 20.0  # between a layer and its plain form, which lacks its rounding of the activations
_ROWS_AT_ONCE = 1024


def plain(model: Any) -> Any:
    """Return `model` if none of its layers is quantized, or else a copy with plain layers in their place."""
    if not (paths := [path for path, module in model.named_modules() if _is_quantized(module)]):
        return model
    shared = [*map(model.get_submodule, paths), getattr(model, "hf_quantizer", None)]
    own: Any = copy_with(model, lambda tensor: tensor, shared)
    is_large = _weight_count(model) > spill.MOST_HELD
    for path in paths:
        layer = _unpacked(path, model.get_submodule(path), model.dtype)
        layer.weight.data = spill.spilled(layer.weight.data) if is_large else layer.weight.data
        own.set_submodule(path, layer)
    if hook := vars(own).pop(
        "ct_decompress_hook", None
    ):  # compressed-tensors would unpack the layers at the first call
        hook.remove()
    for holder, name in ((own, "hf_quantizer"), (own, "is_quantized"), (own.config, "quantization_config")):
        vars(holder).pop(name, None)
    head, table = own.get_output_embeddings(), own.get_input_embeddings()
    if head is not None and head.weight.dtype == table.weight.dtype and torch.equal(head.weight, table.weight):
        head.weight = table.weight
    return own


def grid_of_layer(module: nn.Module) -> Grid | None:
    """Return the grid on which the weight of a linear layer or a table lies, if any."""
    if not isinstance(module, nn.Linear | nn.Embedding):
        return None
    return _grid_of(module.weight)


def off_grid(model: Any) -> list[Diagnostic]:
    """Return a finding if layers that were quantized lie on no grid of neighbours, so that their codes are lost."""
    paths = [path for path, part in model.named_modules() if hasattr(part, _UNPACKED) and not grid_of_layer(part)]
    reason = (
        f"{len(paths)} layer(s) of the checkpoint are quantized to floats, or in groups that are no neighbours, as "
        "under activation order. No target holds such a grid, so they are rounded anew"
    )
    remedy = "The verdict gives the cost against the checkpoint. To round only once, quantize the float model"
    return [Diagnostic("weight", path, reason, remedy, Kind.CHANGED) for path in paths[:1]]


def require_plain(model: Any) -> None:
    """Refuse a model with weights that `plain` does not know, or with experts of an unknown form."""
    for path, weight in model.named_parameters():
        if not _is_plain(weight):
            raise QuantizationError(
                f"The model is sharded, or quantized in an unknown way: {path!r} is a {type(weight).__name__} of "
                f"{weight.dtype}. Pass the model with plain weights in float32, bfloat16 or float16."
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


def _grid_of(weight: Tensor) -> Grid | None:
    return grid_of(weight[:: len(weight) // SAMPLED_ROWS or 1].cpu())


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter) and tensor.is_floating_point() and tensor.element_size() > 1


def _is_quantized(module: nn.Module) -> bool:
    """Tell whether `module` is a linear layer or a table that holds codes, or that rounds its weight in each call."""
    if not (hasattr(module, "in_features") or hasattr(module, "num_embeddings")):
        return False
    tensors = itertools.chain(module.parameters(recurse=False), module.buffers(recurse=False))
    has_codes = any(
        tensor.dim() > 1 and not _is_plain(tensor) and not hasattr(tensor, "placements") for tensor in tensors
    )
    is_prepared = any(kind.__module__.startswith(_QAT_PACKAGES) for kind in type(module).__mro__)
    return has_codes or is_prepared or hasattr(module, "quantization_scheme")


def _weight_count(model: Any) -> int:
    return sum(getattr(part, "in_features", 0) * getattr(part, "out_features", 0) for part in model.modules())


@torch.no_grad()
def _unpacked(path: str, quantized: Any, dtype: torch.dtype) -> Any:
    """Return a plain layer that computes what `quantized` does, apart from its rounding of the activations."""
    try:
        layer = _runnable(quantized)
        working = torch.float32 if hasattr(layer, "quantization_scheme") else dtype
        device = next(itertools.chain(layer.parameters(), layer.buffers())).device
        generator = torch.Generator().manual_seed(0)
        if is_table := hasattr(layer, "num_embeddings"):
            tried = torch.randint(layer.num_embeddings, (SAMPLED_ROWS,), generator=generator).to(device)
        else:
            tried = torch.randn(SAMPLED_ROWS, layer.in_features, generator=generator).to(device, working)
        for weight, bias in _readings(layer, device, working):
            own = dtype if _grid_of(weight.to(dtype)) or not _grid_of(weight) else torch.float32  # as 8 bits may need
            candidate = _layer(quantized, is_table, weight.to(own), None if bias is None else bias.to(own))
            if sqnr(layer(tried).float(), candidate(tried if is_table else tried.to(own)).float()) >= _LEAST_DECIBELS:
                return candidate
        cause = "it is no linear function of its input"
    except (AssertionError, AttributeError, NotImplementedError, RuntimeError, TypeError, ValueError) as error:
        cause = first_line(error)
    raise QuantizationError(
        f"The quantized layer {path!r}, a {type(quantized).__name__}, cannot be unpacked: {cause}. Load the model "
        "with dequantized weights, or pass the float model."
    )


def _runnable(quantized: Any) -> Any:
    """Return a layer that may be called without changing `quantized`, whose observers would update or hooks unpack."""
    if hasattr(quantized, "quantization_scheme"):
        from compressed_tensors.compressors import decompress_module

        layer = copy.deepcopy(quantized)
        if hasattr(layer, "weight_scale"):  # in bfloat16 it would blur a grid of 8 bits
            layer.weight_scale.data = layer.weight_scale.float()
        if layer.quantization_status == "compressed":
            decompress_module(layer)
        layer.float()
        activations = dict.fromkeys(("input_activations", "output_activations"))
        layer.quantization_scheme = layer.quantization_scheme.model_copy(update=activations)
        return layer
    return copy.deepcopy(quantized).eval() if next(quantized.children(), None) else quantized


def _readings(layer: Any, device: torch.device, dtype: torch.dtype) -> Iterator[tuple[Tensor, Tensor | None]]:
    """Yield weights and biases that `layer` may compute with: as torchao gives them, and as its own results show."""
    weight, bias = getattr(layer, "weight", None), getattr(layer, "bias", None)
    if isinstance(weight, Tensor) and type(weight) not in (Tensor, nn.Parameter):
        takes_type = "output_dtype" in getattr(weight.dequantize, "__annotations__", ())
        yield weight.dequantize(**{"output_dtype": torch.float32} if takes_type else {}), bias
    if (rounding := getattr(layer, "weight_fake_quantizer", None)) is not None:
        yield rounding(weight), bias

    def results(count: int, inputs: Callable[[Tensor], Tensor]) -> Tensor:
        return torch.cat([layer(inputs(part)) for part in torch.arange(count, device=device).split(_ROWS_AT_ONCE)])

    if hasattr(layer, "num_embeddings"):
        rows = results(layer.num_embeddings, lambda ids: ids)
        yield rows / getattr(layer, "embed_scale", 1), None
        return
    width = layer.in_features
    shift = layer(torch.zeros(1, width, device=device, dtype=dtype))[0].float()
    # Large inputs keep the bias from swamping the weights' last bits.
    size = 256.0 if shift.any() else 1.0
    columns = results(width, lambda ids: nn.functional.one_hot(ids, width).to(dtype) * size)
    yield ((columns.float() - shift) / size).T, shift if bias is not None or shift.any() else None


def _layer(quantized: Any, is_table: bool, weight: Tensor, bias: Tensor | None) -> Any:
    """Return a plain layer with these tensors. A table keeps its class if that is the model's own, which may scale."""
    layer: Any
    if not is_table:
        layer = nn.Linear(weight.shape[1], len(weight), bias=False, device="meta")
        layer.bias = None if bias is None else nn.Parameter(bias.detach())
    elif type(quantized).__module__.startswith("transformers.models."):
        layer = shallow_copy(quantized)
        for name in ("forward", "extra_repr", "quantization_scheme"):
            vars(layer).pop(name, None)
        layer._parameters.clear()
    else:
        layer = nn.Embedding(len(weight), weight.shape[1], device="meta")
    layer.weight = nn.Parameter(weight.detach().contiguous())
    setattr(layer, _UNPACKED, True)
    return layer.eval()
