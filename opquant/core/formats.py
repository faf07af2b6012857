"""Integer formats, encodings and the rounding arithmetic on them."""

import enum
from dataclasses import dataclass

import torch
from torch import Tensor


class Granularity(enum.StrEnum):
    """How many values share one scale, from coarse to fine."""

    TENSOR = "per tensor"
    CHANNEL = "per channel"
    BLOCK = "per block"
    TOKEN = "per token"  # each vector along the last axis; for dynamic activations


@dataclass(frozen=True)
class Format:
    """How a tensor is stored, before calibration has given it scales.

    A symmetric format is signed and has a zero point of 0. `axis` holds the channels. A block is `block_size`
    neighbours along axis 1; with `block_steps`, each block's scale is a whole multiple of its channel's largest
    scale divided by `block_steps`. A `dynamic` activation gets its scales at run time. A scale has `scale_bits`
    significant bits at most: 1 makes it a power of two, and 8 a bfloat16. A bias that `stays_float` is stored so, and
    the backend rounds it.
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
        """The nearest scales from `scale` up that the backend can hold, with the gradient of `scale`."""
        if self.scale_bits is None:
            return scale
        dropped = 2 ** (24 - self.scale_bits) - 1
        held = ((scale.detach().float().view(torch.int32) + dropped) & ~dropped).view(torch.float32)
        return held + (scale - scale.detach())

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


@dataclass(frozen=True, eq=False)
class Encoding:
    """A format with its scales: `value = (code - zero_point) * scale`.

    `scale` is float32, of shape (), (channels,) or (channels, blocks). It is rounded up to one that the format holds.
    """

    format: Format
    scale: Tensor
    zero_point: int = 0

    def __post_init__(self) -> None:
        object.__setattr__(self, "scale", self.format.snapped(self.scale))

    def matches(self, other: "Encoding") -> bool:
        return (
            (self.format.bits, self.format.signed) == (other.format.bits, other.format.signed)
            and self.zero_point == other.zero_point
            and torch.equal(self.scale.cpu(), other.scale.cpu())
        )

    @property
    def bounds(self) -> tuple[float, float]:
        """The lowest and highest value of a per-tensor encoding."""
        scale = float(self.scale)
        return (self.format.qmin - self.zero_point) * scale, (self.format.qmax - self.zero_point) * scale

    @property
    def channel_scale(self) -> Tensor:
        """The step of each output channel's accumulator, per unit of input."""
        if self.format.granularity is Granularity.BLOCK:
            return self.scale.amax(1) / (self.format.block_steps or 1)
        return self.scale

    def stretched(self, factors: Tensor) -> "Encoding":
        """With each channel's scales times its factor, which keeps blocks on their grid."""
        shape = self.channel_scale.shape + (1,) * (self.scale.dim() - 1)
        return Encoding(self.format, self.scale * factors.reshape(shape), self.zero_point)

    def quantize(self, values: Tensor) -> Tensor:
        """Round to nearest, ties to even, and saturate."""
        codes = self.in_steps(values).round_().add_(self.zero_point)
        return codes.clamp_(self.format.qmin, self.format.qmax).to(self.format.dtype)

    def in_steps(self, values: Tensor) -> Tensor:
        # float32 cannot hold every code of a wider format.
        return (values.double() if self.format.bits > 16 else values.float()) / self._scale_like(values)

    def dequantize(self, codes: Tensor) -> Tensor:
        return (codes.float() - self.zero_point) * self._scale_like(codes)

    def _scale_like(self, values: Tensor) -> Tensor:
        scale = self.scale.to(values.device)
        if self.format.granularity is Granularity.TENSOR:
            return scale
        shape = [1] * values.dim()
        shape[self.format.axis] = values.shape[self.format.axis]
        if self.format.block_size is not None:
            scale = scale.repeat_interleave(self.format.block_size, dim=1)
            shape[1] = values.shape[1]
        return scale.reshape(shape)
