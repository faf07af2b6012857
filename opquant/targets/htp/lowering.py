"""Lowering a converted graph to a program for HTP."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch.export import ExportedProgram
from torch.fx import GraphModule

from opquant.backend import (
    Inputs,
    QuantizationError,
    activation_types,
    first_line,
    is_dequantize,
    is_quantize,
    is_state_write,
    is_tensor,
    specialized,
    stored,
    value,
)
from opquant.runtimes import FORWARD, Lowering, Method, Packaging, Program
from opquant.targets.htp import quirks, toolchain, traffic
from opquant.targets.htp.packaging import HtpPackaging

JAVA = "java"

_LOG_LINES = 12
_HARMLESS = "unexpected GraphHtpSettings"  # the compiler prints this on good runs too


@dataclass(frozen=True)
class HtpLowering(Lowering):
    """The lowering for the HTP of one SoC."""

    writes_pte = True
    command_options = ("integer_io",)

    soc: str

    def compile(self, module: GraphModule, example: Inputs, options: Mapping[str, Any]) -> Program:
        """Lower `module` to a program. Options other than `integer_io` go to ExecuTorch by name."""
        return self.compile_methods({FORWARD: Method(module, example)}, {}, options)[FORWARD]

    def compile_methods(
        self, methods: Mapping[str, Method], constants: Mapping[str, Any], options: Mapping[str, Any]
    ) -> Mapping[str, Program]:
        modules, options = [method.module for method in methods.values()], dict(options)
        integer_io = options.pop("integer_io", False)
        if integer_io not in (False, True, JAVA):
            raise QuantizationError(f"integer_io is True, False or {JAVA!r}, not {integer_io!r}.")
        if any(method.dynamic_shapes is not None for method in methods.values()):
            raise QuantizationError(
                "HTP compiles fixed shapes, so it takes no dynamic_shapes. Lower one method for each shape, as in "
                '{"short": (module, example), "long": (module, other)}. They share their weights.'
            )
        for module in modules:
            _refuse_control_flow(module)
        are_several = len(methods) > 1  # a delegate's own buffers are hidden from the other methods
        state_outside = any(
            _has_first_values(module) or _may_return_channels_last(module, integer_io) for module in modules
        )
        defaults = {
            "use_fp16": not any(is_quantize(node) for module in modules for node in module.graph.nodes),
            "skip_mutable_buffer": state_outside or are_several,
            "use_weight_sharing": are_several,
        }
        with self._running(modules[0]) as output:
            from opquant.targets.htp import compiler
            from opquant.targets.htp.program import File, HtpProgram

            exported = {
                name: specialized(method.module, method.example, quirks.KEPT_WHOLE) for name, method in methods.items()
            }
            programs = {name: export.program for name, export in exported.items()}
            edge, ports = compiler.compile_programs(programs, constants, self.soc, bool(integer_io), defaults | options)
            log = output()
            shown = log if options.get("debug") else traffic.without_chatter(log)
            file = File(
                edge, self.soc, shown, traffic.by_method(log), integer_io == JAVA, not options.get("shared_buffer")
            )
            return {name: HtpProgram(file, name, exported[name], ports[name]) for name in methods}

    def packaging(self, options: Mapping[str, Any]) -> Packaging:
        return HtpPackaging(self.soc, bool(options.get("shared_buffer")))

    def hand_over(self, module: GraphModule, example: Inputs) -> tuple[ExportedProgram, set[str]]:
        _refuse_control_flow(module)
        with self._running(module):
            from opquant.targets.htp import compiler

            # Lowering edits the program that it is given, so the caller gets another.
            scratch, exported = (specialized(module, example, quirks.KEPT_WHOLE)[0] for _ in range(2))
            return exported, compiler.off_chip_names(scratch, self.soc)

    @contextlib.contextmanager
    def _running(self, module: GraphModule) -> Iterator[Callable[[], str]]:
        with toolchain.activated(), toolchain.captured_output() as output:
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
    """Tell whether the model writes a buffer that does not start at zero.

    A buffer that the delegate keeps starts at zero, so such a buffer must stay with ExecuTorch.
    """
    written = (write.all_input_nodes[0] for write in module.graph.nodes if is_state_write(write))
    return any(stored(holder).any() for holder in written if holder.op == "get_attr")


def _may_return_channels_last(module: GraphModule, integer_io: bool) -> bool:
    """Tell whether a result could come back with its channels last if the delegate kept the model's buffers.

    In such a delegate, lowering can forget to restore the layout of results that it does not dequantize.
    """
    contents = [write.all_input_nodes[-1] for write in module.graph.nodes if is_state_write(write)]
    results = filter(is_tensor, (*contents, *module.graph.output_node().all_input_nodes))
    return bool(contents) and any(
        value(result).dim() > 3 and (integer_io or not is_dequantize(result)) for result in results
    )


def _refuse_control_flow(module: GraphModule) -> None:
    for node in filter(quirks.is_control_flow, module.graph.nodes):
        raise QuantizationError(
            f"{quirks.NO_CONTROL_FLOW}, and the node '{node}' is a {node.target}. Move it out of the exported model, "
            "or compute both branches and join them with torch.where."
        )
