"""What an opened program file offers, and the check of the inputs that it is given."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from opquant.core.errors import QuantizationError

Shape = tuple[int | None, ...]


class ProgramFile(Protocol):
    """A saved program that is ready to run on this machine.

    `backend` names what runs it, such as "xnnpack", "htp:SM8650" or "onnxruntime". `input_shapes` has one entry for
    each flat input: its shape with `None` for a dynamic size, or `None` for an input that is no tensor.
    """

    backend: str
    input_shapes: list[Shape | None]

    def run(self, *flat_inputs: Any) -> list[Any]:
        """Return the model's flat outputs for its flat inputs, which are in the graph's order and stay unchanged.

        The buffers that the model writes start as the file stores them, and carry over from call to call. A call that
        fails inside the runtime puts them back to the file's values.
        """


@dataclass(frozen=True)
class TensorInput:
    """A tensor that a file takes. Where the file limits its dynamic sizes, `largest` is the largest shape."""

    dtype: torch.dtype
    shape: Shape
    largest: tuple[int, ...] | None = None

    def accepts(self, given: Any) -> bool:
        if not isinstance(given, Tensor) or given.layout is not torch.strided or given.is_meta:
            return False
        if given.dtype != self.dtype or given.dim() != len(self.shape):
            return False
        if self.largest is not None and any(size > most for size, most in zip(given.shape, self.largest, strict=True)):
            return False
        return all(size > 0 if own is None else size == own for size, own in zip(given.shape, self.shape, strict=True))

    def __str__(self) -> str:
        if self.largest is not None:
            return f"a {self.dtype} tensor whose shape is at most {list(self.largest)}"
        sizes = ", ".join("any" if size is None else str(size) for size in self.shape)
        return f"a {self.dtype} tensor of the shape [{sizes}]"


@dataclass(frozen=True)
class FixedInput:
    """An input that is no tensor. Export has built its value into the program, and `text` is that value's `repr`."""

    text: str

    def accepts(self, given: Any) -> bool:
        return not isinstance(given, Tensor) and repr(given) == self.text

    def __str__(self) -> str:
        return f"the value {self.text}"


FileInput = TensorInput | FixedInput


def shapes_of(inputs: Sequence[FileInput]) -> list[Shape | None]:
    """Return the `input_shapes` of a file that takes `inputs`."""
    return [wanted.shape if isinstance(wanted, TensorInput) else None for wanted in inputs]


def checked_inputs(given: Sequence[Any], inputs: Sequence[FileInput], origin: str) -> list[Any]:
    """Return `given` with contiguous copies of its tensors on the CPU, or raise if the file `origin` takes others."""
    if len(given) != len(inputs):
        raise QuantizationError(
            f"{origin} takes {len(inputs)} flat input(s) and got {len(given)}. "
            f"Pass these, in this order: {'; '.join(map(str, inputs)) or 'none'}."
        )
    for index, (leaf, wanted) in enumerate(zip(given, inputs, strict=True)):
        if not wanted.accepts(leaf):
            raise QuantizationError(
                f"Input {index} of {origin} must be {wanted}, and is {_describe(leaf)}. "
                "Pass inputs like the example that the file was lowered for, or lower again with these."
            )
    return [
        leaf.detach().cpu().clone(memory_format=torch.contiguous_format) if isinstance(leaf, Tensor) else leaf
        for leaf in given
    ]


def _describe(leaf: Any) -> str:
    if isinstance(leaf, Tensor):
        is_dense = leaf.layout is torch.strided and not leaf.is_meta
        return str(TensorInput(leaf.dtype, tuple(leaf.shape))) if is_dense else "a tensor without dense data"
    if leaf is None or isinstance(leaf, bool | int | float | str):
        return str(FixedInput(repr(leaf)))
    return f"of the type {type(leaf).__name__}"
