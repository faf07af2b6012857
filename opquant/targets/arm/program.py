"""A lowered program, and running it on the TOSA reference model."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from opquant.backend import (
    Diagnostic,
    Encoding,
    Inputs,
    Kind,
    OwnProgram,
    QuantizationError,
    edge,
    in_child,
    is_off_chip,
    is_tensor,
    pytree,
    value,
    write_atomically,
)
from opquant.targets.arm.ports import Ports


@dataclass(frozen=True)
class Estimate:
    """What Vela estimates for one delegate. The two counts of bytes are of what lies in SRAM."""

    system_config: str
    memory_mode: str
    cycles: int
    scratch_bytes: int
    weight_bytes: int


@dataclass(frozen=True)
class Compiled:
    """One delegate: its TOSA flatbuffer, and what Vela estimates for it."""

    tosa: bytes
    estimate: Estimate | None = None


class ArmProgram(OwnProgram):
    """The result of `opquant.lower` for TOSA or an Ethos-U.

    `tosa` holds each delegate's flatbuffer. For an Ethos-U, `cycles` is Vela's estimate for all delegates.
    `sram_bytes` counts the weights that the memory mode puts into SRAM, and the largest scratch of a delegate there.
    For TOSA both are `None`. The CPU also converts each delegate's inputs and outputs, and those ops are not listed in
    `fallbacks`. With `integer_io`, `input_encodings` and `output_encodings` hold one entry per tensor: its encoding,
    or `None` where the tensor keeps its type. Otherwise they are empty.
    """

    def __init__(
        self, lowered: Any, compiled: Mapping[str, Compiled], example: Inputs, names: list[str], ports: Ports
    ) -> None:
        program = lowered.exported_program()
        self.delegates = len(compiled)
        self.tosa = [part.tosa for part in compiled.values()]
        glue = {node.name for node in program.graph.nodes if _is_glue(node)}
        refused = edge.fallbacks(program.graph, "not accepted by Arm's partitioner", program.graph_signature)
        self.fallbacks = [fallback for fallback in refused if fallback.node not in glue]
        self.input_encodings, self.output_encodings = ports.inputs, ports.outputs
        self.cycles: int | None = None
        self.sram_bytes: int | None = None
        self.diagnostics = []
        if estimates := [part.estimate for part in compiled.values() if part.estimate]:
            weight_bytes = sum(part.weight_bytes for part in estimates)
            self.cycles = sum(part.cycles for part in estimates)
            self.sram_bytes = weight_bytes + max(part.scratch_bytes for part in estimates)
            self.diagnostics.append(self._note_on(estimates[0], weight_bytes))

        self._names, self._example = names, example.map(lambda tensor: tensor.to("meta"))
        self._compiled, self._emulator, self._written = compiled, edge.Emulator(program), dict[str, Tensor]()
        # The file is written now, so later changes to the module's tensors must not reach `run` either.
        self._emulator.stored = pytree.tree_map_only(Tensor, lambda held: held.detach().clone(), self._emulator.stored)
        _check_narrowing_casts(self._emulator.module.graph)
        self.buffer: bytes = edge.serialized(lowered).buffer

    @property
    def costs(self) -> dict[str, int]:
        """Vela's estimates, for the report."""
        return {"cycles": self.cycles, "bytes of SRAM": self.sram_bytes or 0} if self.cycles else {}

    @property
    def takes_codes(self) -> bool:
        return any(self.input_encodings) or any(self.output_encodings)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the `.pte` file, atomically."""
        write_atomically(path, self.buffer)

    def run(self, *args: Any, **kwargs: Any) -> Any:
        """Run the TOSA of each delegate on the reference model, and the rest in PyTorch. Vela's output is not run."""
        wanted = Inputs(edge.map_ports(self._example.args, self.input_encodings, Encoding.quantize), {})
        leaves = edge.flat_inputs(Inputs(args, kwargs), self._names, wanted)
        return self._emulator.call(leaves, self._written, self._simulate)

    def trial(self, calls: Sequence[Inputs]) -> list[Any]:
        written, results = dict[str, Tensor](), []
        for call in calls:
            leaves = edge.flat_inputs(call.map(torch.clone), self._names, self._example)
            codes = edge.map_ports(leaves, self.input_encodings, Encoding.quantize)
            returned = self._emulator.call(codes, written, self._simulate)
            results.append(edge.map_ports(returned, self.output_encodings, Encoding.dequantize))
        return results

    def _simulate(self, node: Node, delegate: Any, *operands: Tensor) -> list[Tensor]:
        handle, *sources = node.args
        assert isinstance(handle, Node)
        pairs = list(zip(operands, map(value, sources), strict=True))
        return run_tosa(self._compiled[str(handle.target)].tosa, pairs, value(node))

    def _note_on(self, first: Estimate, weight_bytes: int) -> Diagnostic:
        left_out = f", not counting {len(self.fallbacks)} op(s) on the CPU" if self.fallbacks else ""
        weights = f", of which {weight_bytes:,} are weights" if weight_bytes else ""
        reason = (
            f"Vela estimates {self.cycles:,} cycles and {self.sram_bytes:,} bytes of SRAM{weights}{left_out}, "
            f"for {first.system_config} in the memory mode {first.memory_mode}"
        )
        remedy = "Build the firmware for that mode. Vela's output ran on no hardware, so measure on a device"
        return Diagnostic("output", "", reason, remedy, Kind.NOTE)


