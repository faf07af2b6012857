"""A `.tflite` file in a bundle: its named ports, its operators, and the check with LiteRT's benchmark tool."""

import importlib.metadata
from collections.abc import Mapping, Sequence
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
    compared,
    on_device,
    pushed,
)

_ONE_RUN = {"warmup_runs": 0, "warmup_min_secs": 0, "num_runs": 1, "min_secs": 0}  # a second would find other state


class LitertPackaging(Packaging):
    """The packaging of `.tflite` files."""

    def __init__(self) -> None:
        super().__init__("tflite", ".tflite")

    def contents(self, file: Path) -> Contents:
        from opquant.targets.litert.saved import DEFAULT_SIGNATURE, read

        own = read(file.read_bytes(), file.name)
        keys = {FORWARD if key == DEFAULT_SIGNATURE else key: key for key in own.signatures}
        keeps_state = "ASSIGN_VARIABLE" in own.operators
        methods = {
            name: Slots(_slots(own.signatures[key].inputs), _slots(own.signatures[key].outputs), keeps_state)
            for name, key in keys.items()
        }
        build = "On Android, depend on com.google.ai.edge.litert:litert. For LiteRT Micro, register these operators."
        runtime = Library(
            "LiteRT", "runtime", importlib.metadata.version("ai-edge-litert"), build, tuple(own.operators)
        )
        return Contents([runtime], methods, None, {"signatures": keys})

    def device_check(self, file: Path, calls: Sequence[ReferenceCall], text: ReferenceText | None) -> DeviceCheck:
        contents = self.contents(file)
        assert contents.methods is not None and contents.settings is not None
        if any(not slot.shape for slots in contents.methods.values() for slot in slots.inputs):
            return DeviceCheck(
                notes=["LiteRT's benchmark_model takes no input of rank 0, so check this file in the app."]
            )
        commands = pushed('"$BENCHMARK_MODEL"', file.name, "reference")
        for call in calls:
            slots, outputs = contents.methods[call.method].inputs, f"{call.method}.bin"
            shapes = (",".join(str(slot.shape[axis]) for axis in slot.dim_order or ()) for slot in slots)
            files = (f"{slot.name}:{given.file}" for slot, given in zip(slots, call.inputs, strict=True))
            options = {
                "graph": file.name,
                "signature_to_run_for": contents.settings["signatures"][call.method],
                "input_layer": ",".join(str(slot.name) for slot in slots),
                "input_layer_shape": ":".join(shapes),
                "input_layer_value_files": ",".join(files),
                "output_filepath": outputs,
                **_ONE_RUN,
            }
            commands.append(on_device("./benchmark_model", *(f"--{name}={own}" for name, own in options.items())))
            commands += compared(call, outputs)
        note = "Set BENCHMARK_MODEL to the path of LiteRT's benchmark_model, built for Android and under that name."
        return DeviceCheck(commands, [note])


def _slots(ports: Mapping[str, Any]) -> list[Slot]:
    return [
        Slot(index, port.dtype, port.shape, dim_order=port.order, name=name)
        for index, (name, port) in enumerate(ports.items())
    ]
