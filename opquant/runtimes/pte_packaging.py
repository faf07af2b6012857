"""A `.pte` file in a bundle: its methods and kernels as the file lists them, and its bundled program."""

import collections
import importlib.metadata
import itertools
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from opquant.runtimes import edge, pte
from opquant.runtimes.packaging import (
    Contents,
    DeviceCheck,
    Library,
    Packaging,
    ReferenceCall,
    ReferenceText,
    Slot,
    Slots,
    compared,
    on_device,
    pushed,
)
from opquant.runtimes.program import Compiler, as_lowering
from opquant.runtimes.saved import TensorInput

_MOST_BUNDLED = 2**31 - 2**20  # bytes; a bundled program is one flatbuffer, whose offsets have 31 bits
_BUNDLED = ".bpte"
_PORTABLE = "portable_ops_lib", "-DEXECUTORCH_BUILD_PORTABLE_OPS=ON"
# The CMake target that has the kernels of each namespace, and the option that builds it.
_KERNELS = {
    "aten": _PORTABLE,
    "dim_order_ops": _PORTABLE,
    "quantized_decomposed": ("quantized_ops_lib", "-DEXECUTORCH_BUILD_KERNELS_QUANTIZED=ON"),
    "llama": ("custom_ops", "-DEXECUTORCH_BUILD_KERNELS_LLM=ON -DEXECUTORCH_BUILD_KERNELS_OPTIMIZED=ON"),
}
_IN_THE_RUNTIME = "executorch_prim"


class PtePackaging(Packaging):
    """The packaging of ExecuTorch's files, which its `executor_runner` checks on Android.

    `backend` is the CMake target of the delegate, and `build` the option that builds it. Without them, the delegate
    goes by its name in the file. A subclass with another runner overrides `commands`.
    """

    def __init__(self, backend: str = "", build: str = "") -> None:
        super().__init__("executorch", ".pte")
        self._backend, self._build = backend, build

    def contents(self, file: Path) -> Contents:
        plans = pte.deserialized(file.read_bytes()).program.execution_plan
        release = importlib.metadata.version("executorch")
        used = {self._backend or delegate.id for plan in plans for delegate in plan.delegates}
        libraries = [Library("executorch", "runtime", release)]
        libraries += [Library(name, "backend", release, self._build) for name in sorted(used)]
        methods = {plan.name: _slots(plan) for plan in plans if pte.computes(plan)}
        constants = {plan.name: _constant(plan) for plan in plans if plan.name not in methods}
        return Contents([*libraries, *_kernels(plans, release)], methods, constants)

    def companions(self, file: Path) -> list[Path]:
        return [file.with_suffix(_BUNDLED)]

    def device_check(self, file: Path, calls: Sequence[ReferenceCall], text: ReferenceText | None) -> DeviceCheck:
        if obstacle := _obstacle(file, calls):
            commands, notes = self.commands(file, None, calls)
            return DeviceCheck(commands, [*notes, f"There is no bundled program, since {obstacle}."])
        (bundled := file.with_suffix(_BUNDLED)).write_bytes(_bundled(file, calls))
        return self.commands(file, bundled, calls)

    def commands(self, file: Path, bundled: Path | None, calls: Sequence[ReferenceCall]) -> DeviceCheck:
        """Return the check on a device. `bundled` is the program with its reference calls, if they fit into one."""
        is_enough = bundled is not None and all(call.returns_floats and len(call.outputs) == 1 for call in calls)
        commands = pushed('"$EXECUTOR_RUNNER"', (bundled or file).name, *([] if bundled else ["reference"]))
        for call in calls:
            run = ["./executor_runner", f"--model_path={(bundled or file).name}", f"--method_name={call.method}"]
            if bundled:
                run += [f"--bundleio_atol={call.atol:g}", "--bundleio_rtol=0"]
            else:
                run.append(f"--inputs={','.join(given.file for given in call.inputs if given.file)}")
            if is_enough:
                commands.append(on_device(*run))
            else:  # the runner has one tolerance for all outputs, and none for integers
                commands += [on_device(*run, f"--output_file={call.method}"), *compared(call, call.method + "-{}.bin")]
        note = (
            "Set EXECUTOR_RUNNER to the path of ExecuTorch's executor_runner, built for Android with the options of "
            "the libraries and with -DEXECUTORCH_BUILD_EXECUTOR_RUNNER=ON -DEXECUTORCH_BUILD_DEVTOOLS=ON "
            "-DEXECUTORCH_ENABLE_BUNDLE_IO=ON."
        )
        outcome = "It prints Test_result: PASS." if is_enough else "check.py decides, whatever the runner prints."
        return DeviceCheck(commands, [f"{note} {outcome}"])


