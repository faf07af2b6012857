"""Rules say what an operator does with its tensors. A rule returns data and never writes `node.meta`."""

from opquant.core.demand import Demand, Operand, PlannedOp, Role
from opquant.rules.pattern import Pattern
from opquant.rules.rule import OpQuantRule, Registry, by_name
from opquant.rules.shapes import (
    binary,
    concatenation,
    embedding,
    fixed_output,
    input_only,
    matmul,
    norm,
    padding,
    shared,
    unary,
    weighted,
)

__all__ = [
    "Demand",
    "OpQuantRule",
    "Operand",
    "Pattern",
    "PlannedOp",
    "Registry",
    "Role",
    "binary",
    "by_name",
    "concatenation",
    "embedding",
    "fixed_output",
    "input_only",
    "matmul",
    "norm",
    "padding",
    "shared",
    "unary",
    "weighted",
]
