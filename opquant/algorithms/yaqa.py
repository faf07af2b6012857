"""Rounding against the output side of a layer's Fisher information too, as YAQA does.

That information is about the Kronecker product of two matrices. GPTQ uses the one of the inputs, and takes errors in
different outputs to add up. The other one, the covariance of the gradients at the outputs, says which errors cancel
further down the model. With it, the outputs that are rounded later make up for those that were rounded earlier.
"""

import functools
from collections.abc import Callable, Collection, Sequence

import torch
from torch import Tensor
from torch.fx import Node

from opquant.algorithms import hessian
from opquant.core import constants
from opquant.engine import fisher
from opquant.engine.layers import as_rows
from opquant.engine.samples import Sample
from opquant.engine.simulation import Simulation
from opquant.planning.plan import Slot

TURNS = 4  # in which a layer's outputs are rounded; they catch three quarters of the pairs, and each takes a pass
_MOST_ROWS = 4096  # of a layer's gradients
_DAMPING = 1.0  # a gradient is one random draw, so its covariance is far noisier than the inputs'
_LEAST_AGREEMENT = 0.05  # with less, the feedback would mostly follow noise, and add to the error
_TAMING = 0.25  # a gradient is divided by this power of its squared norm, so that a few positions do not dominate


class Gradients:
    """Rows of the gradients at some layers' results. The backward passes run when the first are asked for."""

    def __init__(self, sim: Simulation, layers: Collection[Node], samples: Sequence[Sample]) -> None:
        self._sim, self._layers, self._samples = sim, layers, samples

    @functools.cached_property
    def rows(self) -> dict[Slot, list[Tensor]]:
        """The rows of each sample, by layer, in bfloat16. All processes must read this together."""
        most, found = -(-_MOST_ROWS // len(self._samples)), dict[Slot, list[Tensor]]()

        def thinned(slot: Slot, _: Tensor, gradient: Tensor) -> Tensor:
            assert isinstance(slot, Node)
            rows = as_rows(gradient, self._sim.layers[slot].channel_axis)
            return rows[:: len(rows) // most | 1].nan_to_num(0, 0, 0).bfloat16()

        for by_layer in fisher.each_sample(self._sim, self._layers, thinned, self._samples, share=0.3):
            for layer, rows in by_layer.items():
                found.setdefault(layer, []).append(constants.kept(self._sim.state.graph, rows))
        return found

    def take(self, layer: Node) -> Tensor | None:
        """Return a layer's rows, weighed for their covariance, and forget them. A layer may have no gradient."""
        if not self._layers or layer not in self.rows:
            return None
        rows = torch.cat(self.rows.pop(layer)).to(self._sim.context.device, torch.float32)
        powers = (rows := rows.div_(rows.abs().max().clamp_min(1e-30))).square().sum(1, keepdim=True)
        return rows.mul_((powers / powers.mean()).nan_to_num_(1).clamp_min_(1e-3).pow_(-_TAMING))


def rounded(
    wanted: Tensor, noise: Tensor, gradients: Tensor, round_rows: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
) -> Tensor:
    """Round the rows of `wanted` in `TURNS`, the costliest first, and return their codes.

    `noise` is each row's expected squared error, and `gradients` has a column for each row. `round_rows` takes the
    indices of some rows and the values to aim at, and returns their codes and the values of those.
    """
    if (covariance := _covariance(gradients)) is None:
        return round_rows(torch.arange(len(wanted), device=wanted.device), wanted)[0]
    order = (covariance.diagonal() * noise).argsort(stable=True)
    lower = hessian.factor(covariance[order][:, order][None])[0].T.flip(0, 1)
    order, done = order.flip(0), 0
    errors, codes = torch.empty_like(wanted), []
    for rows in order.chunk(TURNS):
        now = slice(done, done + len(rows))
        # These rows' errors should cancel what the earlier ones cost, whatever the later ones will do.
        pull = torch.linalg.solve_triangular(lower[now, now], lower[now, :done], upper=False)
        part, values = round_rows(rows, torch.addmm(wanted[rows], pull, errors[:done]))
        errors[now], done = wanted[rows] - values, now.stop
        codes.append(part)
    return torch.cat(codes)[order.argsort()]


def _covariance(gradients: Tensor) -> Tensor | None:
    """Return the damped covariance of the `gradients`, or `None` if two halves of them hardly agree on its pattern."""
    if len(gradients) < 2:
        return None
    first, second = (hessian.gram(half[None], half[None]) for half in gradients.tensor_split(2))
    covariance = hessian.damped(first + second, _DAMPING, in_place=True)[0]
    sizes = covariance.diagonal().rsqrt()
    correlations = (half[0].mul_(sizes).mul_(sizes[:, None]).fill_diagonal_(0).flatten() for half in (first, second))
    one, other = (each.div_(each.norm().clamp_min(1e-30)) for each in correlations)
    return covariance if one @ other >= _LEAST_AGREEMENT else None
