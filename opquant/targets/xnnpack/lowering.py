"""Lowering to XNNPACK."""

import inspect
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch.export import ExportedProgram
from torch.fx import GraphModule

from opquant.backend import Inputs, QuantizationError, Specialized, edge, first_line, specialized, suggest, tidy
from opquant.runtimes import FORWARD, Lowering, Method, Packaging, Program, PtePackaging
from opquant.targets.xnnpack import attention, edge_passes, floats, pools, rows, spellings, tables
from opquant.targets.xnnpack.program import XnnpackProgram, programs_of

# The partitioner takes any keyword and hands it to its configs, which read these.
_CONFIG_OPTIONS = ("enable_bf16", "force_non_static_weights_for_f32_linear")


@dataclass(frozen=True)
class XnnpackLowering(Lowering):
    """The lowering for XNNPACK, through ExecuTorch's partitioner."""

    writes_pte = True
    runs_natively = True

    def compile(self, module: GraphModule, example: Inputs, options: Mapping[str, Any]) -> Program:
        """Lower `module` to a program. The options go to `XnnpackPartitioner`."""
        return self.compile_methods({FORWARD: Method(module, example)}, {}, options)[FORWARD]

    def compile_methods(
        self, methods: Mapping[str, Method], constants: Mapping[str, Any], options: Mapping[str, Any]
    ) -> Mapping[str, XnnpackProgram]:
        with warnings.catch_warnings(action="ignore"), edge.keeping_logging():
            import executorch.kernels.quantized  # noqa: F401  (for q and dq outside the delegate)
            from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
            from executorch.backends.xnnpack.utils.configs import get_transform_passes
            from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower

            _require_known(options, XnnpackPartitioner)
            exported = {name: _exported(method) for name, method in methods.items()}
            try:
                lowered = to_edge_transform_and_lower(
                    {name: export.program for name, export in exported.items()},
                    [*get_transform_passes(), *edge_passes.PASSES],
                    {name: [XnnpackPartitioner(**options)] for name in methods},
                    dict(constants) or None,
                    EdgeCompileConfig(_check_ir_validity=False),
                )
                return programs_of(lowered, exported)
            except Exception as error:
                raise QuantizationError(
                    f"Lowering for XNNPACK failed: {first_line(error)}. Check opquant.validate and the quantizer's "
                    "diagnostics, and leave the op concerned in float."
                ) from error

    def packaging(self, options: Mapping[str, Any]) -> Packaging:
        return PtePackaging("xnnpack_backend", "-DEXECUTORCH_BUILD_XNNPACK=ON")

    def hand_over(self, module: GraphModule, example: Inputs) -> tuple[ExportedProgram, set[str]]:
        with edge.keeping_logging():
            return specialized(module, example, None, None, _for_the_runtime).program, set()


def _exported(method: Method) -> Specialized:
    edit = _for_the_runtime if method.dynamic_shapes is None else _for_open_sizes
    return specialized(method.module, method.example.map(edge.dense), None, method.dynamic_shapes, edit)


def _for_open_sizes(module: GraphModule) -> None:
    pools.pad_for_ceil_mode(module)
    _for_the_runtime(module)


def _for_the_runtime(module: GraphModule) -> None:
    floats.part_from_next_rounding(module)
    tables.fuse_lookups(module)
    rows.slice_early(module)
    spellings.respell(module)
    attention.write_out(module)
    tidy(module)


def _require_known(options: Mapping[str, Any], partitioner: type) -> None:
    known = sorted({*inspect.signature(partitioner).parameters, *_CONFIG_OPTIONS} - {"kwargs"})
    has_own_configs = any(not config.__module__.startswith("executorch.") for config in options.get("configs") or ())
    for name in () if has_own_configs else options:
        if name not in known:
            raise QuantizationError(f"XNNPACK's partitioner has no option {name!r}. {suggest(name, known)}")
