"""A LiteRT model in memory, before it is serialized: tensors, operators and subgraphs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from opquant.backend import Encoding

DTYPES = (
    *(torch.float16, torch.float32, torch.float64, torch.bool),
    *(torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
)


@dataclass(frozen=True, eq=False)
class Tensor:
    """One tensor of the file. A constant has `data`, and the handle of a variable has no `dtype`.

    With an `encoding` it holds codes. That encoding's `axis` is one of this `shape`.
    """

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype | None
    encoding: Encoding | None = None
    data: torch.Tensor | None = None


@dataclass(frozen=True)
class Operator:
    """One builtin operator, with its options by their names in the schema. `module` is the user's that it computes."""

    code: str
    inputs: Sequence[Tensor | None]
    outputs: Sequence[Tensor]
    options: Mapping[str, Any] = field(default_factory=dict)
    module: str = ""


@dataclass(frozen=True)
class Subgraph:
    """Operators in the order of running. With a `signature` an app can call them, by the names of the tensors."""

    operators: Sequence[Operator]
    inputs: Mapping[str, Tensor] = field(default_factory=dict)
    outputs: Mapping[str, Tensor] = field(default_factory=dict)
    signature: str | None = None

    @property
    def tensors(self) -> list[Tensor]:
        """All tensors, the inputs first."""
        used = (tensor for op in self.operators for tensor in (*op.inputs, *op.outputs) if tensor is not None)
        return list(dict.fromkeys([*self.inputs.values(), *used]))
