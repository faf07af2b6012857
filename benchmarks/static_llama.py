"""The peer of `benchmarks.htp_traffic`: ExecuTorch's static Llama for Qualcomm, built as its script builds it.

That script needs a checkpoint, a data set and torchtune. So this file calls the same model, recipe and passes itself.
"""

import importlib
import sys
import types
from pathlib import Path
from typing import Any

import torch
from torchao.quantization.pt2e import MinMaxObserver
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

from opquant.targets.htp import toolchain

_PACKAGE = "executorch.examples.qualcomm.oss_scripts.llama"
_BLOCK = (1, 32, 1, 1)


def compiler_log(
    config: Any, soc: str, scheme: str, cache_bits: int, table_bits: int, context: int, length: int
) -> str:
    """Compile the method that takes `length` tokens, for a `LlamaConfig`, and return what the compiler has printed."""
    with toolchain.activated(), toolchain.captured_output() as output, torch.no_grad():
        model = _model(config, context, length)
        tokens, masks, positions, keys, values = model.get_example_inputs()
        caches = [torch.randn_like(cache) for cache in (*keys, *values)]
        inputs = (tokens, *masks, positions + torch.arange(length, dtype=torch.int32), *caches)
        graph = torch.export.export(model, inputs, strict=True).module()
        prepared = prepare_pt2e(graph, _quantizer(soc, scheme, cache_bits, table_bits))
        prepared(*inputs)
        _lower(convert_pt2e(prepared), inputs, soc, cache_bits)
        return output()


def vary_gains(model: torch.nn.Module) -> None:
    """Give each norm gains of its own, as in a trained model. The compiler would store equal ones only once."""
    for name, gains in model.named_parameters():
        if name.endswith("norm.weight"):
            torch.nn.init.uniform_(gains, 0.5, 1.5)


def _model(config: Any, context: int, length: int) -> Any:
    from executorch.backends.qualcomm.utils.utils import convert_linear_to_conv2d

    if _PACKAGE not in sys.modules:  # its __init__.py imports the converters of all checkpoints, and so torchtune
        parent, _, name = _PACKAGE.rpartition(".")
        sys.modules[_PACKAGE] = package = types.ModuleType(_PACKAGE)
        package.__path__ = [str(Path(folder, name)) for folder in importlib.import_module(parent).__path__]
    source = importlib.import_module(f"{_PACKAGE}.model.static_llama")
    settings = source.ModelArgs(
        dim=config.hidden_size,
        hidden_dim=config.intermediate_size,
        n_layers=config.num_hidden_layers,
        n_heads=config.num_attention_heads,
        n_kv_heads=config.num_key_value_heads,
        head_dim=config.head_dim,
        vocab_size=config.vocab_size,
        max_batch_size=1,
        max_seq_len=context,
        max_context_len=context,
        use_kv_cache=True,
        use_hf_rope=True,
    )
    settings.enable_masked_softmax = True
    model = source.LlamaModel(settings, ar_len=length)
    vary_gains(model)
    for layer in model.layers:
        layer.attention.prepare_attention_conv()
        layer.feed_forward.prepare_feedforward_conv()
    return convert_linear_to_conv2d(model).eval()


def _quantizer(soc: str, scheme: str, cache_bits: int, table_bits: int) -> Any:
    from executorch.backends.qualcomm.quantizer.custom_annotation import annotate_kv_8bit
    from executorch.backends.qualcomm.quantizer.quant_recipe import QuantGranularity, QuantRecipe
    from executorch.backends.qualcomm.quantizer.quantizer import QnnQuantizer, QuantDtype
    from executorch.backends.qualcomm.serialization.qc_schema import QcomChipset

    dtype, in_blocks = QuantDtype[f"use_{scheme}"], scheme.endswith("block")
    recipe = QuantRecipe(dtype, False, act_observer=MinMaxObserver, granularity=QuantGranularity.PER_TENSOR)
    recipe.add_node_target(
        {torch.ops.aten.conv2d.default},
        dtype,
        False,
        act_observer=MinMaxObserver,
        granularity=QuantGranularity.PER_BLOCK if in_blocks else QuantGranularity.PER_CHANNEL,
        extra_kwargs={"block_size": _BLOCK} if in_blocks else None,
    )
    if table_bits == 8:
        by_row = {"act_observer": MinMaxObserver, "granularity": QuantGranularity.PER_CHANNEL}
        recipe.add_regex({"tok_embeddings"}, QuantDtype.use_16a8w, False, **by_row)
    if cache_bits == 8:
        recipe.custom_quant_annotations.append(annotate_kv_8bit)
    quantizer = QnnQuantizer(soc_model=QcomChipset[soc])
    quantizer.set_recipe(recipe)
    return quantizer


def _lower(graph: Any, inputs: tuple[torch.Tensor, ...], soc: str, cache_bits: int) -> None:
    from executorch.backends.qualcomm._passes import TagQuantIO
    from executorch.backends.qualcomm._passes.qnn_pass_manager import get_qnn_pass_manager_cls
    from executorch.backends.qualcomm.builders.utils import is_graph_output
    from executorch.backends.qualcomm.serialization.qc_schema import QcomChipset
    from executorch.backends.qualcomm.utils import constants, utils

    def port_type(node: torch.fx.Node) -> torch.dtype | None:
        cache = getattr(torch, f"uint{cache_bits}")
        if node.op == "placeholder":
            return cache if node.name.startswith("args_") else torch.uint16 if node.name == "atten_mask" else None
        if is_graph_output(node):
            return cache if node.meta["val"].dim() == 4 else torch.uint16
        return None

    passes = get_qnn_pass_manager_cls().get_capture_program_passes()
    passes[TagQuantIO][constants.QCOM_PASS_ACTIVATE_KEY] = True
    passes[TagQuantIO][constants.QCOM_PASS_ARGS_KWARGS_DEFAULTS_KEY]["get_quant_io_dtype_fn"] = port_type
    backend = utils.generate_htp_compiler_spec(use_fp16=False, use_weight_sharing=True)
    specs = utils.generate_qnn_executorch_compiler_spec(
        QcomChipset[soc], backend, debug=True, shared_buffer=True, use_mha2sha=True
    )
    lowered = utils.to_edge_transform_and_lower_to_qnn(graph, inputs, specs, passes_job=passes)
    calls = [node for node in lowered.exported_program().graph.nodes if node.op == "call_function"]
    if (names := [node.target.__name__ for node in calls if node.target.__name__ != "getitem"]) != [
        "executorch_call_delegate"
    ]:
        raise RuntimeError(f"The peer is not one delegate, so its counts do not compare: {names}")
