"""Models that exercise one rewrite each, by family. Each entry is a model and its inputs."""

import torch
from torch import nn
from torch.nn import functional as F

from tests.helpers import Net, fn, randomized, seq

GENERATOR = torch.Generator().manual_seed(0)
IMAGE = (2, 4, 6, 8)


def normal(*shape):
    return torch.randn(shape or IMAGE, generator=GENERATOR)


def positive():
    return torch.rand(IMAGE, generator=GENERATOR) * 0.6 + 0.2


def integers(bound, *shape):
    return torch.randint(bound, shape, generator=GENERATOR)


def case(operation, *inputs):
    return randomized(
        seq(operation) if len(inputs) == 1 and isinstance(operation, nn.Module) else fn(operation)
    ), inputs


def write_through(view):
    def body(x):
        whole = x * 2
        earlier, other = whole.sin(), whole[1:]
        view(whole).mul_(3).add_(1)
        return whole, earlier, other

    return case(body, normal(4, 4))


def assigned(x):
    x = x + 1
    x[0], x[1, 1:3], x[2:, ::2] = 0, x[2, :2], x[:2, :2].cos()
    x[x > 2] = -1
    return x


def frozen(s, x):
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        hidden = s.norm(s.fc(x))
    return hidden.relu()


def spelled_rms_norm(s, x):
    return s.gain * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-5))


def attention(**settings):
    return lambda q, k, v, *mask: F.scaled_dot_product_attention(q, k, v, *mask, **settings)


def bags():
    return nn.ModuleList(nn.EmbeddingBag(9, 8, mode=mode) for mode in ("sum", "mean", "max"))


def recurrent(layer):
    return Net(lambda s, x: s.rnn(x), rnn=layer), (normal(2, 2, 8),)


