"""The record that describes one backend."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch.fx import Graph, GraphModule, Node

from opquant.core.demand import OUTPUT
from opquant.core.errors import QuantizationError, suggest
from opquant.core.provenance import module_path
from opquant.core.schemes import Scheme
from opquant.core.traits import Trait, ops
from opquant.rewrites.engine import Rewrite
from opquant.rules import Registry
from opquant.runtimes import Lowering, Tolerance
from opquant.validators import Row, Table
from opquant.validators.consistency import contradictions

_CLAMPS = {
    *ops(Trait.CLAMP),
    torch.ops.aten.relu6.default,
    torch.ops.aten.clamp_min.default,
    torch.ops.aten.clamp_max.default,
}


class Amendment(NamedTuple):
    """The scheme that a node needs in place of the one requested, with `None` for float, and why."""

    scheme: Scheme | None
    reason: str

    def override(self, node: Node) -> str:
        """Return the `overrides=` argument that asks for this scheme at `node`, as source text."""
        return f"overrides={{{module_path(node)!r}: {self.scheme and self.scheme.name!r}}}"


def _as_requested(graph: Graph, scheme_of: Callable[[Node], Scheme | None]) -> Mapping[Node, Amendment]:
    return {}


def _always(tensor: Node, reader: Node) -> bool:
    return True


def _never(lookup: Node, bits: int) -> bool:
    return False


def _none(node: Node) -> bool:
    return False


def _no_advice(node: Node) -> str:
    return ""


@dataclass(frozen=True, kw_only=True)
class Target:
    """A backend at one version.

    - `custom_rows` returns the rows of a backend op that `table` lacks, as a user's rule may name one.
    - `fusions` holds pairs of backend ops, the second a clamp, between which the chip does not round.
    - Without `marks_fused`, no q and dq stand inside a fusion.
    - A backend that `runs_float` as well as integers takes the ops that have no rule whole, and loses nothing by that.
    - `steps` names the backend's own registered steps, which the presets try after equalization.
    - A backend that `keeps_ops` rebuilds the model from its own modules, so no step may fold or add one of their ops.
    - `float_type` is the type of a port without a format. An op without a row runs in the CPU's float32.
    - `finish` edits each converted graph in place, for a toolchain that needs marks or some ops taken apart.
    - `spare_activations` limits the tensors that tuning may add, as a share of the elements of all the others.
    - `tolerance` says how far the backend's arithmetic may lie from a graph's. `lower` holds each program to it.
    - `keeps_requantizing` tells whether lowering honours a bare `q, dq, q, dq` between a tensor and its reader. Where
      it does not, a cast carries the requantization.
    - `needs_spare_row` tells whether a lookup misreads the last row of a constant table of so many bits.
    - `keeps_constants` tells whether the backend loads an op's constants from elsewhere, so no step may rotate them.
    - `is_portable` tells whether a backend that `runs_float` leaves a float op to ExecuTorch's portable kernels.
    - `skip_advice` returns advice on keeping a node off the chip, for scripts that lower by themselves.
    - `amend` enforces the limits that no row can hold, such as those among layers that the backend's loader joins.
    """

    name: str
    schemes: Sequence[Scheme]
    rules: Registry = field(repr=False)
    table: Table = field(repr=False)
    version: int = 0
    custom_rows: Callable[[str], Sequence[Row]] | None = field(default=None, repr=False)
    fusions: frozenset[tuple[str, str]] = field(default=frozenset(), repr=False)
    marks_fused: bool = field(default=True, repr=False)
    runs_float: bool = field(default=False, repr=False)
    steps: Sequence[str] = field(default=(), repr=False)
    keeps_ops: bool = field(default=False, repr=False)
    float_type: torch.dtype = field(default=torch.float32, repr=False)
    rewrites: Sequence[Rewrite] = field(default=(), repr=False)
    finish: Callable[[GraphModule], None] | None = field(default=None, repr=False)
    spare_activations: float = field(default=1.0, repr=False)
    lowering: Lowering | None = field(default=None, repr=False)
    tolerance: Tolerance = field(default=Tolerance(), repr=False)
    keeps_requantizing: Callable[[Node, Node], bool] = field(default=_always, repr=False)
    needs_spare_row: Callable[[Node, int], bool] = field(default=_never, repr=False)
    keeps_constants: Callable[[Node], bool] = field(default=_none, repr=False)
    is_portable: Callable[[Node], bool] = field(default=_none, repr=False)
    skip_advice: Callable[[Node], str] = field(default=_no_advice, repr=False)
    amend: Callable[[Graph, Callable[[Node], Scheme | None]], Mapping[Node, Amendment]] = field(
        default=_as_requested, repr=False
    )

    def __post_init__(self) -> None:
        if not isinstance(self.rules, Registry) or not isinstance(self.table, Table):
            raise QuantizationError(f"{self.name} needs rules=Registry([...]) and table=Table([...]).")
        faults = list(contradictions(self.table))
        names = [scheme.name for scheme in self.schemes]
        if len(set(names)) < len(names) or not names or any(name != name.lower() for name in names):
            faults.append("it needs at least one scheme, each with a lower-case name of its own")
        known = {rule.backend_op for rule in self.rules.values()} | {row.op for row in self.table}
        faults += [
            f"fusions names {op}, which no rule or row does" for op in sorted({*itertools.chain(*self.fusions)} - known)
        ]
        faults += self.fusion_faults(self.rules)
        if faults:
            raise QuantizationError(f"The target {self.name} contradicts itself: {'. Also, '.join(faults)}.")

    def fusion_faults(self, rules: Registry) -> list[str]:
        """Return the reasons why a graph would round inside a fusion, where the backend does not."""
        faults = []
        for first, second in sorted(self.fusions):
            others = [op for op, rule in rules.items() if rule.backend_op == second and op not in _CLAMPS]
            if self.marks_fused and others:
                faults.append(
                    f"the fusion of {first} and {second} needs a clamp as its second op, and {others[0]} is none; "
                    "write the two as a Pattern, or set marks_fused=False"
                )
            if any(OUTPUT in row.ports and row.ports[OUTPUT].fixed for row in self.rows(first)):
                faults.append(f"the fusion of {first} and {second} cannot skip the fixed encoding of {first}; drop one")
        return faults

    def scheme(self, name: str) -> Scheme:
        known = {scheme.name: scheme for scheme in self.schemes}
        if str(name).lower() not in known:
            raise QuantizationError(f"{self.name} has no scheme {name!r}. {suggest(str(name), known)}")
        return known[name.lower()]

    def rows(self, backend_op: str) -> Sequence[Row]:
        return self.table.rows(backend_op) or (self.custom_rows(backend_op) if self.custom_rows else ())
