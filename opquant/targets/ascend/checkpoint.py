"""Saving a Hugging Face language model in the layout that msmodelslim writes and vllm-ascend loads."""

import copy
import json
import os
import tempfile
import warnings
from collections import Counter
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.fx import GraphModule, Node

from opquant.backend import (
    QuantizationError,
    QuantizationWarning,
    Scheme,
    Trait,
    arguments,
    has,
    is_changed,
    is_constant,
    module_path,
    stored,
    value,
    write_atomically,
)
from opquant.targets.ascend import padding, serving
from opquant.targets.ascend.layer import TRANSFORM, QuantizedLayer
from opquant.targets.ascend.ops import kronecker
from opquant.targets.ascend.ops.library import HALVES

aten = torch.ops.aten

_WEIGHTS = "quant_model_weights.safetensors"
_FLOAT = "FLOAT"
_TYPES = {serving.STATIC: "W8A8", serving.DYNAMIC: "W8A8_DYNAMIC", serving.INT4: "W4A4_FLATQUANT_DYNAMIC"}
_WITH_PARAMETERS = (aten.linear.default, aten.embedding.default, aten.rms_norm.default, aten.layer_norm.default)


@torch.no_grad()
def save_for_vllm(
    converted: GraphModule,
    model: nn.Module,
    folder: str | os.PathLike[str],
    dtype: torch.dtype | None = None,
    *,
    tokenizer: Any = None,
) -> None:
    """Write a model that was quantized for Ascend as a folder for `vllm serve FOLDER --quantization ascend`.

    Args:
        model: the float model that was quantized: one from `transformers`, or a module around it.
        dtype: float16 or bfloat16, the type to serve in. The default is bfloat16 if the model has that type or the
            loader needs it, and otherwise float16.
        tokenizer: a tokenizer or processor. The default is the one from where the model was loaded.
    """
    saveable = (pair for pair in model.named_modules() if hasattr(pair[1], "save_pretrained"))
    prefix, inner = next(saveable, ("", None))
    if inner is None or not isinstance(converted, GraphModule) or dtype not in (None, *HALVES):
        raise QuantizationError(
            "Pass result.module, the transformers model that it came from, and a 16-bit float type."
        )
    present = Path(os.path.expanduser(folder)).glob("*.safetensors")
    if others := sorted(file.name for file in present if file.name != _WEIGHTS):
        raise QuantizationError(f"{folder} holds {others[0]}, which vLLM would load too. Choose an empty folder.")
    layers = _quantized_layers(converted)
    config: Any = copy.deepcopy(inner.config)
    config.architectures, dtype = [type(inner).__name__], _dtype(dtype, config, {*map(_scheme, layers.values())})
    tensors, types = _tensors(converted, layers, inner, prefix, dtype)
    for setting, width in sorted(_to_pad(layers)):
        padding.pad(inner, config, tensors, setting, width)
    head = _tied_head(inner, tensors)
    for part in (config, config.get_text_config()):
        part.tie_word_embeddings, part.dtype = head is not None, dtype

    weights, description = _as_on_disk(inner, tensors, types, dtype)
    if head is not None:
        weights.pop(head, None)  # the loader still asks for its type
    description = {"model_quant_type": Counter(types.values()).most_common(1)[0][0]} | description
    files = {
        _WEIGHTS: safetensors.torch.save(weights, {"format": "pt"}),
        "quant_model_description.json": json.dumps(description, indent=2).encode(),
        "config.json": config.to_json_string().encode(),
    }
    if generation := getattr(inner, "generation_config", None):
        files["generation_config.json"] = generation.to_json_string().encode()
    for name, data in (_tokenizer_files(tokenizer, inner.name_or_path) | files).items():
        write_atomically(Path(folder, name), data)


def _quantized_layers(converted: GraphModule) -> dict[Node, QuantizedLayer]:
    """Return the graph's quantized layers, or raise if a checkpoint cannot hold the graph."""
    nodes = [node for node in converted.graph.nodes if has(node, Trait.LAYER)]
    layers = {node: layer for node in nodes if (layer := QuantizedLayer.read(node))}
    if not layers or not all(layer.input.format.signed for layer in layers.values()):
        raise QuantizationError("The graph has no layer in Ascend's formats. Quantize the model for 'ascend:910B'.")
    amendments = serving.amendments(nodes, lambda node: _scheme(layers[node]) if node in layers else None)
    for node, amendment in amendments.items():
        raise QuantizationError(
            f"A checkpoint cannot hold the module '{module_path(node)}' as it is, since {amendment.reason}. "
            f"Quantize with {amendment.override(node)}."
        )
    # Any other constant is written as the model has it, so the algorithms must not have changed it.
    for constant in filter(is_changed, filter(is_constant, converted.graph.nodes)):
        for reader in (user for user in constant.users if user.target not in (*_WITH_PARAMETERS, TRANSFORM)):
            raise _unfit(reader, "has a constant that was rescaled or rotated, and no name there")
    return layers


