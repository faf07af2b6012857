"""How far a model's outputs are from the float model's."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from opquant.accuracy.samples import Sample
from opquant.core.team import Team

# Of a larger output, such as a language model's logits, evenly spread values stand for all.
_MOST_VALUES = 2**19
_AT_PADDING = 0.1  # the factor on outputs that are there only to fill the batch


class Reference:
    """The float model's outputs on some samples. Each output counts alike, however large or loud it is."""

    def __init__(self, samples: Sequence[Sample], outputs_of: Callable[[Sample], Sequence[Tensor]], team: Team) -> None:
        self._samples = samples
        self._team = team
        self._outputs = list(team.map(lambda sample: [_scored(sample, each) for each in outputs_of(sample)], samples))
        self._powers = [sum(map(_power, each)) or 1.0 for each in zip(*self._outputs, strict=True)]

    def error(self, outputs_of: Callable[[int], Sequence[Tensor]]) -> float:
        """The mean, over the outputs, of noise power over signal power. For indices: the share that differ."""

        def noise(index: int) -> float:
            sample, each = self._samples[index], zip(self._outputs[index], outputs_of(index), self._powers, strict=True)
            return sum(_noise(expected, _scored(sample, got)) / power for expected, got, power in each)

        total = sum(self._team.map(noise, range(len(self._samples))))
        return total / max(len(self._powers), 1) if math.isfinite(total) else math.inf

    def emphasis(self, sample: Sample, outputs: Sequence[Tensor]) -> list[Tensor | float]:
        """The root of what a unit of squared error in each output adds to `error`, were all samples like this one.

        `outputs` may be only the first of those that are compared.
        """
        return [
            _emphasis(sample, output) * math.sqrt(len(self._samples) / (power * len(self._powers) * _stride(output)))
            for output, power in zip(outputs, self._powers, strict=False)
        ]


def decibels(error: float) -> float:
    return -10 * math.log10(error) if error else math.inf


def _stride(output: Tensor) -> int:
    stride = math.ceil(output.numel() / _MOST_VALUES) or 1
    while math.gcd(stride, output.numel() or 1) > 1:  # or some channels would never be seen
        stride += 1
    return stride


def _emphasis(sample: Sample, output: Tensor) -> Tensor | float:
    padding = sample.padding_in(output.shape[:2])
    if padding is None or output.dim() < 2:
        return 1.0
    return torch.where(padding, _AT_PADDING, 1.0).reshape(*padding.shape, *[1] * (output.dim() - 2))


def _scored(sample: Sample, output: Tensor) -> Tensor:
    output = output.detach() * _emphasis(sample, output) if output.is_floating_point() else output
    return output.flatten()[:: _stride(output)].clone()


def _power(output: Tensor) -> float:
    return float(output.double().nan_to_num(0, 0, 0).square().sum()) if output.is_floating_point() else output.numel()


def _noise(expected: Tensor, got: Tensor) -> float:
    if expected.shape != got.shape:  # a size that depends on the values
        return _power(expected)
    if not expected.is_floating_point():
        return float((expected != got).sum())
    return float(torch.where(expected.isfinite(), expected.double() - got, 0).square().sum())
