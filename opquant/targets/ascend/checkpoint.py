"""A Hugging Face language model in the layout that msmodelslim writes and vllm-ascend loads."""

import copy
import json
import os
from collections import Counter
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.fx import GraphModule, Node

from opquant.core import graph as fx
from opquant.core.errors import QuantizationError
from opquant.core.files import write_atomically
from opquant.core.provenance import is_changed, module_path
from opquant.core.qdq import is_dequantize
from opquant.targets.ascend.layer import TRANSFORM, QuantizedLayer
from opquant.targets.ascend.ops import kronecker

aten = torch.ops.aten

_FLOAT = "FLOAT"
_WITH_PARAMETERS = (aten.linear.default, aten.embedding.default, aten.rms_norm.default, aten.layer_norm.default)


@torch.no_grad()
def save_for_vllm(
    converted: GraphModule, model: nn.Module, folder: str | os.PathLike[str], dtype: torch.dtype = torch.float16
) -> None:
    """Write the weights, their description and the config of a model that was quantized for Ascend.

    `model` is the float model that was quantized: one from `transformers`, or a module around it. `dtype`, float16 or
    bfloat16, is the type to serve in. Save the tokenizer beside the files yourself.
    """
    found = (pair for pair in model.named_modules() if hasattr(pair[1], "save_pretrained"))
    prefix, inner = next(found, ("", None))
    if inner is None or not isinstance(converted, GraphModule) or dtype not in (torch.float16, torch.bfloat16):
        raise QuantizationError(
            "Pass result.module, the transformers model that it came from, and a 16-bit float type."
        )
    tensors = {name: (_FLOAT, tensor) for name, tensor in inner.state_dict().items()}
    for node in converted.graph.nodes:
        if node.target in _WITH_PARAMETERS:
            path = module_path(node).removeprefix(prefix).removeprefix(".")
            kind, own = _stored(node, model.get_submodule(module_path(node)), dtype)
            tensors |= {f"{path}.{name}": (kind, tensor) for name, tensor in own.items()}
    kinds = Counter(kind for kind, _ in tensors.values() if kind != _FLOAT)
    if not kinds:
        raise QuantizationError("The graph has no quantized linear layer. Quantize the model for 'ascend:910B' first.")
    _require_all_accounted_for(converted)

    config: Any = copy.deepcopy(inner.config)
    config.tie_word_embeddings, config.dtype = False, dtype  # the head is written by itself
    config.architectures = [type(inner).__name__]
    description = {"model_quant_type": kinds.most_common(1)[0][0]} | {name: kind for name, (kind, _) in tensors.items()}
    weights = {
        name: tensor.to(
            "cpu", dtype if kind == _FLOAT and tensor.is_floating_point() else tensor.dtype, copy=True
        ).contiguous()
        for name, (kind, tensor) in tensors.items()
    }
    write_atomically(Path(folder, "quant_model_weights.safetensors"), safetensors.torch.save(weights, {"format": "pt"}))
    write_atomically(Path(folder, "quant_model_description.json"), json.dumps(description, indent=2).encode())
    write_atomically(Path(folder, "config.json"), config.to_json_string().encode())


def _stored(node: Node, module: nn.Module, dtype: torch.dtype) -> tuple[str, dict[str, Tensor]]:
    layer = QuantizedLayer.read(node) if node.target is aten.linear.default else None
    if layer is None:
        return _FLOAT, _in_float(node, module)
    if not isinstance(module, nn.Linear):
        raise _unfit(node, f"is a {type(module).__name__}, and only nn.Linear has a quantized form there")
    scale, format = layer.weight_scale[:, None], layer.input.format
    own = {"weight": layer.codes, "weight_scale": scale, "weight_offset": torch.zeros_like(scale)}
    own |= {} if layer.bias is None else {"bias": layer.bias.to(dtype)}
    if not format.dynamic:
        step = layer.accumulator_step
        return "W8A8", own | {
            "input_scale": layer.input.scale.reshape(1).to(dtype),
            "input_offset": torch.tensor([layer.input.zero_point], dtype=dtype),
            "deq_scale": step if dtype is torch.bfloat16 else step.view(torch.int32).long(),
            "quant_bias": layer.integer_bias,
        }
    if format.bits == 8:
        return "W8A8_DYNAMIC", own
    sizes = kronecker.loader_sizes(layer.codes.shape[1])
    if sizes is None or sizes != kronecker.factor_sizes(layer.codes.shape[1]):
        raise _unfit(node, "has a width that vllm-ascend splits in a way that the 4-bit operator does not take")
    left, right = layer.factors or map(torch.eye, sizes)
    transform = {
        "left_trans": left.T.to(dtype),
        "right_trans": right.to(dtype),
        "clip_ratio": torch.tensor([layer.clip]),
    }
    return "W4A4_FLATQUANT_DYNAMIC", own | transform


def _in_float(node: Node, module: nn.Module) -> dict[str, Tensor]:
    """The op's constants under the module's names. The algorithms may have changed them."""
    named = fx.arguments(node)
    own = {name: fx.stored(named[name]) for name in ("weight", "bias") if fx.is_constant(named.get(name))}
    if node.target in (aten.linear.default, aten.embedding.default):
        is_same = isinstance(module, nn.Linear | nn.Embedding) and not is_dequantize(named["weight"])
    else:
        probe = torch.linspace(-1, 2, fx.value(node).shape[-1], device=fx.value(node).device)[None, None]
        expected = node.target(probe, *torch.fx.map_arg(node.args[1:], fx.stored))  # type: ignore[operator]
        # Some norms add 1 to what they store.
        candidates = (own, own | {"weight": own["weight"] - 1}) if hasattr(module, "weight") and own else ()
        matches = [
            c for c in candidates if torch.allclose(torch.func.functional_call(module, c, probe), expected, atol=1e-4)
        ]
        is_same, own = bool(matches) or not own, next(iter(matches), own)
    if not is_same:
        raise _unfit(node, f"is a {type(module).__name__} whose parameters do not stand for the graph's")
    return own


def _require_all_accounted_for(converted: GraphModule) -> None:
    """Any other constant is written as the model has it, so the algorithms must not have changed it."""
    for node in converted.graph.nodes:
        if fx.is_constant(node) and is_changed(node):
            for reader in node.users:
                if reader.target not in (*_WITH_PARAMETERS, TRANSFORM):
                    raise _unfit(reader, "has a constant that was rescaled or rotated, and no name there")


def _unfit(node: Node, reason: str) -> QuantizationError:
    return QuantizationError(
        f"The module '{module_path(node)}' {reason}, so the checkpoint cannot hold it. "
        "Give it another scheme with overrides=, or quantize with effort='low'."
    )
