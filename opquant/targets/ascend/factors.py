"""The arithmetic of FlatQuant: the factors, channel scales and clip ratio under which 4-bit rounding costs least.

Rounding adds white noise in proportion to a token's peak. The noise reaches the outputs through the inverse transform
and whatever follows it. A set of vectors, the *readers*, stands for that path: weight rows and gradients. So the
expected loss is the tokens' mean squared peak times the readers' mean square. This loss is smooth, and far cheaper to
minimize than that of the rounded layer itself.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from opquant.backend import fake_quantize_dynamic
from opquant.steps import has_fast_bfloat16, spreading
from opquant.targets.ascend.ops.kronecker import transform
from opquant.validators import Format

_ALTERNATIONS = 3
_DAMPING = 0.01
_FIRST_ROWS, _ROWS_PER_UPDATE = 1024, 128
_FACTOR_RATE, _SCALE_RATE = 0.07, 0.035  # relative changes per update; half or twice these does about as well
_HEAVIEST = 100.0  # caps a token's weight at this times the median, since one gradient is a noisy measure of it
_CLIPS = tuple(percent / 100 for percent in range(100, 60, -3))  # about 0.75 is best for Gaussian values


@dataclass(frozen=True)
class Rows:
    """A set of vectors, held as directions of unit length and a weight for each."""

    directions: Tensor
    weights: Tensor

    @classmethod
    def of(cls, rows: Tensor, weights: Tensor | None = None) -> "Rows":
        """Split `rows` into directions and weights. By default a row's weight is its squared length."""
        weights = (rows.square().sum(1) if weights is None else weights).double().cpu().nan_to_num(0, 0, 0)
        return cls(functional.normalize(rows, eps=1e-30).nan_to_num(0, 0, 0), weights + (not weights.any()))

    def evened(self) -> "Rows":
        """Return these rows with their weights capped at `_HEAVIEST` times the median of the positive ones."""
        return Rows(self.directions, self.weights.clamp_max(_HEAVIEST * self.weights[self.weights > 0].median()))

    def draw(self, count: int, generator: torch.Generator) -> Tensor:
        return self.directions[torch.multinomial(self.weights, count, True, generator=generator)]


@dataclass(frozen=True)
class Transform:
    """A FlatQuant transform.

    A token is divided by its channels' scales, reshaped to a matrix, and multiplied by `left` and `right` on either
    side.
    """

    log_scales: Tensor
    left: Tensor
    right: Tensor


def start(
    tokens: Rows, readers: Rows, sizes: tuple[int, int], channels: Tensor, count: int, generator: torch.Generator
) -> Transform:
    """Return the transform that is best for Gaussian values, as a start for `descend`.

    `channels` says which of `count` scales each input channel has, or -1 for none.
    """
    data, weights = (rows.draw(_FIRST_ROWS, generator) for rows in (tokens, readers))
    has_scale = channels >= 0
    mean_squares = [
        data.new_zeros(count).index_add(0, channels[has_scale], x.square().mean(0)[has_scale]) for x in (data, weights)
    ]
    ratios = (mean_squares[0] + _DAMPING * mean_squares[0].mean()).log() - (
        mean_squares[1] + _DAMPING * mean_squares[1].mean()
    ).log()
    log_scales = ((ratios - ratios.mean()) / 4).nan_to_num(0, 0, 0)
    scales = spread(log_scales, channels)
    pair = (data / scales).unflatten(1, sizes), (weights * scales).unflatten(1, sizes)
    return Transform(log_scales, *_balanced(*pair, generator))


@torch.enable_grad()
def descend(
    first: Transform, tokens: Rows, readers: Rows, channels: Tensor, updates: int, generator: torch.Generator
) -> Transform:
    """Improve the transform `first` by gradient descent.

    Real tokens are not Gaussian, so their peaks can be lowered further.
    """
    changes = [torch.zeros_like(part).requires_grad_() for part in (first.log_scales, first.left, first.right)]
    rates = [_SCALE_RATE, *(_FACTOR_RATE / math.sqrt(len(factor)) for factor in (first.left, first.right))]
    optimizer = torch.optim.Adam(
        [{"params": [change], "lr": rate} for change, rate in zip(changes, rates, strict=True)], fused=True
    )
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda update: 1 - update / max(updates, 1))

    def changed() -> Transform:
        scales, left, right = changes
        return Transform(first.log_scales + scales, first.left + left @ first.left, first.right + first.right @ right)

    dtype = torch.bfloat16 if has_fast_bfloat16(first.left.device) else torch.float32
    tokens, readers = (Rows(rows.directions.to(dtype), rows.weights) for rows in (tokens, readers))
    for _ in range(updates):
        now, (data, weights) = changed(), (rows.draw(_ROWS_PER_UPDATE, generator) for rows in (tokens, readers))
        scales = spread(now.log_scales, channels)
        values = _in_two_products(data, math.sqrt(len(scales)) / scales, now.left, now.right)
        gains = _in_two_products(weights, scales, now.left.inverse().T, now.right.inverse().T)
        gradients = torch.autograd.grad([values, gains], changes, _slopes(values.detach(), gains.detach()))
        for change, gradient in zip(changes, gradients, strict=True):
            change.grad = gradient.nan_to_num(0, 0, 0).contiguous()
        optimizer.step()
        schedule.step()
    with torch.no_grad():
        return changed()


