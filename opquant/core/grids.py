"""Finding the grid on which a weight lies already, as QAT, GPTQ, AWQ or a GGUF file leaves it.

Only the values are read, so it does not matter which tool has rounded them. A weight lies on a grid if the values of
each group of neighbours along axis 1 are a whole number of equal steps apart.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from opquant.core.constants import row_slices

SLACK = 0.125  # the most that a value may lie from its grid, in steps: above bfloat16's error on a 4-bit code

_GROUP_SIZES = (256, 192, 128, 64, 32, 16)  # those in use; fewer values would lie on some grid by chance
_MOST_STEPS = 255
_STORAGE_ERROR = 2.0**-7  # of a group's span, if its values and its ends were rounded to bfloat16
_FEWEST_VALUES = 256
_PROBED = 8  # groups, which tell a float weight at almost no cost
_PROBED_VALUES = 1024  # of each of them, or up to twice as many


class Grid(NamedTuple):
    """The `bits` of a weight's codes, and the `size` of the groups that share a step size."""

    bits: int
    size: int

    def __str__(self) -> str:
        return f"{self.bits} bits in groups of {self.size}"


def grid_of(rows: Tensor) -> Grid | None:
    """Return the grid with the largest groups on which some `rows` of a weight lie, or `None` if they lie on none."""
    rows = rows.detach().flatten(1).float()
    for size in (size for size in (rows.shape[1], *_GROUP_SIZES) if size and not rows.shape[1] % size):
        if is_on_grid(groups := rows.reshape(-1, size)) and not (counts := _counts(groups)).isnan().any():
            return Grid(int(counts.max()).bit_length(), size)
    return None


def is_on_grid(groups: Tensor) -> bool:
    """Tell whether a sample of the `groups`, each of which is a vector along the last axis, lies on a grid."""
    if groups.shape[-1] < _GROUP_SIZES[-1] or groups.numel() < _FEWEST_VALUES:
        return False
    groups = groups.flatten(0, -2)
    counts = _counts(
        groups[:: max(len(groups) // _PROBED, 1), :: max(groups.shape[1] // _PROBED_VALUES, 1)].detach().float()
    )
    # A mask or an identity matrix has two values, and is no quantized weight.
    return not counts.isnan().any() and bool((counts > 1).sum() * 2 >= len(counts))


def step_sizes(groups: Tensor) -> Tensor:
    """Return the step size of each of the `groups`, or 0 where its values are all equal or lie on no grid."""
    flat, sizes = groups.flatten(0, -2), []
    for rows in row_slices(flat.shape):
        low, high = flat[rows].aminmax(dim=1, keepdim=True)
        codes = (flat[rows] * (_counts(flat[rows])[:, None] / (high - low))).round_()
        sizes.append((codes * flat[rows]).sum(1) / codes.square().sum(1))  # which evens out the errors of storage
    return torch.cat(sizes).nan_to_num_(0, 0, 0).view(groups.shape[:-1])


def _counts(groups: Tensor) -> Tensor:
    """Return the number of steps from each group's lowest value to its highest, or NaN if it lies on no grid."""
    ordered = groups.sort().values
    spans, gaps = ordered[:, -1] - ordered[:, 0], ordered.diff()
    shares = (ordered - ordered[:, :1]) / spans[:, None]

    def fits(rows: Tensor | slice, counts: Tensor) -> Tensor:
        places = shares[rows, None] * counts[..., None]
        return (places - places.round()).abs_().amax(-1) <= (counts * _STORAGE_ERROR).clamp_max(SLACK)

    # The two nearest values are almost always one step apart.
    counts = (spans / gaps.masked_fill(gaps == 0, torch.inf).amin(1)).round_().clamp_(1, _MOST_STEPS)
    counts = counts.where(fits(slice(None), counts[:, None])[:, 0], torch.nan).masked_fill_(spans == 0, 0)
    every, unknown = torch.arange(1, _MOST_STEPS + 1).to(groups), counts.isnan().nonzero().flatten()
    if groups.shape[1] > _PROBED_VALUES:  # among so many, two would be neighbours
        return counts
    for part in row_slices(torch.Size((len(unknown), _MOST_STEPS, groups.shape[1]))):
        counts[unknown[part]] = every.where(fits(unknown[part], every[None]), torch.inf).amin(1)
    return counts.masked_fill_(counts.isinf(), torch.nan)
