"""Lowering to ONNX. The packages of the `onnx` extra are imported only once that is called."""

import contextlib
import importlib.util
import logging
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch.fx import GraphModule

from opquant import backend
from opquant.backend import Inputs, QuantizationError, Trait
from opquant.runtimes import Lowering, Packaging, Program
from opquant.targets.onnx.packaging import OnnxPackaging
from opquant.targets.onnx.ports import OnnxPorts
from opquant.targets.onnx.table import WEIGHT_BITS

_PACKAGES = ("onnx", "onnx_ir", "onnxruntime", "onnxscript")
_OPTIONS = ("fixed_shapes", "external_data", "dynamic_shapes")


@dataclass(frozen=True)
class OnnxLowering(Lowering):
    """The lowering to ONNX. It targets the QNN provider on the HTP of `soc`, or the CPU provider if `soc` is `None`.

    With `for_xnnpack`, the file is meant for the XNNPACK provider, and is still verified on the CPU provider.
    """

    soc: str | None = None
    for_xnnpack: bool = False

    @property
    def runs_natively(self) -> bool:  # type: ignore[override]
        return self.soc is None

    def packaging(self, options: Mapping[str, Any]) -> Packaging:
        return OnnxPackaging(self.for_xnnpack)

    def compile(self, module: GraphModule, example: Inputs, options: Mapping[str, Any]) -> Program:
        """Lower `module` to an ONNX program. The options are those of `opquant.export_onnx`."""
        for name in options.keys() - _OPTIONS:
            raise QuantizationError(f"Lowering to ONNX has no option {name!r}. {backend.suggest(name, _OPTIONS)}")
        require_extra()
        _refuse_state(module)
        fixed = bool(self.soc or options.get("fixed_shapes"))
        if "dynamic_shapes" in options:
            if fixed:
                raise QuantizationError("With fixed_shapes or for HTP, no size is open. Leave out dynamic_shapes.")
            backend.specialized(module, example, None, options["dynamic_shapes"])  # refuses sizes that are not open
        with _quietly():
            from opquant.targets.onnx.program import OnnxFile, OnnxProgram
            from opquant.targets.onnx.qnn import QnnProgram
            from opquant.targets.onnx.saved import describe
            from opquant.targets.onnx.translation import translate

            ports = OnnxPorts(module, example, fixed)
            model, origins = translate(module, ports, for_cpu=not self.soc)
            describe(model, ports, self.soc, _suits_the_cpu(module))
            file = OnnxFile(model, origins, bool(options.get("external_data")))
        if self.soc:
            return QnnProgram(file, ports, self, self.soc)
        program = OnnxProgram(file, ports, self, _suits_the_cpu(module), example)
        program.open_sizes = ports.open_sizes  # `lower` tries the least of these too
        return program


def require_extra() -> None:
    if missing := [package for package in _PACKAGES if importlib.util.find_spec(package) is None]:
        raise QuantizationError(
            f"Writing ONNX needs packages that are missing: {', '.join(missing)}. "
            "Install the extra opquant[onnx]: in a checkout, pip install '.[onnx]'."
        )


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Silence warnings and log messages, since the exporter warns about its own internals."""
    before = logging.root.manager.disable
    logging.disable(max(before, logging.WARNING))
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)


def _refuse_state(module: GraphModule) -> None:
    """Refuse a model that writes a buffer, since torch's exporter would drop the write without a word."""
    if written := sorted(backend.written_buffers(module)):
        raise QuantizationError(
            f"The model writes its buffer '{written[0]}', and an ONNX file keeps nothing between calls. "
            "Take that state as an input, and return its new value."
        )


def _suits_the_cpu(module: GraphModule) -> bool:
    """Tell whether the CPU provider's optimizations keep the meaning of all layers.

    They do for layers that were quantized for the onnxruntime target. In other layers, int8 products saturate on x86
    without VNNI, and float inputs are rounded to 8 bits.
    """
    weights = (node.all_input_nodes[1] for node in module.graph.nodes if backend.has(node, Trait.LAYER))
    encodings = map(backend.read_encoding, filter(backend.is_dequantize, weights))
    return all(encoding.format.bits == WEIGHT_BITS for encoding in encodings)
