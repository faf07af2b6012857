"""An ONNX file in a bundle: its named ports, its provider, and the check with onnxruntime's test runner."""

import importlib.metadata
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from opquant.runtimes import (
    FORWARD,
    Contents,
    DeviceCheck,
    Library,
    Packaging,
    ReferenceCall,
    ReferenceText,
    Slot,
    Slots,
    on_device,
    pushed,
)

_TEST_DATA = "test_data_set_0"  # as ONNX's own test cases call it


class OnnxPackaging(Packaging):
    """The packaging of ONNX files, for the QNN provider, the CPU provider or, with `for_xnnpack`, XNNPACK's."""

    def __init__(self, for_xnnpack: bool = False) -> None:
        super().__init__("onnx", ".onnx")
        self._for_xnnpack = for_xnnpack
        self._read: dict[Path, Contents] = {}

    def companions(self, file: Path) -> list[Path]:
        return [file.with_name(_TEST_DATA)]

    def contents(self, file: Path) -> Contents:
        model, settings = _opened(file, self._for_xnnpack)
        libraries = [Library("onnxruntime", "runtime", importlib.metadata.version("onnxruntime"))]
        if "soc" in settings:
            libraries.append(Library("onnxruntime-qnn", "backend", importlib.metadata.version("onnxruntime-qnn")))
        inputs = (port for port in model.graph.inputs if not port.is_initializer())
        methods = {FORWARD: Slots(_slots(inputs), _slots(model.graph.outputs))}
        self._read[file] = Contents(libraries, methods, None, settings)
        return self._read[file]

    def device_check(self, file: Path, calls: Sequence[ReferenceCall], text: ReferenceText | None) -> DeviceCheck:
        import onnx

        (call,), contents = calls, self._read.get(file) or self.contents(file)
        assert contents.methods is not None and contents.settings is not None
        (folder := file.with_name(_TEST_DATA)).mkdir()
        for side, slots, values in zip(("input", "output"), contents.methods[FORWARD][:2], call[1:], strict=True):
            for place, (slot, own) in enumerate(zip(slots, values, strict=True)):
                onnx.save_tensor(
                    onnx.numpy_helper.from_array(own.value.numpy(), slot.name), folder / f"{side}_{place}.pb"
                )
        has_qnn, sources = "soc" in contents.settings, sorted(path.name for path in file.parent.glob(f"{file.name}*"))
        options = ["-a", f"{call.atol:g}", "-t", "0", "-o", "99" if contents.settings["graph_optimizations"] else "0"]
        options += ["-e", "qnn", "-i", "backend_path|libQnnHtp.so"] if has_qnn else []
        options += ["-e", "xnnpack"] if self._for_xnnpack else []
        commands = pushed('"$ONNXRUNTIME_BUILD/onnx_test_runner"', *sources, _TEST_DATA)
        notes = [
            "Set ONNXRUNTIME_BUILD to the folder of a build of onnxruntime for Android. Its runner counts the failures."
        ]
        if has_qnn:
            notes.append(
                "That build needs the QNN provider. Push Qualcomm's libraries for the phone's HTP beside the runner."
            )
        if self._for_xnnpack:
            notes.append("That build needs the XNNPACK provider. The expected outputs are those of the CPU provider.")
        if not call.returns_floats:
            notes.append("The runner compares integers exactly. If they differ, give the raw outputs to check.py.")
        return DeviceCheck([*commands, on_device("./onnx_test_runner", *options, ".")], notes)


def _opened(file: Path, for_xnnpack: bool) -> tuple[Any, dict[str, Any]]:
    """Return the model, and the settings of the session that should run it."""
    import onnx_ir

    from opquant.targets.onnx.saved import description_of

    model = onnx_ir.load(file, "protobuf")
    description = description_of(model, file.name)
    soc = description["soc"]
    on_cpu = "XnnpackExecutionProvider" if for_xnnpack else "CPUExecutionProvider"
    settings = {"provider": "QNNExecutionProvider", "soc": soc} if soc else {"provider": on_cpu}
    return model, settings | {
        "opset": model.opset_imports[""],
        "graph_optimizations": bool(soc or description["optimizes"]),
    }


def _slots(ports: Iterable[Any]) -> list[Slot]:
    from onnx_ir.tensor_adapters import to_torch_dtype

    return [
        Slot(
            index,
            to_torch_dtype(port.type.dtype),
            tuple(size if isinstance(size, int) else None for size in port.shape),
            name=port.name,
        )
        for index, port in enumerate(ports)
    ]
