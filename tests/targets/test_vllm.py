"""Checkpoints for vllm-ascend, read by a stand-in that allocates and calls what its loader does."""

import json
import math

import pytest
import safetensors.torch
import tokenizers
import torch
import transformers
from hypothesis import given, strategies
from torch import nn

import opquant
from opquant.engine import finishing
from opquant.engine.edits import Edit, applied
from opquant.targets.ascend import padding
from opquant.targets.ascend.flatquant import FlatQuant
from opquant.targets.ascend.ops import kronecker
from tests.helpers import Net, decibels, proposed, quantized, randomized, simulation_for

ASCEND, ops = "ascend:910B", torch.ops.opquant
INT4 = "W4A4_FLATQUANT_DYNAMIC"
IDS = [(ids,) for ids in torch.randint(64, (5, 2, 32))]


def language_model(family, **settings):
    sizes = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "eos_token_id": 1}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "bos_token_id": 0}
    config = transformers.AutoConfig.for_model(family, **sizes | heads | settings)
    inner = randomized(transformers.AutoModelForCausalLM.from_config(config))
    return Net(lambda self, ids: self.lm(ids, use_cache=False).logits, lm=inner)


def loader_sizes(width):
    """As a difference of two squares."""
    middle = next(a for a in range(math.isqrt(width - 1) + 1, width) if math.isqrt(a * a - width) ** 2 == a * a - width)
    return middle - math.isqrt(middle**2 - width), middle + math.isqrt(middle**2 - width)


class Served(nn.Module):
    def __init__(self, kind, stored, dtype):
        super().__init__()
        outputs, inputs = stored["weight"].shape
        allocated = {"weight": ((outputs, inputs), torch.int8)}
        allocated |= dict.fromkeys(
            ("weight_scale", "weight_offset"), ((outputs, 1), torch.float32 if kind == INT4 else dtype)
        )
        allocated |= {"bias": ((outputs,), dtype)} if "bias" in stored else {}
        if kind == "W8A8":
            allocated |= {"input_scale": ((1,), dtype), "input_offset": ((1,), torch.int8)}
            words = torch.int64 if dtype is torch.float16 else torch.float32
            allocated |= {"deq_scale": ((outputs,), words), "quant_bias": ((outputs,), torch.int32)}
        if kind == INT4:
            sizes = zip(("left_trans", "right_trans"), loader_sizes(inputs), strict=True)
            allocated |= {name: ((size, size), dtype) for name, size in sizes} | {"clip_ratio": ((1,), torch.float32)}
        assert {name: each.shape for name, each in stored.items()} == {
            name: each[0] for name, each in allocated.items()
        }
        self.kind, self.dtype, self.own = kind, dtype, {name: stored[name].to(allocated[name][1]) for name in stored}

    def forward(self, x):
        own, rows, named = self.own, x.flatten(0, -2).to(self.dtype), {"output_dtype": self.dtype}
        weight, scale = own["weight"], own["weight_scale"].flatten()
        if self.kind == "W8A8":
            codes = ops.npu_quantize(rows, own["input_scale"], own["input_offset"], torch.qint8, -1)
            scale, named["bias"] = own["deq_scale"], own["quant_bias"]
        elif self.kind == "W8A8_DYNAMIC":
            (codes, named["pertoken_scale"]), named["bias"] = ops.npu_dynamic_quant(rows), own.get("bias")
        else:
            left, right = own["left_trans"].T, own["right_trans"]
            tokens = rows.view(-1, len(left), len(right))
            codes, named["pertoken_scale"] = ops.npu_kronecker_quant(tokens, left, right, own["clip_ratio"].item())
            weight, named["bias"] = ops.npu_convert_weight_to_int4pack(weight.int()), own.get("bias")
        return ops.npu_quant_matmul(codes.flatten(1), weight.T, scale, **named).float().unflatten(0, x.shape[:-1])


def read(folder):
    description = json.loads((folder / "quant_model_description.json").read_text())
    tensors = safetensors.torch.load_file(folder / "quant_model_weights.safetensors")
    assert tensors.keys() <= description.keys() <= {*tensors, "lm_head.weight", "model_quant_type"}
    return transformers.AutoConfig.from_pretrained(folder), description, tensors


