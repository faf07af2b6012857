"""The target onnxruntime beside `onnxruntime.quantization`, and HTP results under the QNN provider."""

import argparse
import collections
import functools
import logging
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import onnxruntime
import torch
from onnxruntime import quantization
from torch import Tensor

import opquant
from benchmarks.accuracy import outputs_of, show
from benchmarks.quantizers import TARGET
from benchmarks.tasks import TASKS, Batch, Task
from opquant.analysis.metrics import sqnr
from opquant.runtimes import in_turns

COSTLIEST = 6  # kinds of op to show
STATIC_TYPES = {"uint8": quantization.QuantType.QUInt8, "int8": quantization.QuantType.QInt8}  # of the activations


class Session:
    """A file under onnxruntime's default optimizations, on one thread."""

    def __init__(self, path: Path) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        self._session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        self._names = [port.name for port in self._session.get_inputs()]

    def run(self, *batch: Tensor) -> Tensor:
        return torch.from_numpy(self.timed_call(batch)()[0])

    def timed_call(self, batch: Batch) -> Callable[[], Any]:
        return functools.partial(self._session.run, None, _feed(self._names, batch))


def _feed(names: list[str], batch: Batch) -> dict[str, object]:
    return {name: tensor.numpy() for name, tensor in zip(names, batch, strict=True)}


class _Reader(quantization.CalibrationDataReader):
    def __init__(self, names: list[str], batches: list[Batch]) -> None:
        self._feeds = (_feed(names, batch) for batch in batches)

    def get_next(self) -> dict[str, object] | None:
        return next(self._feeds, None)


def baselines(task: Task, scheme: str, folder: Path) -> dict[str, Path]:
    """The float file, and onnxruntime's own with int8 weights per channel, for each type of activations."""
    files, prepared = {"float": folder / "float.onnx"}, folder / "prepared.onnx"
    program = torch.onnx.export(task.model, task.calibration[0], files["float"], external_data=False, verbose=False)
    quantization.quant_pre_process(files["float"], prepared, skip_symbolic_shape=True)
    settings = {"per_channel": True, "weight_type": quantization.QuantType.QInt8}
    if scheme.endswith("dynamic"):
        files["quantize_dynamic"] = path = folder / "dynamic.onnx"
        quantization.quantize_dynamic(prepared, path, **settings)
        return files
    for name, activations in STATIC_TYPES.items():
        files[f"quantize_static {name}"] = path = folder / f"{name}.onnx"
        reader = _Reader([port.name for port in program.model.graph.inputs], task.calibration)
        quantization.quantize_static(prepared, path, reader, activation_type=activations, **settings)
    return files


def on_cpu(name: str, task: Task, scheme: str, effort: str, folder: Path) -> None:
    files, started = baselines(task, scheme, folder) | {"opquant": folder / "opquant.onnx"}, time.process_time()
    result = opquant.quantize(task.model, task.calibration, target="onnxruntime", scheme=scheme, effort=effort)
    program = opquant.export_onnx(result.module, task.evaluation[0], files["opquant"], strict=True)
    print(*result.report.steps, sep="\n")
    show("", {"CPU seconds": time.process_time() - started, "fallbacks": len(program.fallbacks)})
    profile, by_op = program.profile(), collections.Counter[str]()
    for op in profile.ops:
        by_op[op.name] += op.milliseconds
    show(f"ms by op, on {profile.cpu}", dict(by_op.most_common(COSTLIEST)))
    sessions = {label: Session(path) for label, path in files.items()}
    outputs = {label: outputs_of(session.run, task) for label, session in sessions.items()}
    calls = [session.timed_call(task.evaluation[0]) for session in sessions.values()]
    times = dict(zip(files, in_turns(calls), strict=True))
    for label, spent in times.items():
        cost = {"dB": sqnr(outputs["float"], outputs[label]), "ms": spent, "MB": files[label].stat().st_size / 1e6}
        show(f"{name} {scheme} {label}", task.score(outputs[label], outputs["float"]) | cost)
    ours = times.pop("opquant")
    show(f"{name} {scheme} opquant", {"times as fast as the fastest other": min(times.values()) / ours})


@torch.no_grad()
def on_qnn(name: str, task: Task, scheme: str, effort: str, folder: Path) -> None:
    converted = opquant.quantize(task.model, task.calibration, target=TARGET, scheme=scheme, effort=effort).module
    program = opquant.export_onnx(converted, task.evaluation[0], folder / "model.onnx", target=TARGET, strict=True)
    reference, graph, simulated = (
        torch.cat([run(*batch) for batch in task.evaluation[:2]]) for run in (task.model, converted, program.run)
    )
    figures = {"graph dB": sqnr(reference, graph), "simulator dB": sqnr(reference, simulated)}
    show(f"{name} {scheme}", {"contexts": program.delegates, "CPU ops": len(program.fallbacks), **figures})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds photos/ and text/")
    parser.add_argument("model", choices=TASKS)
    parser.add_argument("--scheme", default="8a8w")
    parser.add_argument("--effort", default="default")
    parser.add_argument("--qnn", action="store_true", help=f"quantize for {TARGET}, and run on its simulator")
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    onnxruntime.disable_telemetry_events()
    with tempfile.TemporaryDirectory() as folder:
        run = on_qnn if args.qnn else on_cpu
        run(args.model, TASKS[args.model](args.data), args.scheme, args.effort, Path(folder))


if __name__ == "__main__":
    main()
