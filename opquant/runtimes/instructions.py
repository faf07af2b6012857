"""Running the method of a `.pte` file whose delegates ExecuTorch's runtime cannot run on this machine."""

import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from opquant.core.errors import SimulatorError
from opquant.core.torch_private import schema
from opquant.runtimes import edge
from opquant.runtimes.pte import PteFile, scalar_of

Delegate = Callable[[list[Tensor]], None]  # takes a call's inputs followed by its outputs, and fills the outputs

_VIEW = "executorch_prim::et_view"
# The output of these already has the type and the layout that they convert to.
_COPIES = ("dim_order_ops::_to_dim_order_copy", "dim_order_ops::_clone_dim_order")
_EMPTY = "dim_order_ops::_empty_dim_order"


def register_kernels() -> None:
    """Give torch the out variants of the quantize and dequantize operators, which are ExecuTorch's own kernels."""
    with warnings.catch_warnings(action="ignore"), edge.keeping_logging():
        import executorch.kernels.quantized  # noqa: F401


class Instructions:
    """A method that runs step by step: its operators in torch, and each of `plan.delegates` in one of `delegates`.

    Tensors lie in arenas as they do on a device, because the file states a view only by giving two tensors one place.
    """

    def __init__(self, file: PteFile, delegates: Sequence[Delegate]) -> None:
        from executorch.exir import schema as pte

        register_kernels()  # a child that is not forked has none yet
        self._file, self._plan, self._delegates = file, file.plan, delegates
        self._steps = [instruction.instr_args for instruction in self._plan.chains[0].instructions]
        if not all(isinstance(step, pte.KernelCall | pte.DelegateCall) for step in self._steps):
            raise SimulatorError(
                "it has control flow outside its delegates. Evaluate the program that lower returns, or the result"
            )
        self._arenas = [torch.zeros(size, dtype=torch.uint8) for size in self._plan.non_const_buffer_sizes]
        self._values: dict[int, Any] = {
            index: self._allocate(value.val)
            for index, value in enumerate(self._plan.values)
            if isinstance(value.val, pte.Tensor)
        }

    @torch.no_grad()
    def run(self, inputs: Sequence[Any]) -> list[Any]:
        """Return the model's flat outputs for `inputs`, which have the shapes and the types that the file declares."""
        for index, given in zip(self._plan.inputs, inputs, strict=True):
            if isinstance(given, Tensor):
                self._values[index].copy_(given)
        for step in self._steps:
            arguments = [self._value(index) for index in step.args]
            if hasattr(step, "delegate_index"):
                self._delegates[step.delegate_index](arguments)
            else:
                self._call(self._plan.operators[step.op_index], step.args, arguments)
        outputs = [self._value(index) for index in self._file.results(self._plan.outputs)]
        return [output.clone() if isinstance(output, Tensor) else output for output in outputs]

    def _allocate(self, tensor: Any) -> Tensor:
        from executorch.exir.tensor import get_scalar_type

        dtype, order = get_scalar_type(tensor.scalar_type), [int(axis) for axis in tensor.dim_order]
        size, place = math.prod(tensor.sizes) * dtype.itemsize, tensor.allocation_info
        if not size:
            return torch.empty(list(tensor.sizes), dtype=dtype)
        if place is None:
            memory = torch.zeros(size, dtype=torch.uint8)
        else:
            memory = self._arenas[place.memory_id].narrow(0, place.memory_offset, size)
        if (stored := self._file.stored_bytes(tensor)) is not None:
            memory.copy_(torch.frombuffer(bytearray(stored), dtype=torch.uint8, count=size))
        in_memory = memory.view(dtype).view([tensor.sizes[axis] for axis in order])
        return in_memory.permute([order.index(axis) for axis in range(len(order))])

    def _value(self, index: int) -> Any:
        if index in self._values:
            return self._values[index]
        value = self._plan.values[index].val
        kind = type(value).__name__
        if kind in ("DoubleList", "BoolList"):
            return list(value.items)
        if kind in ("IntList", "TensorList", "OptionalTensorList"):  # these list other values, with -1 for None
            return [None if item < 0 else self._value(item) for item in value.items]
        return scalar_of(value)

    def _call(self, operator: Any, indices: list[int], arguments: list[Any]) -> None:
        """Run one operator. Its `arguments` are those of its schema, followed by the value that it returns."""
        if operator.name == _VIEW:
            self._values[indices[-1]] = arguments[0].view(arguments[1])
        elif operator.name in _COPIES:
            arguments[-1].copy_(arguments[0])
        elif operator.name != _EMPTY:
            self._call_torch(_torch_op(operator), indices, arguments)

    def _call_torch(self, op: Any, indices: list[int], arguments: list[Any]) -> None:
        positional, keywords, results = [], {}, dict[int, Tensor]()
        for spec, index, argument in zip(schema(op).arguments, indices, arguments, strict=False):
            if spec.is_out:
                # torch resizes an output as it sees fit, which in an arena would overwrite other tensors.
                is_list = isinstance(argument, list)
                places = self._plan.values[index].val.items if is_list else [index]
                results.update({place: torch.empty_like(self._values[place]) for place in places})
                argument = [results[place] for place in places] if is_list else results[index]
            if spec.kwarg_only:
                keywords[spec.name] = argument
            else:
                positional.append(argument)
        with warnings.catch_warnings(action="ignore"):
            returned = op(*positional, **keywords)
        for place, result in results.items():
            if result.shape == self._values[place].shape:
                self._values[place].copy_(result)
            else:
                self._values[place] = result
        if isinstance(returned, bool | int | float):
            self._values[indices[-1]] = returned


def _torch_op(operator: Any) -> Any:
    namespace, _, name = operator.name.partition("::")
    try:
        return getattr(getattr(getattr(torch.ops, namespace), name), operator.overload or "default")
    except AttributeError:
        raise SimulatorError(
            f"torch has no operator {operator.name}.{operator.overload or 'default'}. Import the library that "
            "registers it before opening the file, or evaluate the program that lower returns"
        ) from None
