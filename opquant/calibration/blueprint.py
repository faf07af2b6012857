"""A blueprint: the points at which a graph is quantized, and how their encodings depend on each other.

It is the part of a plan that holds names instead of nodes, so it can be copied with a prepared model.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from opquant.calibration.masks import Fill, MaskPath, Softmax
from opquant.calibration.methods import LEAST_ERROR, Adjusted, Percentile
from opquant.core import diagnostics
from opquant.core.demand import Role
from opquant.core.diagnostics import Diagnostic, Kind
from opquant.core.formats import Encoding, Float, Format

_WIDEST_CLIPPED = 8  # above this width any clipping costs more than it saves in rounding


@dataclass(frozen=True)
class Point:
    """One tensor, as an op writes it or as one op reads it. `node` and `module` say where the user finds it."""

    name: str
    node: str
    module: str
    format: Format | Float

    @property
    def place(self) -> str:
        return diagnostics.place(self.node, self.module)

    def finding(self, kind: Kind, reason: str, remedy: str) -> Diagnostic:
        return Diagnostic(self.node, self.module, reason, remedy, kind)


@dataclass(frozen=True)
class Activation(Point):
    """A point that takes the encoding of its `tie`.

    If it `is_source`, its values count toward the tie's range. Otherwise it only repeats values of other points of the
    tie.
    """

    format: Format
    role: Role
    tie: str
    is_source: bool
    is_constant: bool
    is_input: bool
    needs_cast: bool  # whether requantizing takes a cast, because lowering would drop a bare pair of q and dq
    softmaxes: tuple[str, ...]  # the names of the softmaxes that read it
    needs_spare_row: bool = False


@dataclass(frozen=True)
class Dynamic(Point):
    """An operand whose scales are computed at run time."""

    format: Format


@dataclass(frozen=True)
class Weight(Point):
    """A layer's weight, which all calls of that layer share.

    Each call has a bias of its own. `biases` names the ones that are integers at the accumulator's scale.
    """

    format: Format
    role: Role
    biases: tuple[str, ...] = ()


@dataclass(frozen=True)
class Bias(Point):
    """A layer's bias. If it names an `input` and a `weight`, its scale is the product of theirs.

    Otherwise it has a scale of its own.
    """

    format: Format
    input: str | None = None
    weight: str | None = None


@dataclass(frozen=True)
class Floating(Point):
    """A tensor in the backend's own floating point, which is observed only to detect overflow.

    If it `may_hold_mask`, its negative values are allowed to overflow.
    """

    format: Float
    may_hold_mask: bool


@dataclass(frozen=True)
class Tie:
    """A set of activations with one encoding, whose range covers the points in `sources`.

    With `fixed`, the data is only checked against that encoding. With `exact`, no observed value is clipped. The scale
    is at least that of each tie in `floors` times its factor, and at least that of the tie `steps_of`.
    """

    name: str
    format: Format
    method: Adjusted
    sources: tuple[str, ...]
    fixed: Encoding | None = None
    min_scale: float = 0.0
    exact: bool = False
    is_angle: bool = False  # a sine or cosine reads it
    floors: tuple[tuple[str, float], ...] = ()
    steps_of: str | None = None
    mask: MaskPath | None = None
    fill: Fill | None = None
    factor_of: str | None = None  # if this is a huge constant, the tie of its product with what may be flags
    bounds: tuple[float, float] = (-math.inf, math.inf)  # the limits of the clamps that produce all its values
    matters: tuple[float, float] = (-math.inf, math.inf)  # no reader tells apart values beyond these bounds

    @property
    def needs_histogram(self) -> bool:
        method = self.method.method
        clips = method == LEAST_ERROR and self.format.bits <= _WIDEST_CLIPPED and not self.exact
        return (clips or isinstance(method, Percentile)) and self.mask is None and self.fixed is None

    @property
    def limits(self) -> tuple[float, float]:
        """The low and the high threshold at or beyond which a value may be a mask."""
        rule = self.mask or self.fill
        return rule.limits if rule else (-math.inf, math.inf)


@dataclass(frozen=True, eq=False)
class Blueprint:
    """The points and ties of a plan, by name. It holds no nodes, so all copies of a graph share it."""

    points: Mapping[str, Point]
    ties: Mapping[str, Tie]
    softmaxes: Mapping[str, Softmax]

    def __deepcopy__(self, memo: dict[int, object]) -> "Blueprint":
        return self

    @cached_property
    def activations(self) -> dict[str, Activation]:
        return {name: point for name, point in self.points.items() if isinstance(point, Activation)}

    @cached_property
    def watched(self) -> dict[str, str]:
        """The key in `Calibration.tensors` of each point that needs statistics, by the point's name.

        Points that see the same values have the same key, in this plan and in any other for the same graph.
        """
        keys = {name: point.node for name, point in self.points.items() if isinstance(point, Floating)}
        for name, point in self.activations.items():
            tie = self.ties[point.tie]
            left_out = f" {tie.limits} {tie.mask is None}" if tie.mask or tie.fill else ""
            keys |= {name: (name if point.is_constant else point.node) + left_out} if point.is_source else {}
        return keys

    def sources(self, tie: Tie) -> list[Activation]:
        return [self.activations[name] for name in tie.sources]
