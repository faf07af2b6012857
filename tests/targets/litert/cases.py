"""Ops whose way into a .tflite file depends on their settings or on their operands' layout."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.cases import case, integers, normal, positive
from tests.helpers import Net, seq


def after_conv(function, *more):
    """`function` gets its operand channels-last."""
    return Net(lambda s, x, *rest: function(s.conv(x), *rest), conv=nn.Conv2d(4, 4, 1)), (normal(), *more)


def apart(*shape):
    count = torch.Size(shape).numel()
    return torch.randperm(count).view(shape) / count - 0.5


with torch.random.fork_rng(devices=[]):
    torch.manual_seed(0)
    OWN = {
        "strided conv": case(nn.Conv2d(4, 6, 3, 2, 1), normal()),
        "strided conv, odd size": case(nn.Conv2d(4, 6, 3, 2, 1), normal(1, 4, 7, 9)),
        "wide padding": case(nn.Conv2d(4, 6, (1, 3), padding=(2, 0), bias=False), normal()),
        "dilated depthwise": case(nn.Conv2d(4, 8, 3, padding=2, dilation=2, groups=4), normal()),
        "grouped conv": case(seq(nn.Conv2d(4, 6, 3, groups=2), nn.ReLU6()), normal() * 9),
        "one channel": case(nn.Conv1d(1, 1, 4, 3, 2), normal(2, 1, 20)),
        "3d conv": case(nn.Conv3d(2, 3, 3, (1, 2, 1), 1), normal(1, 2, 4, 4, 5)),
        "transposed, same": case(seq(nn.ConvTranspose2d(4, 6, 4, 2, 1), nn.ReLU()), normal()),
        "transposed, cut": case(nn.ConvTranspose2d(4, 6, 3, 2, 1, 1), normal()),
        "transposed, with gaps": case(nn.ConvTranspose1d(4, 6, 2, 3, output_padding=2), normal(2, 4, 5)),
        "transposed, dilated": case(nn.ConvTranspose1d(4, 6, 3, 2, 3, dilation=2), normal(2, 4, 9)),
        "negative pool": after_conv(lambda x: F.max_pool2d(x - 9, 3, 2, 1)),
        "positive pool": after_conv(lambda x: F.max_pool2d(x.relu(), 3, 2, 1)),
        "clamps": after_conv(lambda x: (x.clamp(0.2, 0.5), F.hardtanh(x * 2), (x + 1).clamp(max=0.7), x.relu())),
        "bare clamps": case(lambda x: (F.hardtanh(x), F.relu6(x), x.relu()), normal() * 4),
        "gates": after_conv(lambda x: (F.hardswish(x * 5), F.hardsigmoid(x * 5), x.sigmoid(), x.tanh(), F.gelu(x))),
        "squeeze and excite": after_conv(lambda x: x * x.mean((2, 3), keepdim=True).sigmoid()),
        "shuffle": after_conv(lambda x: x.view(2, 2, 2, 6, 8).transpose(1, 2).reshape(2, 4, 6, 8)),
        "tokens": after_conv(lambda x: (t := x.flatten(2).transpose(1, 2)) @ t.transpose(1, 2)),
        "pixel shuffle": after_conv(lambda x: F.pixel_shuffle(x, 2)),
        "joined": after_conv(lambda x, y: (torch.cat([x, y], 1), torch.cat([y, x], -1)), normal()),
        "moves": after_conv(
            lambda x: (x[:, 1:, ::2, -3], x.flip(1, 3), x.repeat(1, 2, 1, 2), F.pad(x, (1, 0, 0, 2, 1, 1)))
        ),
        "along channels": after_conv(lambda x: (x.softmax(1), x.log_softmax(2), x.sum(1), x.amax((1, 3)), x.cumsum(1))),
        "upsampling": after_conv(
            lambda x: (
                *(F.interpolate(x, scale_factor=factor) for factor in (2, 3)),
                *(F.interpolate(x, (12, 16), mode="bilinear", align_corners=own) for own in (False, True)),
            )
        ),
        "bicubic": case(nn.Upsample(scale_factor=2, mode="bicubic"), normal()),
        "grid sample": case(lambda x, at: F.grid_sample(x, at, align_corners=False), normal(), normal(2, 3, 5, 2) / 2),
        "ranks": case(lambda x: (x.argmax(1), x.argmin(), x.sort(0).values, x.topk(2, 1).indices), apart(4, 5, 3)),
        "large scale": case(lambda x, y: torch.where(x > y, x, y), apart(4, 6) * 900, apart(4, 6) * 900 + 18),
        "five axes": case(
            lambda x, y: F.pad(x * y, (1, 1, 0, 0, 2, 0))[:, 1:].mean((1, 3)), normal(2, 3, 2, 3, 4), normal(3, 1, 3, 1)
        ),
        "six axes": case(torch.matmul, normal(2, 1, 2, 3, 4, 5), normal(3, 1, 3, 5, 2)),
        "integer division": case(
            lambda n: (n // 3, n % 3, n.div(-4, rounding_mode="trunc"), n.abs(), n.sign()), integers(40, 4, 6) - 20
        ),
        "long integers": case(
            lambda n: (
                (big := n * 3**33) // 1000,
                big // -7,
                big % 100003,
                big.argmin(1),
                n**6,
                n & 7,
                n >> 1,
                n @ n.T,
            ),
            integers(40, 4, 6) - 20,
        ),
        "long softmax": case(nn.Softmax(-1), normal(2, 500) + 16 * torch.eye(2, 500)),
        "clamped twice": case(lambda x: x.clamp(0.5, 3).long().float().clamp(min=0.5), normal()),
        "added rows": case(lambda x, i, v: x.index_add(1, i, v), normal(4, 5), torch.tensor([1, 3, 1]), normal(4, 3)),
        "empty sum": case(lambda x: x + x[:, :0].sum(), normal()),
        "huge": case(lambda x: (x.sigmoid(), x.tanh()), normal() * 1e5),
        "flags": case(
            lambda a, b: (a ^ b, a & ~b, (a | b).all(1), a.sum(0), a.any()), normal(4, 6) > 0, normal(4, 6) > 1
        ),
        "pixels": case(lambda x: x.flip(-1).permute(0, 3, 1, 2) / 255, integers(256, 1, 4, 5, 3).byte()),
        "gather and scatter": case(
            lambda x, i, v: (x.gather(1, i), x.scatter(1, i, v)), normal(4, 8), integers(8, 4, 1), normal(4, 1)
        ),
        "cache": case(lambda x, i, v: x.index_copy(2, i, v), normal(), torch.tensor([4, 1]), normal(2, 4, 2, 8)),
        "error function": case(lambda x: (x.erf(), x.asin(), x.atan(), F.elu(x - 0.5, 0.3)), positive()),
        "idle": case(lambda x, unused: (x, x, x.reshape(-1), torch.ones(3)), normal(), normal()),
        "scalars": case(lambda x, y: (x * y, (x + y).sum()), normal(3, 4), torch.tensor(1.5)),
        "dead layer": (Net(lambda s, x: x + (s.conv(x) - 99).relu(), conv=nn.Conv2d(4, 4, 1)), (normal(),)),
    }
