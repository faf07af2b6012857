"""The arithmetic of error-compensating rounding. Every tensor's first axis holds a layer's groups."""

import itertools
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

_DAMPINGS = (0.01, 0.1, 1.0, 10.0)
_SEPARATIONS = (0.0, 0.5)
_MOST_COHERENCE = 0.8  # the taps of a kernel never read quite the same, least of all on a small map
_PROBES = 32
_COLUMNS_AT_ONCE = 32


@dataclass
class Moments:
    """Sums over rows of a layer's quantized input, and of what its float weights miss of the wanted result on them."""

    count: float
    inputs: Tensor  # (groups, columns)
    missed: Tensor  # (groups, outputs)
    gram: Tensor  # (groups, columns, columns)
    cross: Tensor  # (groups, outputs, columns)

    @classmethod
    def empty(cls, matrices: Tensor) -> "Moments":
        groups, outputs, columns = matrices.shape
        shapes = ((columns,), (outputs,), (columns, columns), (outputs, columns))
        return cls(0, *(matrices.new_zeros(groups, *shape) for shape in shapes))

    def add(self, inputs: Tensor, missed: Tensor, weights: Tensor) -> None:
        weighted = inputs * weights[:, None]
        self.count += float(weights.sum())
        self.inputs += weighted.sum(1)
        self.missed += weights @ missed
        self.gram.baddbmm_(inputs.mT, weighted)
        if missed.any():
            self.cross.baddbmm_(missed.mT, weighted)

    def __add__(self, other: "Moments") -> "Moments":
        return Moments(*(mine + theirs for mine, theirs in zip(vars(self).values(), vars(other).values(), strict=True)))

    def centred(self) -> "Moments":
        """What is left to the weights once a bias has taken the means."""
        mean = self.inputs[:, None] / (self.count or 1)
        gram, cross = self.gram - self.inputs[..., None] * mean, self.cross - self.missed[..., None] * mean
        return Moments(self.count, torch.zeros_like(self.inputs), torch.zeros_like(self.missed), gram, cross)

    def cost(self, change: Tensor) -> Tensor:
        """Per output, how much a change to the weights adds to the squared error."""
        return ((change @ self.gram - 2 * self.cross) * change).sum(-1)


def damped(gram: Tensor, damping: float) -> Tensor:
    """In proportion to each column's own power, so that a few loud ones do not drown the rest."""
    powers = gram.diagonal(0, 1, 2).clamp_min(0)
    usual = torch.maximum(powers.median(1, keepdim=True).values, powers.mean(1, keepdim=True) * 1e-4)
    result = gram.clone()
    result.diagonal(0, 1, 2).add_((powers + usual.masked_fill(usual == 0, 1)) * (damping / 2))
    return result


def steadied(gram: Tensor, taps: int, separation: float, damping: float, coherence: float = 0.0) -> Tensor:
    """The Gram matrix to round a layer by, made fit for inputs beyond those that it was summed over.

    A conv's is near the product of one over its channels and one over its taps, and a little data fixes those two.
    `separation` moves it towards that product, and `damping` doubts how the channels go together, and the taps only as
    far as few channels vouch for them. `coherence` stresses what all taps have in common, since that is what remains
    where the errors at neighbouring places add up further down the graph.
    """
    if taps == 1:
        return damped(gram, damping)
    blocks = gram.unflatten(2, (-1, taps)).unflatten(1, (-1, taps))
    by_channel, by_tap = blocks.diagonal(0, 2, 4).sum(-1), blocks.diagonal(0, 1, 3).sum(-1)
    by_tap /= by_tap.diagonal(0, 1, 2).sum(-1).clamp_min(1e-30)[:, None, None]
    doubted = damped(by_channel, damping)
    result = blocks * (1 - separation)
    result.addcmul_((doubted - (1 - separation) * by_channel)[:, :, None, :, None], by_tap[:, None, :, None, :])
    common = torch.nn.functional.normalize(by_tap.diagonal(0, 1, 2), dim=1)  # less of a tap that reads padding
    common = common[:, None, :, None, None] * common[:, None, None, None, :]
    coherence = min(coherence, _MOST_COHERENCE)
    result.mul_(1 - coherence).addcmul_(doubted[:, :, None, :, None], common, value=coherence)
    return damped(result.reshape_as(gram), max(damping / by_channel.shape[1], _DAMPINGS[0]))


