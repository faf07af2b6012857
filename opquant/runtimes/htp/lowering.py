"""From a converted graph to a program for HTP."""

import warnings
from collections.abc import Mapping
from typing import Any

from torch.fx import GraphModule, Node

from opquant.core.errors import QuantizationError
from opquant.core.inputs import Inputs
from opquant.core.qdq import is_quantize
from opquant.rewrites.specialize import specialized
from opquant.runtimes.htp import toolchain
from opquant.runtimes.program import Program

_LOG_LINES = 12
_HARMLESS = "unexpected GraphHtpSettings"  # the compiler prints this on good runs too


def lower(soc: str, module: GraphModule, example: Inputs, options: Mapping[str, Any]) -> Program:
    """Compile `module`. Options other than `integer_io` go to ExecuTorch by name."""
    options = {"use_fp16": not any(map(is_quantize, module.graph.nodes)), **options}
    integer_io = options.pop("integer_io", False)
    with toolchain.activated(), toolchain.captured_output() as output, warnings.catch_warnings():
        from opquant.runtimes.htp import compiler
        from opquant.runtimes.htp.program import HtpProgram

        warnings.simplefilter("ignore")
        exported, inputs, names = specialized(module, example)
        try:
            compiled = compiler.compile_program(exported, soc, integer_io, options)
        except QuantizationError:
            raise
        except Exception as error:
            errors = [line for line in output().splitlines() if "ERROR" in line and _HARMLESS not in line]
            raise QuantizationError(
                f"Lowering for {soc} failed: {error}\nCheck opquant.validate and the quantizer's diagnostics, and "
                "leave the op concerned in float." + "".join(f"\n  {line}" for line in errors[-_LOG_LINES:])
            ) from error
        return HtpProgram(compiled, soc, inputs, names, output())


def skip_advice(node: Node) -> str:
    return "opquant.lower keeps it off the chip"