def _is_glue(node: Node) -> bool:
    """Tell whether `node` is a quantize, a dequantize, a view, or a cast of an index between int32 and int64.

    A view or cast that was deliberately left on the CPU does not count.
    """
    name = getattr(node.target, "__name__", "")
    types = {value(tensor).dtype for tensor in (node, *node.all_input_nodes) if is_tensor(tensor)}
    is_cast = "_to_dim_order_copy" in name and types == {torch.int32, torch.int64}
    return "quantize_per_" in name or (not is_off_chip(node) and (is_cast or "view_copy" in name))


def _check_narrowing_casts(graph: Graph) -> None:
    """Add a check before each cast of an index from int64 to int32, which would otherwise wrap around."""
    for node in filter(_is_glue, list(graph.nodes)):
        source = node.all_input_nodes[0]
        if (value(source).dtype, value(node).dtype) == (torch.int64, torch.int32):
            with graph.inserting_before(node):
                graph.call_function(_require_32_bits, (source,))


def _require_32_bits(indices: Tensor) -> None:
    if not torch.equal(indices, indices.int().long()):
        raise QuantizationError(
            "An integer input does not fit in the 32 bits that TOSA has. Reduce it before the call."
        )


def run_tosa(tosa: bytes, operands: list[tuple[Tensor, Tensor]], wanted: Sequence[Tensor]) -> list[Tensor]:
    """Run one TOSA flatbuffer on the reference model, and return results in the shapes of the tensors in `wanted`.

    Each operand is paired with its fake tensor, which gives its memory layout. A delegate's tensors have their axes in
    the order that they have in memory.
    """
    import tosa_reference_model

    arrays = [tensor.permute(fake.dim_order()).contiguous().numpy() for tensor, fake in operands]

    def run() -> list[Any]:
        outputs, status = tosa_reference_model.run(tosa, arrays)
        if status != tosa_reference_model.GraphStatus.TOSA_VALID:
            raise QuantizationError(f"The TOSA reference model ends with {status.name}")
        return outputs

    results = []
    for array, fake in zip(in_child(run), wanted, strict=True):
        order = fake.dim_order()
        in_memory = torch.from_numpy(array).reshape([fake.shape[axis] for axis in order])
        results.append(in_memory.permute([order.index(axis) for axis in range(fake.dim())]))
    return results
