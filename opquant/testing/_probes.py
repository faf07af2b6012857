"""The small graphs with which rules and rows are tried."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from opquant.core.graph import arguments
from opquant.core.torch_private import schema
from opquant.rules import OpQuantRule, Pattern

aten = torch.ops.aten

_IMAGE = (2, 4, 6, 8)


@dataclass(frozen=True)
class Probe:
    """One operator alone, with inputs."""

    module: nn.Module
    inputs: tuple[Tensor, ...]


class _Function(nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *inputs: Tensor) -> Any:
        return self.function(*inputs)


class _WithConstants(nn.Module):
    """A module that calls one op. Parameters among its arguments are constants, and the other tensors are inputs."""

    def __init__(self, op: Any, arguments: Sequence[Any]) -> None:
        super().__init__()
        self.call = lambda *given: op(*given)  # so that copying the module leaves the op alone
        self.settings = [None if isinstance(argument, Tensor) else argument for argument in arguments]
        self.places = [place for place, argument in enumerate(arguments) if _is_input(argument)]
        self.constants = nn.ParameterDict(
            {str(place): argument for place, argument in enumerate(arguments) if isinstance(argument, nn.Parameter)}
        )

    def forward(self, *inputs: Tensor) -> Any:
        tensors = dict(zip(self.places, inputs, strict=True)) | {
            int(at): constant for at, constant in self.constants.items()
        }
        return self.call(*(tensors.get(place, setting) for place, setting in enumerate(self.settings)))


def _is_input(argument: object) -> bool:
    return isinstance(argument, Tensor) and not isinstance(argument, nn.Parameter)


def _probe(operation: Callable[..., Any], *inputs: Tensor) -> Probe:
    return Probe((operation if isinstance(operation, nn.Module) else _Function(operation)).eval(), inputs)


def _any(*shape: int) -> Tensor:
    return torch.randn(shape or _IMAGE)


def _positive() -> Tensor:
    return torch.rand(_IMAGE) * 0.6 + 0.3


def _apart() -> Tensor:
    """Return values that no 8-bit grid merges, so that a ranking has no ties."""
    return torch.randperm(96).reshape(2, 6, 8) / 48 - 1


def _with_random_gain(norm: nn.Module) -> nn.Module:
    for parameter in norm.parameters():
        nn.init.normal_(parameter, 0.5, 0.5)
    return norm


def _indices(bound: int, *shape: int) -> Tensor:
    return torch.randint(bound, shape)


# Per overload: the first probe is the ordinary case, and later ones reach other rows or break a condition.
_PROBES: dict[Any, Callable[[], list[Probe]]] = {
    aten.conv2d.default: lambda: [
        _probe(nn.Conv2d(4, 6, 3, padding=1), _any()),
        _probe(nn.Conv2d(256, 16, 1), _any(1, 256, 3, 3)),
        _probe(nn.Conv2d(128, 16, 3), _any(1, 128, 4, 4)),
    ],
    aten.conv3d.default: lambda: [_probe(nn.Conv3d(4, 6, 3), _any(1, 4, 5, 5, 5))],
    aten.conv_transpose2d.input: lambda: [_probe(nn.ConvTranspose2d(4, 6, 3, 2, groups=g), _any()) for g in (1, 2)],
    aten.conv_transpose3d.input: lambda: [_probe(nn.ConvTranspose3d(4, 6, 2, 2), _any(1, 4, 3, 3, 3))],
    aten.linear.default: lambda: [_probe(nn.Linear(n, 16), _any(2, 5, n)) for n in (40, 128, 384)],
    aten.lstm.input: lambda: [_probe(nn.LSTM(8, 4), _any(3, 2, 8))],
    aten.matmul.default: lambda: [_probe(torch.matmul, _any(), _any(2, 4, 8, 5))],
    aten.layer_norm.default: lambda: [_probe(_with_random_gain(nn.LayerNorm(32)), _any(2, 6, 32))],
    aten.rms_norm.default: lambda: [_probe(_with_random_gain(nn.RMSNorm(32)), _any(2, 6, 32))],
    aten.group_norm.default: lambda: [_probe(_with_random_gain(nn.GroupNorm(2, 4)), _any())],
    aten.where.self: lambda: [_probe(torch.where, _any() > 0, _any(), _any() * 3)],
    aten.prelu.default: lambda: [_probe(_with_random_gain(nn.PReLU(8)), _any(12, 8))],
    aten.grid_sampler.default: lambda: [
        _probe(lambda x, grid: functional.grid_sample(x, grid, align_corners=False), _any(), _any(2, 5, 5, 2).tanh())
    ],
    aten.bitwise_and.Tensor: lambda: [_probe(lambda a, b: torch.bitwise_and(a > 0, b > 0), _any(), _any())],
    aten.bitwise_or.Tensor: lambda: [_probe(lambda a, b: torch.bitwise_or(a > 0, b > 0), _any(), _any())],
    aten.bitwise_xor.Tensor: lambda: [_probe(lambda a, b: torch.bitwise_xor(a > 0, b > 0), _any(), _any())],
    **{
        op: lambda op=op: [_probe(op, _indices(40, 4, 5) - 20, _indices(5, 4, 5) + 1), _probe(op, _any(), _positive())]
        for op in (aten.floor_divide.default, aten.remainder.Tensor)
    },
    aten.any.dim: lambda: [_probe(lambda x: (x > 1).any(1), _any())],
    aten.logical_not.default: lambda: [_probe(lambda x: torch.logical_not(x > 0), _any())],
    # Lowering takes a graph without any float for one that was never quantized.
    aten.div.Tensor_mode: lambda: [
        _probe(
            lambda x, a, b: torch.where(x > 0, a.div(b, rounding_mode="trunc"), b),
            *(_any(4, 5), _indices(999, 4, 5).int() - 500, _indices(9, 4, 5).int() + 1),
        )
    ],
    aten.argmax.default: lambda: [_probe(lambda x: x.argmax(1), _apart())],
    aten.argmin.default: lambda: [_probe(lambda x: x.argmin(-1), _apart())],
    aten.hardtanh.default: lambda: [_probe(nn.Hardtanh(-0.5, 1.0), _any())],
    aten.elu.default: lambda: [_probe(nn.ELU(alpha), _any()) for alpha in (0.7, 1.0)],
    aten.pow.Tensor_Scalar: lambda: [_probe(lambda x: x**1.5, _positive())],
    aten.acosh.default: lambda: [_probe(torch.acosh, _positive() * 5)],
    aten.flip.default: lambda: [_probe(lambda x: x.flip(1, 3), _any())],
    aten.softmax.int: lambda: [_probe(nn.Softmax(-1), _any())],
    aten.log_softmax.int: lambda: [_probe(nn.LogSoftmax(-1), _any())],
    aten.to.dtype: lambda: [_probe(Tensor.float, _indices(9, 4, 5).int()), _probe(Tensor.int, _any() * 9)],
    aten.sum.dim_IntList: lambda: [_probe(lambda x: x.sum(1), _any())],
    aten.mean.dim: lambda: [_probe(lambda x, keep=keep: x.mean((2, 3), keep), _any()) for keep in (False, True)],
    aten.amax.default: lambda: [_probe(lambda x: x.amax(1), _any())],
    aten.amin.default: lambda: [_probe(lambda x: x.amin(-1, True), _any())],
    aten.cumsum.default: lambda: [_probe(lambda x: x.cumsum(2), _any())],
    aten.topk.default: lambda: [_probe(lambda x: tuple(x.topk(3)), _apart())],
    aten.avg_pool2d.default: lambda: [_probe(nn.AvgPool2d(2), _any(batch, 4, 6, 8)) for batch in (2, 1)],
    aten.adaptive_avg_pool2d.default: lambda: [_probe(nn.AdaptiveAvgPool2d(1), _any())],
    aten.max_pool2d.default: lambda: [_probe(nn.MaxPool2d(3, 2, 1), _any())],
    aten.upsample_nearest2d.vec: lambda: [
        _probe(nn.Upsample(scale_factor=(2, 3)), _any()),
        _probe(nn.Upsample(scale_factor=2), _any(1, 4, 6, 8)),
    ],
    aten.upsample_bilinear2d.vec: lambda: [
        _probe(nn.Upsample(size, mode="bilinear"), _any()) for size in ((9, 13), (12, 32))
    ],
    aten.upsample_bicubic2d.vec: lambda: [
        _probe(nn.Upsample(scale_factor=f, mode="bicubic"), _any()) for f in (2, 1.7)
    ],
    aten.reshape.default: lambda: [_probe(lambda x: x.reshape(8, -1), _any())],
    aten.permute.default: lambda: [_probe(lambda x: x.permute(0, 3, 1, 2), _any())],
    aten.slice.Tensor: lambda: [_probe(lambda x, step=step: x[:, :, 1::step], _any()) for step in (2, 1)],
    aten.repeat.default: lambda: [_probe(lambda x: x.repeat(1, 2, 1, 3), _any())],
    aten.pixel_shuffle.default: lambda: [_probe(nn.PixelShuffle(2), _any())],
    aten.pixel_unshuffle.default: lambda: [_probe(nn.PixelUnshuffle(2), _any())],
    aten.constant_pad_nd.default: lambda: [
        _probe(lambda x, fill=fill: torch.constant_pad_nd(x, (1, 2, 0, 1), fill), _any()) for fill in (5.0, 0.0)
    ],
    aten.cat.default: lambda: [_probe(lambda a, b: torch.cat([a, b], 1), _any(), _any() * 2)],
    aten.embedding.default: lambda: [
        _probe(nn.Embedding(9, 8), _indices(9, 2, 5)),
        _probe(nn.Embedding(9, 64), _indices(9, 1, 5)),
        _probe(nn.Embedding(9, 128), _indices(9, 1, 5)),
        _from_example(aten.index_select.default, [_any(), 2, nn.Parameter(_indices(6, 4).int(), False)]),
    ],
    aten.index_select.default: lambda: [_probe(lambda x, index: x.index_select(2, index), _any(), _indices(6, 4))],
    aten.gather.default: lambda: [_probe(lambda x, index: x.gather(1, index), _any(4, 8), _indices(8, 4, 3))],
    aten.index_put.default: lambda: [
        _probe(lambda x, i, v: x.index_put((i,), v), _any(5, 8), torch.tensor([3, 1]), _any(2, 8))
    ],
    # Random values cannot be compared, but a mean of many can.
    aten.rand.default: lambda: [_probe(lambda x: torch.rand(1, 2**17).mean(1) + x, _any(1).abs())],
    aten.randn.default: lambda: [_probe(lambda x: torch.randn(1, 2**17).abs().mean(1) + x, _any(1).abs())],
    aten.scatter.src: lambda: [_probe(lambda x, i, v: x.scatter(1, i, v), _any(4, 8), _indices(8, 4, 1), _any(4, 1))],
}
_BOUNDS: dict[Any, list[tuple[float | None, ...]]] = {
    **{op: [()] for op in (aten.relu.default, aten.relu6.default, aten.hardswish.default, aten.hardsigmoid.default)},
    aten.hardtanh.default: [(0.0, 6.0), (-3.0, 1.25)],
    aten.clamp.default: [(0.5, None), (None, 1.25), (-0.5, 3.0)],
    aten.clamp_min.default: [(0.5,)],
    aten.clamp_max.default: [(1.25,)],
}
_POSITIVE = {
    *(aten.log, aten.log10, aten.log1p, aten.sqrt, aten.rsqrt, aten.pow, aten.div, aten.reciprocal),
    *(aten.asin, aten.acos, aten.atanh, aten.erfinv, aten.tan),
}


def probes(rule: OpQuantRule, examples: Mapping[Any, Sequence[Any]]) -> list[Probe]:
    """Return a rule's probes, which are the same on every call. An elementwise operator needs no entry in `_PROBES`."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return next(_candidates(rule, examples), [])


