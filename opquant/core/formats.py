"""Integer formats, encodings and the rounding arithmetic on them."""

import enum
from dataclasses import dataclass

import torch
from torch import Tensor

from opquant.core.constants import row_slices
from opquant.core.spill import note_read

_LEAST_HALF = 2.0**-24


class Granularity(enum.StrEnum):
    """How many values share one scale, from coarse to fine."""

    TENSOR = "per tensor"
    CHANNEL = "per channel"
    BLOCK = "per block"
    TOKEN = "per token"  # each vector along the last axis; for dynamic activations


@dataclass(frozen=True)
class Format:
    """How a tensor is stored, before calibration has given it scales.

    A symmetric format is signed and has a zero point of 0; any other has one zero point for each of its scales. `axis`
    is the axis of the channels. A block is `block_size` neighbours along axis 1. With `block_steps`, each block's scale
    is a whole multiple of its channel's largest scale divided by `block_steps` (LPBQ).

    A `dynamic` activation gets its scales at run time. A scale has `scale_bits` significant bits at most: 1 makes it a
    power of two, and 8 a bfloat16. With `half_scales`, a scale is a float16 and may be negative. A bias that
    `stays_float` is stored in float, and the backend rounds it. A bias's scale is the input's times the weight's,
    unless it has its `own_scale`.
    """

    bits: int
    signed: bool = False
    symmetric: bool = False
    granularity: Granularity = Granularity.TENSOR
    axis: int = 0
    block_size: int | None = None
    block_steps: int | None = None
    dynamic: bool = False
    scale_bits: int | None = None
    stays_float: bool = False
    own_scale: bool = False
    half_scales: bool = False

    def __post_init__(self) -> None:
        if not 2 <= self.bits <= 32:
            raise ValueError(f"A format has 2 to 32 bits, not {self.bits}.")
        if self.symmetric and not self.signed:
            raise ValueError("A symmetric format has a zero point of 0, so it must be signed.")
        if (self.granularity is Granularity.BLOCK) != (self.block_size is not None):
            raise ValueError("Give block_size with the granularity BLOCK, and only with it.")
        if self.granularity is Granularity.TOKEN and not self.dynamic:
            raise ValueError("Scales per token are computed at run time, so the format must be dynamic.")
        if self.scale_bits is not None and (self.block_steps or not 1 <= self.scale_bits <= 24):
            raise ValueError("scale_bits lies between 1 and 24, and does not go with block_steps.")

    def snapped(self, scale: Tensor) -> Tensor:
        """Return `scale` rounded up to `scale_bits` significant bits, with a straight-through gradient."""
        if self.half_scales:  # to the nearest, and never to 0 or to infinity
            nearest = scale.detach().abs().clamp(_LEAST_HALF, torch.finfo(torch.float16).max).half().float()
            return nearest.copysign(scale.detach()) + (scale - scale.detach())
        if self.scale_bits is None:
            return scale
        dropped = 2 ** (24 - self.scale_bits) - 1
        held = ((scale.detach().float().view(torch.int32) + dropped) & ~dropped).view(torch.float32)
        return held + (scale - scale.detach())

    def nearest(self, scale: Tensor) -> Tensor:
        """Return the scale that the format holds and that is nearest to `scale`."""
        if self.scale_bits is None:
            return self.snapped(scale)
        mantissa, exponent = scale.frexp()
        return (mantissa * 2**self.scale_bits).round().ldexp(exponent - self.scale_bits)

    def holds_scale(self, scale: Tensor | float) -> bool:
        scale = torch.as_tensor(scale)
        return torch.equal(self.snapped(scale), scale)

    @property
    def qmax(self) -> int:
        return 2 ** (self.bits - self.signed) - 1

    @property
    def qmin(self) -> int:
        if not self.signed:
            return 0
        # Below 8 bits the extra negative code is too large a share of the range to give up.
        return -self.qmax if self.symmetric and self.bits >= 8 else -self.qmax - 1

    @property
    def dtype(self) -> torch.dtype:
        """The storage type. Backends infer the width from the range, and torch has few uint16 kernels."""
        if self.bits <= 8:
            return torch.int8 if self.signed else torch.uint8
        return torch.int16 if self.signed and self.bits <= 16 else torch.int32

    def __str__(self) -> str:
        name = f"{'' if self.signed else 'u'}int{self.bits}"
        if self.dynamic:
            return f"dynamic {name} {self.granularity}"
        if self.granularity is Granularity.BLOCK:
            return f"{name} in blocks of {self.block_size}"
        return f"{name} per channel" if self.granularity is Granularity.CHANNEL else name


@dataclass(frozen=True)
class Float:
    """A backend's own floating point, where that is not the CPU's float32."""

    dtype: torch.dtype

    @property
    def largest(self) -> float:
        return torch.finfo(self.dtype).max

    def __str__(self) -> str:
        return str(self.dtype).removeprefix("torch.")


