"""An ONNX file: saving it, and running it on onnxruntime's CPU provider."""

import contextlib
import functools
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
import onnxruntime
import torch
from torch.fx import Node

from opquant.backend import Inputs, OwnProgram, QuantizationError, drafting, first_line, is_off_chip, module_path
from opquant.runtimes import Fallback, Lowering, Ports, Profile, cpu_name, in_turns
from opquant.targets.onnx.timing import op_times

_MOST_INLINE = 2**31 - 2**26  # protobuf's limit for one file, less room for the nodes
_SMALL = 1024  # bytes; shape inference reads no external data, so shapes and axes must stay in the model's file
_ONLY_FATAL = 4
_TRACED_CALLS = 11  # enough for a median that ignores the slow first ones


class OnnxFile:
    """A model that has passed ONNX's checker, kept in a temporary folder.

    `origins` maps the name of an ONNX node to the op that it was made from.
    """

    def __init__(self, model: ir.Model, origins: Mapping[str, Node], external_data: bool) -> None:
        sizes = (value.const_value.nbytes for value in model.graph.initializers.values() if value.const_value)
        self._is_split = external_data or sum(sizes) > _MOST_INLINE
        folder = tempfile.mkdtemp(prefix="opquant-onnx-")
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)  # a TemporaryDirectory would warn as it goes
        self.path, self.origins = Path(folder, "model.onnx"), origins
        self._write(model, self.path)
        try:
            onnx.checker.check_model(self.path, full_check=True)
        except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
            raise QuantizationError(
                f"ONNX cannot say what the graph does; its checker finds: {first_line(error)}. "
                "Write that op with other ops or in another type."
            ) from error

    def save(self, path: str | os.PathLike[str]) -> None:
        target = Path(os.path.expanduser(path)).resolve()
        with drafting(target) as scratch:
            self._write(ir.load(self.path), scratch / target.name)
            for draft in sorted(scratch.iterdir(), reverse=True):  # the data before the model that names it
                if (older := target.with_name(draft.name)).exists():
                    shutil.copymode(older, draft)
                draft.replace(older)

    def _write(self, model: ir.Model, path: Path) -> None:
        ir.save(model, path, "protobuf", f"{path.name}.data" if self._is_split else None, size_threshold_bytes=_SMALL)


class OnnxProgram(OwnProgram):
    """The result of `opquant.export_onnx`, and of `opquant.lower` for onnxruntime.

    `input_names` and `output_names` are those in the file. `fallbacks` lists the quantized ops that the CPU provider
    computes in float, for want of an integer kernel.
    """

    def __init__(
        self, file: OnnxFile, ports: Ports, lowering: Lowering, optimizes: bool, example: Inputs | None = None
    ) -> None:
        self.diagnostics, self.lowering = [], lowering
        self.input_names, self.output_names = ports.inputs, ports.outputs
        self._file, self._ports, self._optimizes, self._example = file, ports, optimizes, example

    @property
    def delegates(self) -> int:
        return 1

    @functools.cached_property
    def fallbacks(self) -> list[Fallback]:
        with tempfile.TemporaryDirectory(prefix="opquant-onnx-") as folder:
            options = _options(1, optimizes=True)
            options.optimized_model_filepath = str(Path(folder, "optimized.onnx"))
            options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "data")
            _opened(self._file.path, options)
            optimized = onnx.load(options.optimized_model_filepath, load_external_data=False).graph.node
        floats = {node.output[0] for node in optimized if node.op_type == "DequantizeLinear"}
        names = (node.name for node in optimized if floats.intersection(node.input) and node.op_type != "Shape")
        ops = dict.fromkeys(self._file.origins[name] for name in names if name in self._file.origins)
        reason = "onnxruntime has no integer kernel for it, and computes it in float"
        return [Fallback(op.name, str(op.target), module_path(op), reason) for op in ops if not is_off_chip(op)]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the file, atomically. With external data, `path` plus ".data" is the file for the constants."""
        self._file.save(path)

    def run(self, *args: Any, **kwargs: Any) -> Any:
        """Run the file on onnxruntime, update the inputs that the model writes, and return the model's results."""
        feed = self._ports.feed(Inputs(args, kwargs))
        with _explaining():
            return self._ports.results(Inputs(args, kwargs), self._outputs(feed))

    def profile(self, *args: Any, **kwargs: Any) -> Profile:
        """Time the file on one thread, on these inputs or else on the example, which both stay as they are.

        The ops are those that are left after onnxruntime's optimizations. Its profiler adds a few microseconds to
        each, and is off while the whole is timed.
        """
        inputs = Inputs(args, kwargs) if args or kwargs or self._example is None else self._example
        (whole,) = in_turns([self.timed_call(inputs)])
        with tempfile.TemporaryDirectory(prefix="opquant-onnx-") as folder:
            options, feed = _options(1, self._optimizes), self._ports.feed(inputs)
            options.enable_profiling, options.profile_file_prefix = True, str(Path(folder, "trace"))
            session = _opened(self._file.path, options)
            for _ in range(_TRACED_CALLS):
                session.run(None, feed)
            ops = op_times(Path(session.end_profiling()), self._file.path, self._file.origins)
        return Profile(whole, ops, cpu_name())

    def timed_call(self, inputs: Inputs) -> Callable[[], object]:
        """Return a function that runs the file once on `inputs`, on one thread, and does nothing else."""
        path, optimizes, feed, session = self._file.path, self._optimizes, self._ports.feed(inputs), None

        def call() -> object:
            nonlocal session
            if session is not None:
                return session.run(None, feed)
            session = _opened(path, _options(1, optimizes))
            with _explaining():
                return session.run(None, feed)

        return call

    def trial(self, calls: Sequence[Inputs]) -> list[Any]:
        return [self.run(*args, **kwargs) for args, kwargs in (call.map(torch.clone) for call in calls)]

    def _outputs(self, feed: Mapping[str, Any]) -> Sequence[Any]:
        return self._session.run(None, feed)

    @functools.cached_property
    def _session(self) -> Any:
        return _opened(self._file.path, _options(torch.get_num_threads(), self._optimizes))


def _options(threads: int, optimizes: bool) -> Any:
    options = session_options()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.qdqisint8allowed", "1")  # as on Arm; x86 would turn int8 into uint8
    if not optimizes:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return options


def _opened(path: Path, options: Any) -> Any:
    try:
        return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    except Exception as error:
        raise QuantizationError(f"onnxruntime cannot load the file: {first_line(error)}.") from error


@contextlib.contextmanager
def _explaining() -> Iterator[None]:
    """Turn an error of a call to onnxruntime into one of opquant's."""
    try:
        yield
    except QuantizationError:
        raise
    except Exception as error:
        message = " ".join(str(error).split()).rstrip(".")
        raise QuantizationError(f"onnxruntime cannot run the file on these inputs: {message}.") from error


def session_options() -> Any:
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), _ONLY_FATAL
    return options
