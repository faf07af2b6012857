"""A language model from its name to its file: accuracy, size, speed and time, beside float and `export_llm`.

python -m benchmarks.llm DATA xnnpack
python -m benchmarks.llm DATA xnnpack --own-texts
python -m benchmarks.llm DATA htp:SM8650
"""

import argparse
import json
import math
import re
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
import transformers
from torch import Tensor, nn

import opquant.llm
from benchmarks.generating import cpu_seconds, in_float, show
from benchmarks.tasks import smollm2
from benchmarks.texts import chats, code
from opquant.analysis.metrics import sqnr
from opquant.language import Window, for_many_steps

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTEXT, PREFILL = 256, 64
ROUNDS, STEPS = 7, 32
SIMULATED_PREFILL, SIMULATED_STEPS = 32, 5
QUESTION = "What is the capital of France?"

# From transformers' names to those of ExecuTorch's Llama.
RENAMED = {
    r"^model\.": "",
    "embed_tokens": "tok_embeddings",
    "lm_head": "output",
    r"self_attn\.(.)_proj": r"attention.w\1",
    "mlp.gate_proj": "feed_forward.w1",
    "mlp.down_proj": "feed_forward.w2",
    "mlp.up_proj": "feed_forward.w3",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
}


@torch.no_grad()
def scores(model: nn.Module, windows: list[Tensor], logits: list[Tensor]) -> dict[str, float]:
    """On the positions from the prefill's last on."""
    losses, divergences = [], []
    for ids, own in zip(windows, logits, strict=True):
        wanted, got = (each[0, :-1].log_softmax(-1) for each in (model(ids, logits_to_keep=own.shape[1]).logits, own))
        losses.append(float((wanted - got).gather(1, ids[0, PREFILL:, None]).mean()))
        divergences.append(float((wanted.exp() * (wanted - got)).sum(1).mean()))
    return {"perplexity ratio": math.exp(statistics.mean(losses)), "KL": statistics.mean(divergences)}


def export_llm(model: nn.Module, path: Path) -> None:
    """ExecuTorch's own flow, with the settings that it documents for XNNPACK."""
    from executorch.examples.models.llama.export_llama_lib import export_llama
    from executorch.extension.llm.export.config import llm_config

    weights, config = {}, model.config
    for name, tensor in model.state_dict().items():
        for pattern, replacement in RENAMED.items():
            name = re.sub(pattern, replacement, name)
        weights[name] = tensor
    params = {
        "dim": config.hidden_size,
        "hidden_dim": config.intermediate_size,
        "n_heads": config.num_attention_heads,
        "n_kv_heads": config.num_key_value_heads,
        "n_layers": config.num_hidden_layers,
        "norm_eps": config.rms_norm_eps,
        "rope_theta": config.rope_parameters["rope_theta"],
        "vocab_size": config.vocab_size,
        "use_hf_rope": True,
    }
    torch.save(weights, checkpoint := path.with_suffix(".pth"))
    (params_file := path.with_suffix(".json")).write_text(json.dumps(params))
    settings = llm_config.LlmConfig(
        base=llm_config.BaseConfig(llm_config.ModelType.smollm2, params=str(params_file), checkpoint=str(checkpoint)),
        model=llm_config.ModelConfig(use_kv_cache=True, use_sdpa_with_kv_cache=True),
        export=llm_config.ExportConfig(max_seq_length=CONTEXT, max_context_length=CONTEXT, output_name=str(path)),
        quantization=llm_config.QuantizationConfig(qmode="8da4w", group_size=32, embedding_quantize="8,0"),
        backend=llm_config.BackendConfig(xnnpack=llm_config.XNNPackConfig(enabled=True, extended_ops=True)),
    )
    export_llama(settings)


def speeds(files: dict[str, Path], ids: Tensor) -> None:
    """The files take turns, on one thread, and each counts with its best round."""
    from executorch.extension.pybindings import portable_lib

    portable_lib._unsafe_reset_threadpool(1)
    programs = {label: opquant.llm.load(path) for label, path in files.items()}

    def timed(run: Callable[..., object], *arguments: object) -> float:
        start = time.process_time()
        run(*arguments)
        return time.process_time() - start

    prefill, both = (dict.fromkeys(files, math.inf) for _ in range(2))
    for _ in range(ROUNDS):
        for label, program in programs.items():
            prefill[label] = min(prefill[label], timed(program.logits, ids[:, :PREFILL]))
            both[label] = min(both[label], timed(program.logits, ids[:, : PREFILL + STEPS], PREFILL))
    for label in files:
        rates = {"prefill": PREFILL / prefill[label], "decode": STEPS / (both[label] - prefill[label])}
        show(f"{label}, tokens per CPU second", rates)


def stock_runner(path: Path, tokenizer: transformers.PreTrainedTokenizerBase) -> str:
    from executorch.extension.llm.runner import GenerationConfig, TextLLMRunner

    tokenizer.save_pretrained(path.parent)
    chat = [{"role": "user", "content": QUESTION}]
    prompt, pieces = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True), []
    runner = TextLLMRunner(str(path), str(path.parent / "tokenizer.json"))
    runner.generate(prompt, GenerationConfig(echo=False, max_new_tokens=48, temperature=0.0), pieces.append)
    return "".join(pieces)


@torch.no_grad()
def side_by_side(quantized: opquant.llm.LanguageModel, windows: list[Tensor]) -> list[Tensor]:
    """`quantized.logits(ids, PREFILL)` for all windows at once, since a step in torch mostly reads the weights."""

    def logits(ids: Tensor) -> Tensor:
        return torch.cat(list(map(feed, ids.split([PREFILL, *[1] * (ids.shape[1] - PREFILL)], 1))), 1)

    feed = quantized._session()
    return list(torch.vmap(logits)(torch.stack(windows)))