def served(folder):
    """In float32 between the quantized layers, so that only their own rounding counts."""
    config, description, tensors = read(folder)
    dtype, layers = config.dtype, {}
    for path in [name.removesuffix(".weight_scale") for name in tensors if name.endswith(".weight_scale")]:
        stored = {name[len(path) + 1 :]: tensors.pop(name) for name in list(tensors) if name.startswith(f"{path}.")}
        tensors |= {f"{path}.{name}": stored[name].float() for name in stored.keys() & {"weight", "bias"}}
        stored["weight"] = stored["weight"].T if ".c_" in path else stored["weight"]
        layers[path.replace("embed_out", "lm_head")] = Served(description[f"{path}.weight"], stored, dtype)
    kind = getattr(transformers, config.architectures[0])
    model, info = kind.from_pretrained(
        None, config=config, state_dict=tensors, dtype=torch.float32, output_loading_info=True
    )
    assert not any(info.values())
    for path, layer in layers.items():
        model.set_submodule(path, layer)
    return lambda ids: model(ids, use_cache=False).logits


def departures(report):
    return {each.module.rpartition(".")[2]: each.kind for each in report.diagnostics if "vllm-ascend" in each.reason}


@pytest.mark.parametrize(
    ("scheme", "kind", "dtype", "floor"),
    [
        ("8a8w", "W8A8", torch.float16, 38),
        ("8a8w_dynamic", "W8A8_DYNAMIC", torch.bfloat16, 36),
        ("4a4w", INT4, torch.float16, 22),
    ],
)
def test_the_checkpoint_reproduces_the_outputs(scheme, kind, dtype, floor, tmp_path):
    model = language_model("qwen2", tie_word_embeddings=True, intermediate_size=160)  # the loader splits it as 10 x 16
    block = model.lm.model.layers[0]
    block.input_layernorm.weight.data[:4] *= 20
    for name in "qkv":
        getattr(block.self_attn, f"{name}_proj").weight.data[:, :4] /= 20
    result = quantized(model, IDS, scheme, ASCEND, overrides={"lm.lm_head": None})
    assert any(step.kept for step in result.report.steps if step.name in ("equalize", "flatquant"))
    opquant.save_for_vllm(result.module, model, tmp_path)
    config, description, tensors = read(tmp_path)
    assert (description["model_quant_type"], description["lm_head.weight"], config.dtype) == (kind, "FLOAT", dtype)
    assert config.tie_word_embeddings and "lm_head.weight" not in tensors
    assert decibels(result.module, served(tmp_path), IDS[0]) > floor


@pytest.mark.parametrize(
    ("family", "settings", "in_float"),
    [
        ("gpt_neox", {}, []),
        ("gpt2", {}, []),
        ("mixtral", {"num_local_experts": 4}, ["gate"]),
        (
            "qwen2_moe",
            {"num_experts": 4, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 32},
            ["gate", "shared_expert_gate"],
        ),
    ],
)
def test_tensors_have_the_names_and_shapes_of_save_pretrained(family, settings, in_float, tmp_path):
    model = language_model(family, **settings)
    result = quantized(model, IDS[:1], "8a8w_dynamic", ASCEND, effort="low")
    assert departures(result.report) == dict.fromkeys(in_float, "changed")
    with pytest.warns(opquant.QuantizationWarning, match="so the checkpoint is in bfloat16"):
        opquant.save_for_vllm(result.module, model, tmp_path, torch.float16)
    assert decibels(result.module, served(tmp_path), IDS[0]) > 30
    model.lm.save_pretrained(tmp_path / "float")
    wanted, tensors = safetensors.torch.load_file(tmp_path / "float/model.safetensors"), read(tmp_path)[2]
    assert {name: tensors[name].shape for name in wanted} == {name: each.shape for name, each in wanted.items()}


