"""What a rule asks for one operator, and the formats that the operator is then offered."""

import enum
from collections.abc import Mapping
from dataclasses import dataclass, replace

from torch.fx import Node

from opquant.core.formats import Format

OUTPUT = "output"


class Role(enum.Enum):
    """What a tensor is to the operator that reads it. The role, not the storage, decides its format."""

    ACTIVATION = "activation"
    WEIGHT = "weight"
    BIAS = "bias"  # added to the accumulator, so its scale is the input's times the weight's
    TABLE = "table"  # a constant whose rows are looked up; a weight, unless it shares its result's encoding
    CACHE = "cache"  # an activation that outlives the call, as a written buffer does; the planner finds these


@dataclass(frozen=True)
class Operand:
    """A float tensor that an operator reads, and the port of the backend's table that takes it."""

    node: Node
    port: str = "input"
    role: Role = Role.ACTIVATION
    axis: int = 0  # the axis of a weight's output channels


@dataclass(frozen=True)
class Demand:
    """The float tensors of one operator, and how their encodings relate.

    With `shared`, the inputs and outputs have one encoding. The outputs then hold only values of the inputs, unless
    `adds_values` says that they must be observed too. `output_range` bounds the outputs, whatever the data. With
    `ranks_values`, the result depends on which value is largest, so no input may be clipped.
    """

    inputs: tuple[Operand, ...]
    outputs: tuple[Node, ...]
    shared: bool = False
    adds_values: bool = False
    output_range: tuple[float, float] | None = None
    ranks_values: bool = False

    def is_activation(self, operand: Operand) -> bool:
        """Tell whether `operand` gets a range, as opposed to the scales of a weight or a bias."""
        return self.shared if operand.role is Role.TABLE else operand.role in (Role.ACTIVATION, Role.CACHE)

    def with_role(self, role: Role) -> Operand | None:
        return next((operand for operand in self.inputs if operand.role is role), None)

    def with_table_as_weight(self) -> "Demand":
        """Return a lookup's demand with its table at the port "weight".

        The table then has scales of its own, and does not share the result's encoding.
        """
        if self.with_role(Role.TABLE) is None:
            return self
        inputs = (replace(operand, port="weight") if operand.role is Role.TABLE else operand for operand in self.inputs)
        return replace(self, inputs=tuple(inputs), shared=False)


@dataclass(frozen=True)
class PlannedOp:
    """An operator with a format for each port. `None` is the backend's own floating point."""

    node: Node
    backend_op: str
    demand: Demand
    formats: Mapping[str, Format | None]

    @property
    def inputs(self) -> tuple[Format, ...]:
        """The formats of the quantized operands, in the order of the demand."""
        offered = (self.formats[operand.port] for operand in self.demand.inputs)
        return tuple(format for format in offered if format is not None)

    @property
    def output(self) -> Format | None:
        """The results' format, or `None` if they are not quantized."""
        return self.formats[OUTPUT] if self.demand.outputs else None
