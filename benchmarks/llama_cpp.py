"""opquant's GGUF file beside llama.cpp's own, all run by llama.cpp: their size, KL divergence and speed.

python -m benchmarks.llama_cpp DATA FOLDER_OF_LLAMA_CPPS_PROGRAMS

The peers get an importance matrix from the text that opquant calibrates on. Each file is scored twice on the same
windows: by llama-perplexity against the float file, and from its weights in torch, with float activations.
"""

import argparse
import json
import re
import subprocess
import tempfile
from pathlib import Path

import gguf
import torch
import transformers

import opquant.llm
from benchmarks import templates
from benchmarks.generating import cpu_seconds, show
from benchmarks.llm import CONTEXT, NAME, PREFILL, scores
from benchmarks.tasks import WINDOW_LENGTH, smollm2

PEERS = ("Q4_0", "IQ4_NL", "Q4_K_M")
ROUNDS = 3


@torch.no_grad()
def logits_from(path: Path, windows: list[torch.Tensor]) -> list[torch.Tensor]:
    model = transformers.AutoModelForCausalLM.from_pretrained(path.parent, gguf_file=path.name, dtype=torch.float32)
    return [model(ids).logits[:, PREFILL - 1 :].clone() for ids in windows]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder that holds text/")
    parser.add_argument("programs", type=Path, help="the folder that holds llama-quantize and the others")
    parser.add_argument("--effort", default="default")
    parser.add_argument("--max-bytes", type=int, nargs="*", default=[], help="also make a file for each such budget")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="for the files")
    args = parser.parse_args()
    scratch = tempfile.TemporaryDirectory()
    folder, task = args.keep or Path(scratch.name), smollm2(args.data)

    def run(program: str, *arguments: object) -> str:
        return subprocess.run(
            [args.programs / program, *map(str, arguments)], capture_output=True, text=True, check=True
        ).stdout

    texts, windows = ([ids for ids, _ in each] for each in (task.calibration, task.evaluation))
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    template = templates.write(folder / "float.gguf", model, tokenizer=tokenizer, kind="F32")
    reading = {}
    for name, some in (("calibration", texts), ("evaluation", windows)):
        (file := folder / f"{name}.txt").write_text(tokenizer.decode(torch.cat(some, 1)[0]), encoding="utf-8")
        reading[name] = "--file", file, "--ctx-size", WINDOW_LENGTH, "--threads", 1

    files = {}
    for budget in (None, *args.max_bytes):
        start, label = cpu_seconds(), f"opquant, max_bytes={budget}" if budget else "opquant"
        settings = {"context": CONTEXT, "effort": args.effort, "max_bytes": budget, "progress": False}
        program = opquant.llm.quantize(NAME, texts, target="gguf", template=template, **settings).lower()
        program.save(files.setdefault(label, folder / f"opquant-{budget}.gguf"))
        print(program.report, flush=True)
        show(label, {"CPU seconds": cpu_seconds() - start})
    run("llama-imatrix", "-m", template, *reading["calibration"], "-o", matrix := folder / "imatrix.gguf")
    for peer in PEERS:
        run("llama-quantize", "--imatrix", matrix, template, files.setdefault(peer, folder / f"{peer}.gguf"), peer, 1)

    base = *reading["evaluation"], "--kl-divergence-base", folder / "float.logits"
    run("llama-perplexity", "-m", template, *base)
    speeds = {label: [0.0, 0.0] for label in files}
    for _ in range(ROUNDS):  # the files take turns, and each counts with its best round
        for label, path in files.items():
            timed = json.loads(run("llama-bench", "-m", path, "-t", 1, "-p", PREFILL, "-n", 32, "-r", 2, "-o", "json"))
            speeds[label] = [max(best, *each["samples_ts"]) for best, each in zip(speeds[label], timed, strict=True)]
    for label, path in files.items():
        divergence = re.search(r"Mean +KLD: +([\d.]+)", run("llama-perplexity", "-m", path, *base, "--kl-divergence"))
        figures = {"MB": path.stat().st_size / 1e6, "KL in llama.cpp": float(divergence[1])}
        figures |= scores(model, windows, logits_from(path, windows))
        kinds = sorted({tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors})
        show(f"{label} ({' '.join(kinds)})", figures | dict(zip(("prefill", "decode"), speeds[label], strict=True)))


if __name__ == "__main__":
    main()
