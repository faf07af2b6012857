"""Reading a `.pte` file: the method to run, its inputs and outputs, and the backends of its delegates."""

import json
import os
import warnings
from typing import Any

from torch import Tensor

from opquant.core.errors import QuantizationError, SimulatorError, first_line
from opquant.core.files import read_bytes
from opquant.core.torch_private import pytree
from opquant.runtimes import edge
from opquant.runtimes.program import FORWARD
from opquant.runtimes.saved import FileInput, FixedInput, TensorInput

MOST_BYTES = 2**36  # the size limit for a program's file, far more than any device holds

_SCALARS = {"Int": "int_val", "Bool": "bool_val", "String": "string_val"}


def is_pte(head: bytes) -> bool:
    """Return whether a file that starts with `head` has ExecuTorch's identifier, which is "ET" and two digits."""
    return head[4:6] == b"ET" and head[6:8].isdigit()


class PteFile:
    """The contents of a `.pte` file. `origin` is its name in messages.

    `plan` is ExecuTorch's `ExecutionPlan` of the method to run: "forward", or else the only method that computes.
    `methods` names all that compute, and `backends` holds ExecuTorch's names of the backends that `plan` calls.
    """

    def __init__(self, buffer: bytes, origin: str) -> None:
        self.buffer, self.origin = buffer, origin
        try:
            contents = deserialized(buffer)
            self._program, self._first_values = contents.program, contents.mutable_data
            plans = {plan.name: plan for plan in self._program.execution_plan}
            self.methods = [name for name, plan in plans.items() if computes(plan)]
            self.plan = plans[self._method_to_run(list(plans))]
            self.backends: set[str] = {delegate.id for delegate in self.plan.delegates}
            self.inputs = [declared(self.plan.values[index].val) for index in self.plan.inputs]
            self.result_count = result_count(self.plan)
        except QuantizationError:
            raise
        except Exception as error:  # the reader checks nothing, so damage shows as any kind of error
            raise QuantizationError(
                f"{origin} is not a whole .pte file: it is cut short or damaged. Copy or save it again."
            ) from error

    def results(self, outputs: list[Any]) -> list[Any]:
        """Return the model's own among the method's `outputs`. The inputs that the model writes come before them."""
        return outputs[len(outputs) - self.result_count :]

    def delegate_bytes(self, delegate: Any) -> bytes:
        """Return what the backend has compiled for one of `plan.delegates`."""
        return bytes(self._program.backend_delegate_data[delegate.processed.index].data)

    def stored_bytes(self, tensor: Any) -> bytes | None:
        """Return the contents of a constant or the first value of a buffer, or `None` for any other tensor."""
        if tensor.extra_tensor_info is not None and tensor.extra_tensor_info.location:
            raise SimulatorError("it keeps its constants in another file. Evaluate the program that lower returns")
        if not tensor.data_buffer_idx:
            return None
        buffers = self._program.constant_buffer if tensor.allocation_info is None else self._first_values
        return bytes(buffers[tensor.data_buffer_idx].storage)

    def require_kernels(self) -> None:
        """Raise if the method has an ATen operator that ExecuTorch's runtime lacks, since no device could load it."""
        ops = [op.name for op in self.plan.operators if op.name.startswith("aten::")]
        if ops and (missing := edge.without_kernel(ops)):
            raise QuantizationError(
                f"ExecuTorch's runtime has no kernel for {', '.join(missing)}, so {self.origin} does not load. "
                "Compute that with other ops or outside the model, and lower again."
            )

    def _method_to_run(self, names: list[str]) -> str:
        if FORWARD in names:
            return FORWARD
        if len(self.methods) == 1:
            return self.methods[0]
        raise QuantizationError(
            f"{self.origin} has no method {FORWARD!r}, and it is not clear which of its methods to run: "
            f"{', '.join(map(repr, self.methods or names))}. Evaluate program.methods[name] of the program that lower "
            "returns, or save that method alone."
        )


class LoadedFile:
    """A `.pte` file on ExecuTorch's runtime. `names` are its methods, each of which is loaded when it first runs."""

    def __init__(self, buffer: bytes, origin: str) -> None:
        try:
            self._program = edge.runtime().load_program(buffer)
        except RuntimeError as error:
            raise QuantizationError(
                f"{origin} is not a whole .pte file: {first_line(error)}. Save it again."
            ) from error
        self.names: set[str] = self._program.method_names
        self._origin = origin

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> "LoadedFile":
        """Load the file at `path`."""
        return cls(read_bytes(path, MOST_BYTES), str(path))

    def run(self, name: str, *inputs: Any) -> list[Any]:
        """Run the method `name` on flat inputs, and return its flat outputs."""
        try:
            return self._program.load_method(name).execute(pytree.tree_map_only(Tensor, edge.dense, list(inputs)))
        except RuntimeError as error:
            raise QuantizationError(
                f"ExecuTorch's runtime cannot run {name!r} of {self._origin}: {first_line(error)}. Its log says why."
            ) from error


def deserialized(buffer: bytes) -> Any:
    """Return a file's `program` in ExecuTorch's schema, with its `mutable_data`."""
    with warnings.catch_warnings(action="ignore"), edge.keeping_logging():
        # ExecuTorch has no public name for its reader.
        from executorch.exir._serialize._program import deserialize_pte_binary

    return deserialize_pte_binary(buffer)


def computes(plan: Any) -> bool:
    """Tell whether a method computes, and does not just return a constant."""
    return bool(plan.inputs or plan.chains[0].instructions)


def scalar_of(value: Any) -> Any:
    """Return the number, string or `None` that one of a plan's values holds."""
    kind = type(value).__name__
    if kind == "Double":
        return float(value.double_val)  # the file spells infinity as a string
    return None if kind == "Null" else getattr(value, _SCALARS[kind])


def declared(value: Any) -> FileInput:
    """Return the type and shape of one of a plan's values, or its text if it is no tensor."""
    from executorch.exir import schema
    from executorch.exir.tensor import get_scalar_type

    if not isinstance(value, schema.Tensor):
        return FixedInput(repr(scalar_of(value)))
    dtype, sizes = get_scalar_type(value.scalar_type), tuple(map(int, value.sizes))
    if value.shape_dynamism == schema.TensorShapeDynamism.STATIC:
        return TensorInput(dtype, sizes)
    # The file holds the largest shape of such a tensor, and does not say which of its sizes are dynamic.
    return TensorInput(dtype, tuple(1 if size == 1 else None for size in sizes), sizes)


def result_count(plan: Any) -> int:
    """Count the leaves of the outputs' tree from its JSON. `treespec_loads` would import the modules that it names."""

    def leaves(tree: dict[str, Any]) -> int:
        return 1 if tree["type"] is None else sum(map(leaves, tree["children_spec"]))

    _, tree = json.loads(plan.container_meta_type.encoded_out_str)
    return leaves(tree)
