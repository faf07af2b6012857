"""The target onnxruntime beside `onnxruntime.quantization`, and HTP results under the QNN provider."""

import argparse
import logging
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import onnxruntime
import torch
from onnxruntime import quantization
from torch import Tensor

import opquant
from benchmarks.accuracy import outputs_of, show
from benchmarks.backends import milliseconds
from benchmarks.quantizers import TARGET
from benchmarks.tasks import TASKS, Batch, Task
from opquant.analysis.metrics import sqnr

ROUNDS = 101


def runner(path: Path) -> Callable[..., Tensor]:
    """A session with the default optimizations, on one thread."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    names = [port.name for port in session.get_inputs()]
    return lambda *batch: torch.from_numpy(session.run(None, _feed(names, batch))[0])


def _feed(names: list[str], batch: Batch) -> dict[str, object]:
    return {name: tensor.numpy() for name, tensor in zip(names, batch, strict=True)}


class _Reader(quantization.CalibrationDataReader):
    def __init__(self, names: list[str], batches: list[Batch]) -> None:
        self._feeds = (_feed(names, batch) for batch in batches)

    def get_next(self) -> dict[str, object] | None:
        return next(self._feeds, None)


def baselines(task: Task, scheme: str, folder: Path) -> dict[str, Path]:
    """The float file, and onnxruntime's own with int8 weights per channel and uint8 activations, its fastest types."""
    plain, prepared, quantized = (folder / f"{name}.onnx" for name in ("float", "prepared", "baseline"))
    program = torch.onnx.export(task.model, task.calibration[0], plain, external_data=False, verbose=False)
    quantization.quant_pre_process(plain, prepared, skip_symbolic_shape=True)
    settings = {"per_channel": True, "weight_type": quantization.QuantType.QInt8}
    if scheme.endswith("dynamic"):
        quantization.quantize_dynamic(prepared, quantized, **settings)
    else:
        reader = _Reader([port.name for port in program.model.graph.inputs], task.calibration)
        quantization.quantize_static(
            prepared, quantized, reader, activation_type=quantization.QuantType.QUInt8, **settings
        )
    return {"float": plain, "onnxruntime.quantization": quantized}


def on_cpu(name: str, task: Task, scheme: str, effort: str, folder: Path) -> None:
    files, started = baselines(task, scheme, folder) | {"opquant": folder / "opquant.onnx"}, time.process_time()
    result = opquant.quantize(task.model, task.calibration, target="onnxruntime", scheme=scheme, effort=effort)
    program = opquant.export_onnx(result.module, task.evaluation[0], files["opquant"], strict=True)
    print(*result.report.steps, sep="\n")
    show("", {"CPU seconds": time.process_time() - started, "fallbacks": len(program.fallbacks)})
    runs = {label: runner(path) for label, path in files.items()}
    outputs = {label: outputs_of(run, task) for label, run in runs.items()}
    for label, spent in milliseconds(runs, task, ROUNDS).items():
        cost = {"dB": sqnr(outputs["float"], outputs[label]), "ms": spent, "MB": files[label].stat().st_size / 1e6}
        show(f"{name} {scheme} {label}", task.score(outputs[label], outputs["float"]) | cost)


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