@pytest.mark.parametrize(
    ("family", "settings", "padded"),
    [
        ("gemma3_text", {"hidden_size": 1152, "head_dim": 16}, (1280, 128)),
        ("qwen2", {"intermediate_size": 4864}, (64, 5120)),
        ("phi3", {"intermediate_size": 144, "pad_token_id": 0}, (64, 192)),
    ],
)
def test_widths_that_the_loader_cannot_split_are_padded(family, settings, padded, tmp_path):
    model = language_model(family, **settings)
    recipe = opquant.Recipe(
        format_version=3, target=ASCEND, scheme="4a4w", steps=[{"name": "flatquant", "parameters": {"updates": 0}}]
    )
    result = opquant.quantize(model, IDS[:2], recipe=recipe, progress=False)
    opquant.save_for_vllm(result.module, model, tmp_path)
    config, description, _ = read(tmp_path)
    assert (config.hidden_size, config.intermediate_size) == padded
    assert {kind for name, kind in description.items() if "_proj." in name} == {INT4}
    assert config.tie_word_embeddings == (config.dtype is torch.bfloat16) == (family == "gemma3_text")
    assert decibels(result.module, served(tmp_path), IDS[0]) > decibels(result.module, model, IDS[0]) + 3


def test_a_padded_stream_gives_the_same_floats():
    model = language_model("gemma3_text", hidden_size=144, head_dim=16).lm
    config, tensors = type(model.config).from_dict(model.config.to_dict()), dict(model.state_dict())
    padding.pad(model, config, tensors, "hidden_size", 144)
    padded = type(model)(config).eval()
    padded.load_state_dict(tensors)
    assert decibels(lambda ids: model(ids).logits, lambda ids: padded(ids).logits, IDS[0]) > 80


@given(strategies.integers(1, 160), strategies.integers(1, 20))
def test_a_padded_transform_holds_the_same_values(rows, eighths):
    layout, x = padding.Layout.of(rows * eighths * 8), torch.randn(rows * eighths * 8)
    assert loader_sizes(layout.width) == layout.padded and layout.padded[1] % 8 == 0
    left, right = (torch.randn(size, size) for size in layout.sizes)
    wider_left, wider_right = layout.factors(left.T, right)
    expected = layout.spread(kronecker.transform(x, left, right), 0)
    torch.testing.assert_close(
        kronecker.transform(layout.spread(x, 0), wider_left.T, wider_right), expected, atol=1e-2, rtol=0
    )


def test_fused_layers_keep_one_type_and_other_widths_get_8_bits(tmp_path):
    model = language_model("llama", num_attention_heads=3, num_key_value_heads=3, hidden_size=96, head_dim=48)
    settings = {"target": ASCEND, "scheme": "4a4w", "overrides": {"*.v_proj": "8a8w_dynamic", "*.up_proj": None}}
    expected = dict.fromkeys(("q_proj", "k_proj", "o_proj", "gate_proj", "lm_head"), "changed")
    assert departures(opquant.check(model, IDS[0], **settings)) == expected
    result = opquant.quantize(model, IDS[:1], effort="low", progress=False, **settings)
    opquant.save_for_vllm(result.module, model, tmp_path)
    kinds = [kind for name, kind in read(tmp_path)[1].items() if name.endswith("_proj.weight")]
    assert sorted(kinds) == ["FLOAT"] * 2 + [INT4] + ["W8A8_DYNAMIC"] * 4
    assert decibels(result.module, served(tmp_path), IDS[0]) > 22


def test_check_names_an_override_that_cannot_be_saved(tmp_path):
    model = language_model("gemma2", head_dim=16)
    settings = {"target": ASCEND, "scheme": "8a8w_dynamic", "overrides": {"*.k_proj": "8a8w", "*.lm_head": "8a8w"}}
    assert departures(opquant.check(model, IDS[0], **settings)) == {"k_proj": "invalid", "lm_head": "invalid"}
    result = opquant.quantize(model, IDS[:1], effort="low", progress=False, **settings)
    with pytest.raises(opquant.QuantizationError, match=r"overrides=\{'lm.lm_head': None\}"):
        opquant.save_for_vllm(result.module, model, tmp_path)
    assert not any(tmp_path.iterdir())


@torch.no_grad()
def test_a_layer_that_was_widened_behind_its_transform_is_saved_and_lowered(tmp_path):
    model = language_model("llama")
    _, sim = proposed(FlatQuant(updates=0), simulation_for(model, IDS[:2], "4a4w", ASCEND))
    wide = Edit(schemes=dict.fromkeys(sim.layers, sim.state.target.scheme("8a8w_dynamic")))
    converted = finishing.converted(applied(sim, wide))
    opquant.save_for_vllm(converted, model, tmp_path)
    assert decibels(model, served(tmp_path), IDS[0]) > 30
    program = opquant.lower(converted, IDS[0], target=ASCEND)
    assert "kronecker" not in program.module.code and decibels(model, program.run, IDS[0]) > 30


