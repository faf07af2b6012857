"""From a converted graph to a program for HTP."""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch.export import ExportedProgram
from torch.fx import GraphModule

from opquant.core import graph as fx
from opquant.core.errors import QuantizationError, first_line
from opquant.core.inputs import Inputs
from opquant.core.qdq import is_dequantize, is_quantize
from opquant.rewrites.specialize import specialized
from opquant.runtimes.formats import activation_types
from opquant.runtimes.program import Program
from opquant.targets.htp import quirks, toolchain

_LOG_LINES = 12
_HARMLESS = "unexpected GraphHtpSettings"  # the compiler prints this on good runs too


@dataclass(frozen=True)
class HtpLowering:
    """Lowering for one SoC."""

    soc: str

    def compile(self, module: GraphModule, example: Inputs, options: Mapping[str, Any]) -> Program:
        """Options other than `integer_io` go to ExecuTorch by name."""
        _refuse_control_flow(module)
        is_float = not any(map(is_quantize, module.graph.nodes))
        options = dict(options)
        integer_io = options.pop("integer_io", False)
        state_outside = _has_first_values(module) or _may_return_channels_last(module, integer_io)
        options = {"use_fp16": is_float, "skip_mutable_buffer": state_outside, **options}
        with self._running(module) as output:
            from opquant.targets.htp import compiler
            from opquant.targets.htp.program import HtpProgram

            exported, inputs, names = specialized(module, example, quirks.KEPT_WHOLE)
            compiled = compiler.compile_program(exported, self.soc, integer_io, options)
            return HtpProgram(compiled, self.soc, inputs, names, output())

    def hand_over(self, module: GraphModule, example: Inputs) -> tuple[ExportedProgram, set[str]]:
        _refuse_control_flow(module)
        with self._running(module):
            from opquant.targets.htp import compiler

            # Lowering edits the program that it is given, so the caller gets another.
            scratch, exported = (specialized(module, example, quirks.KEPT_WHOLE)[0] for _ in range(2))
            return exported, compiler.off_chip_names(scratch, self.soc)

    @contextlib.contextmanager
    def _running(self, module: GraphModule) -> Iterator[Callable[[], str]]:
        with toolchain.activated(), toolchain.captured_output() as output, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            try:
                yield output
            except QuantizationError:
                raise
            except Exception as error:
                errors = [line for line in output().splitlines() if "ERROR" in line and _HARMLESS not in line]
                raise QuantizationError(
                    f"Lowering for {self.soc} failed: {first_line(error)}. {_advice(module, self.soc)}"
                    + "".join(f"\n  {line}" for line in errors[:_LOG_LINES])
                ) from error


def _advice(module: GraphModule, soc: str) -> str:
    if {storage for _, storage in activation_types(module)} == {"int8"}:  # HTP runs some such graphs, but few
        return (
            "The graph's activations are int8, as XNNPACK's and Ascend's are, where HTP's are unsigned. "
            f"Quantize the float model with target='htp:{soc}'."
        )
    return "Check opquant.validate and the quantizer's diagnostics, and leave the op concerned in float."


def _has_first_values(module: GraphModule) -> bool:
    """A buffer that the delegate keeps starts at zero, so any other must stay with ExecuTorch."""
    written = (write.all_input_nodes[0] for write in module.graph.nodes if fx.is_state_write(write))
    return any(fx.stored(holder).any() for holder in written if holder.op == "get_attr")


def _may_return_channels_last(module: GraphModule, integer_io: bool) -> bool:
    """If the delegate keeps a buffer, lowering can forget to restore the layout of results that it leaves as is."""
    contents = [write.all_input_nodes[-1] for write in module.graph.nodes if fx.is_state_write(write)]
    results = filter(fx.is_tensor, (*contents, *module.graph.output_node().all_input_nodes))
    return bool(contents) and any(
        fx.value(each).dim() > 3 and (integer_io or not is_dequantize(each)) for each in results
    )


def _refuse_control_flow(module: GraphModule) -> None:
    for node in filter(quirks.is_control_flow, module.graph.nodes):
        raise QuantizationError(
            f"{quirks.NO_CONTROL_FLOW}, and the node '{node}' is a {node.target}. Move it out of the exported model, "
            "or compute both branches and join them with torch.where."
        )