@torch.no_grad()
def whole_windows(quantized: opquant.llm.LanguageModel, windows: list[Tensor]) -> list[Tensor]:
    """The same from the graph that takes a whole window, which has no cache."""
    result, _, backend, *_ = quantized._parts
    graph = for_many_steps(backend.rounding_as_cached(result.module))
    batches = (backend.batch(Window(ids, torch.arange(ids.shape[1])[None])) for ids in windows)
    return [graph(*batch)[:, PREFILL - 1 :] for batch in batches]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder that holds text/")
    parser.add_argument("target", help="xnnpack, or an HTP target")
    parser.add_argument("--scheme")
    parser.add_argument("--effort", default="default")
    parser.add_argument("--cache-bits", type=int)
    parser.add_argument("--max-bytes", type=int)
    parser.add_argument("--spare-bits", type=float)
    parser.add_argument("--layers", type=int, help="keep only so many, which leaves sizes and times to compare")
    parser.add_argument("--own-texts", action="store_true", help="calibrate on what the model writes, not on WikiText")
    parser.add_argument("--no-float", action="store_true", help="leave out the float file")
    parser.add_argument("--no-peer", action="store_true", help="leave out export_llm, which takes longest")
    parser.add_argument("--beside", type=Path, nargs="*", default=[], metavar="FILE", help="time these files too")
    parser.add_argument("--windows", type=int, help="score only so many")
    parser.add_argument("--no-lowering", action="store_true", help="only score the converted graphs")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="for the files")
    args = parser.parse_args()
    task, cut = smollm2(args.data), {"num_hidden_layers": args.layers} if args.layers else {}
    texts, windows = ([ids for ids, _ in each] for each in (task.calibration, task.evaluation))
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32, **cut)
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    kinds = {"WikiText": windows, "chat": chats(model, tokenizer), "code": code(tokenizer)}
    kinds = {kind: some[: args.windows] for kind, some in kinds.items()}
    scratch = tempfile.TemporaryDirectory()
    folder, is_htp = args.keep or Path(scratch.name), args.target != "xnnpack"
    files = {"opquant": folder / "opquant.pte"}

    start = cpu_seconds()
    quantized = opquant.llm.quantize(
        transformers.AutoModelForCausalLM.from_pretrained(NAME, **cut),
        None if args.own_texts else texts,
        target=args.target,
        scheme=args.scheme,
        effort=args.effort,
        context=CONTEXT,
        cache_bits=args.cache_bits,
        progress=False,
        **{name: each for name in ("spare_bits", "max_bytes") if (each := getattr(args, name)) is not None},
    )
    seconds = {"quantize": cpu_seconds() - start}
    print(quantized.report, flush=True)
    for kind, some in kinds.items() if is_htp or args.no_lowering else ():
        logits = side_by_side(quantized, some) if is_htp else whole_windows(quantized, some)
        show(f"converted graphs on {kind}", scores(model, some, logits) | seconds)
    if args.no_lowering:
        return
    start = cpu_seconds()
    program = quantized.lower()
    program.save(files["opquant"])
    seconds["lower and verify"] = cpu_seconds() - start
    print(*str(program.report).splitlines()[:2], program.report.evidence, sep="\n")
    show("opquant, CPU seconds", seconds)
    counts = {"MB": files["opquant"].stat().st_size / 1e6, "delegates": program.program.delegates}
    show("opquant", counts | {"CPU ops": len(program.fallbacks), "findings": len(program.diagnostics)})
    if is_htp:
        ids = windows[0][:, : SIMULATED_PREFILL + SIMULATED_STEPS]
        graph, simulated = (each.logits(ids, SIMULATED_PREFILL)[0] for each in (quantized, program))
        with torch.no_grad():
            exact = model(ids).logits[0, SIMULATED_PREFILL - 1 :]
        pairs = {
            "graph against float": (exact, graph),
            "simulator against float": (exact, simulated),
            "simulator against graph": (graph, simulated),
        }
        for label, (wanted, got) in pairs.items():
            divergence = torch.kl_div(got.log_softmax(-1), wanted.log_softmax(-1), log_target=True).sum(-1).mean()
            same = int((wanted.argmax(-1) == got.argmax(-1)).sum())
            rows = {f"row {n} dB": sqnr(*pair) for n, pair in enumerate(zip(wanted, got, strict=True))}
            show(label, {"KL": float(divergence), "same tokens": same, **rows})
        return
    if not args.no_peer:
        start, files["export_llm"] = cpu_seconds(), folder / "export_llm.pte"
        export_llm(model, files["export_llm"])
        show("export_llm", {"CPU seconds": cpu_seconds() - start, "MB": files["export_llm"].stat().st_size / 1e6})
    scored = dict(files)
    if not args.no_float:
        files["float"] = folder / "float.pte"
        in_float(model, texts[:5], context=CONTEXT).save(files["float"])
        show("float", {"MB": files["float"].stat().st_size / 1e6})
    speeds(files | {str(path): path for path in args.beside}, windows[0])
    for label, path in scored.items():
        loaded = opquant.llm.load(path)
        for kind, some in kinds.items():
            show(f"{label} on {kind}", scores(model, some, [loaded.logits(ids, PREFILL) for ids in some]))
    print("TextLLMRunner:", stock_runner(files["opquant"], tokenizer))


if __name__ == "__main__":
    main()