def packaging_of(compiler: Compiler | None, options: Mapping[str, Any]) -> Packaging | None:
    """Return the `Packaging` of the file that a target's `lowering` writes with `options`, if it writes a known one."""
    if compiler is None:
        return None
    lowering = as_lowering(compiler)
    return lowering.packaging(options) or (PtePackaging() if lowering.writes_pte else None)


def _slots(plan: Any) -> Slots:
    inputs, outputs = ([plan.values[index].val for index in side] for side in (plan.inputs, plan.outputs))
    written = len(outputs) - pte.result_count(plan)  # the file returns the inputs that it writes before its results
    ordered = _numbered(outputs[written:] + outputs[:written])
    # Only a buffer that the method writes has both a first value and a place in its working memory.
    has_buffers = any(getattr(own.val, "allocation_info", None) and own.val.data_buffer_idx for own in plan.values)
    return Slots(_numbered(inputs), ordered[len(ordered) - written :] + ordered[: len(ordered) - written], has_buffers)


def _numbered(values: Sequence[Any]) -> list[Slot]:
    slots, places = [], itertools.count()
    for value in values:
        if isinstance(tensor := pte.declared(value), TensorInput):
            slots.append(Slot(next(places), tensor.dtype, tensor.shape, tensor.largest, tuple(value.dim_order)))
        else:
            slots.append(Slot(None, value=pte.scalar_of(value)))
    return slots


def _constant(plan: Any) -> Any:
    """Return what a constant method gives, with `None` in the place of a tensor."""
    values = [slot.value for slot in _numbered([plan.values[index].val for index in plan.outputs])]
    return values[0] if len(values) == 1 else values


def _kernels(plans: Sequence[Any], release: str) -> list[Library]:
    by_library = collections.defaultdict[tuple[str, str, str], set[str]](set)
    for op in (op for plan in plans for op in plan.operators):
        if (namespace := op.name.partition("::")[0]) != _IN_THE_RUNTIME:
            known = _KERNELS.get(namespace)
            library = (*known, release) if known else (namespace, "Register your own kernels", "unknown")
            by_library[library].add(".".join(filter(None, (op.name, op.overload))))
    return [Library(name, "kernels", own, build, tuple(sorted(ops))) for (name, build, own), ops in by_library.items()]


def _obstacle(file: Path, calls: Sequence[ReferenceCall]) -> str | None:
    """Return why the calls do not fit into a bundled program, if they do not."""
    inputs, outputs = ([own.value for call in calls for own in getattr(call, side)] for side in ("inputs", "outputs"))
    if not all(isinstance(value, Tensor | int | float) for value in inputs):
        return "it holds only tensors and numbers as inputs"
    if not all(isinstance(value, Tensor) for value in outputs):
        return "it holds only tensors as outputs"
    size = file.stat().st_size + sum(value.nbytes for value in (*inputs, *outputs) if isinstance(value, Tensor))
    return "it holds at most 2 GiB" if size > _MOST_BUNDLED else None


def _bundled(file: Path, calls: Sequence[ReferenceCall]) -> bytes:
    with warnings.catch_warnings(action="ignore"), edge.keeping_logging():
        from executorch.devtools.bundled_program.config import MethodTestCase, MethodTestSuite
        from executorch.devtools.bundled_program.core import BundledProgram
        from executorch.devtools.bundled_program.serialize import serialize_from_bundled_program_to_flatbuffer

        cases = {call.method: [[own.value for own in side] for side in (call.inputs, call.outputs)] for call in calls}
        suites = [MethodTestSuite(name, [MethodTestCase(*case)]) for name, case in cases.items()]
        return serialize_from_bundled_program_to_flatbuffer(BundledProgram(None, suites, str(file)))