def best_clip(fitted: Transform, tokens: Rows, channels: Tensor, format: Format, generator: torch.Generator) -> float:
    """Return the clipping ratio that quantizes a sample of the transformed tokens with the least error."""
    values = transform(
        tokens.draw(_FIRST_ROWS, generator) / spread(fitted.log_scales, channels), fitted.left, fitted.right
    )
    return min(_CLIPS, key=lambda clip: float((fake_quantize_dynamic(values, format, clip) - values).norm()))


def noise(
    fitted: Transform,
    tokens: Rows,
    readers: Rows,
    channels: Tensor,
    format: Format,
    clip: float,
    generator: torch.Generator,
) -> float:
    """Estimate how much rounding the transformed tokens adds to the loss."""
    scales, (data, slopes) = (
        spread(fitted.log_scales, channels),
        (rows.draw(_FIRST_ROWS, generator) for rows in (tokens, readers)),
    )
    values = transform(data / scales, fitted.left, fitted.right)
    gains = transform(slopes * scales, fitted.left.inverse().T, fitted.right.inverse().T)
    errors = fake_quantize_dynamic(values, format, clip) - values
    return float(tokens.weights.sum()) * float(errors.square().sum(1).mean() * gains.square().mean())


def spread(log_scales: Tensor, channels: Tensor) -> Tensor:
    """Return the scale of each input channel, which is 1 where `channels` is -1."""
    return functional.pad(log_scales, (0, 1)).exp()[channels]


def _in_two_products(rows: Tensor, scales: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """Return `transform(rows * scales)` in the layout (M, count, N), which avoids one small product per row."""
    matrices = rows.view(-1, len(left), len(right)).transpose(0, 1).contiguous()
    matrices = matrices * scales.view(len(left), 1, -1).to(rows) @ right.to(rows)
    return (left.to(rows) @ matrices.flatten(1)).view_as(matrices)


def _slopes(values: Tensor, gains: Tensor) -> list[Tensor]:
    """Return half the gradients of the loss's logarithm with respect to `values` and `gains`.

    A token's 8-norm approximates its peak after clipping.
    """
    squares = values * values
    sevenths = (squares * values).mul_(squares.mul_(squares))
    eighths = (sevenths * values).sum(0).sum(1, True).float()
    sevenths *= (eighths.pow(-3 / 4) / eighths.pow(1 / 4).sum()).nan_to_num(0, 0, 0).to(values)
    return [sevenths, gains / (gains * gains).sum()]


def _balanced(tokens: Tensor, weights: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Return the two factors that minimize the product of the tokens' and the weights' mean squares.

    `tokens` and `weights` both have the shape (count, M, N).
    """
    left, right = (torch.eye(size).to(tokens) for size in tokens.shape[1:])
    for _ in range(_ALTERNATIONS):
        right = _root((left @ tokens).flatten(0, 1), (left.inverse() @ weights).flatten(0, 1))
        left = _root((tokens @ right).mT.flatten(0, 1), (weights @ right.inverse()).mT.flatten(0, 1))
    spreads = [spreading(len(factor), generator).to(tokens) for factor in (left, right)]
    return spreads[0].T @ left, right @ spreads[1]


def _root(data: Tensor, weights: Tensor) -> Tensor:
    """Return the symmetric P, of determinant 1, that gives `data @ P` and `weights @ inverse(P)` like covariances."""

    def covariance(rows: Tensor) -> Tensor:
        gram = (rows.T @ rows).double()
        return gram + (_DAMPING * gram.diagonal().mean() + 1e-30) * torch.eye(len(gram)).to(gram)

    def power(matrix: Tensor, exponent: float) -> Tensor:
        values, vectors = torch.linalg.eigh(matrix)
        return vectors * (values.log() - values.log().mean()).mul(exponent).exp() @ vectors.T

    root, inverse = power(covariance(data), 0.5), power(covariance(data), -0.5)
    return power(inverse @ power(root @ covariance(weights) @ root, 0.5) @ inverse, 0.5).to(data)
