"""The memory and the time that a large language model takes, from its checkpoint's folder to its file.

python -m benchmarks.llm_memory --layers 4 16

The model has the shape of Llama-3.2-1B, with so many layers, and random weights in bfloat16. Each depth has a process
of its own. A peak is the greatest resident set, with the pages of mapped files, of that process or one of its children.
"""

import argparse
import multiprocessing
import resource
import tempfile
from pathlib import Path

import torch
import transformers

import opquant.llm
from benchmarks.generating import cpu_seconds, show

WINDOWS, LENGTH = 32, 128
LLAMA_1B = {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "tie_word_embeddings": True,
}


def write_checkpoint(folder: str, layers: int) -> None:
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**LLAMA_1B | {"num_hidden_layers": layers})
    transformers.AutoModelForCausalLM.from_config(config, dtype="bfloat16").save_pretrained(folder)


def measure(folder: str, args: argparse.Namespace) -> None:
    def so_far() -> dict[str, float]:
        peaks = (resource.getrusage(who).ru_maxrss for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
        return {"peak GB": max(peaks) * 1024 / 1e9, "CPU seconds": cpu_seconds()}

    torch.manual_seed(0)
    texts = None if args.own_texts else list(torch.randint(LLAMA_1B["vocab_size"], (WINDOWS, LENGTH)))
    model = opquant.llm.quantize(folder, texts, progress=False)
    print(*model.report.steps, sep="\n")
    show("quantized", so_far())
    model.lower().save(file := Path(folder, "model.pte"))
    show("written", so_far() | {"MB": file.stat().st_size / 1e6})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", type=int, nargs="+", default=[4, 16])
    parser.add_argument("--own-texts", action="store_true", help="calibrate on what the model writes")
    args = parser.parse_args()
    for layers in args.layers:
        print(f"{layers} layers", flush=True)
        with tempfile.TemporaryDirectory() as folder:
            for function, argument in ((write_checkpoint, layers), (measure, args)):
                process = multiprocessing.get_context("spawn").Process(target=function, args=(folder, argument))
                process.start()
                process.join()


if __name__ == "__main__":
    main()
