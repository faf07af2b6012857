"""Time, memory and accuracy of `quantize`, perhaps beside an earlier commit. Each run has a process with one thread."""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).parent.parent
RUNS = {
    "resnet18": "8a8w",
    "mobilenetv3": "8a8w",
    "distilbert": "8a8w",
    "minilm": "8a8w",
    "smollm2": "16a4w",
}


def measure(name: str, args: argparse.Namespace) -> dict[str, float]:
    import torch

    import opquant
    from benchmarks.accuracy import outputs_of
    from benchmarks.quantizers import TARGET, with_weights_dequantized
    from benchmarks.tasks import TASKS

    task = TASKS[name](args.data)
    model, batches = task.model, task.calibration
    settings = {"seed": args.seed, "progress": False} | ({"device": args.device} if args.device else {})
    started = time.process_time()
    result = opquant.quantize(model, batches, target=TARGET, scheme=RUNS[name], **settings)
    figures = {"seconds": time.process_time() - started}
    figures["peak GB"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(result.report, *(step for step in result.report.steps if not step.kept), sep="\n", file=sys.stderr)
    with torch.no_grad():
        started = time.process_time()
        for batch in batches[::4]:
            model(*batch)
        figures["float passes"] = figures["seconds"] / (4 * (time.process_time() - started))
    if args.no_score:
        return figures
    return figures | task.score(outputs_of(with_weights_dequantized(result.module), task), outputs_of(model, task))


def in_own_process(name: str, source: Path) -> dict[str, float]:
    environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": os.pathsep.join(map(str, (source, ROOT)))}
    command = [sys.executable, "-P", __file__, *sys.argv[1:], "--child", name]
    return json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds photos/ and text/")
    parser.add_argument("--models", nargs="+", choices=RUNS, default=list(RUNS))
    parser.add_argument("--commits", nargs="+", default=["."], help="'.' is the working tree")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device")
    parser.add_argument("--no-score", action="store_true")
    parser.add_argument("--child", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        print(json.dumps(measure(args.child, args)))
        return
    for name in args.models:
        first = None
        for commit in args.commits:
            with tempfile.TemporaryDirectory() as folder:
                if commit != ".":
                    archive = subprocess.check_output(["git", "archive", commit, "opquant"], cwd=ROOT)
                    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
                figures = in_own_process(name, ROOT if commit == "." else Path(folder))
            figures |= {"times as fast": first / figures["seconds"]} if first else {}
            first = first or figures["seconds"]
            print(
                f"{name} {RUNS[name]} {commit}:",
                *(f"{key} {x:.4g}" for key, x in figures.items()),
                sep="  ",
                flush=True,
            )


if __name__ == "__main__":
    main()
