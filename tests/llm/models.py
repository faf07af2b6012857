"""Tiny random language models, and what transformers itself computes for them."""

import statistics

import tokenizers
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


_SLIDES, _FULL, _LINEAR = "sliding_attention", "full_attention", "linear_attention"
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
_MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 32, "mamba_d_state": 8, "mamba_chunk_size": 8}
_DELTA = {f"linear_{name}_head_dim": 16 for name in ("key", "value")} | {"linear_num_key_heads": 2}
_SHARING = {
    "layers": 4,
    "layer_types": [_SLIDES, _FULL] * 2,
    "sliding_window": 5,
    "num_kv_shared_layers": 2,
    "vocab_size_per_layer_input": VOCABULARY,
    "hidden_size_per_layer_input": 32,
    "head_dim": 16,
    "initializer_range": 0.05,
}
# One model of each way to keep a state, by what it shows.
KINDS = {
    "cap": ("gemma2", {"head_dim": 16, "sliding_window": 5, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 4}),
    "sinks": ("gpt_oss", {"head_dim": 16, "sliding_window": 5, "num_local_experts": 2, "num_experts_per_tok": 2}),
    "sharing": ("gemma4_text", {**_SHARING, "global_head_dim": 32}),
    "streams": ("gemma3n_text", {**_SHARING, "laurel_rank": 32, "activation_sparsity_pattern": [0.9, 0, 0, 0]}),
    "conv": ("lfm2", {"layer_types": ["conv", _FULL]}),
    "delta": ("qwen3_5_text", {"head_dim": 16, "layer_types": [_LINEAR, _FULL], "linear_num_value_heads": 4, **_DELTA}),
    "mamba2": ("bamba", {**_MAMBA, "attn_layer_indices": [1]}),
    "mamba": ("mamba", {"layers": 1, "state_size": 8}),
    "experts": ("qwen3_moe", {"layers": 1, "head_dim": 16, "num_experts": 4, **_EXPERTS}),
    "widths": (
        "deepseek_v3",
        {"layers": 1, "num_key_value_heads": 4, "kv_lora_rank": 32, "q_lora_rank": 32, "v_head_dim": 16}
        | {"qk_rope_head_dim": 8, "qk_nope_head_dim": 16},
    ),
    "positions": ("bart", {"decoder_layers": 1, "decoder_attention_heads": 4, "decoder_ffn_dim": 32, "init_std": 0.15}),
}


def of_kind(kind):
    name, settings = KINDS[kind]
    return tiny(name, **settings)


def median_row(wanted, got):
    """A router that is nearly tied picks another expert for a few tokens, so their rows say nothing."""
    assert got.shape == wanted.shape
    return statistics.median(map(sqnr, wanted[0], got[0]))


def encoder_decoder(name):
    """Return a model, and a function that makes a sample for its encoder, of any length unless one is given."""
    shared = {**_SHARED, "decoder_start_token_id": 1}
    halves = {f"{half}_{size}": n for half in ("encoder", "decoder") for size, n in (("layers", 1), ("ffn_dim", 96))}
    halves |= {"encoder_attention_heads": 4, "decoder_attention_heads": 4}
    sizes = {
        "whisper": {**halves, "d_model": 64, "init_std": 0.15, "num_mel_bins": 8, "max_source_positions": 10},
        "marian": {**halves, "d_model": 64, "init_std": 0.15, "max_position_embeddings": 32},
        "t5": {"d_model": 64, "d_kv": 16, "d_ff": 96, "num_layers": 2, "num_heads": 4},
        "moonshine": {"hidden_size": 64, "intermediate_size": 96, "initializer_range": 0.15}
        | {
            f"{half}_num_{size}": n
            for half in ("encoder", "decoder")
            for size, n in (("hidden_layers", 1), ("attention_heads", 4))
        },
    }[name]
    loader = transformers.AutoModelForSeq2SeqLM if name in ("t5", "marian") else transformers.AutoModelForSpeechSeq2Seq
    model = loader.from_config(transformers.AutoConfig.for_model(name, **shared, **sizes)).eval()
    if name == "t5":
        model.decoder.block[0].layer[0].SelfAttention.relative_attention_bias.weight.data.normal_(std=2)

    def sample(length=None):
        length = length or int(torch.randint(6, 14, ()))
        if name == "whisper":
            return {"input_features": torch.randn(1, 8, 20)}
        return {"input_values": torch.randn(1, 400 * length)} if name == "moonshine" else {"input_ids": prompt(length)}

    return model, sample


