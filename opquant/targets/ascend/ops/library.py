"""Defining an operator, and checking its arguments."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from opquant.backend import QuantizationError

LIBRARY = torch.library.Library("opquant", "DEF")
HALVES = (torch.float16, torch.bfloat16)

# A dtype that is passed for an `int` arrives as its number.
_BY_NUMBER = {
    0: torch.uint8,
    1: torch.int8,
    3: torch.int32,
    5: torch.float16,
    6: torch.float32,
    12: torch.qint8,
    13: torch.quint8,
    14: torch.qint32,
    15: torch.bfloat16,
    16: torch.quint4x2,
}


def define(schema: str, describe: Callable[..., Any]) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Return a decorator that registers a function as the CPU kernel of the operator with this `schema`.

    `describe` checks the arguments and returns empty results. It is the fake kernel, and also runs before the real one.
    """
    name = schema.partition("(")[0]

    def described(*args: Any, **kwargs: Any) -> Any:
        try:
            return describe(*args, **kwargs)
        except QuantizationError as error:
            raise QuantizationError(f"{name} {error}") from None

    def register(compute: Callable[..., Any]) -> Callable[..., Any]:
        @torch.no_grad()
        def kernel(*args: Any, **kwargs: Any) -> Any:
            empty, results = described(*args, **kwargs), compute(*args, **kwargs)
            return tuple(map(Tensor.copy_, empty, results)) if isinstance(empty, tuple) else empty.copy_(results)

        LIBRARY.define(schema)
        LIBRARY.impl(name, kernel, "CPU")
        torch.library.register_fake(f"opquant::{name}", described, lib=LIBRARY)
        return compute

    return register


def need(holds: Any, requirement: str, *given: object) -> None:
    """Raise an error that names `requirement` and the `given` arguments, unless `holds` is true.

    A condition on a dynamic size is left for the real kernel to check.
    """
    if statically_known_true(torch.sym_not(holds)) if isinstance(holds, torch.SymBool) else not holds:
        described = (f"{arg.dtype} {list(arg.shape)}" if isinstance(arg, Tensor) else repr(arg) for arg in given)
        raise QuantizationError(f"needs {requirement}, and got {', '.join(described)}.")


def need_vector(name: str, vector: Tensor | None, lengths: tuple[Any, ...], *dtypes: torch.dtype) -> None:
    """Raise unless `vector` is `None`, or has one of the `lengths` and one of the `dtypes`."""
    if vector is not None:
        fits = vector.dim() == 1 and any(vector.shape[0] == length for length in lengths) and vector.dtype in dtypes
        need(fits, f"a {name} of length {' or '.join(map(str, lengths))} and of a type in {dtypes}", vector)


def dtype_of(number: int | None, default: torch.dtype) -> torch.dtype:
    need(number is None or number in _BY_NUMBER, "a dtype that Atlas A2 has", number)
    return default if number is None else _BY_NUMBER[number]
