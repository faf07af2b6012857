"""Lower a tiny random model of each architecture, and hold its program against transformers' own cached logits.

python -m benchmarks.llm_architectures xnnpack
"""

import argparse

import torch

import opquant.llm
from opquant.analysis.metrics import sqnr
from tests.llm.models import CONFIGS, CONTEXT, VOCABULARY, cached_logits, texts, tiny

PREFILL, FLOOR = 15, 20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("target", help="xnnpack, or an HTP target")
    parser.add_argument("names", nargs="*", default=list(CONFIGS), help=f"some of {', '.join(CONFIGS)}")
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--cache-bits", type=int)
    args = parser.parse_args()
    settings = {"scheme": "8a8w_dynamic" if args.target == "xnnpack" else "16a8w", "cache_bits": args.cache_bits}
    worst = []
    for name in args.names:
        torch.manual_seed(0)
        model, ids = tiny(name, args.layers), torch.randint(VOCABULARY, (1, CONTEXT))
        quantized = opquant.llm.quantize(
            model, texts(48), target=args.target, context=CONTEXT, progress=False, **settings
        )
        program = quantized.lower(strict=True)
        worst.append(min(map(sqnr, cached_logits(model, ids, PREFILL)[0], program.logits(ids, PREFILL)[0])))
        counts = f"{program.program.delegates} delegates, {len(program.fallbacks)} CPU ops"
        print(f"{name}: {worst[-1]:.1f} dB in the worst row; {counts}", flush=True)
    raise SystemExit(min(worst) < FLOOR)


if __name__ == "__main__":
    main()
