"""A lowered program, and running it on the TOSA reference model."""

import copy
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Interpreter, Node

from opquant.backend import (
    Diagnostic,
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
    write_back,
    written_positions,
)


@dataclass(frozen=True)
class Compiled:
    """One delegate: its TOSA flatbuffer, and what Vela estimates for it."""

    tosa: bytes
    cycles: int | None = None
    sram_bytes: int | None = None


class ArmProgram(OwnProgram):
    """The result of `opquant.lower` for TOSA or an Ethos-U.

    `tosa` holds each delegate's flatbuffer. For an Ethos-U, `cycles` is Vela's estimate for all delegates, and
    `sram_bytes` the most that one of them uses; for TOSA both are `None`. The CPU also converts each delegate's inputs
    and outputs, and those ops are not listed in `fallbacks`.
    """

    def __init__(self, lowered: Any, compiled: Mapping[str, Compiled], example: Inputs, names: list[str]) -> None:
        program = lowered.exported_program()
        self.delegates = len(compiled)
        self.tosa = [part.tosa for part in compiled.values()]
        glue = {node.name for node in program.graph.nodes if _is_glue(node)}
        refused = edge.fallbacks(program.graph, "not accepted by Arm's partitioner", program.graph_signature)
        self.fallbacks = [fallback for fallback in refused if fallback.node not in glue]
        self.cycles = sum(part.cycles for part in compiled.values() if part.cycles is not None) or None
        self.sram_bytes = max((part.sram_bytes or 0 for part in compiled.values()), default=0) if self.cycles else None
        self.diagnostics = [self._estimate()] if self.cycles else []

        self._names, self._example = names, example.map(lambda tensor: tensor.to("meta"))
        self._out_spec = program.call_spec.out_spec
        self._model = _ReferenceModel(program, compiled)
        self.buffer: bytes = edge.serialized(lowered).buffer

    @property
    def costs(self) -> dict[str, int]:
        """Vela's estimates, for the report."""
        return {"cycles": self.cycles, "bytes of SRAM": self.sram_bytes or 0} if self.cycles else {}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the `.pte` file, atomically."""
        write_atomically(path, self.buffer)

    def run(self, *args: Any, **kwargs: Any) -> Any:
        """Run the TOSA of each delegate on the reference model, and the rest in PyTorch. Vela's output is not run."""
        return self._run(self._model, Inputs(args, kwargs))

    def trial(self, calls: Sequence[Inputs]) -> list[Any]:
        fresh = copy.copy(self._model)
        fresh.reset()
        return [self._run(fresh, call.map(torch.clone)) for call in calls]

    def _run(self, model: "_ReferenceModel", call: Inputs) -> Any:
        leaves = edge.flat_inputs(call, self._names, self._example)
        return pytree.tree_unflatten(model.call(leaves), self._out_spec)

    def _estimate(self) -> Diagnostic:
        left_out = f", not counting {len(self.fallbacks)} op(s) on the CPU" if self.fallbacks else ""
        reason = f"Vela estimates {self.cycles:,} cycles and {self.sram_bytes:,} bytes of SRAM{left_out}"
        return Diagnostic("output", "", reason, "Its output ran on no hardware, so measure on a device", Kind.NOTE)


def _is_glue(node: Node) -> bool:
    """Tell whether `node` is a quantize, a dequantize, a view, or a cast of an index between int32 and int64.

    A view or cast that was deliberately left on the CPU does not count.
    """
    name = getattr(node.target, "__name__", "")
    types = {value(tensor).dtype for tensor in (node, *node.all_input_nodes) if is_tensor(tensor)}
    is_cast = "_to_dim_order_copy" in name and types == {torch.int32, torch.int64}
    return "quantize_per_" in name or (not is_off_chip(node) and (is_cast or "view_copy" in name))


class _ReferenceModel:
    """A runner for the edge program's graph, with its own copy of the buffers."""

    def __init__(self, program: Any, compiled: Mapping[str, Compiled]) -> None:
        signature, stored = program.graph_signature, {**program.state_dict, **program.constants}
        self._module = GraphModule(program.graph_module, copy.deepcopy(program.graph))  # emitting edits the original
        self._compiled, self._outputs = compiled, list(signature.output_specs)
        self._inputs = [(spec.target or spec.arg.name, spec.target is None) for spec in signature.input_specs]
        self._written = written_positions(signature)
        self._first = {name: stored[name].detach().clone() for name, is_given in self._inputs if not is_given}
        self.reset()

    def reset(self) -> None:
        self._state = dict(self._first)

    @torch.no_grad()
    def call(self, leaves: list[Any]) -> list[Any]:
        given = dict(zip((name for name, is_given in self._inputs if is_given), leaves, strict=True))
        values = self._state | pytree.tree_map_only(Tensor, Tensor.cpu, given)
        arguments = (values[name] for name, _ in self._inputs)
        outputs = _Interpreter(self._module, self._compiled).run(*arguments, enable_io_processing=False)
        results, contents = [], []
        for spec, result in zip(self._outputs, outputs, strict=True):
            if spec.target is None:
                results.append(result)
            elif spec.target in given:
                contents.append(result)
            else:
                self._state[spec.target] = result.clone()
        write_back(leaves, self._written, contents)
        return results


class _Interpreter(Interpreter):
    def __init__(self, module: GraphModule, compiled: Mapping[str, Compiled]) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self._compiled = compiled

    def run_node(self, n: Node) -> Any:
        if edge.is_delegate(n):
            handle, *operands = n.args
            tosa = self._compiled[str(handle.target)].tosa  # type: ignore[union-attr]
            return run_tosa(tosa, [(self.env[operand], value(operand)) for operand in operands], value(n))  # type: ignore[index]
        result = super().run_node(n)
        if (
            _is_glue(n)
            and result.dtype == torch.int32
            and (source := self.env[n.all_input_nodes[0]]).dtype == torch.int64
        ):
            _require_equal(source, result)
        return result


def _require_equal(source: Tensor, narrowed: Tensor) -> None:
    if not torch.equal(source, narrowed.long()):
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
