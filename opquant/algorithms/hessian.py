"""The arithmetic of GPTQ: a layer's Hessian, its damping, and rounding with error feedback.

Every tensor's first axis holds independent groups of columns.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from opquant.core.formats import Format
from opquant.engine.thresholds import CLEAR_GAIN

Pick = Callable[[Tensor], Tensor]

ROWS_PER_COLUMN = 14  # fitting n columns to 14 n rows adds a fourteenth to the error, which is 0.3 dB
DAMPINGS = (0.01, 0.1, 1.0, 10.0)  # from GPTQ's own, for ample data, to one that nearly turns the feedback off
_BETWEEN = 0.3  # the damping where the two middle ones do about equally well
_SEPARATIONS = (0.0, 0.5)  # the candidates for how far a conv's Hessian moves towards a Kronecker product
_MOST_COHERENCE = 0.8  # the taps of a kernel never read quite the same, least of all on a small map
_PROBES = 32  # random noise vectors with which a damping is scored; all dampings get the same, so few will do
_COLUMNS_AT_ONCE = 32  # that are rounded one by one; the errors of the others reach them in one product
_TILE = 384  # columns; large enough for a fast product, and small enough to skip most of one triangle


@dataclass
class Moments:
    """Weighted sums over rows of a layer's quantized input. `hessian` is the Hessian of the layer's squared error.

    To refit a layer, `missed` sums the wanted result minus what its float weights give on those rows, and `cross` sums
    the products of that difference with the inputs.
    """

    count: float
    inputs: Tensor  # (groups, columns)
    hessian: Tensor  # (groups, columns, columns)
    missed: Tensor  # (groups, outputs), with no outputs unless it is refitted
    cross: Tensor  # (groups, outputs, columns)

    @classmethod
    def of(cls, inputs: Tensor, missed: Tensor, weights: Tensor) -> "Moments":
        weighted = inputs * weights[:, None]
        return cls(
            float(weights.sum()), weighted.sum(1), gram(inputs, weighted), weights @ missed, missed.mT @ weighted
        )

    def __add__(self, other: "Moments") -> "Moments":
        return Moments(*(mine + theirs for mine, theirs in zip(vars(self).values(), vars(other).values(), strict=True)))

    def centred(self) -> "Moments":
        """Return the moments about the means. They are what the weights must fit once a bias has absorbed the means."""
        mean = self.inputs[:, None] / (self.count or 1)
        hessian = torch.baddbmm(self.hessian, self.inputs[..., None], mean, alpha=-1)
        cross = self.cross - self.missed[..., None] * mean
        return Moments(self.count, torch.zeros_like(self.inputs), hessian, torch.zeros_like(self.missed), cross)

    def cost(self, change: Tensor, outputs: slice) -> Tensor:
        """Return how much a change to the weights of some outputs adds to the squared error."""
        return ((change @ self.hessian - 2 * self.cross[:, outputs]) * change).sum()


def gram(rows: Tensor, weighted: Tensor) -> Tensor:
    """Return `rows.mT @ weighted`, which must be symmetric, for little more than half the work."""
    product = rows.new_empty(len(rows), rows.shape[2], rows.shape[2])
    for start in range(0, rows.shape[2], _TILE):
        stop = start + _TILE
        product[:, start:stop, :stop] = rows[..., start:stop].mT @ weighted[..., :stop]
        product[:, :start, start:stop] = product[:, start:stop, :start].mT
    return product


def damped(hessian: Tensor, damping: float, in_place: bool = False) -> Tensor:
    """Return the Hessian with damping added to its diagonal.

    The damping follows each column's own power, so that a few large columns do not overwhelm the rest.
    """
    powers = hessian.diagonal(0, 1, 2).clamp_min(0)
    usual = torch.maximum(powers.median(1, keepdim=True).values, powers.mean(1, keepdim=True) * 1e-4)
    result = hessian if in_place else hessian.clone()
    result.diagonal(0, 1, 2).add_((powers + usual.masked_fill(usual == 0, 1)) * (damping / 2))
    return result


def regularized(hessian: Tensor, taps: int, separation: float, damping: float, coherence: float = 0.0) -> Tensor:
    """Return the Hessian to round a layer by, regularized so that it also suits inputs that it was not summed over.

    A conv's Hessian is near the Kronecker product of a matrix for its channels and one for its taps, and a little data
    determines those two. `separation` moves it towards that product. `damping` weakens the correlations between
    channels, and those between taps by less the more channels there are. `coherence` stresses what all taps have in
    common, since that remains where the errors at neighbouring positions add up further down the graph.
    """
    if taps == 1:
        return damped(hessian, damping)
    blocks = hessian.unflatten(2, (-1, taps)).unflatten(1, (-1, taps))
    by_channel, by_tap = blocks.diagonal(0, 2, 4).sum(-1), blocks.diagonal(0, 1, 3).sum(-1)
    by_tap /= by_tap.diagonal(0, 1, 2).sum(-1).clamp_min(1e-30)[:, None, None]
    doubted, coherence = damped(by_channel, damping), min(coherence, _MOST_COHERENCE)
    result = hessian * ((1 - separation) * (1 - coherence))
    _add_kronecker(result, (doubted - (1 - separation) * by_channel) * (1 - coherence), by_tap)
    if coherence:
        common = torch.nn.functional.normalize(by_tap.diagonal(0, 1, 2), dim=1)  # less of a tap that reads padding
        _add_kronecker(result, doubted * coherence, common[:, :, None] * common[:, None])
    return damped(result, max(damping / by_channel.shape[1], DAMPINGS[0]), in_place=True)


def _add_kronecker(total: Tensor, outer: Tensor, inner: Tensor) -> None:
    """Add the Kronecker product of `outer` and `inner` to `total`, in place.

    It works on whole rows, which is several times as fast as broadcasting over the few taps.
    """
    wide = outer.repeat_interleave(inner.shape[2], 2)[:, :, None], inner.repeat(1, 1, outer.shape[2])[:, None]
    total.unflatten(1, (outer.shape[1], -1)).addcmul_(*wide)


def factor(hessian: Tensor) -> Tensor:
    """Return the lower Cholesky factor. A group that is too ill-conditioned for one is treated as uncorrelated."""
    lower, failed = torch.linalg.cholesky_ex(hessian.mT)  # symmetric, and in the layout that LAPACK wants
    if failed.any():
        lower[failed > 0] = torch.diag_embed(hessian.diagonal(0, 1, 2).abs().clamp_min(1e-30).sqrt())[failed > 0]
    return lower


class Damping(NamedTuple):
    """How strongly a layer's moments are regularized. See `regularized` and `refit`."""

    ridge: float | None  # for refitting the weights, if that pays
    separation: float  # how far a conv's Hessian is shrunk towards a Kronecker product, from 0 to 1
    damping: float  # what is added to the diagonal, relative to it


