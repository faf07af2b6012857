"""Tiny random language models, and what transformers itself computes for them."""

import torch
import transformers

import opquant.llm
from opquant.analysis.metrics import sqnr
from tests.helpers import TARGET

VOCABULARY, CONTEXT = 96, 24
SCHEMES = {"xnnpack": "8a8w_dynamic", TARGET: "16a8w"}
FLOOR = 20  # decibels; see the test of a wrong window

_SHARED = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
_SIZES = {
    **_SHARED,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    # With the usual small weights, attention is nearly uniform and a wrong cache would hardly show.
    "max_position_embeddings": 64,
    "initializer_range": 0.15,
}
CONFIGS = {
    "llama": ("llama", _SIZES),
    "qwen3": ("qwen3", {**_SIZES, "head_dim": 32}),
    "gemma3": ("gemma3_text", {**_SIZES, "head_dim": 16, "sliding_window": 4, "query_pre_attn_scalar": 16}),
    "phi3": ("phi3", _SIZES),
    "gpt2": ("gpt2", {**_SHARED, "n_embd": 64, "n_head": 4, "n_positions": 64, "initializer_range": 0.15}),
}


def tiny(name, layers=2, **changes):
    kind, sizes = CONFIGS.get(name, (name, _SIZES))
    if name == "gemma3":
        changes = {"layer_types": ["sliding_attention", "full_attention"][:layers], **changes}
    config = transformers.AutoConfig.for_model(kind, **{**sizes, "num_hidden_layers": layers, **changes})
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def texts(count=12):
    return list(torch.randint(3, VOCABULARY, (count, CONTEXT)))


def quantized(model, target="xnnpack", **settings):
    scheme = SCHEMES.get(target) if isinstance(target, str) else None
    settings = {"scheme": scheme, "context": CONTEXT, "effort": "low", "progress": False, **settings}
    return opquant.llm.quantize(model, settings.pop("texts", None) or texts(), target=target, **settings)


def prompt(length=CONTEXT):
    return torch.randint(3, VOCABULARY, (1, length))


def worst_row(wanted, got):
    assert got.shape == wanted.shape
    return min(map(sqnr, wanted[0], got[0]))


@torch.no_grad()
def cached_logits(model, ids, prefill):
    cache = transformers.DynamicCache(config=model.config)
    pieces = ids.split([prefill, *[1] * (ids.shape[1] - prefill)], 1)
    return torch.cat([model(piece, past_key_values=cache, use_cache=True).logits[:, -1:] for piece in pieces], 1)
