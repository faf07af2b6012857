"""The rule record and the registry that maps operators to rules."""

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch.fx import Node

from opquant.core.demand import Demand, PlannedOp
from opquant.core.errors import QuantizationError
from opquant.core.torch_private import OpOverload
from opquant.rules.pattern import Pattern


def _no_objection(op: PlannedOp) -> Iterable[str]:
    return ()


@dataclass(frozen=True)
class OpQuantRule:
    """How to quantize some ATen overloads or patterns, which the backend runs as `backend_op`.

    `annotate_fn` describes a node's tensors. `validate_fn` is shown each candidate set of formats and yields its
    reasons to refuse them; the solver then tries the next.
    """

    aten_ops: Sequence[OpOverload | Pattern]
    backend_op: str
    annotate_fn: Callable[[Node], Demand]
    validate_fn: Callable[[PlannedOp], Iterable[str] | None] = _no_objection

    def __post_init__(self) -> None:
        if not isinstance(self.aten_ops, list | tuple | set | frozenset) or not self.aten_ops:
            raise QuantizationError(f"The rule for {self.backend_op} needs a list of operator overloads.")
        for op in self.aten_ops:
            if not isinstance(op, OpOverload | Pattern):
                raise QuantizationError(
                    f"{op} in the rule for {self.backend_op} is not an operator overload. "
                    "Name the overload too, as in torch.ops.aten.relu.default."
                )
        object.__setattr__(self, "aten_ops", tuple(self.aten_ops))

    def objections(self, op: PlannedOp) -> list[str]:
        """Return the reasons for which `validate_fn` refuses the formats of `op`."""
        reasons = self.validate_fn(op)
        if isinstance(reasons, bool):
            raise QuantizationError(f"validate_fn of {self.backend_op} returned a bool. Yield the reasons to refuse.")
        return [reasons] if isinstance(reasons, str) else list(reasons or ())


def by_name(table: Mapping[str, tuple[Callable[[Node], Demand], str]]) -> list[OpQuantRule]:
    """Return one rule per backend op, given its annotation shape and the names of its ATen overloads.

    An example of `table` is `{"Relu": (unary, "relu.default")}`.
    """
    return [
        OpQuantRule([operator.attrgetter(name)(torch.ops.aten) for name in names.split()], backend_op, shape)
        for backend_op, (shape, names) in table.items()
    ]


class Registry(Mapping[object, OpQuantRule]):
    """A mapping from operator overloads and patterns to their rules."""

    def __init__(self, rules: Iterable[OpQuantRule] = ()) -> None:
        self._rules: dict[object, OpQuantRule] = {}
        if not isinstance(rules, Iterable):
            raise QuantizationError("Rules come as a list. Pass one as [rule].")
        for rule in rules:
            self.register(rule)

    def register(self, rule: OpQuantRule, *, replace: bool = False) -> None:
        if not isinstance(rule, OpQuantRule):
            raise QuantizationError(f"Expected an OpQuantRule, not {type(rule).__name__}.")
        for op in rule.aten_ops:
            if op in self._rules and not replace:
                raise QuantizationError(
                    f"{op} already has a rule, for {self._rules[op].backend_op}. "
                    "Remove one of the two, or call Registry.register(rule, replace=True)."
                )
        self._rules |= dict.fromkeys(rule.aten_ops, rule)

    def extended(self, rules: "Registry | Iterable[OpQuantRule]") -> "Registry":
        """Return a new registry in which `rules` take precedence over this one's. This one is not changed."""
        merged = Registry()
        merged._rules = self._rules | (rules if isinstance(rules, Registry) else Registry(rules))._rules
        return merged

    def __getitem__(self, op: object) -> OpQuantRule:
        return self._rules[op]

    def __iter__(self) -> Iterator[object]:
        return iter(self._rules)

    def __len__(self) -> int:
        return len(self._rules)
