"""The result of `diagnose`, and how it prints."""

import json
from dataclasses import dataclass

import pydantic

from opquant.api.recipe import NODE
from opquant.core import diagnostics

_SHOWN = 8  # ops that are printed


@dataclass(frozen=True)
class Layer:
    """The errors of one op. They are SQNRs in decibels, so lower is worse.

    `own` is the SQNR of the op's result from exact inputs. `weights` and `activations` are the same with only those
    rounded. `accumulated` is the result's SQNR in the quantized model. `clipped` is the share of values beyond the op's
    ranges, and `share` estimates the op's part of the outputs' error. `dead_channels` counts the result's channels that
    vary in float, but by less than two steps.
    """

    node: str
    module: str
    own: float
    weights: float
    activations: float
    accumulated: float
    clipped: float
    share: float
    dead_channels: int = 0


@dataclass(frozen=True)
class Change:
    """A suggested scheme for some nodes.

    `gain` is how many decibels the outputs gain if the rounding that the scheme refines is left out altogether.
    """

    layer: Layer
    nodes: dict[str, str]
    gain: float


@dataclass(frozen=True)
class Setting:
    """Arguments of `quantize`, and the outputs' SQNR with them."""

    scheme: str
    effort: str
    decibels: float

    def __str__(self) -> str:
        return f"scheme={self.scheme!r}, effort={self.effort!r}"


@pydantic.with_config(ser_json_inf_nan="strings")
@dataclass(frozen=True)
class Diagnosis:
    """The result of `diagnose`. `decibels` is the outputs' SQNR, and `layers` lists the ops, the costliest first.

    `departure` names the first op at which the program differs from the graph, if a program was given and differs.
    `advice` reports dead channels, and says if the `changes` are not enough. In that case `setting` is the cheapest
    setting for the whole model that was measured to be enough, or else the best, if it beats the changes.
    """

    decibels: float
    layers: tuple[Layer, ...]
    changes: tuple[Change, ...]
    departure: tuple[str, str] | None = None  # the node and the module
    notes: tuple[str, ...] = ()
    advice: tuple[str, ...] = ()
    setting: Setting | None = None

    @property
    def overrides(self) -> dict[str, str]:
        """The suggested changes, as the `overrides=` argument of `quantize`."""
        return {NODE + node: scheme for change in self.changes[::-1] for node, scheme in change.nodes.items()}

    @property
    def recipe_lines(self) -> str:
        """The suggested changes, as the text of a recipe's `[nodes]` table."""
        lines: dict[str, str] = {}
        for change in self.changes:
            why = f"{json.dumps(change.layer.module or change.layer.node)} gains up to {change.gain:.1f} dB"
            for node, scheme in change.nodes.items():
                lines.setdefault(node, f'{json.dumps(node)} = "{scheme}"  # {why}')
        return "\n".join(["[nodes]", *lines.values()]) if lines else ""

    def to_json(self) -> str:
        return pydantic.TypeAdapter(Diagnosis).dump_json(self, indent=1).decode()

    def __str__(self) -> str:
        lines = (
            [f"The program first departs from the graph at {diagnostics.place(*self.departure)}."]
            if self.departure
            else []
        )
        lines += [f"The outputs are {self.decibels:.1f} dB from float.", *self.notes]
        lines.append("share     own  weights   activ.   accum.  clipped  (dB; lower is worse)")
        for layer in self.layers[:_SHOWN]:
            levels = "".join(
                f"{level:9.1f}" for level in (layer.own, layer.weights, layer.activations, layer.accumulated)
            )
            lines.append(
                f"{layer.share:4.0%}{levels}{layer.clipped:9.2%}  {diagnostics.place(layer.node, layer.module)}"
            )
        pasted = ["For quantize:", f"overrides={self.overrides}", "For the recipe:", self.recipe_lines]
        return "\n".join([*lines, *self.advice, *(pasted if self.changes else [])])

    __repr__ = __str__
