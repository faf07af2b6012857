"""A float GGUF file of a Llama, in the place of llama.cpp's converter, which its conda package lacks."""

import json
import re
from pathlib import Path
from typing import Any

import gguf
import numpy
import torch
from torch import Tensor


def tensors_of(model: Any) -> dict[str, Tensor]:
    """Return a model's tensors by llama.cpp's names. The rows of queries and keys get the order of its rope."""
    config, tensors = model.config, {}
    kind = next(kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == config.model_type)
    names = gguf.get_tensor_name_map(kind, config.num_hidden_layers)
    for name, tensor in model.named_parameters():
        if config.model_type == "llama" and (found := re.search(r"\.([qk])_proj\.", name)):
            heads = config.num_attention_heads if found[1] == "q" else config.num_key_value_heads
            tensor = tensor.unflatten(0, (heads, 2, -1)).transpose(1, 2).flatten(0, 2)
        is_transposed = config.model_type == "gpt2" and ".c_" in name and tensor.dim() == 2
        tensors[names.get_name(name, (".weight", ".bias"))] = (tensor.T if is_transposed else tensor).detach().float()
    return tensors


def write(
    path: Path, model: Any, tensors: dict[str, Tensor] | None = None, tokenizer: Any = None, kind: str = "F16"
) -> Path:
    """Write the model's tensors, or others. With a byte-level BPE `tokenizer`, llama.cpp can run the file on text."""
    config, writer = model.config, gguf.GGUFWriter(path, model.config.model_type)
    writer.add_block_count(config.num_hidden_layers)
    if config.model_type == "llama":
        writer.add_context_length(config.max_position_embeddings)
        writer.add_embedding_length(config.hidden_size)
        writer.add_feed_forward_length(config.intermediate_size)
        writer.add_head_count(config.num_attention_heads)
        writer.add_head_count_kv(config.num_key_value_heads)
        writer.add_rope_dimension_count(config.head_dim)
        writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
        writer.add_vocab_size(config.vocab_size)
    if tokenizer is None:
        writer.add_tokenizer_model("none")
    else:
        _add_tokenizer(writer, tokenizer)
    for name, tensor in (tensors or tensors_of(model)).items():
        own = gguf.GGMLQuantizationType[kind if tensor.dim() > 1 else "F32"]
        values = numpy.ascontiguousarray(tensor.to(torch.float32).numpy())
        writer.add_tensor(name, gguf.quantize(values, own), raw_dtype=own)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _add_tokenizer(writer: gguf.GGUFWriter, tokenizer: Any) -> None:
    special, tokens = set(tokenizer.added_tokens_decoder), range(len(tokenizer))
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(list(tokens)))
    writer.add_token_types([gguf.TokenType.CONTROL if id in special else gguf.TokenType.NORMAL for id in tokens])
    writer.add_token_merges(list(map(" ".join, json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"])))
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(False)
    if tokenizer.chat_template:
        writer.add_chat_template(tokenizer.chat_template)