def choose_damping(
    fit: Moments, check: Moments | None, taps: int, generator: torch.Generator, tries_ridges: bool = True
) -> Damping:
    """Return the regularization under which the moments of `fit` do best on those of `check`."""
    separations = _SEPARATIONS if 1 < taps < fit.hessian.shape[1] else _SEPARATIONS[:1]
    if check is None:
        return Damping(None, separations[-1], DAMPINGS[-2])
    noise = torch.randn(len(fit.hessian), _PROBES, fit.hessian.shape[1], generator=generator).to(fit.hessian)
    refits: dict[float | None, float] = {None: 0.0}
    outputs = slice(None, None, max(fit.cross.shape[1] // 1024, 1))
    for ridge in DAMPINGS if tries_ridges and fit.cross.any() else ():
        refits[ridge] = float(check.cost(refit(fit, ridge, outputs), outputs))

    @functools.cache
    def error(separation: float, index: int) -> float:
        lower = factor(regularized(fit.hessian, taps, separation, DAMPINGS[index]))
        # Feedback shapes white rounding noise into this.
        shaped = torch.linalg.solve_triangular(lower, noise * lower.diagonal(0, 1, 2)[:, None], upper=False, left=False)
        return float(((shaped @ check.hessian) * shaped).sum())

    # The error has one minimum over the dampings, and each try costs a factorization.
    error_at = functools.partial(error, separations[-1])
    index, other = (1, 2) if error_at(1) <= error_at(2) else (2, 1)
    if not (is_between := error_at(index) >= CLEAR_GAIN * error_at(other)):
        index = min(index, 2 * index - other, key=error_at)
    separation = min(separations, key=lambda candidate: error(candidate, index))
    return Damping(min(refits, key=refits.__getitem__), separation, _BETWEEN if is_between else DAMPINGS[index])


def refit(moments: Moments, ridge: float, outputs: slice = slice(None)) -> Tensor:
    """Return the change to the weights that best makes up for the errors in their input."""
    return torch.cholesky_solve(moments.cross[:, outputs].mT, factor(damped(moments.hessian, ridge))).mT


class Rounder:
    """GPTQ's inner loop. It rounds the columns in turn, the largest input power first, and feeds each error forward.

    The columns that remain make up for that error. It takes and returns matrices of (groups, outputs, columns), and
    works on their sorted transposes.
    """

    def __init__(self, hessian: Tensor, format: Format) -> None:
        self._limits, self._dtype = (format.qmin, format.qmax), format.dtype
        self._order = hessian.diagonal(0, 1, 2).sum(0).argsort(descending=True, stable=True)
        backwards = hessian.index_select(1, self._order.flip(0)).index_select(2, self._order.flip(0))
        lower = factor(backwards).mT.flip(1, 2)
        self._pivots = lower.diagonal(0, 1, 2).clone()
        self._feedback = lower.div_(self._pivots[..., None]).tril_(-1)
        self._coupling = backwards.div_(backwards.diagonal(0, 1, 2).clone()[..., None]).flip(1, 2)
        self._coupling.diagonal(0, 1, 2).zero_()

    def rounded(
        self, wanted: Tensor, steps: Tensor, zeros: Tensor | None, stretches: Sequence[float], best: Pick
    ) -> tuple[Tensor, Tensor]:
        """Return the codes, and for each output the index of the factor in `stretches` that its `steps` got.

        `steps` and the zero points broadcast to `wanted`. `best` picks those indices from the errors, which it gets as
        (groups, stretches, outputs).
        """
        wanted, steps = self._sorted(wanted), self._sorted(steps)
        zeros = None if zeros is None else self._sorted(zeros)

        steps = steps.expand(-1, -1, wanted.shape[2])

        def stretched(factor: Tensor | float) -> tuple[Tensor, Tensor]:
            """Return the values measured from the code 0, and the steps times `factor`."""
            wide = steps * factor
            return wanted if zeros is None else wanted.addcmul(zeros, wide), wide

        # All stretches are tried side by side, as if they were more outputs.
        values, sizes = (torch.cat(parts, 2) for parts in zip(*map(stretched, stretches), strict=True))
        tries, costs = (result.unflatten(-1, (len(stretches), -1)) for result in self._fed_back(values, sizes))
        picks = best(costs)
        codes = tries.gather(2, picks[:, None, None].expand_as(tries[:, :, :1])).squeeze(2)
        codes = self._refined(codes, *stretched(wanted.new_tensor(stretches)[picks][:, None]))
        return codes.to(self._dtype).index_select(1, self._order.argsort()).mT, picks

    def _fed_back(self, wanted: Tensor, steps: Tensor) -> tuple[Tensor, Tensor]:
        """Round with error feedback, and return the codes and each output's squared error."""
        codes, errors, cost = torch.empty_like(wanted), torch.zeros_like(wanted), torch.zeros_like(wanted[:, 0])
        steps = steps.expand_as(wanted)
        for start in range(0, wanted.shape[1], _COLUMNS_AT_ONCE):
            part = slice(start, start + _COLUMNS_AT_ONCE)
            aims = torch.baddbmm(wanted[:, part], self._feedback[:, part, :start], errors[:, :start])
            columns = (matrix[:, part].split(1, 1) for matrix in (wanted, steps, codes, errors))
            pulls, near = self._feedback[:, part, part].split(1, 1), errors[:, part]
            for aim, value, step, code, error, pull in zip(aims.split(1, 1), *columns, pulls, strict=True):
                torch.div(aim.baddbmm_(pull, near), step, out=code).round_().clamp_(*self._limits)
                torch.addcmul(value, code, step, value=-1, out=error)
            missed = aims.addcmul_(codes[:, part], steps[:, part], value=-1).square_()
            cost += (self._pivots[:, None, part].square() @ missed).squeeze(1)
        return codes, cost

    def _refined(self, codes: Tensor, wanted: Tensor, steps: Tensor) -> Tensor:
        """Round each column again, given all the others, and return the codes."""
        errors, steps = torch.addcmul(wanted, codes, steps, value=-1), steps.expand_as(wanted)
        for start in range(0, wanted.shape[1], _COLUMNS_AT_ONCE):
            part = slice(start, start + _COLUMNS_AT_ONCE)
            aims = torch.baddbmm(wanted[:, part], self._coupling[:, part], errors)
            columns = (matrix.split(1, 1) for matrix in (aims, steps[:, part], codes[:, part], codes[:, part].clone()))
            for aim, step, code, old, pull in zip(*columns, self._coupling[:, part, part].split(1, 2), strict=True):
                torch.div(aim, step, out=code).round_().clamp_(*self._limits)
                aims.addcmul_(pull, old.sub_(code).mul_(step))
            torch.addcmul(wanted[:, part], codes[:, part], steps[:, part], value=-1, out=errors[:, part])
        return codes

    def _sorted(self, matrices: Tensor) -> Tensor:
        if matrices.shape[2] == 1:
            return matrices.mT
        # Only a plain matrix is transposed in tiles, which is several times as fast.
        columns = matrices[0].T.contiguous()[None] if len(matrices) == 1 else matrices.mT.contiguous()
        return columns.index_select(1, self._order)
