"""The ways in which a backend may differ from the usual accelerator."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch.fx import Graph, GraphModule, Node

from opquant.core.provenance import module_path
from opquant.core.schemes import Scheme


class Amendment(NamedTuple):
    """The scheme that a node needs in place of the one requested, with `None` for float, and why.

    An `optional` one is only better than the default. It makes a note and no warning, and yields to any selector.
    """

    scheme: Scheme | None
    reason: str
    optional: bool = False

    def override(self, node: Node) -> str:
        """Return the `overrides=` argument that asks for this scheme at `node`, as source text."""
        return f"overrides={{{module_path(node)!r}: {self.scheme and self.scheme.name!r}}}"


def _as_requested(graph: Graph, scheme_of: Callable[[Node], Scheme | None]) -> Mapping[Node, Amendment]:
    return {}


def _always(*_: object) -> bool:
    return True


def _never(*_: object) -> bool:
    return False


def _none(module: GraphModule) -> Iterable[Node]:
    return ()


def _no_advice(node: Node) -> str:
    return ""


@dataclass(frozen=True, kw_only=True)
class Quirks:
    """The fields of a `Target` that few backends set. The defaults fit an integer accelerator beside a CPU.

    Attributes:
        runs_float: whether the backend runs floats as well as integers. It then takes the ops that have no rule whole,
            and loses nothing by that.
        lacking: returns the ops of a rewritten graph that the backend cannot run at all, if it has no CPU to fall back
            on. A model with such an op is refused before it is calibrated.
        is_portable: counts the portable ops of ExecuTorch that a float op becomes, if the backend `runs_float`.
        choose_schemes: returns the ops that get another scheme than "8a8w" when the user names none, with the reasons.
        floats_gates: whether the gate of an equalized hardswish or SiLU is faster in float than in integers.
        float_type: the type of a port without a format. An op without a row runs in the CPU's float32.
        marks_fused: whether q and dq nodes still stand inside a fusion.
        finish: edits each converted graph in place, for a toolchain that needs marks or some ops taken apart.
        keeps_requantizing: tells whether the compiler honours a bare `q, dq, q, dq` between a tensor and its reader.
            Where it does not, a cast carries the requantization.
        needs_spare_row: tells whether a lookup misreads the last row of a constant table of so many bits.
        skip_advice: returns advice on keeping a float op off the chip, for scripts that lower by themselves.
        amend: enforces the limits that no row can hold, such as those among layers that the backend's loader joins.
        keeps_constants: tells whether the backend loads an op's constants from elsewhere, so no step may rotate them.
        keeps_ops: whether the backend rebuilds the model from its own modules, so no step may fold or add their ops.
        takes_only_codes: whether the backend takes nothing but the weights' codes and scales, so that no step may
            change the graph or a bias.
        tied_bits: the widths at which a table and a linear layer can read one stored tensor, so steps keep them tied.
        spare_activations: limits the tensors that tuning may add, as a share of the elements of all the others.
    """

    runs_float: bool = field(default=False, repr=False)
    lacking: Callable[[GraphModule], Iterable[Node]] = field(default=_none, repr=False)
    is_portable: Callable[[Node], int] = field(default=_never, repr=False)
    choose_schemes: Callable[[Graph], Mapping[Node, Amendment]] | None = field(default=None, repr=False)
    floats_gates: bool = field(default=False, repr=False)
    float_type: torch.dtype = field(default=torch.float32, repr=False)
    marks_fused: bool = field(default=True, repr=False)
    finish: Callable[[GraphModule], None] | None = field(default=None, repr=False)
    keeps_requantizing: Callable[[Node, Node], bool] = field(default=_always, repr=False)
    needs_spare_row: Callable[[Node, int], bool] = field(default=_never, repr=False)
    skip_advice: Callable[[Node], str] = field(default=_no_advice, repr=False)
    amend: Callable[[Graph, Callable[[Node], Scheme | None]], Mapping[Node, Amendment]] = field(
        default=_as_requested, repr=False
    )
    keeps_constants: Callable[[Node], bool] = field(default=_never, repr=False)
    keeps_ops: bool = field(default=False, repr=False)
    takes_only_codes: bool = field(default=False, repr=False)
    tied_bits: tuple[int, ...] = field(default=(), repr=False)
    spare_activations: float = field(default=1.0, repr=False)