def test_the_folder_holds_the_tokenizer_and_the_generation_config(tmp_path):
    source, folder, inner = tmp_path / "source", tmp_path / "served", language_model("llama").lm
    inner.generation_config.eos_token_id = [1, 7]
    inner.bfloat16().save_pretrained(source)
    model = Net(lambda self, ids: self.lm(ids, use_cache=False).logits, lm=type(inner).from_pretrained(source))
    converted = quantized(model, IDS[:1], "8a8w", ASCEND, effort="low").module
    with pytest.warns(opquant.QuantizationWarning, match="tokenizer was not found"):
        opquant.save_for_vllm(converted, model, folder)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "hello": 5}, "?"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(source)
    opquant.save_for_vllm(converted, model, folder)
    assert transformers.AutoTokenizer.from_pretrained(folder).encode("hello") == [5]
    assert transformers.GenerationConfig.from_pretrained(folder).eos_token_id == [1, 7]
    assert read(folder)[0].dtype is torch.bfloat16
    assert decibels(converted, served(folder), IDS[0]) > 30
    with pytest.raises(opquant.QuantizationError, match="which vLLM would load too"):
        opquant.save_for_vllm(converted, model, source)


def test_fixed_positions_stay_as_the_checkpoint_has_them_and_another_model_is_refused(tmp_path):
    def gpt2(width):
        config = transformers.GPT2Config(vocab_size=64, n_embd=width, n_layer=1, n_head=2, n_positions=16)
        return transformers.GPT2LMHeadModel(config).eval()

    model, data = gpt2(64), [{"input_ids": torch.randint(64, (2, 8)), "use_cache": False} for _ in range(4)]
    model.transformer.wte.weight.data[:, 3] *= 10
    result = opquant.quantize(model, data, target="ascend:910B", progress=False)
    opquant.save_for_vllm(result.module, model, tmp_path / "right")
    assert (tmp_path / "right/config.json").exists()
    with pytest.raises(opquant.QuantizationError, match="another shape"):
        opquant.save_for_vllm(result.module, gpt2(32), tmp_path / "wrong")


LATENT = {"num_key_value_heads": 4, "kv_lora_rank": 16, "q_lora_rank": 16, "first_k_dense_replace": 1}
LATENT |= {"qk_nope_head_dim": 8, "qk_rope_head_dim": 8, "v_head_dim": 8}


@pytest.mark.long
@pytest.mark.parametrize(
    ("family", "settings", "in_float"),
    [
        ("deepseek_v3", {}, ["kv_b_proj"]),
        ("deepseek_v32", {"index_n_heads": 2, "index_head_dim": 16}, ["kv_b_proj", "wk", "weights_proj"]),
    ],
)
def test_layers_whose_weights_the_attention_reads_stay_in_float(family, settings, in_float, tmp_path):
    model = language_model(family, **LATENT | settings)
    result = quantized(model, IDS[:1], "8a8w_dynamic", ASCEND, effort="low")
    assert departures(result.report) == dict.fromkeys(in_float, "changed")
    opquant.save_for_vllm(result.module, model, tmp_path)
    types = {name.split(".")[-2]: kind for name, kind in read(tmp_path)[1].items() if name.endswith(".weight")}
    assert {types[name] for name in in_float} == {"FLOAT"} and types["q_b_proj"] == "W8A8_DYNAMIC"
    assert decibels(result.module, served(tmp_path), IDS[0]) > 30


def test_the_inputs_of_a_linear_attention_are_fused_in_pairs():
    """The layers have the names of Qwen3.5 and Qwen3-Next, whose own graphs take most of a minute to plan."""
    pairs = {"in_proj_z": "in_proj_qkv", "in_proj_a": "in_proj_b", "in_proj_ba": "in_proj_qkvz"}
    layers = {name: nn.Linear(64, 64) for name in (*pairs, *pairs.values(), "out_proj")}
    model = language_model("llama")
    model.lm.model.layers[0].mlp = Net(lambda self, x: sum(layer(x) for layer in self.children()), **layers)
    overrides = {f"*{name}": None for name in pairs}
    report = opquant.check(model, IDS[0], target=ASCEND, scheme="8a8w_dynamic", overrides=overrides)
    assert departures(report) == dict.fromkeys(pairs.values(), "changed")
