"""Encodings: a pure function of a blueprint, its calibration, the constants and what the algorithms chose."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from types import MappingProxyType

import torch
from torch import Tensor

from opquant.calibration.blueprint import Activation, Bias, Blueprint, Dynamic, Tie, Weight
from opquant.calibration.ranges import Range, Ranges
from opquant.calibration.statistics import Calibration
from opquant.core.formats import Encoding, Format
from opquant.core.scales import bias_encoding, bias_floor, bias_limit, weight_codes, weight_encoding


@dataclass(frozen=True, eq=False)
class Rounded:
    """The scales and codes that an algorithm has chosen for a weight."""

    encoding: Encoding
    codes: Tensor

    def __deepcopy__(self, memo: dict[int, object]) -> "Rounded":
        return self


# What an algorithm may choose: a range or a whole encoding for a tie, `Rounded` for a weight, and a tensor to add to a
# bias. For a dynamic operand, it is the share of each token's largest value that the range holds.
Choice = Range | Encoding | Rounded | Tensor | float
Choices = Mapping[str, Choice]
Fitted = dict[tuple[str, Format], Encoding]


class Encodings:
    """An immutable mapping from a point's name to its encoding, which is computed on first use.

    To try other choices, make a new mapping with `choosing`. `constant` returns the float values at a point. `fitted`
    caches the weights' default scales, which are slow to find. It may be shared as long as the weights stay the same.
    """

    def __init__(
        self,
        blueprint: Blueprint,
        calibration: Calibration,
        constant: Callable[[str], Tensor],
        choices: Choices = MappingProxyType({}),
        fitted: Fitted | None = None,
    ) -> None:
        self.blueprint, self.ranges, self.choices = blueprint, Ranges(blueprint, calibration), choices
        self._constant = constant
        self._fitted = {} if fitted is None else fitted
        self._known: dict[str, Encoding] = {}

    def choosing(self, choices: Choices) -> "Encodings":
        """Return a copy in which `choices` replace all present choices."""
        other = copy.copy(self)
        other.choices, other._known = choices, {}
        return other

    def __getitem__(self, name: str) -> Encoding:
        """Return the encoding of a point or a tie. Its scales are on the CPU."""
        point = self.blueprint.points[name]
        name = point.tie if isinstance(point, Activation) else name
        if name not in self._known:
            match point:
                case Activation():
                    self._known[name] = self._of_tie(self.blueprint.ties[name])
                case Weight():
                    self._known[name] = self._of_weight(point)
                case Bias(input=str(source), weight=str(weight)):
                    self._known[name] = Encoding(point.format, self[weight].channel_scale * float(self[source].scale))
                case Bias():
                    self._known[name] = bias_encoding(point.format, self.bias(name))
                case Dynamic():
                    self._known[name] = Encoding(point.format, torch.ones(()))
        return self._known[name]

    def static(self) -> dict[str, Encoding]:
        """Return the encodings of all points that are integers with static scales, by name."""
        points = self.blueprint.points.values()
        return {
            point.name: self[point.name]
            for point in points
            if isinstance(point, Activation | Weight)
            or (isinstance(point, Bias) and (point.input or point.format.own_scale))
        }

    def codes(self, name: str) -> Tensor:
        """Return the integer codes of the constant at the point `name`."""
        encoding, chosen = self[name], self.choices.get(name)
        match self.blueprint.points[name]:
            case Weight() if isinstance(chosen, Rounded) and chosen.encoding is encoding:
                return chosen.codes
            case Weight():
                return weight_codes(encoding, self._wanted(name))
            case Bias():
                return encoding.quantize(self.bias(name))
        return encoding.quantize(self._constant(name))

    def bias(self, name: str) -> Tensor:
        """Return a bias's float values, with its chosen correction added."""
        return self._constant(name).cpu() + self.offset(name)

    def offset(self, bias: str) -> Tensor:
        """Return the correction that was chosen for a bias, or zero."""
        chosen = self.choices.get(bias)
        return chosen if isinstance(chosen, Tensor) else torch.zeros(())

    def clip(self, name: str) -> float:
        """Return the share of each token's largest value that a dynamic operand's range holds."""
        chosen = self.choices.get(name)
        return chosen if isinstance(chosen, float) else 1.0

    def floor(self, weight: Weight) -> Tensor | None:
        """Return each channel's smallest accumulator scale at which all biases of `weight` fit their formats."""
        biases = (self.blueprint.points[name] for name in weight.biases)
        floors = [
            bias_floor(self.bias(bias.name), float(self[bias.input].scale), bias_limit(bias.format))
            for bias in biases
            if isinstance(bias, Bias) and bias.input
        ]
        return torch.stack(floors).amax(0) if floors else None

    def _of_tie(self, tie: Tie) -> Encoding:
        if isinstance(pinned := self.choices.get(tie.name), Encoding):
            return pinned
        unfloored, ties = self._unfloored(tie), self.blueprint.ties
        floor = max((float(self._unfloored(ties[other]).scale) * factor for other, factor in tie.floors), default=0.0)
        if tie.steps_of is not None:
            floor = max(floor, float(self[tie.steps_of].scale))
        return (
            unfloored
            if tie.fixed is not None or floor <= unfloored.scale
            else replace(unfloored, scale=torch.tensor(floor))
        )

    def _unfloored(self, tie: Tie) -> Encoding:
        """Return a tie's encoding before other ties raise its scale."""
        chosen = self.choices.get(tie.name)
        if isinstance(chosen, Encoding):
            return chosen
        return self.ranges.encoding(tie, chosen if isinstance(chosen, tuple) else None)

    def _of_weight(self, weight: Weight) -> Encoding:
        key, chosen = (weight.name, weight.format), self.choices.get(weight.name)
        if not isinstance(chosen, Rounded) and key not in self._fitted:
            self._fitted[key] = weight_encoding(weight.format, self._constant(weight.name)).to("cpu")
        preferred, floor = chosen.encoding if isinstance(chosen, Rounded) else self._fitted[key], self.floor(weight)
        if floor is None or (preferred.channel_scale >= floor).all():
            return preferred
        return weight_encoding(weight.format, self._wanted(weight.name), floor).to("cpu")

    def _wanted(self, name: str) -> Tensor:
        """Return the float values to round for a weight: those of its chosen codes, or else the original ones."""
        chosen = self.choices.get(name)
        return chosen.encoding.dequantize(chosen.codes) if isinstance(chosen, Rounded) else self._constant(name)