def _scheme(layer: QuantizedLayer) -> Scheme:
    format = layer.input.format
    return serving.STATIC if not format.dynamic else serving.INT4 if format.bits == 4 else serving.DYNAMIC


def _dtype(asked: torch.dtype | None, config: Any, schemes: set[Scheme]) -> torch.dtype:
    if config.model_type in serving.ONLY_BFLOAT16:
        reason = f"vLLM does not run {config.model_type} in float16"
    elif serving.DYNAMIC in schemes:
        reason = "In float16, vllm-ascend gives its 8a8w_dynamic operator a scale of a type that it refuses"
    else:
        return asked or (torch.bfloat16 if config.dtype is torch.bfloat16 else torch.float16)
    if asked is torch.float16:
        warnings.warn(f"{reason}, so the checkpoint is in bfloat16.", QuantizationWarning, stacklevel=4)
    return torch.bfloat16


def _to_pad(layers: dict[Node, QuantizedLayer]) -> set[tuple[str, int]]:
    """Return the config settings that must be enlarged for the 4-bit layers, each with its present width."""
    widths = {node: layer.codes.shape[1] for node, layer in layers.items() if _scheme(layer) == serving.INT4}
    return {(str(serving.padded_setting(node)), size) for node, size in widths.items() if serving.needs_padding(size)}


def _tensors(
    converted: GraphModule, layers: dict[Node, QuantizedLayer], model: nn.Module, prefix: str, dtype: torch.dtype
) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Return all tensors under the model's own names, and the checkpoint's type name for each quantized module."""
    written: dict[str, Tensor] = {}
    types = {}
    for node in (node for node in converted.graph.nodes if node.target in _WITH_PARAMETERS):
        path = f"{module_path(node)}.".removeprefix(f"{prefix}.").removesuffix(".")
        if prefix and path == module_path(node):
            continue  # this op belongs to the wrapper, not to the model inside it
        try:
            module = model.get_submodule(path)
        except AttributeError:
            raise QuantizationError(f"The model has no module '{path}'. Pass the one that was quantized.") from None
        if node in layers:
            parameters, types[path] = _in_integers(layers[node], dtype), _TYPES[_scheme(layers[node])]
        else:
            parameters = _in_float(node, module)
        if type(module).__name__ == "Conv1D":  # GPT-2's linear layer, whose weight the loader transposes
            parameters["weight"] = parameters["weight"].T
        if "weight" in parameters and parameters["weight"].shape != module.weight.shape:
            raise QuantizationError(
                f"The module '{path}' has another shape in this model. Pass the one that was quantized."
            )
        for name, tensor in parameters.items():
            if not torch.equal(written.setdefault(f"{path}.{name}", tensor), tensor):
                raise _unfit(node, f"is called several times, each with another {name}")
    return {name: tensor.cpu() for name, tensor in (model.state_dict() | written).items()}, types


def _in_integers(layer: QuantizedLayer, dtype: torch.dtype) -> dict[str, Tensor]:
    codes, scale = layer.codes, layer.weight_scale[:, None]
    if layer.source.target is TRANSFORM:
        # A step has widened this layer. The loader transforms only 4-bit inputs, so fold the transform into the weight.
        left, right = map(stored, layer.source.all_input_nodes[1:])
        weight = kronecker.transform(codes * scale, left.T, right.T)
        scale = (weight.abs().amax(1, keepdim=True) / 127).clamp_min(torch.finfo().tiny)
        codes = (weight / scale).round().to(torch.int8)
    tensors = {"weight": codes, "weight_scale": scale, "weight_offset": torch.zeros_like(scale)}
    tensors |= {} if layer.bias is None else {"bias": layer.bias.to(dtype)}
    if _scheme(layer) == serving.STATIC:
        if layer.source.target is TRANSFORM:
            raise _unfit(layer.node, "has a static input after a transform")
        step = layer.accumulator_step
        tensors |= {
            "input_scale": layer.input.scale.reshape(1).to(dtype),
            "input_offset": torch.tensor([layer.input.zero_point], dtype=dtype),
            "deq_scale": step if dtype is torch.bfloat16 else step.view(torch.int32).long(),
            "quant_bias": layer.integer_bias,
        }
    elif _scheme(layer) == serving.INT4:
        left, right = layer.factors or map(torch.eye, kronecker.factor_sizes(layer.codes.shape[1]) or ())
        tensors |= {
            "left_trans": left.T.to(dtype),
            "right_trans": right.to(dtype),
            "clip_ratio": torch.tensor([layer.clip]),
        }
    return tensors


def _in_float(node: Node, module: nn.Module) -> dict[str, Tensor]:
    """Return a float op's constants under the module's parameter names, since a step or training may have changed them.

    The result is empty where the module's own parameters can stay as they are.
    """
    named = arguments(node)
    constants = {name: named[name] for name in ("weight", "bias") if is_constant(named.get(name))}
    parameters = {name: stored(constant) for name, constant in constants.items()}
    if "weight" in parameters and parameters.keys() <= module.state_dict().keys():
        if not has(node, Trait.NORM):
            return parameters
        # Some norms add 1 to what they store.
        candidates = (parameters, parameters | {"weight": parameters["weight"] - 1})
        for candidate in candidates:
            if all(torch.allclose(getattr(module, name).float(), candidate[name], atol=1e-6) for name in candidate):
                return {}
        probe = torch.linspace(-1, 2, value(node).shape[-1], device=value(node).device)[None, None]
        expected = node.target(probe, *torch.fx.map_arg(node.args[1:], stored))  # type: ignore[operator]
        for candidate in candidates:
            if torch.allclose(torch.func.functional_call(module, candidate, probe), expected, atol=1e-4):
                return candidate
    if any(map(is_changed, constants.values())):
        raise _unfit(node, f"is a {type(module).__name__} whose parameters do not stand for the graph's")
    return {}


def _tied_head(model: Any, tensors: dict[str, Tensor]) -> str | None:
    """Return the name of the head's weight if it is tied to the embedding table and still equals it, or else `None`."""
    names = {module: f"{path}.weight" for path, module in model.named_modules()}
    table, head = (names.get(layer) for layer in (model.get_input_embeddings(), model.get_output_embeddings()))
    if not (table and head and getattr(model.config, "tie_word_embeddings", False)):
        return None
    return head if torch.equal(tensors[table].float(), tensors[head].float()) else None


