"""Rounding one weight by its layer's Hessian: choosing its scales, and then its codes with error feedback."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from opquant.algorithms import hessian, yaqa
from opquant.calibration.encodings import Rounded
from opquant.core.formats import Encoding, Granularity
from opquant.core.scales import weight_encoding
from opquant.engine.layers import Layer
from opquant.engine.thresholds import LOW_BITS

# Factors on the scales to try, since error feedback enlarges the values that are rounded. The search is left out for a
# 4-bit linear layer, which would gain only 0.03 dB.
_STRETCHES = (1.0, 1.1, 1.2)
# The extra importance of large weights under `spares_peaks`. With it, an outlier keeps over 70% of its value.
_PEAK_STRESS = 0.3
_OUTPUTS_AT_ONCE = 2048  # on a CPU, so that the columns in work stay in its cache


class Refit(NamedTuple):
    """What makes up for the errors in a layer's input: a `change` to the weights if any, and the mean that is `missed`.

    Both are for the layer's outputs, or `of_inputs`, in which case the weights map them to the outputs.
    """

    change: Tensor | None
    missed: Tensor
    of_inputs: bool

    def applied(self, outputs: slice, matrices: Tensor) -> tuple[Tensor, Tensor | float]:
        """Return the changed `matrices` of some outputs, and the mean that those outputs miss."""

        def mapped(part: Tensor) -> Tensor:
            return matrices @ part if self.of_inputs else part[:, outputs]

        wanted = matrices if self.change is None else matrices + mapped(self.change)
        return wanted, mapped(self.missed[..., None]) if self.missed.numel() else 0.0


@dataclass(frozen=True)
class WeightRounding:
    """One weight and how it is rounded. `powers` is the Hessian's diagonal: each input's sum of squares.

    `spares_peaks` is for logits under the KL divergence. There a logit's error matters only while its class is likely.
    Such inputs align with that class's row of weights, so the row's largest weights matter more than the Hessian of all
    inputs says, and they are clipped less. With the `gradients` at its outputs, the weight is rounded as `yaqa` says.
    """

    layer: Layer
    rounder: hessian.Rounder
    powers: Tensor
    spares_peaks: bool
    most_bytes: int  # of the values that an accelerator rounds at a time
    gradients: Tensor | None = None

    def rounded(self, floor: Tensor | None, refit: Refit, mean: Tensor) -> tuple[Rounded, Tensor]:
        """Return the rounded weight, and the offset to the bias that cancels its error for the `mean` input."""
        layer, format = self.layer, self.layer.weight_point.format
        encodings, codes, offsets = [], [], []
        for outputs, matrices in self._by_outputs():
            wanted, missed = refit.applied(outputs, matrices)
            encoding, part_codes = self._round(wanted, None if floor is None else floor[outputs], outputs)
            error = self._values(encoding, part_codes) - matrices
            encodings.append(encoding.to("cpu"))
            codes.append(part_codes.cpu())
            offsets.append((missed - error @ mean[..., None]).flatten().cpu())
        if format.granularity is Granularity.TENSOR:
            whole = replace(encodings[0], format=format)
        else:
            zero_point = 0 if format.symmetric else torch.cat([part.zero_points for part in encodings])
            whole = Encoding(format, torch.cat([part.scale for part in encodings]), zero_point)
        return Rounded(whole, layer.from_matrices(torch.cat(codes, 1))), torch.cat(offsets)

    def _by_outputs(self) -> Iterator[tuple[slice, Tensor]]:
        """Yield slices of the output channels, each with its weights as matrices."""
        layer = self.layer
        if layer.groups > 1 or layer.is_transposed or layer.weight_point.format.granularity is Granularity.TENSOR:
            yield slice(None), layer.matrices(layer.values())
            return
        fitting = max(self.most_bytes // torch.float32.itemsize // layer.columns, 1)
        count = _OUTPUTS_AT_ONCE if layer.device.type == "cpu" or self.gradients is not None else fitting
        for start in range(0, layer.outputs, count):
            yield (outputs := slice(start, start + count)), layer.matrices(layer.values(outputs))

    def _round(self, wanted: Tensor, floor: Tensor | None, outputs: slice) -> tuple[Encoding, Tensor]:
        """Return the encoding and the codes for `wanted`. The encoding has one row for each output."""
        format, (groups, count, columns) = replace(self.layer.weight_point.format, axis=0), wanted.shape
        shape = (groups * count, columns // self.layer.taps, self.layer.taps)
        importance = self.powers.reshape(groups, 1, columns).expand_as(wanted)
        if self.spares_peaks:
            importance = importance * (
                1 + _PEAK_STRESS * (wanted.square() / wanted.square().mean(2, True)).nan_to_num(0)
            )
        encoding = weight_encoding(format, wanted.reshape(shape), floor, importance.reshape(shape))
        searches_scales = format.bits < LOW_BITS or (format.bits == LOW_BITS and self.layer.taps > 1)
        stretches = _STRETCHES if searches_scales else _STRETCHES[:1]
        if self.gradients is None:
            factors, codes = self._fed_back(wanted, encoding, stretches)
            return encoding.stretched(factors), codes
        factors = wanted.new_ones(count)

        def round_rows(rows: Tensor, aims: Tensor) -> tuple[Tensor, Tensor]:
            factors[rows], codes = self._fed_back(aims[None], encoding.of_rows(rows), stretches)
            return codes[0], self._values(encoding.of_rows(rows).stretched(factors[rows]), codes)[0]

        noise = encoding.scale.view(count, -1).square().mean(1)
        codes = yaqa.rounded(wanted[0], noise, self.gradients[:, outputs], round_rows)
        return encoding.stretched(factors), codes[None]

    def _fed_back(self, wanted: Tensor, encoding: Encoding, stretches: Sequence[float]) -> tuple[Tensor, Tensor]:
        """Round with error feedback along the inputs. Return the best of `stretches` for each scale, and the codes."""
        format, (groups, outputs, columns) = encoding.format, wanted.shape
        parts, per_tensor = len(self.powers) // groups, not encoding.scale.dim()

        def spread(values: Tensor) -> Tensor:
            """Reshape scales or zero points so that they broadcast over the matrices in parts."""
            if format.block_size is None:
                return values.to(wanted).expand(groups * outputs).view(groups, outputs, 1).repeat_interleave(parts, 0)
            return in_parts(
                values.to(wanted).repeat_interleave(columns // values.shape[1], 1).view(wanted.shape), parts
            )

        def best(costs: Tensor) -> Tensor:
            costs = costs.unflatten(0, (groups, parts)).sum(1)
            picks = (costs.sum((0, 2), True).expand_as(costs) if per_tensor else costs).argmin(1)
            return picks.repeat_interleave(parts, 0)

        zeros = None if format.symmetric else spread(encoding.zero_points)
        codes, picks = self.rounder.rounded(in_parts(wanted, parts), spread(encoding.scale), zeros, stretches, best)
        chosen = wanted.new_tensor(stretches)[picks[::parts].flatten()]
        codes = codes.unflatten(0, (groups, parts)).transpose(1, 2).flatten(2).contiguous()
        return chosen[0] if per_tensor else chosen, codes

    def _values(self, encoding: Encoding, codes: Tensor) -> Tensor:
        return encoding.dequantize(codes.flatten(0, 1).unflatten(1, (-1, self.layer.taps))).reshape(codes.shape)


def in_parts(matrices: Tensor, parts: int) -> Tensor:
    """Split each group's columns into `parts` groups of their own."""
    return matrices.unflatten(2, (parts, -1)).transpose(1, 2).flatten(0, 1)
