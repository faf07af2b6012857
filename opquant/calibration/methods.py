"""The ways to choose an activation's range."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import nn

from opquant.core.errors import QuantizationError, suggest


@dataclass(frozen=True)
class Percentile:
    """A range method that leaves out the outermost `100 - percentile` percent of the values on each side."""

    percentile: float = 99.99

    def __post_init__(self) -> None:
        if not 50 < self.percentile <= 100:
            raise QuantizationError(
                f"A percentile lies above 50 and at most at 100, as in 99.9; got {self.percentile}."
            )


@dataclass(frozen=True)
class Adjusted:
    """A range method that takes the range of another `method`, and centres it on zero or sets a minimum scale."""

    method: "Method"
    centred: bool = False
    min_scale: float = 0.0


LEAST_ERROR = "mse"
MIN_MAX = "minmax"

# A name, a percentile, or a torchao observer class (perhaps with arguments bound by `with_args`).
Method = str | Percentile | Adjusted | Callable[..., Any]


def resolve(method: Method) -> Method:
    """Check the value of `observer=`, and return the method that it stands for."""
    named: dict[str, Method] = {LEAST_ERROR: LEAST_ERROR, MIN_MAX: MIN_MAX, "percentile": Percentile()}
    if isinstance(method, str):
        if method not in named:
            raise QuantizationError(f"Unknown observer {method!r}. {suggest(method, named)}")
        return named[method]
    if isinstance(method, nn.Module) or not (callable(method) or isinstance(method, Percentile)):
        raise QuantizationError(f"observer= takes a name, a Percentile or an observer class, not {method!r}.")
    return method