def _as_on_disk(
    model: Any, tensors: dict[str, Tensor], types: dict[str, str], dtype: torch.dtype
) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Return the tensors and their types under the names that `save_pretrained` would give them.

    Like `save_pretrained`, this also splits fused experts into one tensor per expert.
    """
    from transformers.core_model_loading import revert_weight_conversion

    paths = {name: path for name in tensors if (path := name.rpartition(".")[0]) in types}
    floats = {name: tensor.to(dtype) if tensor.is_floating_point() else tensor for name, tensor in tensors.items()}
    weights = revert_weight_conversion(model, {name: tensor for name, tensor in floats.items() if name not in paths})
    description = dict.fromkeys(weights, _FLOAT)
    codes = {f"{path}.weight": tensors[f"{path}.weight"].detach() for path in types}
    renamed = {id(tensor): name for name, tensor in revert_weight_conversion(model, codes).items()}
    for name, path in paths.items():
        if (stem := renamed.get(id(codes[f"{path}.weight"]))) is None:
            raise QuantizationError(
                f"The module '{path}' is split, joined or reordered on disk, so a checkpoint cannot hold it "
                f"quantized. Quantize with overrides={{'*{path}': None}}."
            )
        on_disk = stem.removesuffix(".weight") + name.removeprefix(path)
        weights[on_disk], description[on_disk] = tensors[name], types[path]
    return {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in weights.items()}, description


def _tokenizer_files(tokenizer: Any, source: str) -> dict[str, bytes]:
    from transformers import AutoTokenizer
    from transformers.utils import cached_file

    try:
        # From a folder that has no tokenizer, `AutoTokenizer` makes an empty one.
        if tokenizer is None and source and cached_file(source, "tokenizer_config.json"):
            tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    except (OSError, ValueError):
        pass
    if tokenizer is None:
        advice = "The model's tokenizer was not found, and vLLM needs it in the folder. Pass it as tokenizer=."
        warnings.warn(advice, QuantizationWarning, stacklevel=4)
        return {}
    with tempfile.TemporaryDirectory() as scratch:
        tokenizer.save_pretrained(scratch)
        return {
            str(file.relative_to(scratch)): file.read_bytes() for file in Path(scratch).rglob("*") if file.is_file()
        }


def _unfit(node: Node, reason: str) -> QuantizationError:
    return QuantizationError(
        f"The module '{module_path(node)}' {reason}, so the checkpoint cannot hold it. "
        "Give it another scheme with overrides=, or quantize with effort='low'."
    )