IMAGE = VOCABULARY - 1


def with_images(name):
    """Return a model, and a function that makes its processor's tensors for a prompt with that many images."""
    tower = {"hidden_size": 32, "intermediate_size": 32}
    siglip = {**tower, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32, "patch_size": 8}
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2]}
    tokens, text, sizes = {
        "smolvlm": (4, {"model_type": "llama"}, {"vision_config": siglip}),
        "gemma3": (
            4,
            {"sliding_window": 6, "layer_types": [_SLIDES, _FULL], "query_pre_attn_scalar": 16},
            {"vision_config": siglip, "mm_tokens_per_image": 4},
        ),
        "qwen3_vl": (
            6,
            {"rope_parameters": rope},
            {
                "vision_config": {
                    **tower,
                    "depth": 1,
                    "num_heads": 2,
                    "out_hidden_size": 64,
                    "patch_size": 4,
                    "deepstack_visual_indexes": [0],
                    "initializer_range": 0.15,
                }
            },
        ),
    }[name]
    text = {**_SIZES, "num_hidden_layers": 2, "head_dim": 16, "initializer_range": 0.1, **text}
    config = transformers.AutoConfig.for_model(name, text_config=text, **sizes)
    config.image_token_id = IMAGE
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    if name == "gemma3":
        model.model.multi_modal_projector.mm_input_projection_weight.data.normal_(std=0.2)

    def sample(images=1, length=20):
        ids = torch.randint(3, IMAGE, (1, length))
        for image in range(images):
            ids[:, 1 + image * (tokens + 1) :][:, :tokens] = IMAGE
        if name == "smolvlm":
            return {
                "input_ids": ids,
                "pixel_values": torch.randn(1, images, 3, 32, 32),
                "pixel_attention_mask": torch.ones(1, images, 32, 32).bool(),
            }
        if name == "gemma3":
            return {
                "input_ids": ids,
                "pixel_values": torch.randn(images, 3, 32, 32),
                "token_type_ids": (ids == IMAGE).long(),
            }
        grids = torch.tensor([[1, 4, 6]] * images)
        return {
            "input_ids": ids,
            "pixel_values": torch.randn(24 * images, 96),
            "image_grid_thw": grids,
            "mm_token_type_ids": (ids == IMAGE).long(),
        }

    return model, sample


TEMPLATE = (
    "{% for turn in messages %}<s>{{ turn.role[0] }}{{ turn.content[:8] }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<s>a{% endif %}"
)


def letters(adds_start=False, chat_template=None, end_of_turn="<|im_end|>"):
    """Return a tokenizer whose tokens are single characters."""
    specials, alphabet = ["<pad>", "<s>", "</s>", end_of_turn], sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    inner = tokenizers.Tokenizer(
        tokenizers.models.BPE({token: n for n, token in enumerate([*specials, "Ġ", *alphabet[:91]])}, [])
    )
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    inner.add_special_tokens(specials)
    if adds_start:
        inner.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    template = chat_template and chat_template.replace("<|im_end|>", end_of_turn)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, bos_token="<s>", eos_token="</s>", chat_template=template
    )


def stock_runner(file, tokenizer, text, count, **settings):
    """Return what ExecuTorch's `TextLLMRunner` writes."""
    from executorch.extension.llm.runner import GenerationConfig, TextLLMRunner

    tokenizer.save_pretrained(file.parent)
    pieces, runner = [], TextLLMRunner(str(file), str(file.with_name("tokenizer.json")))
    runner.generate(
        text, GenerationConfig(echo=False, max_new_tokens=count, temperature=0.0, **settings), pieces.append
    )
    return "".join(pieces)
