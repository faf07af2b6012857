"""opquant beside ExecuTorch's `EthosUQuantizer`: accuracy of the converted graph, and Vela's cycles and SRAM."""

import argparse
import time
import warnings
from pathlib import Path

import torch
from torch import nn

import opquant
from benchmarks.accuracy import outputs_of, show
from benchmarks.quantizers import convert, ethos_u_quantizer, spending, with_weights_dequantized
from benchmarks.tasks import TASKS, Task
from opquant.analysis.metrics import sqnr

U55, U85 = "ethos-u:u55-128", "ethos-u:u85-256"
TARGETS = {"resnet18": [U55, U85], "mobilenetv3": [U55, U85], "minilm": [U85]}
SPARE_BITS = {"opquant": None, "opquant, spare_bits=0": 0}
BASELINE = "EthosUQuantizer"


def _converted(label: str, task: Task, target: str, args: argparse.Namespace) -> nn.Module:
    if label == BASELINE:
        return convert(task.model, task.calibration, ethos_u_quantizer(target, args.scheme))
    settings = {"scheme": args.scheme, "effort": args.effort, "spare_bits": SPARE_BITS[label], "progress": False}
    result = opquant.quantize(task.model, task.calibration, target=target, **settings)
    print(*(step for step in result.report.steps if step.kept), sep="\n")
    return result.module


@torch.no_grad()
def _lowered(converted: nn.Module, task: Task, target: str, run: bool) -> dict[str, float]:
    example = task.evaluation[0]
    program = opquant.lower(converted, example, target=target, verify=False)
    figures = {
        "delegates": program.delegates,
        "CPU ops": len(program.fallbacks),
        "kilocycles": program.cycles / 1e3,
        "SRAM kB": program.sram_bytes / 1e3,
    }
    if not run:
        return figures
    reference, graph, simulated = (task.keep(each(*example), example) for each in (task.model, converted, program.run))
    return figures | {"graph dB": sqnr(reference, graph), "reference model dB": sqnr(reference, simulated)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds photos/ and text/")
    parser.add_argument("model", choices=TARGETS)
    parser.add_argument("--quantizers", nargs="+", choices=[BASELINE, *SPARE_BITS], default=[BASELINE, *SPARE_BITS])
    parser.add_argument("--targets", nargs="+", help="the model is quantized for the first, and lowered for each")
    parser.add_argument("--scheme", default="8a8w")
    parser.add_argument("--effort", default="default")
    parser.add_argument("--run", action="store_true", help="also run one sample on the TOSA reference model")
    args = parser.parse_args()

    warnings.simplefilter("ignore")
    task, targets = TASKS[args.model](args.data), args.targets or TARGETS[args.model]
    reference = outputs_of(task.model, task)
    show(f"{args.model} float", task.score(reference, reference))
    for label in args.quantizers:
        started = time.process_time()
        converted = _converted(label, task, targets[0], args)
        seconds = {"CPU seconds": time.process_time() - started}
        scores = task.score(outputs_of(with_weights_dequantized(converted), task), reference)
        show(f"{args.model} {label}", scores | spending(converted, task.evaluation[0]) | seconds)
        for target in targets:
            show(f"  {target}", _lowered(converted, task, target, args.run))


if __name__ == "__main__":
    main()
