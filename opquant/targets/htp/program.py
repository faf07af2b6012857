"""A model compiled for HTP: saving it, and running it with the simulator in the chip's place."""

import copy
import functools
import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
from executorch.backends.qualcomm._passes.build_quant_io import BuildQuantIo  # as in compiler.py
from executorch.exir import ExecutorchBackendConfig
from executorch.exir.delegate import executorch_call_delegate
from executorch.exir.passes.memory_planning_pass import MemoryPlanningPass
from torch import Tensor
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import GraphModule, Interpreter, Node

from opquant.core import diagnostics
from opquant.core.diagnostics import Diagnostic, Kind
from opquant.core.errors import SimulatorError
from opquant.core.files import write_atomically
from opquant.core.formats import Encoding
from opquant.core.graph import makes_tensors, result_index, value
from opquant.core.inputs import Inputs
from opquant.core.torch_private import pytree
from opquant.core.turns import taking_turns
from opquant.runtimes.edge import fallbacks, flat_inputs, keeping_first_values, without_kernel
from opquant.runtimes.program import Fallback, OwnProgram
from opquant.targets.htp import toolchain
from opquant.targets.htp.compiler import Compiled


class HtpProgram(OwnProgram):
    """The result of `opquant.lower` for HTP.

    `edge` is ExecuTorch's `EdgeProgramManager`. With `integer_io=True`, `input_encodings` and `output_encodings`
    hold one entry per tensor: its encoding, or `None` where the tensor keeps its type. Otherwise they are empty.
    """

    def __init__(self, compiled: Compiled, soc: str, example: Inputs, names: list[str], compiler_log: str) -> None:
        program = compiled.edge.exported_program()
        self.input_encodings: list[Encoding | None] = compiled.input_encodings
        self.output_encodings: list[Encoding | None] = compiled.output_encodings
        self.compiler_log = compiler_log
        self.edge = compiled.edge
        self._soc = soc
        self._names = names
        self._example = example.map(lambda tensor: tensor.to("meta"))
        # Serializing rewrites the edge program in place, so running works on a copy.
        self._module = GraphModule(program.graph_module, copy.deepcopy(program.graph))
        self._signature = copy.deepcopy(program.graph_signature)
        self._out_spec = program.call_spec.out_spec
        for holder in (program.state_dict, program.constants):  # the module may write its own before this is saved
            holder.update(
                {name: holder[name].clone() for name in {*self._signature.buffers_to_mutate.values()} & {*holder}}
            )
        self._first = {**program.state_dict, **program.constants}
        self._stored = dict(self._first)
        self._kept: dict[Node, dict[str, Any]] = {}  # the buffers inside each delegate
        self._simulators: dict[Node, Callable[..., list[Tensor]]] = {}
        self.diagnostics = _missing_kernels(self._module)

    @property
    def delegates(self) -> int:
        return sum(node.target is executorch_call_delegate for node in self._module.graph.nodes)

    @property
    def fallbacks(self) -> list[Fallback]:
        return fallbacks(self._module.graph, "not accepted by the compiler; compiler_log may say why")

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the `.pte` file, atomically."""
        write_atomically(path, self.buffer)

    @functools.cached_property
    def buffer(self) -> bytes:
        """The contents of the `.pte` file."""
        passes = [BuildQuantIo(), *([keeping_first_values()] if self._signature.buffers_to_mutate else [])]
        config = ExecutorchBackendConfig(passes=passes, memory_planning_pass=MemoryPlanningPass())
        with toolchain.activated(), torch.no_grad():
            if self.fallbacks:
                import executorch.kernels.quantized  # noqa: F401  (for q and dq outside the delegate)
            return self.edge.to_executorch(config).buffer

    @taking_turns()
    def run(self, *args: Any, **kwargs: Any) -> Any:
        """Run delegates on the simulator and fallbacks in torch. Returns what the model returns."""
        given = iter(self._checked(args, kwargs))
        specs = self._signature.input_specs
        inputs = [next(given) if spec.kind is InputKind.USER_INPUT else self._stored[spec.target] for spec in specs]
        for package in ("onnx", "onnxruntime_qnn"):
            toolchain.require(package, SimulatorError)
        with toolchain.activated(), toolchain.captured_output(), torch.no_grad():
            outputs = _Runner(self._module, self._simulator).run(*inputs, enable_io_processing=False)
        returned = []
        for spec, output in zip(self._signature.output_specs, outputs, strict=True):
            if spec.kind is OutputKind.USER_OUTPUT:
                returned.append(output)
            elif spec.kind is OutputKind.BUFFER_MUTATION:
                self._stored[spec.target] = output.clone()  # it may be an input or a result too
        return pytree.tree_unflatten(returned, self._out_spec)

    def trial(self, calls: Sequence[Inputs]) -> list[Any]:
        fresh = copy.copy(self)  # which shares the loaded simulators
        fresh._stored, fresh._kept = dict(self._first), {}
        results = []
        for call in calls:
            leaves = flat_inputs(call.map(Tensor.cpu), self._names, self._example)
            given = pytree.tree_unflatten(leaves, pytree.tree_structure(self._example.args))
            returned = fresh.run(*_converted(given, self.input_encodings, _codes))
            results.append(_converted(returned, self.output_encodings, Encoding.dequantize))
        return results

    def _checked(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        wanted = _converted(self._example.args, self.input_encodings, _codes)
        return flat_inputs(Inputs(args, kwargs), self._names, Inputs(wanted, {}))

    def _simulator(self, delegate: Node, lowered: Any) -> Callable[..., list[Tensor]]:
        from opquant.targets.htp.simulator import Simulator

        if delegate not in self._simulators:
            self._simulators[delegate] = Simulator(lowered.processed_bytes, self._soc)
        return functools.partial(self._simulators[delegate], self._kept.setdefault(delegate, {}))


def _converted(tree: Any, encodings: list[Encoding | None], convert: Callable[[Encoding, Tensor], Tensor]) -> Any:
    remaining = iter(encodings)
    return pytree.tree_map(lambda leaf: convert(each, leaf) if (each := next(remaining, None)) else leaf, tree)


def _codes(encoding: Encoding, values: Tensor) -> Tensor:
    return encoding.quantize(values).to(getattr(torch, str(encoding.format)))


def _missing_kernels(module: GraphModule) -> list[Diagnostic]:
    """`run` has torch for the ops on the CPU, and a device has only ExecuTorch's kernels."""
    names = {node: getattr(node.target, "__name__", "") for node in module.graph.nodes if makes_tensors(node)}
    ops = {f"aten::{name.split('.')[1]}": node for node, name in names.items() if name.startswith("aten.")}
    return [
        diagnostics.at(
            ops[op],
            Kind.INVALID,
            f"ExecuTorch's runtime has no kernel for {op}, so the saved program does not load on a device",
            "Compute that with other ops or outside the model, or register a kernel",
        )
        for op in (without_kernel(ops) if ops else ())
    ]


class _Runner(Interpreter):
    def __init__(self, module: GraphModule, simulator: Callable[[Node, Any], Callable[..., list[Tensor]]]) -> None:
        super().__init__(module)
        self._simulator = simulator
        self.extra_traceback = False

    def run_node(self, n: Node) -> Any:
        if n.target is not executorch_call_delegate:
            return super().run_node(n)
        (lowered, *inputs), _ = self.fetch_args_kwargs_from_env(n)
        outputs = self._simulator(n, lowered)(*inputs)
        # The binary has no rank 0, so the graph's shapes are put back. The node's own also cover kept buffers.
        shapes = {result_index(item): value(item).shape for item in n.users}
        return [output.reshape(shapes.get(index, output.shape)) for index, output in enumerate(outputs)]