def clamps(rule: OpQuantRule) -> list[Probe]:
    """Return, for each clamping op of a rule, probes whose values lie at its bounds and far beyond them."""
    values = torch.cat([torch.tensor([-3.0, -0.5, 0.0, 0.5, 1.25, 3.0, 6.0, 0.0]), torch.linspace(-9, 9, 376)])
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        values = values[torch.randperm(len(values))].reshape(_IMAGE)
    return [_from_example(op, [values.clone(), *bounds]) for op in rule.aten_ops for bounds in _BOUNDS.get(op, ())]


def _from_example(op: Any, arguments: Sequence[Any]) -> Probe:
    return _probe(_WithConstants(op, arguments), *filter(_is_input, arguments))


def _from_pattern(pattern: Pattern) -> Probe:
    """Return a probe from a pattern's example, in which the weights and biases of its layers are constants."""
    constants = {arguments(layer)[name] for layer in pattern.layers for name in ("weight", "bias")}
    pairs = zip(pattern.operands, pattern.example, strict=True)
    return _from_example(
        pattern, [nn.Parameter(value.detach()) if operand in constants else value for operand, value in pairs]
    )


def _candidates(rule: OpQuantRule, examples: Mapping[Any, Sequence[Any]]) -> Iterator[list[Probe]]:
    """Yield lists of probes, the preferred first: from `examples`, patterns, `_PROBES`, and the op's schema."""
    yield from ([_from_example(op, examples[op])] for op in rule.aten_ops if op in examples)
    yield from ([_from_pattern(op)] for op in rule.aten_ops if isinstance(op, Pattern))
    yield from (_PROBES[op]() for op in rule.aten_ops if op in _PROBES)
    for op in (op for op in rule.aten_ops if not isinstance(op, Pattern)):
        required = [spec for spec in schema(op).arguments if not spec.has_default_value()]
        if all(str(spec.type) == "Tensor" for spec in required):
            inputs = (_positive() if op.overloadpacket in _POSITIVE else _any() * 2 for _ in required)
            yield [_probe(op, *inputs)]