with torch.random.fork_rng(devices=[]):
    torch.manual_seed(0)
    FAMILIES = {
        "elementwise": {
            **{
                name: case(getattr(F, name), normal() * 2)
                for name in ("silu", "mish", "softplus", "logsigmoid", "selu")
            },
            **{
                name: case(getattr(torch, name), positive())
                for name in ("log2", "log1p", "expm1", "tan", "acos", "atanh")
            },
            "leaky relu": case(nn.LeakyReLU(0.2, inplace=True), normal()),
            "prelu": case(nn.PReLU(4), normal()),
            "glu": case(nn.GLU(1), normal()),
            "threshold": case(nn.Threshold(-9, 0.5), normal()),
            "alpha": case(lambda x, y: (x.add(y, alpha=3), torch.rsub(x, 1.0, alpha=2)), normal(), normal(8)),
            "powers": case(lambda x: (1.5**x, x**2, x**-1, x**-0.5, x**1.7), positive()),
            "atan2": case(torch.atan2, normal(), normal()),
            "mask cast": case(lambda x, keep: x * keep.unsqueeze(-1).float(), normal(4, 6, 8), integers(2, 4, 6)),
            "flags cast": case(lambda x, keep: x * keep + (~keep), normal(), normal() > 0),
            "position ids": case(lambda n: (keep := (n != 1).int()).cumsum(1).int() * keep + 1, integers(3, 4, 6)),
            "integers": case(lambda n: (n * 5 + 1, n.sum(1)), integers(9, 4, 6)),
        },
        "layers": {
            "constant product": (Net(lambda s, x: x @ s.w, w=nn.Parameter(normal(8, 5))), (normal(),)),
            "addmm": (Net(lambda s, x: torch.addmm(s.b, x, s.w, beta=2), w=normal(8, 5), b=normal(5)), (normal(3, 8),)),
            "varying weight": case(F.linear, normal(3, 8), normal(5, 8), normal(5)),
            "x @ x": case(lambda x: x @ x, normal(4, 8, 8)),
            "vector product": case(torch.matmul, normal(3, 5, 8), normal(8)),
            "einsum": case(lambda a, b: torch.einsum("bij,bkj->bik", a, b), normal(2, 4, 8), normal(2, 5, 8)),
            "even kernel": case(nn.Conv2d(4, 6, 2, padding="same"), normal()),
            "no batch": case(nn.Conv1d(4, 6, 3, padding=1, padding_mode="circular"), normal(4, 9)),
            "depthwise 3d": case(nn.Conv3d(4, 8, 2, dilation=2, groups=4), normal(1, 4, 5, 5, 5)),
            "transposed 3d": case(nn.ConvTranspose3d(4, 6, 3, 2, (0, 1, 2), (1, 0, 1), 2), normal(2, 4, 3, 4, 5)),
            "bags": (
                Net(lambda s, *x: [bag(*x) for bag in s.bags], bags=bags()),
                (integers(9, 7), torch.tensor([0, 3, 3])),
            ),
            "grouped transposed": case(nn.ConvTranspose2d(4, 12, 2, 2, groups=2), normal()),
            "depthwise transposed": case(nn.ConvTranspose2d(4, 4, 3, 2, groups=4), normal()),
            "causal attention": case(attention(is_causal=True), normal(), normal(), normal()),
            "masked attention": case(attention(scale=0.5), normal(), normal(), normal(), torch.arange(6)[None] < 4),
            "grouped attention": case(attention(enable_gqa=True), normal(), normal(2, 2, 6, 8), normal(2, 2, 6, 8)),
            "no_grad": (randomized(Net(frozen, fc=nn.Linear(8, 8), norm=nn.BatchNorm1d(8))), (normal(9, 8),)),
        },
        "recurrent": {
            "lstm": recurrent(nn.LSTM(8, 6, batch_first=True, bidirectional=True, proj_size=4)),
            "gru": recurrent(nn.GRU(8, 6)),
        },
        "reductions": {
            "over all": case(lambda x: (x.mean(), x.sum(), x.max()), positive()),
            "with index": case(lambda x: (*x.max(1), x.argmin()), torch.randperm(48).view(6, 8) / 9),
            "smallest": case(lambda x: tuple(x.topk(2, 0, largest=False)), torch.randperm(48).view(6, 8) / 9),
            "median": case(lambda x: (*x.median(0), x.median()), torch.randperm(48).view(6, 8) / 9),
            "typed mean": case(lambda n: n.mean(1, dtype=torch.float32), integers(9, 4, 6)),
            "deviation": case(lambda x: x.std((1, 2)), normal()),
            "normalize": case(lambda x: F.normalize(x, dim=2), normal()),
            "distances": case(torch.cdist, normal(2, 4, 8), normal(2, 5, 8)),
            "softmax": case(nn.Softmax(2), normal()),
            "layer norm": case(nn.LayerNorm((6, 8), elementwise_affine=False), normal()),
            "rms norm": case(nn.RMSNorm(8, elementwise_affine=False), normal()),
            "spelled rms norm": (Net(spelled_rms_norm, gain=nn.Parameter(normal(8))), (normal(),)),
            "instance norm": case(nn.InstanceNorm1d(4, affine=True), normal(2, 4, 16)),
        },
        "pools": {
            "padded average": case(nn.AvgPool1d(3, 2, 1), normal(2, 4, 10)),
            "uncounted padding": case(nn.AvgPool2d(3, 2, 1, count_include_pad=False), normal()),
            "ceil average": case(nn.AvgPool2d(3, 2, ceil_mode=True, divisor_override=4), normal()),
            "large average": case(nn.AvgPool2d(8), normal(1, 4, 16, 16)),
            "3d average": case(nn.AvgPool3d(2), normal(1, 2, 4, 4, 4)),
            "uneven average": case(nn.AdaptiveAvgPool2d(5), normal()),
            "1d maximum": case(nn.MaxPool1d(3, 2, 1), normal(4, 9)),
            "dilated maximum": case(nn.MaxPool2d(2, 1, 1, dilation=2, ceil_mode=True), normal()),
            "uneven maximum": case(nn.AdaptiveMaxPool3d(3), normal(1, 2, 5, 4, 7)),
            "nearest": case(nn.Upsample(scale_factor=1.7), normal()),
            "bilinear": case(nn.Upsample(scale_factor=1.7, mode="bilinear"), normal()),
        },
        "movement": {
            "splits": case(lambda x: (*x.split([1, 3], 1), *x.chunk(3, -1), *x.unbind(1)), normal()),
            "stack": case(lambda x, y: torch.stack([x, y, x], -1), normal(4, 6), normal(4, 6)),
            "pads": case(lambda x: (F.pad(x, (1, 2, 2, 0), "reflect"), F.pad(x, (-1, 2), value=7.0)), normal()),
            "causal fill": case(lambda x: (x + torch.full_like(x, -torch.inf).triu(1)).softmax(-1), normal()),
            "put at four indices": case(
                lambda x, i, v: x.index_put((i, i, i, i - 2), v), normal(), torch.tensor([1, 0]), normal(2)
            ),
            "halves": case(lambda x: torch.sub(*torch.cat([x, x * 3]).chunk(2)), normal()),
            "one number": case(lambda x: x[-1] * 2, normal(5)),
            "roll": case(lambda x: x.roll((1, -3), (1, 3)), normal()),
            "lookups": case(lambda x: (x.diagonal(1, 2, 3), x.unfold(3, 3, 2), x.triu(1)), normal()),
            "patches": case(lambda x: F.fold(F.unfold(x, 3, padding=1, stride=2), (6, 8), 3, 1, 1, 2), normal()),
            "index": case(lambda x, i, j: x[:, i, :, j], normal(), integers(4, 3) - 2, integers(8, 2, 1)),
            "counting index": case(lambda x: x[torch.arange(4)[:, None, None], torch.arange(5)], normal(4, 6)),
            "scatter add": case(lambda x, i, v: x.scatter_add(1, i, v), normal(4, 8), integers(8, 4, 3), normal(4, 3)),
            "rank 7": case(
                lambda x: x.view(-1, 2, 2, 3, 2, 2, 4).permute(0, 2, 4, 6, 1, 5, 3).reshape(16, -1), normal()
            ),
            "rank 6": case(lambda x, y: (x.view(-1, 2, 2, 6, 2, 4) * y).softmax(2).amax(3), normal(), normal(6, 1, 4)),
        },
        "writes": {
            "cells": (
                Net(lambda s, x: s.gru(x, s.lstm(x)[0]), lstm=nn.LSTMCell(8, 6), gru=nn.GRUCell(8, 6)),
                (normal(4, 8),),
            ),
            "slice": write_through(lambda x: x[:, 1:3]),
            "select": write_through(lambda x: x[-1]),
            "reshape": write_through(lambda x: x.view(-1)[3:9]),
            "transpose": write_through(lambda x: x.T[1]),
            "chunk": write_through(lambda x: x.chunk(2)[1]),
            "diagonal": write_through(lambda x: x.diagonal()),
            "copy, not view": write_through(lambda x: x.T.reshape(-1)),
            "assignments": case(assigned, normal(4, 4)),
        },
    }
CASES = {f"{family}: {name}": each for family, members in FAMILIES.items() for name, each in members.items()}
