"""Lowering to XNNPACK, and running on ExecuTorch's runtime."""

import copy
import functools
import inspect
import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind
from torch.fx import GraphModule
from torch.fx.passes.infra.pass_base import PassResult

from opquant.core.errors import QuantizationError, first_line, suggest
from opquant.core.files import write_atomically
from opquant.core.inputs import Inputs
from opquant.core.torch_private import pytree
from opquant.core.turns import taking_turns
from opquant.rewrites.specialize import specialized
from opquant.runtimes import edge
from opquant.runtimes.child import in_child
from opquant.runtimes.program import OwnProgram, Program

# The partitioner takes any keyword and hands it to its configs, which read these.
_CONFIG_OPTIONS = ("enable_bf16", "force_non_static_weights_for_f32_linear")
_DEQUANTIZE = "dequantize_per_tensor.default"


@dataclass(frozen=True)
class XnnpackLowering:
    def compile(self, module: GraphModule, example: Inputs, options: Mapping[str, Any]) -> Program:
        """The options go to `XnnpackPartitioner`."""
        exported, inputs, names = specialized(module, example.map(_dense), None)
        with warnings.catch_warnings(action="ignore"), edge.keeping_logging():
            import executorch.kernels.quantized  # noqa: F401  (for q and dq outside the delegate)
            from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
            from executorch.backends.xnnpack.utils.configs import get_transform_passes
            from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower

            _require_known(options, XnnpackPartitioner)
            try:
                partitioners, config = [XnnpackPartitioner(**options)], EdgeCompileConfig(_check_ir_validity=False)
                passes = [*get_transform_passes(), _one_dequantize_each]
                lowered = to_edge_transform_and_lower(exported, passes, partitioners, compile_config=config)
                return XnnpackProgram(lowered, inputs, names)
            except Exception as error:
                raise QuantizationError(
                    f"Lowering for XNNPACK failed: {first_line(error)}. Check opquant.validate and the quantizer's "
                    "diagnostics, and leave the op concerned in float."
                ) from error

    def hand_over(self, module: GraphModule, example: Inputs) -> tuple[ExportedProgram, set[str]]:
        return specialized(module, example, None)[0], set()


def _one_dequantize_each(module: GraphModule) -> PassResult:
    """Lowering treats all readers of a dequantized tensor as one: they get each other's layout or clamp."""
    shared = [node for node in module.graph.nodes if _DEQUANTIZE in getattr(node.target, "__name__", "")]
    shared = [node for node in shared if len(node.users) > 1]
    for node in shared:
        for reader in list(node.users)[1:]:
            with module.graph.inserting_after(node):
                reader.replace_input_with(node, module.graph.node_copy(node))
    module.recompile()
    return PassResult(module, bool(shared))


def _require_known(options: Mapping[str, Any], partitioner: type) -> None:
    known = sorted({*inspect.signature(partitioner).parameters, *_CONFIG_OPTIONS} - {"kwargs"})
    has_own_configs = any(not config.__module__.startswith("executorch.") for config in options.get("configs") or ())
    for name in () if has_own_configs else options:
        if name not in known:
            raise QuantizationError(f"XNNPACK's partitioner has no option {name!r}. {suggest(name, known)}")


class XnnpackProgram(OwnProgram):
    """The result of `opquant.lower` for XNNPACK. Its `fallbacks` run on ExecuTorch's portable kernels."""

    def __init__(self, lowered: Any, example: Inputs, names: list[str]) -> None:
        from executorch.exir import ExecutorchBackendConfig

        program = lowered.exported_program()
        self.diagnostics = []
        self.delegates: int = sum(map(edge.is_delegate, program.graph.nodes))
        self.fallbacks = edge.fallbacks(program.graph, "not accepted by XNNPACK's partitioner")
        self._names, self._example = names, example.map(lambda tensor: tensor.to("meta"))
        self._out_spec = program.call_spec.out_spec
        self._results = sum(spec.kind is OutputKind.USER_OUTPUT for spec in program.graph_signature.output_specs)
        passes = [edge.keeping_first_values()] if program.graph_signature.buffers_to_mutate else []
        with torch.no_grad():  # or a buffer that is given a float layer's result counts as a parameter
            emitted = lowered.to_executorch(ExecutorchBackendConfig(passes=passes))
        self._ops = [op.name for plan in emitted.executorch_program.execution_plan for op in plan.operators]
        self.buffer: bytes = emitted.buffer

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the `.pte` file, atomically."""
        write_atomically(path, self.buffer)

    @taking_turns()
    def run(self, *args: Any, **kwargs: Any) -> Any:
        """Run on ExecuTorch's runtime. Returns what the model returns."""
        leaves = edge.flat_inputs(Inputs(args, kwargs), self._names, self._example)
        try:
            outputs = self._method.execute(pytree.tree_map_only(Tensor, _dense, leaves))
        except RuntimeError as error:
            raise QuantizationError(
                f"ExecuTorch's runtime cannot run the program: {first_line(error)}. Its log names the operator."
            ) from error
        return pytree.tree_unflatten(outputs[len(outputs) - self._results :], self._out_spec)

    def trial(self, calls: Sequence[Inputs]) -> list[Any]:
        self._require_kernels()
        fresh, calls = copy.copy(self), [call.map(_dense) for call in calls]
        vars(fresh).pop("_method", None)
        results = in_child(lambda: [pytree.tree_leaves(fresh.run(*args, **kwargs)) for args, kwargs in calls])
        return [pytree.tree_unflatten(leaves, self._out_spec) for leaves in results]

    def _require_kernels(self) -> None:
        if missing := edge.without_kernel(self._ops):
            raise QuantizationError(
                f"ExecuTorch's runtime has no kernel for {', '.join(missing)}, so the program does not load. "
                "Compute that with other ops or outside the model, or register a kernel."
            )

    @functools.cached_property
    def _method(self) -> Any:
        from executorch.runtime import Runtime

        self._require_kernels()
        self._loaded = Runtime.get().load_program(self.buffer)  # the method does not keep it alive
        return self._loaded.load_method("forward")


def _dense(tensor: Tensor) -> Tensor:
    """The runtime reads memory in order, whatever the strides."""
    return tensor.detach().cpu().clone(memory_format=torch.contiguous_format)
