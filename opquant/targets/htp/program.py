"""A model compiled for HTP: saving it, and running it with the simulator in the chip's place."""

import functools
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from executorch.backends.qualcomm._passes.build_quant_io import BuildQuantIo  # as in compiler.py
from torch import Tensor
from torch.fx import GraphModule, Node

from opquant.backend import (
    Diagnostic,
    Encoding,
    Inputs,
    Kind,
    OwnProgram,
    Specialized,
    diagnostic_at,
    edge,
    makes_tensors,
    result_index,
    taking_turns,
    value,
    write_atomically,
)
from opquant.runtimes import Fallback, SimulatorError
from opquant.targets.htp import toolchain
from opquant.targets.htp.compiler import Ports, declare_as_halves, without_shared_weights


@dataclass
class _RunState:
    """The state that calls leave behind: the buffers that ExecuTorch holds, by path, and those inside each delegate."""

    written: dict[str, Tensor] = field(default_factory=dict)
    kept: dict[Node, dict[str, Any]] = field(default_factory=dict)


@dataclass
class File:
    """The data that all methods of one `.pte` file share. With `for_java`, 16-bit integers are declared as float16."""

    edge: Any
    soc: str
    compiler_log: str
    costs: dict[str, dict[str, int]]  # by method
    for_java: bool
    plans_ports: bool
    run_state: _RunState = field(default_factory=_RunState)

    @functools.cached_property
    def buffer(self) -> bytes:
        with toolchain.activated():
            graphs = (self.edge.exported_program(name).graph for name in self.edge.methods)
            if any(edge.fallbacks(graph, "") for graph in graphs):
                import executorch.kernels.quantized  # noqa: F401  (for q and dq outside the delegate)
            if self.for_java:
                declare_as_halves(self.edge)
            return edge.serialized(self.edge, [BuildQuantIo()], self.plans_ports).buffer


class HtpProgram(OwnProgram):
    """The result of `opquant.lower` for HTP.

    `edge` is ExecuTorch's `EdgeProgramManager`. With `integer_io`, `input_encodings` and `output_encodings`
    hold one entry per tensor: its encoding, or `None` where the tensor keeps its type. Otherwise they are empty.
    `costs` is the compiler's estimate of the bytes that one call of this method moves to and from main memory.
    """

    def __init__(self, file: File, name: str, exported: Specialized, ports: Ports) -> None:
        program = file.edge.exported_program(name)
        self.input_encodings: list[Encoding | None] = ports.inputs
        self.output_encodings: list[Encoding | None] = ports.outputs
        self.compiler_log, self.edge = file.compiler_log, file.edge
        self.costs = file.costs.get(name, {})
        self._file, self._names = file, exported.names
        self._example = exported.inputs.map(lambda tensor: tensor.to("meta"))
        written = {*program.graph_signature.buffers_to_mutate.values()}
        for holder in (program.state_dict, program.constants):  # the module may write its own before this is saved
            holder.update({path: holder[path].clone() for path in written & {*holder}})
        self._emulator = edge.Emulator(program)
        self._simulators: dict[Node, Callable[..., list[Tensor]]] = {}
        self.diagnostics = _missing_kernels(self._emulator.module)

    @property
    def delegates(self) -> int:
        return sum(map(edge.is_delegate, self._emulator.module.graph.nodes))

    @property
    def fallbacks(self) -> list[Fallback]:
        refusal = "not accepted by the compiler; compiler_log may say why"
        return edge.fallbacks(self._emulator.module.graph, refusal, self._emulator.signature)

    @property
    def takes_codes(self) -> bool:
        return any(self.input_encodings) or any(self.output_encodings)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the `.pte` file, atomically."""
        write_atomically(path, self.buffer)

    @property
    def buffer(self) -> bytes:
        """The contents of the `.pte` file."""
        return self._file.buffer

    @taking_turns()
    def run(self, *args: Any, **kwargs: Any) -> Any:
        """Run delegates on the simulator and fallbacks in torch, and return the model's results.

        The inputs that the model writes are updated.
        """
        wanted = edge.map_ports(
            edge.map_ports(self._example.args, self.input_encodings, _codes), self.input_encodings, self._declared
        )
        leaves = edge.flat_inputs(Inputs(args, kwargs), self._names, Inputs(wanted, {}))
        codes = edge.map_ports(leaves, self.input_encodings, lambda encoding, leaf: leaf.view(_type(encoding)))
        return edge.map_ports(self._execute(self._file.run_state, codes), self.output_encodings, self._declared)

    def trial(self, calls: Sequence[Inputs]) -> list[Any]:
        return self.trial_of([(self, call) for call in calls])

    def trial_of(self, calls: Sequence[tuple["HtpProgram", Inputs]]) -> list[Any]:
        run_state, results = _RunState(), []
        for method, call in calls:
            leaves = edge.flat_inputs(call.map(Tensor.cpu).map(torch.clone), method._names, method._example)
            returned = method._execute(run_state, edge.map_ports(leaves, method.input_encodings, _codes))
            results.append(edge.map_ports(returned, method.output_encodings, Encoding.dequantize))
        return results

    def _declared(self, encoding: Encoding, codes: Tensor) -> Tensor:
        return codes.view(torch.float16) if self._file.for_java and codes.element_size() == 2 else codes

    def _execute(self, run_state: _RunState, leaves: list[Any]) -> Any:
        for package in ("onnx", "onnxruntime_qnn"):
            toolchain.require(package, SimulatorError)
        with toolchain.activated(), toolchain.captured_output():
            return self._emulator.call(leaves, run_state.written, functools.partial(self._simulate, run_state))

    def _simulate(self, run_state: _RunState, node: Node, delegate: Any, *operands: Tensor) -> list[Tensor]:
        from opquant.targets.htp.simulator import Simulator

        if node not in self._simulators:
            is_alone = len(self.edge.methods) == 1
            binary = delegate.processed_bytes if is_alone else without_shared_weights(delegate)
            self._simulators[node] = Simulator(binary, self._file.soc)
        outputs = self._simulators[node](run_state.kept.setdefault(node, {}), *operands)
        # The binary has no rank 0, so the graph's shapes are put back. They come from the readers: the node's own
        # shapes also include the buffers that the delegate keeps.
        shapes = {result_index(item): value(item).shape for item in node.users}
        return [output.reshape(shapes.get(index, output.shape)) for index, output in enumerate(outputs)]


def _codes(encoding: Encoding, values: Tensor) -> Tensor:
    return encoding.quantize(values).to(_type(encoding))


def _type(encoding: Encoding) -> torch.dtype:
    return getattr(torch, str(encoding.format))


def _missing_kernels(module: GraphModule) -> list[Diagnostic]:
    """Return a diagnostic for each op on the CPU that ExecuTorch's runtime has no kernel for.

    `run` would not notice, since it computes those ops with torch.
    """
    names = {node: getattr(node.target, "__name__", "") for node in module.graph.nodes if makes_tensors(node)}
    ops = {f"aten::{name.split('.')[1]}": node for node, name in names.items() if name.startswith("aten.")}
    return [
        diagnostic_at(
            ops[op],
            Kind.INVALID,
            f"ExecuTorch's runtime has no kernel for {op}, so the saved program does not load on a device",
            "Compute that with other ops or outside the model, or register a kernel",
        )
        for op in (edge.without_kernel(ops) if ops else ())
    ]
