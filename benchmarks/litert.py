"""The score and the time of opquant's .tflite files, beside those of LiteRT's own converter and quantizer.

python -m venv peer && peer/bin/pip install litert-torch ai-edge-quantizer timm transformers
python -m benchmarks.litert DATA peer/bin/python resnet18 mobilenetv3 minilm

All files of a model run in turns on one thread of LiteRT's interpreter, with its XNNPACK delegate. Vela compiles the
static files of the CNNs for an Ethos-U55.
"""

import argparse
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch

import opquant
from benchmarks.accuracy import outputs_of, show
from benchmarks.tasks import TASKS, Task, with_int32
from opquant.api.program_files import open_program
from opquant.runtimes import cpu_name, in_turns
from opquant.targets.litert.interpreter import Session
from opquant.targets.litert.saved import DEFAULT_SIGNATURE, read

SCHEMES = {"resnet18": ["8a8w"], "mobilenetv3": ["8a8w"], "minilm": ["8a8w", "8a8w_dynamic"]}
SECONDS = 3.0  # for timing each file


def write_own(task: Task, scheme: str, seed: int, path: Path) -> None:
    """As the peer's, a static file takes and returns integers."""
    started = time.process_time()
    result = opquant.quantize(task.model, task.calibration, target="litert", scheme=scheme, seed=seed, progress=False)
    program = result.lower(task.evaluation[0], integer_io=True)
    program.save(path)
    print(*str(program.report).splitlines()[:2], *(step for step in result.report.steps if step.kept), sep="\n")
    show("", {"ops in float": len(program.fallbacks), "seconds": time.process_time() - started})


def timed_call(path: Path, task: Task) -> Callable[[], object]:
    content = path.read_bytes()
    ports, session = read(content, path.name).signatures[DEFAULT_SIGNATURE].inputs, Session(content, "xnnpack", 1)
    pairs = zip(ports.items(), task.evaluation[0], strict=True)
    feed = {name: (port.encoding.quantize(x) if port.encoding else x).numpy() for (name, port), x in pairs}
    return lambda: session.run(DEFAULT_SIGNATURE, feed)


def vela_figures(path: Path) -> dict[str, float]:
    """Return how many operators Vela leaves on the CPU, and how many it puts on the NPU."""
    with tempfile.TemporaryDirectory() as folder:
        options = ["--accelerator-config", "ethos-u55-128", "--output-dir", folder]
        command = [sys.executable, "-m", "ethosu.vela", *options, str(path)]
        said = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return {f"Vela's {unit} ops": int(count) for unit, count in re.findall(r"(CPU|NPU) operators = (\d+)", said)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder that holds photos/ and text/")
    parser.add_argument("peer", type=Path, help="the Python of the environment that has litert-torch")
    parser.add_argument("models", nargs="+", choices=SCHEMES)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--files", type=Path, help="a folder that keeps the files; only the missing ones are built")
    args = parser.parse_args()
    scratch = tempfile.TemporaryDirectory()
    (folder := args.files or Path(scratch.name)).mkdir(parents=True, exist_ok=True)
    print(cpu_name())
    for name in args.models:
        labels = ["float", *(f"{who}.{scheme}" for scheme in SCHEMES[name] for who in ("peer", "opquant"))]
        task = with_int32(TASKS[name](args.data))
        files = {label: folder / f"{name}.{label}.tflite" for label in labels}
        if not all(path.exists() for label, path in files.items() if not label.startswith("opquant")):
            command = [args.peer, "-m", "benchmarks.litert_peer", args.data, name, folder, *SCHEMES[name]]
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        for scheme in SCHEMES[name]:
            if not (path := files[f"opquant.{scheme}"]).exists():
                write_own(task, scheme, args.seed, path)
        times, reference = (
            in_turns([timed_call(path, task) for path in files.values()], SECONDS),
            outputs_of(task.model, task),
        )
        for (label, path), milliseconds in zip(files.items(), times, strict=True):
            file = open_program(path)
            figures = task.score(outputs_of(lambda *batch, file=file: file.run(*batch)[0], task), reference)
            figures |= {"MB": path.stat().st_size / 1e6, "ms": milliseconds}
            is_image = torch.is_floating_point(task.evaluation[0][0])
            show(f"{name} {label}", figures | (vela_figures(path) if is_image and label.endswith("8a8w") else {}))


if __name__ == "__main__":
    main()
