"""An ONNX file under onnxruntime's QNN provider, with the HTP simulator in the chip's place."""

import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx

from opquant.backend import Inputs, module_path
from opquant.runtimes import Fallback, Lowering, Ports, SimulatorError
from opquant.targets.htp import onnx_session
from opquant.targets.onnx.program import OnnxFile, OnnxProgram, session_options

_CONTEXT = "EPContext"  # the node that holds a compiled part of the graph
_QDQ = ("QuantizeLinear", "DequantizeLinear")


class QnnProgram(OnnxProgram):
    """An ONNX program for onnxruntime's QNN provider.

    `delegates` counts the provider's contexts, and `fallbacks` lists the ops that it leaves to the CPU.
    """

    def __init__(self, file: OnnxFile, ports: Ports, lowering: Lowering, soc: str) -> None:
        super().__init__(file, ports, lowering, optimizes=True)
        self._soc = soc

    @property
    def delegates(self) -> int:
        return sum(node.op_type == _CONTEXT for node in onnx.load(self._compiled).graph.node)

    @functools.cached_property
    def fallbacks(self) -> list[Fallback]:
        reason, on_cpu = "not accepted by the QNN provider", []
        for node in onnx.load(self._compiled).graph.node:
            if op := self._file.origins.get(node.name):
                on_cpu.append(Fallback(op.name, str(op.target), module_path(op), reason))
            elif node.op_type not in (_CONTEXT, *_QDQ):
                on_cpu.append(Fallback(node.name, node.op_type, "", reason))
        return list(dict.fromkeys(on_cpu))

    def timed_call(self, inputs: Inputs) -> Callable[[], object]:
        """Raise `SimulatorError`, as `profile` then does too."""
        raise SimulatorError(
            "The QNN provider runs on HTP's simulator here, whose time says nothing about the chip's. "
            "Time the file on a device."
        )

    def _outputs(self, feed: Mapping[str, Any]) -> Sequence[Any]:
        # No session is kept: a process forked later would wait for ever for the simulator's threads.
        with onnx_session(self._compiled, self._soc, session_options()) as session:
            return session.run(self.output_names, {port.name: feed[port.name] for port in session.get_inputs()})

    @functools.cached_property
    def _compiled(self) -> Path:
        compiled, options = self._file.path.with_name("compiled.onnx"), session_options()
        options.add_session_config_entry("ep.context_enable", "1")
        options.add_session_config_entry("ep.context_file_path", str(compiled))
        with onnx_session(self._file.path, self._soc, options):
            return compiled if compiled.exists() else self._file.path  # there is none if the provider takes no node