@dataclass(frozen=True, eq=False)
class Encoding:
    """A format with its scales: `value = (code - zero_point) * scale`.

    The values that it can hold are its *grid*. The distance between two neighbours, the scale, is its *step size*.
    `scale` is float32, of shape (), (channels,) or (channels, blocks). It is rounded up to one that the format holds.
    `zero_point` is one number for all scales, or a tensor with one for each.
    """

    format: Format
    scale: Tensor
    zero_point: int | Tensor = 0

    def __post_init__(self) -> None:
        object.__setattr__(self, "scale", self.format.snapped(self.scale))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Encoding) and self.format == other.format and self.matches(other)

    def __hash__(self) -> int:
        return hash(self.format)

    def matches(self, other: "Encoding") -> bool:
        """Tell whether both encodings have the same bits, sign, scales and zero points."""
        return (
            (self.format.bits, self.format.signed) == (other.format.bits, other.format.signed)
            and torch.equal(self.scale.cpu(), other.scale.cpu())
            and torch.equal(self.zero_points.cpu(), other.zero_points.cpu())
        )

    @property
    def zero_points(self) -> Tensor:
        """The zero points as an int32 tensor, with one for each scale."""
        return torch.as_tensor(self.zero_point).to(self.scale.device, torch.int32).expand_as(self.scale)

    def to(self, device: torch.device | str) -> "Encoding":
        zero_point = self.zero_point if isinstance(self.zero_point, int) else self.zero_point.to(device)
        return Encoding(self.format, self.scale.to(device), zero_point)

    @property
    def bounds(self) -> tuple[float, float]:
        """The lowest and highest value of a per-tensor encoding."""
        scale, zero_point = float(self.scale), int(self.zero_point)
        return (self.format.qmin - zero_point) * scale, (self.format.qmax - zero_point) * scale

    @property
    def channel_scale(self) -> Tensor:
        """The scale of each output channel's accumulator, per unit of input."""
        if self.format.granularity is Granularity.BLOCK:
            return self.scale.amax(1) / (self.format.block_steps or 1)
        return self.scale

    def stretched(self, factors: Tensor) -> "Encoding":
        """Return the encoding with each channel's scales times its factor. Block scales stay on their grid."""
        shape = self.channel_scale.shape + (1,) * (self.scale.dim() - 1)
        return Encoding(self.format, self.scale * factors.reshape(shape), self.zero_point)

    def quantize(self, values: Tensor) -> Tensor:
        """Return the codes of `values`: rounded to nearest, with ties to even, and saturated."""
        parts = row_slices(values.shape) if values.dim() and not self.format.axis else []
        if len(parts) > 1:
            codes = torch.empty_like(values, dtype=self.format.dtype)
            for rows in parts:
                codes[rows] = self.of_rows(rows).quantize(values[rows])
            return codes
        steps = self._in_steps(values).round_().add_(self._spread(self.zero_point, values))
        return steps.clamp_(self.format.qmin, self.format.qmax).to(self.format.dtype).reshape(values.shape)

    def exact_codes(self, values: Tensor) -> Tensor:
        """Return the codes of `values` as floats, before rounding and saturating."""
        return (self._in_steps(values) + self._spread(self.zero_point, values)).reshape(values.shape)

    def dequantize(self, codes: Tensor) -> Tensor:
        note_read(codes)
        steps = self._grouped(codes.to(torch.float32, copy=True)).sub_(self._spread(self.zero_point, codes))
        scale = self._spread(self.scale, codes)
        return (steps * scale if self.scale.requires_grad else steps.mul_(scale)).reshape(codes.shape)

    def of_rows(self, rows: slice | Tensor) -> "Encoding":
        """Return the encoding of some entries along axis 0, which must be the channel axis if there is one."""
        if self.format.granularity is Granularity.TENSOR:
            return self
        zero_point = self.zero_point if isinstance(self.zero_point, int) else self.zero_point[rows]
        return Encoding(self.format, self.scale[rows], zero_point)

    def _in_steps(self, values: Tensor) -> Tensor:
        # float32 cannot hold every code of a wider format.
        wide = values.double() if self.format.bits > 16 else values.float()
        return self._grouped(wide) / self._spread(self.scale, values)

    def _grouped(self, values: Tensor) -> Tensor:
        return values if self.format.block_size is None else values.unflatten(1, (-1, self.format.block_size))

    def _spread(self, parameters: Tensor | int, values: Tensor) -> Tensor | int:
        """Reshape scales or zero points so that they broadcast over the `_grouped` values."""
        if isinstance(parameters, int):
            return parameters
        parameters = parameters.to(values.device)
        if self.format.granularity is Granularity.TENSOR:
            return parameters
        if self.format.block_size is not None:
            return parameters.reshape(*parameters.shape, *[1] * (values.dim() - 1))
        return parameters.reshape(-1, *[1] * (values.dim() - 1 - self.format.axis))
