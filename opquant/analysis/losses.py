"""The losses that the steps minimize. Each compares one output with the float model's.

Each loss gives a noise power and a signal power, whose ratio can be read as an SQNR. A power is a sum or mean of
squares. A loss also gives a random direction: the expected square of an error projected on it is that error's noise
power. The gradient along that direction estimates the Fisher information.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import Tensor

_MOST_VALUES = 2**19  # a larger output is subsampled at an even stride
_MOST_CLASSES = 256  # so many of each row's likeliest classes are compared; all others count as one class
_AT_PADDING = 0.1  # the factor on outputs that are there only to fill the batch

Reference = tuple[Tensor, ...]  # what a loss stores of the float output
Signs = Callable[[], Tensor]  # draws new random signs, in the output's shape


class Sample(Protocol):
    """What a loss needs to know of the inputs: the (row, position) pairs that the model's attention ignores."""

    @property
    def padding(self) -> Tensor | None: ...

    def padding_in(self, positions: torch.Size) -> Tensor | None: ...


@dataclass(frozen=True)
class SquaredError:
    """The squared error of an output. For an integer output, such as indices, it counts the values that differ.

    Values beyond the `limits` are masks, which saturate on purpose and are left out. `gains` broadcast to the output,
    and scale its parts to a common magnitude.
    """

    limits: tuple[float, float] = (-math.inf, math.inf)
    gains: Tensor | None = field(default=None, kw_only=True)

    def reference(self, sample: Sample, output: Tensor) -> Reference:
        low, high = self.limits
        if output.is_floating_point() and (math.isfinite(low) or math.isfinite(high)):
            output = output.masked_fill((output <= low) | (output >= high), math.inf)
        return (self._compared(sample, output).to("cpu", copy=True),)

    def power(self, reference: Reference) -> float:
        (values,) = reference
        return float(values.double().nan_to_num(0, 0, 0).square().sum()) if values.is_floating_point() else len(values)

    def noise(self, reference: Reference, sample: Sample, output: Tensor) -> float:
        (expected,), got = reference, self._compared(sample, output).cpu()
        if expected.shape != got.shape:  # a size that depends on the values
            return self.power(reference)
        if not expected.is_floating_point():
            return float((expected != got).sum())
        return float(torch.where(expected.isfinite(), expected.double() - got, 0).square().sum())

    def direction(self, sample: Sample, output: Tensor, signs: Signs) -> Tensor:
        return self._seen(sample, signs().div_(math.sqrt(_stride(output))))

    def for_training(self, sample: Sample, wanted: Tensor, got: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean squared error over all values, with its gradient, and the mean power of `wanted`."""
        counts = (wanted > self.limits[0]) & (wanted < self.limits[1])
        noise, signal = (SquaredError._seen(self, sample, part.where(counts, 0)) for part in (got - wanted, wanted))
        return noise.square().mean(), signal.square().mean()

    def _seen(self, sample: Sample, output: Tensor) -> Tensor:
        return without_padding(sample, output if self.gains is None else output * self.gains.to(output))

    def _compared(self, sample: Sample, output: Tensor) -> Tensor:
        return self._seen(sample, output.detach()).flatten()[:: _stride(output)]


@dataclass(frozen=True)
class Cosine(SquaredError):
    """The squared error between unit vectors along `axis`, which is twice one minus their cosine."""

    axis: int = -1

    def direction(self, sample: Sample, output: Tensor, signs: Signs) -> Tensor:
        with torch.enable_grad():
            seen = self._seen(sample, leaf := output.detach().requires_grad_())
            return torch.autograd.grad(seen, leaf, signs().div_(math.sqrt(_stride(output))))[0]

    def _seen(self, sample: Sample, output: Tensor) -> Tensor:
        lengths = torch.linalg.vector_norm(output.nan_to_num(0, 0, 0), dim=self.axis, keepdim=True)
        return as_if_pooled(sample, output / lengths.masked_fill(lengths == 0, math.inf))


@dataclass(frozen=True)
class KLDivergence:
    """Twice the KL divergence between the softmaxes along `axis`.

    The signal power is the variance of the float logits under the float softmax. For a small error, twice the
    divergence is the error's variance under that softmax, so only the classes that could win count.
    """

    axis: int = -1
    temperature: float = 1.0

    def reference(self, sample: Sample, output: Tensor) -> Reference:
        logs, classes = self._logs(output).topk(min(output.shape[self.axis], _MOST_CLASSES))
        weights = without_padding(sample, output.new_ones(output.movedim(self.axis, -1).shape[:-1])).square()
        return logs.cpu(), classes.cpu(), weights.flatten().cpu()

    def power(self, reference: Reference) -> float:
        logs, _, weights = (part.double() for part in reference)
        return float((weights * _variances(logs)).nansum())

    def noise(self, reference: Reference, sample: Sample, output: Tensor) -> float:
        logs, classes, weights = reference
        if len(got := self._logs(output)) != len(logs):
            return self.power(reference)
        wanted, got = logs.double(), got.gather(1, classes.to(got.device)).cpu().double()
        others = divergences(*((1 - side.exp().sum(1, keepdim=True)).clamp_min(1e-4).log() for side in (wanted, got)))
        return 2 * float(torch.where(wanted[:, 0].isfinite(), divergences(wanted, got) + others, 0) @ weights.double())

    def for_training(self, sample: Sample, wanted: Tensor, got: Tensor) -> tuple[Tensor, Tensor]:
        """Return twice the mean divergence over all classes, with its gradient, and the mean power of `wanted`."""
        exact, rounded = (
            (logits.movedim(self.axis, -1) / self.temperature).log_softmax(-1) for logits in (wanted, got)
        )
        weights = without_padding(sample, torch.ones_like(exact[..., 0])).square()
        noise = 2 * divergences(exact, rounded.nan_to_num(0, 0))
        return (noise * weights).mean(), (_variances(exact) * weights).mean()

    def direction(self, sample: Sample, output: Tensor, signs: Signs) -> Tensor:
        shares = (output.detach() / self.temperature).softmax(self.axis).nan_to_num_(0)
        drawn = signs().mul_(shares.sqrt())
        drawn.addcmul_(shares, drawn.sum(self.axis, keepdim=True), value=-1)
        return without_padding(sample, drawn.div_(self.temperature))

    def _logs(self, output: Tensor) -> Tensor:
        rows = output.detach().movedim(self.axis, -1).reshape(-1, output.shape[self.axis])
        return (rows if self.temperature == 1 else rows / self.temperature).log_softmax(1)


Loss = SquaredError | KLDivergence


def divergences(wanted: Tensor, got: Tensor) -> Tensor:
    """Return the KL divergence of each row of log-probabilities in `got` from that in `wanted`.

    Each term is at least 0, so a rounding error in the sums of the softmaxes cannot outweigh a small divergence.
    """
    return (torch.where(wanted.isfinite(), wanted.exp() * (wanted - got - 1), 0) + got.exp()).sum(-1)


def padding_in(padding: Tensor | None, positions: torch.Size, may_be_swapped: bool = True) -> Tensor | None:
    """Return the `padding` in the layout of a tensor's leading axes, if they hold just those (row, position) pairs."""
    if padding is None or positions.numel() != padding.numel() or padding.all():
        return None
    is_swapped = may_be_swapped and positions != padding.shape and positions == padding.T.shape
    return (padding.T if is_swapped else padding).reshape(positions)


def without_padding(sample: Sample, output: Tensor) -> Tensor:
    """Return `output` with the positions that all attention ignores scaled down."""
    padding = sample.padding_in(output.shape[:2])
    if padding is None or output.dim() < 2 or not output.is_floating_point() or not padding.any():
        return output
    return output * torch.where(padding.reshape(*padding.shape, *[1] * (output.dim() - 2)), _AT_PADDING, 1.0).to(output)


def as_if_pooled(sample: Sample, tokens: Tensor) -> Tensor:
    """Return `tokens` with their mean added to each, and with the padding scaled down as by `without_padding`.

    An encoder's token vectors are often averaged. That removes most of their own errors, and none of the shared one.
    """
    padding = sample.padding
    if padding is not None and tokens.dim() == 3 and padding.shape == tokens.shape[:2] and not padding.all():
        padding = padding[..., None].to(tokens.device)
        mean = tokens.masked_fill(padding, 0).sum(1, keepdim=True) / (~padding).sum(1, keepdim=True).clamp_min(1)
        tokens = tokens + mean * ~padding
    return without_padding(sample, tokens)


def _variances(logs: Tensor) -> Tensor:
    """Return the variance of each row of log-probabilities under its own softmax."""
    shares, logs = logs.softmax(-1), logs.nan_to_num(0, 0, 0)
    return (shares * (logs - (shares * logs).sum(-1, keepdim=True)).square()).sum(-1)


def _stride(output: Tensor) -> int:
    """Return the stride at which a large output is subsampled."""
    stride = math.ceil(output.numel() / _MOST_VALUES) or 1
    while math.gcd(stride, output.numel() or 1) > 1:  # or some channels would never be seen
        stride += 1
    return stride
