"""The HTP compiler's byte counts for a random Llama of two layers: opquant's beside those of ExecuTorch's static Llama.

python -m benchmarks.htp_traffic
python -m benchmarks.htp_traffic --sizes qwen3-0.6b --scheme 16a8w

The exit status is 1 if opquant's program moves more bytes of any kind, or its mask is not fused into the softmax.
"""

import argparse
import warnings

import torch
import transformers

import opquant.llm
from benchmarks import static_llama
from benchmarks.quantizers import SOC
from opquant.targets.htp import traffic

NAMES = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim")
SIZES = {
    "smollm2-135m": (576, 1536, 9, 3, 64),
    "qwen3-0.6b": (1024, 3072, 16, 8, 128),
    "llama3.2-1b": (2048, 8192, 32, 8, 64),
}
FUSED = "MaskedSoftmax"  # the compiler's name for the fused op, which it logs when it tiles one


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sizes", choices=SIZES, default="smollm2-135m", help="the model whose widths to take")
    parser.add_argument("--scheme", choices=("16a4w_block", "16a4w", "16a8w"), default="16a4w_block")
    parser.add_argument("--soc", default=SOC)
    parser.add_argument("--vocabulary", type=int, default=4096)
    parser.add_argument("--context", type=int, default=1024)
    parser.add_argument("--prefill-length", type=int, default=128)
    parser.add_argument("--cache-bits", type=int, choices=(8, 16), default=8)
    parser.add_argument("--peer-table-bits", type=int, choices=(8, 16), default=8, help="opquant's table has 8")
    args = parser.parse_args()
    config = transformers.LlamaConfig(
        **dict(zip(NAMES, SIZES[args.sizes], strict=True)),
        num_hidden_layers=2,
        vocab_size=args.vocabulary,
        max_position_embeddings=args.context,
    )
    torch.manual_seed(0)
    static_llama.vary_gains(model := transformers.LlamaForCausalLM(config).eval())
    settings = {"scheme": args.scheme, "context": args.context, "cache_bits": args.cache_bits, "progress": False}
    with warnings.catch_warnings(action="ignore"):  # about accuracy, which a random model does not have
        # A low effort widens no layer, so the weights have the scheme's bits on both sides.
        texts = list(torch.randint(args.vocabulary, (4, 64)))
        quantized = opquant.llm.quantize(model, texts, target=f"htp:{args.soc}", effort="low", **settings)
        program = quantized.lower(prefill_length=args.prefill_length, verify=False, debug=True)
    is_fused = FUSED in program.methods["kv_forward"].compiler_log
    print(f"opquant: {program.delegates} delegates, {len(program.fallbacks)} CPU ops, masks fused: {is_fused}")
    holds = is_fused and not program.fallbacks
    print(f"{'':32}{'opquant':>12}{'ExecuTorch':>12}")
    for method, length in (("kv_forward", 1), ("prefill_forward", args.prefill_length)):
        formats = args.scheme, args.cache_bits, args.peer_table_bits
        (peer,) = traffic.by_method(
            static_llama.compiler_log(config, args.soc, *formats, args.context, length)
        ).values()
        for unit, ours in program.methods[method].costs.items():
            print(f"{method:16}{unit:16}{ours:12,}{peer[unit]:12,}", flush=True)
            holds &= ours <= peer[unit]
    raise SystemExit(not holds)


if __name__ == "__main__":
    main()
