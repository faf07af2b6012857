"""Merging shifts, pads and parallel branches into layers keeps the function, and leaves fewer ops."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional
from torchvision.ops import FrozenBatchNorm2d

import opquant
from opquant import steps
from tests.helpers import TARGET, Net, aten, batches, decibels, export, lowered_whole, nodes, quantized, seq

EXACT = 100  # decibels


class Always(steps.Reparameterize):
    judged = False


def merged(model, data):
    """What the step says that it has done, and the float graph that it leaves."""
    graph = export(model, data[0])
    tuner = opquant.Tuner(graph, opquant.OpQuantizer(TARGET, "8a8w"), data, progress=False)
    detail = tuner.run(Always(branches=True)).detail
    assert decibels(model, graph, data[0]) > EXACT
    return detail, graph


def frozen_norm(channels):
    norm = FrozenBatchNorm2d(channels)
    for statistic in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
        statistic.uniform_(0.5, 2)
    return norm


@pytest.mark.long
def test_frozen_norms_and_branches_leave_one_conv_and_the_chip_confirms_it():
    branches = {
        f"k{size}": seq(nn.Conv2d(4, 8, size, padding=size // 2, bias=False), frozen_norm(8)) for size in (1, 3)
    }
    model, data = Net(lambda s, x: (s.k1(x) + s.k3(x)).relu(), **branches), batches((2, 4, 8, 8), count=6)
    result, plain = quantized(model, data), quantized(model, data, effort="low")
    assert len(nodes(result.module, aten.conv2d.default)) == 1 and not nodes(result.module, aten.add.Tensor)
    on_chip = decibels(model, lowered_whole(result.module, data[0]).run, data[0])
    assert on_chip > decibels(model, plain.module, data[0]) + 1


@pytest.mark.parametrize(
    ("layer", "shape", "shift", "detail"),
    [
        (nn.Linear(4, 6), (2, 5, 4), torch.randn(6), "1 shifts"),
        (nn.Linear(4, 6, bias=False), (2, 5, 4), torch.randn(1, 1, 6), "1 shifts"),
        (nn.ConvTranspose2d(4, 6, 2, groups=2, bias=False), (1, 4, 5, 5), torch.randn(6, 1, 1), "1 shifts"),
        (nn.Conv2d(4, 6, 1), (1, 4, 6, 6), torch.randn(1), "1 shifts"),
        (nn.Conv2d(4, 6, 1), (1, 4, 6, 6), torch.randn(6), "nothing to do"),  # one value per column
        (nn.Linear(4, 6), (2, 4), torch.randn(1, 1, 6), "nothing to do"),  # it adds an axis
        (nn.Linear(4, 6), (2, 4), torch.tensor([0, 0, 0, 0, 0, -1e9]), "nothing to do"),  # a mask
    ],
)
def test_only_a_shift_per_channel_goes_into_the_bias(layer, shape, shift, detail):
    model = Net(lambda s, x: (s.shift + s.layer(x)).softmax(-1), layer=layer, shift=shift)
    assert merged(model, batches(shape))[0] == detail


def test_a_result_with_a_second_reader_keeps_its_values():
    model = Net(lambda s, x: (y := s.layer(x)) * (y + s.shift), layer=nn.Linear(4, 6), shift=torch.randn(6))
    assert merged(model, batches((2, 4)))[0] == "nothing to do"


def test_a_layer_that_is_called_twice_gets_no_shift():
    model = Net(lambda s, x: s.layer(s.layer(x) + s.shift), layer=nn.Linear(4, 4), shift=torch.randn(4))
    assert merged(model, batches((2, 4)))[0] == "nothing to do"


def test_an_op_that_the_user_has_set_stays():
    model = Net(lambda s, x: s.layer(x) + s.shift, layer=nn.Linear(4, 6), shift=torch.randn(6))
    for overrides, sums in ((None, 0), ({aten.add.Tensor: "16a8w"}, 1)):
        assert len(nodes(quantized(model, batches((2, 4)), overrides=overrides).module, aten.add.Tensor)) == sums


@pytest.mark.parametrize(
    ("amounts", "fill", "is_merged"),
    [
        ((1, 1, 2, 2), 0, True),
        ((1, 1), 0, True),
        ((0, 0, 0, 0), 0, True),
        ((2, 2, 1, 1), 0, False),
        ((0, 1, 0, 1), 0, False),
        ((1, 1, 1, 1), 0.5, False),
    ],
)
def test_a_conv_takes_a_pad_of_equal_zeros(amounts, fill, is_merged):
    model = Net(lambda s, x: s.conv(functional.pad(x, amounts, value=fill)), conv=nn.Conv2d(4, 4, (5, 3), stride=2))
    _, graph = merged(model, batches((1, 4, 8, 8)))
    assert bool(nodes(graph, aten.constant_pad_nd.default)) != is_merged


convs = st.fixed_dictionaries(
    {
        "kernel_size": st.tuples(st.sampled_from([1, 3, 5]), st.sampled_from([1, 3])),
        "dilation": st.sampled_from([1, 1, 2]),
        "groups": st.sampled_from([1, 2, 4]),
        "bias": st.booleans(),
    }
)


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.lists(convs, min_size=2, max_size=3), st.sampled_from([1, 2]), st.sampled_from([4, 8]))
def test_any_branches_keep_their_sum(options, stride, channels):
    def centred(kernel_size, dilation, **rest):
        padding = [dilation * (size // 2) for size in kernel_size]
        return nn.Conv2d(4, channels, kernel_size, stride, padding, dilation, **rest)

    def body(s, x):
        first, *others = (branch(x) for branch in s.branches)
        return sum(others, first) + x if (stride, channels) == (1, 4) else sum(others, first)

    merged(Net(body, branches=nn.ModuleList(centred(**own) for own in options)), batches((4, 4, 9, 9), count=2))


def test_a_depthwise_block_becomes_one_conv():
    parts = {"wide": nn.Conv1d(4, 4, 3, padding=1, groups=4), "point": nn.Conv1d(4, 4, 1, groups=4)}
    detail, graph = merged(Net(lambda s, x: s.wide(x) + s.point(x) + x, **parts), batches((8, 4, 9)))
    assert detail == "2 branches" and not nodes(graph, aten.add.Tensor)


def test_a_scaled_sum_of_branches_can_be_a_branch_again():
    def body(s, x):
        return ((s.a(x) + s.b(x)) * s.gain + s.shift) * s.gain + s.c(x)

    convs = {name: nn.Conv2d(4, 4, 1, bias=name == "c") for name in "abc"}
    detail, graph = merged(Net(body, gain=torch.randn(4, 1, 1), shift=torch.randn(1), **convs), batches((4, 4, 8, 8)))
    assert detail == "2 branches and 2 factors and 1 shifts" and len(nodes(graph, aten.conv2d.default)) == 1


def test_the_last_layers_of_a_model_with_few_outputs_stay():
    model = Net(lambda s, x: s.a(x) + s.b(x), a=nn.Conv1d(4, 1, 1), b=nn.Conv1d(4, 1, 1))
    assert merged(model, batches((1, 4, 2)))[0] == "nothing to do"


def test_branches_stay_apart_if_their_sum_rounds_worse():
    wide, point = nn.Conv2d(4, 4, 3, padding=1), nn.Conv2d(4, 4, 1)
    point.weight.data[:, 0] = 300  # for a channel that is always zero, so it only coarsens the other weights
    data = [(x * torch.tensor([0, 1, 1, 1]).view(4, 1, 1),) for (x,) in batches((2, 4, 8, 8), count=6)]
    point.weight.data[:, 1:] = 0
    result = quantized(Net(lambda s, x: s.wide(x) + s.point(x), wide=wide, point=point), data)
    assert [step.kept for step in result.report.steps if step.detail == "1 branches"] == [False]


def test_a_layer_that_the_user_has_widened_still_takes_its_norm():
    model, data = seq(nn.Conv2d(4, 8, 3), frozen_norm(8), nn.Conv2d(8, 8, 1)), batches((2, 4, 8, 8), count=6)
    graph = quantized(model, data, overrides={"node:conv2d": "16a8w"}).module
    assert not nodes(graph, aten.mul.Tensor) and not nodes(graph, aten.add.Tensor)


def test_the_encoding_of_a_merged_sum_fits_that_sum_in_another_run():
    layers = {"first": nn.Linear(6, 6), "last": nn.Linear(6, 6)}
    model, data = (
        Net(lambda s, x: s.last(s.first(x) + s.shift), shift=torch.full((6,), -1.0), **layers),
        batches((64, 6)),
    )
    model.first.bias.data += 1
    encodings = quantized(model, data).encodings
    again = quantized(model, data, encodings={"add": encodings["add"]})
    assert "linear" not in encodings and decibels(model, again.module, data[0]) > 30


@pytest.mark.parametrize(("target", "pads"), [("ethos-u:u55-128", 1), ("ethos-u:u85-256", 0), ("onnxruntime", 0)])
def test_a_pad_stays_only_where_the_target_needs_it(target, pads):
    model, data = seq(nn.ZeroPad2d(3), nn.Conv2d(3, 8, 7, 4), frozen_norm(8)), batches((2, 3, 16, 16))
    graph = quantized(model, data, "8a8w", target).module
    assert len([*nodes(graph, aten.constant_pad_nd.default), *nodes(graph, aten.pad.default)]) == pads
    assert not nodes(graph, aten.add.Tensor)


def test_a_recipe_of_format_version_2_may_name_an_op_that_is_merged_now():
    model, data = Net(lambda s, x: s.conv(x) * 0.5, conv=nn.Conv2d(4, 4, 1)), batches((2, 4, 8, 8))
    old = [{"name": "fold_scales"}, {"name": "promote", "nodes": {"mul": "16a8w"}}]
    recipe = opquant.Recipe(format_version=2, target=TARGET, scheme="8a8w", steps=old)
    result = opquant.quantize(model, data, recipe=recipe, progress=False)
    assert not nodes(result.module, aten.mul.Tensor) and result.encodings["mul"].format.bits == 16