def factor(gram: Tensor) -> Tensor:
    """The lower Cholesky factor. A group that is too ill-conditioned for one counts as uncorrelated."""
    lower, failed = torch.linalg.cholesky_ex(gram)
    if failed.any():
        lower[failed > 0] = torch.diag_embed(gram.diagonal(0, 1, 2).abs().clamp_min(1e-30).sqrt())[failed > 0]
    return lower


class Caution(NamedTuple):
    """How far a layer's moments are to be doubted."""

    ridge: float | None  # for refitting the weights, if that pays
    separation: float
    damping: float


def choose_caution(fit: Moments, check: Moments, taps: int, generator: torch.Generator) -> Caution:
    """That under which the moments of `fit` do best on those of `check`."""
    separations = _SEPARATIONS if 1 < taps < fit.gram.shape[1] else _SEPARATIONS[:1]
    if not check.count:
        return Caution(None, separations[-1], _DAMPINGS[-2])
    noise = torch.randn(len(fit.gram), _PROBES, fit.gram.shape[1], generator=generator).to(fit.gram)
    refits: dict[float | None, float] = {None: 0.0}
    roundings = {}
    some = slice(None, None, max(fit.cross.shape[1] // 1024, 1))
    fit, check = (replace(each, cross=each.cross[:, some]) for each in (fit, check))
    for ridge in _DAMPINGS if fit.cross.any() else ():
        refits[ridge] = float(check.cost(refit(fit, ridge)).sum())
    for separation, damping in itertools.product(separations, _DAMPINGS):
        lower = factor(steadied(fit.gram, taps, separation, damping))
        # Feedback shapes white rounding noise into this.
        shaped = torch.linalg.solve_triangular(lower, noise * lower.diagonal(0, 1, 2)[:, None], upper=False, left=False)
        roundings[separation, damping] = float(((shaped @ check.gram) * shaped).sum())
    return Caution(min(refits, key=refits.__getitem__), *min(roundings, key=roundings.__getitem__))


def refit(moments: Moments, ridge: float) -> Tensor:
    """The change to the weights that makes up best for the errors in their input."""
    return torch.cholesky_solve(moments.cross.mT, factor(damped(moments.gram, ridge))).mT


class Rounder:
    """Rounds one column after another, and leaves each error to the columns that remain (as GPTQ does).

    The loudest column goes first. Then each is rounded again, given all the others.
    """

    def __init__(self, gram: Tensor, lowest: int, highest: int) -> None:
        self._limits = (lowest, highest)
        self._order = gram.diagonal(0, 1, 2).sum(0).argsort(descending=True, stable=True)
        self.gram = gram
        gram = gram[:, self._order][:, :, self._order]
        upper = factor(gram.flip(1, 2)).flip(1, 2)
        self._feedback = (upper / upper.diagonal(0, 1, 2)[:, None]).mT.tril(-1).contiguous()
        self._coupling = gram / gram.diagonal(0, 1, 2)[..., None]
        self._coupling.diagonal(0, 1, 2).zero_()

    def codes(self, wanted: Tensor, steps: Tensor, sweeps: int) -> Tensor:
        wanted, steps = (each.mT[:, self._order].contiguous() for each in (wanted, steps))
        codes, errors = torch.empty_like(wanted), torch.zeros_like(wanted)
        for sweep in range(1 + sweeps):
            pull = self._coupling if sweep else self._feedback
            for start in range(0, wanted.shape[1], _COLUMNS_AT_ONCE):
                part = slice(start, start + _COLUMNS_AT_ONCE)
                seen = slice(None) if sweep else slice(start)
                aims = torch.baddbmm(wanted[:, part], pull[:, part, seen], errors[:, seen])
                self._round(aims, pull[:, part, part], wanted[:, part], steps[:, part], codes[:, part], errors[:, part])
        return codes[:, self._order.argsort()].mT

    def _round(self, aims: Tensor, pull: Tensor, *parts: Tensor) -> None:
        columns = (each.split(1, 1) for each in (aims, *parts))
        for aim, wanted, step, code, error, reach in zip(*columns, pull.split(1, 2), strict=True):
            torch.div(aim, step, out=code).round_().clamp_(*self._limits)
            change = torch.addcmul(wanted, code, step, value=-1).sub_(error)
            error += change
            aims.addcmul_(reach, change)
