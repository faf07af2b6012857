"""Several operators that a backend runs as one."""

from collections.abc import Callable

from torch import Tensor


class Pattern:
    """Stands in a rule where an overload would. `function` maps tensors like those of `example` to one tensor.

    Wherever a graph computes the same, only the operands and the result are quantized. Numbers in the function must
    match too. The converted graph keeps the operators, for the backend's lowering to fuse.
    """

    def __init__(self, function: Callable[..., Tensor], *example: Tensor) -> None:
        self.function = function
        self.example = example
        self.__name__ = "pattern"

    def __call__(self, *operands: Tensor) -> Tensor:
        return self.function(*operands)

    def __repr__(self) -> str:
        return f"Pattern({getattr(self.function, '__name__', self.function)})"
