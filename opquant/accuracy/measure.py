"""How far a model's outputs are from the float model's."""

import math
from collections.abc import Callable, Container, Sequence

import torch
from torch import Tensor

from opquant.accuracy.samples import Sample
from opquant.core.team import Team

# Of a larger output, such as a language model's logits, evenly spread values stand for all.
_MOST_VALUES = 2**19
_AT_PADDING = 0.1  # the factor on outputs that are there only to fill the batch


class Reference:
    """The float model's outputs on some samples. Each output counts alike, however large or loud it is.

    `poolable` holds the indices of the outputs that may be pooled; see `stressed`.
    """

    def __init__(
        self,
        samples: Sequence[Sample],
        outputs_of: Callable[[Sample], Sequence[Tensor]],
        team: Team,
        poolable: Container[int],
    ) -> None:
        self._poolable = poolable
        self._samples = samples
        self._team = team
        self._outputs = list(team.map(lambda sample: self._scored(sample, outputs_of(sample)), samples))
        self._powers = [sum(map(_power, each)) or 1.0 for each in zip(*self._outputs, strict=True)]

    def error(self, outputs_of: Callable[[int], Sequence[Tensor]]) -> float:
        """The mean, over the outputs, of noise power over signal power. For indices: the share that differ."""

        def noise(index: int) -> float:
            each = zip(
                self._outputs[index], self._scored(self._samples[index], outputs_of(index)), self._powers, strict=True
            )
            return sum(_noise(expected, got) / power for expected, got, power in each)

        total = sum(self._team.map(noise, range(len(self._samples))))
        return total / max(len(self._powers), 1) if math.isfinite(total) else math.inf

    def projection(self, sample: Sample, outputs: Sequence[Tensor]) -> list[Tensor | None]:
        """A random direction for each float output. Along it, an error's expected square is what it adds to `error`.

        That is, were all samples like this one. `outputs` may be only the first of those that are compared.
        """
        generator = sample.generator("projection")

        def direction(index: int, output: Tensor) -> Tensor | None:
            signs = 2 * torch.randint(2, output.shape, generator=generator, dtype=torch.int8) - 1
            weight = math.sqrt(len(self._samples) / (self._powers[index] * len(self._powers) * _stride(output)))
            return (
                stressed(sample, signs.to(output), index in self._poolable) * weight
                if output.is_floating_point()
                else None
            )

        return [direction(*each) for each in enumerate(outputs)]

    def _scored(self, sample: Sample, outputs: Sequence[Tensor]) -> list[Tensor]:
        return [
            stressed(sample, output.detach(), index in self._poolable).flatten()[:: _stride(output)].clone()
            for index, output in enumerate(outputs)
        ]


def stressed(sample: Sample, output: Tensor, poolable: bool) -> Tensor:
    """An output with its padding turned down and, if `poolable`, what all its tokens share turned up.

    An encoder's token vectors are often averaged. That removes most of their own errors, and none of the shared one.
    """
    padding = sample.padding_in(output.shape[:2])
    if padding is None or output.dim() < 2 or not output.is_floating_point():
        return output
    padding = padding.reshape(*padding.shape, *[1] * (output.dim() - 2))
    if poolable and output.dim() == 3 and sample.padding is not None and sample.padding.shape == output.shape[:2]:
        mean = output.masked_fill(padding, 0).sum(1, keepdim=True) / (~padding).sum(1, keepdim=True).clamp_min(1)
        output = output + mean * ~padding
    return output * torch.where(padding, _AT_PADDING, 1.0)


def decibels(error: float) -> float:
    return -10 * math.log10(error) if error else math.inf


def _stride(output: Tensor) -> int:
    stride = math.ceil(output.numel() / _MOST_VALUES) or 1
    while math.gcd(stride, output.numel() or 1) > 1:  # or some channels would never be seen
        stride += 1
    return stride


def _power(output: Tensor) -> float:
    return float(output.double().nan_to_num(0, 0, 0).square().sum()) if output.is_floating_point() else output.numel()


def _noise(expected: Tensor, got: Tensor) -> float:
    if expected.shape != got.shape:  # a size that depends on the values
        return _power(expected)
    if not expected.is_floating_point():
        return float((expected != got).sum())
    return float(torch.where(expected.isfinite(), expected.double() - got, 0).square().sum())
