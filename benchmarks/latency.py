"""The time and the score of opquant's default XNNPACK file, beside the float file and `XNNPACKQuantizer`'s two.

The peers' files are lowered as ExecuTorch's documentation shows. All files run in turns, on one thread.
"""

import argparse
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import Tensor, nn

import opquant
from benchmarks.aarch64 import emulator
from benchmarks.accuracy import outputs_of, show
from benchmarks.quantizers import convert, xnnpack_quantizer
from benchmarks.tasks import TASKS, Batch, Task
from opquant.analysis.metrics import sqnr
from opquant.runtimes import FORWARD, LoadedFile, cpu_name, in_turns
from opquant.targets.xnnpack import profiling

OURS = "opquant"
REPEATS = 3  # of `in_turns`, each on another sample


def stock_file(model: nn.Module, example: Batch) -> bytes:
    import executorch.kernels.quantized  # noqa: F401
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.backends.xnnpack.utils.configs import get_transform_passes, get_xnnpack_edge_compile_config
    from executorch.exir import to_edge_transform_and_lower

    exported, config = torch.export.export(model, example), get_xnnpack_edge_compile_config()
    lowered = to_edge_transform_and_lower(exported, get_transform_passes(), [XnnpackPartitioner()], None, config)
    return lowered.to_executorch().buffer


def peer_file(task: Task, dynamic: bool) -> bytes:
    calibration = task.calibration[:1] if dynamic else task.calibration
    converted = convert(task.model, calibration, xnnpack_quantizer(dynamic))
    return stock_file(converted, task.evaluation[0])


def own_file(task: Task, effort: str, seed: int) -> bytes:
    started = time.process_time()
    result = opquant.quantize(task.model, task.calibration, target="xnnpack", effort=effort, seed=seed, progress=False)
    choices = (line for line in str(result.report).splitlines() if line.startswith("Activations"))
    print(*choices, *(step for step in result.report.steps if step.kept), sep="\n")
    program = result.lower(task.evaluation[0], time_limit=0)
    forecast = sum(op.portable for op in result.report.ops)
    counts = {"delegates": program.delegates, "ops outside": len(program.fallbacks), "forecast": forecast}
    show("", counts | {"seconds": time.process_time() - started})
    return program.buffer


def files(name: str, task: Task, args: argparse.Namespace) -> Iterator[tuple[str, bytes]]:
    """Yield each file by its label. A CNN gets no dynamic peer, since that leaves its depthwise convs in float."""
    makers: dict[str, Callable[[], bytes]] = {
        OURS: lambda: own_file(task, args.effort, args.seed),
        "float": lambda: stock_file(task.model, task.evaluation[0]),
        "static": lambda: peer_file(task, dynamic=False),
    }
    if any(isinstance(module, nn.LayerNorm) for module in task.model.modules()):
        makers["dynamic"] = lambda: peer_file(task, dynamic=True)
    for label, make in makers.items():
        path = args.files and args.files / f"{name}.{label}.pte"
        if path and not path.exists():
            path.write_bytes(make())
        yield label, path.read_bytes() if path else make()


def figures(buffer: bytes, task: Task, reference: Tensor, on_arm: bool) -> dict[str, float]:
    file, example = LoadedFile(buffer, "the file"), list(task.evaluation[0])
    ops = profiling.profile(buffer, FORWARD, example).ops
    portable = sum(op.milliseconds for op in ops if op.kernel == profiling.PORTABLE)
    found = {"MB": len(buffer) / 1e6, "portable %": 100 * portable / sum(op.milliseconds for op in ops)}
    if on_arm:
        run = emulator.run(buffer, example)
        on_x86, exact = file.run(FORWARD, *example)[0], task.model(*example).detach()
        found |= {"Arm M instructions": run.instructions / 1e6, "Arm against x86 dB": sqnr(on_x86, run.outputs[0])}
        found |= {"Arm against float dB": sqnr(exact, run.outputs[0]), "x86 against float dB": sqnr(exact, on_x86)}
    return task.score(outputs_of(lambda *batch: file.run(FORWARD, *batch)[0], task), reference) | found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds photos/ and text/")
    parser.add_argument("models", nargs="+", choices=TASKS)
    parser.add_argument("--effort", default="default")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--arm", action="store_true", help="also run each file on an emulated Cortex-A76")
    parser.add_argument("--files", type=Path, help="a folder that keeps the files; only the missing ones are built")
    args = parser.parse_args()
    if args.files:
        args.files.mkdir(parents=True, exist_ok=True)
    print(cpu_name())
    for name in args.models:
        task = TASKS[name](args.data)
        built, reference = dict(files(name, task, args)), outputs_of(task.model, task)
        rounds = [
            in_turns([profiling.timed_call(buffer, FORWARD, batch) for buffer in built.values()])
            for batch in task.evaluation[:REPEATS]
        ]
        times = dict(zip(built, torch.tensor(rounds).median(0).values.tolist(), strict=True))
        for label, buffer in built.items():
            show(f"{name} {label}", {"ms": times[label]} | figures(buffer, task, reference, args.arm))
        show(f"{name} against the fastest", {"times as fast": min(list(times.values())[1:]) / times[OURS]})


if __name__ == "__main__":
    main()
