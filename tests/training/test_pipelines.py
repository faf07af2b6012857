"""Training inside other people's loops, and models that they bring."""

import copy
import inspect

import pytest
import timm
import torch
import torchvision
import transformers
from torch import nn
from torch.nn import functional
from torch.optim import swa_utils
from torchao.quantization import pt2e
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_qat_pt2e

import opquant
from opquant.analysis.metrics import sqnr
from tests.engine import second_device
from tests.helpers import TARGET, Net, aten, batches, decibels, export, lowered_whole, nodes, same_graph
from tests.training.models import Recurrent, Residual, classifier, sentences
from tests.training.test_training import (
    IMAGE,
    assert_converts_to_what_it_computes,
    network,
    prepared_for,
    scales,
    train,
)

DECAY = 0.95


def by_torch(live, **settings):
    average = swa_utils.AveragedModel(live, **settings)
    return average.module, lambda: average.update_parameters(live)


def by_timm(live, kind):
    average = kind(live, DECAY)
    return average.module, lambda: average.update(live)


def by_hand(live):
    """It looks the tensors up once, skips integers, and writes behind autograd's back."""
    average = copy.deepcopy(live).eval()
    pairs = list(zip(average.state_dict().values(), live.state_dict().values(), strict=True))
    return average, lambda: [own.data.lerp_(other, 1 - DECAY) for own, other in pairs if own.is_floating_point()]


AVERAGES = {
    "swa": by_torch,
    "swa with buffers": lambda live: by_torch(live, use_buffers=True),
    "ema": lambda live: by_torch(live, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(DECAY), use_buffers=True),
    "timm 2": lambda live: by_timm(live, timm.utils.ModelEmaV2),
    "timm 3": lambda live: by_timm(live, timm.utils.ModelEmaV3),
    "by hand": by_hand,
}


@pytest.mark.parametrize(
    ("scheme", "settings"),
    [("8a8w", {"learn_scales": True}), ("16a4w_block", {}), ("8a8w", {"observer": pt2e.MinMaxObserver})],
)
def test_an_averaged_copy_converts_to_the_model_that_it_holds(scheme, settings):
    data = batches(IMAGE, count=13)
    live = prepared_for(nn.Sequential(network(), nn.Sigmoid()), data[0], scheme, **settings)
    averages, optimizer = [make(live) for make in AVERAGES.values()], torch.optim.Adam(live.parameters(), 1e-3)
    for step, batch in enumerate(data[1:]):
        opquant.freeze_ranges(live, step > 8)
        train(live, [batch], optimizer)
        for _, update in averages:
            update()
    for average, _ in averages:
        # Half of a timm average is still the state from before the first step, which must not count.
        torch.testing.assert_close(scales(average)[0], scales(live)[0], rtol=0.5, atol=0)
        assert decibels(live.eval(), assert_converts_to_what_it_computes(average, *data[0]), data[0]) > 12


def test_a_copy_of_the_buffers_is_the_same_model_and_trains_on():
    data = batches(IMAGE, count=4)
    live = prepared_for(network(), data[0], learn_scales=True)
    average, update = by_torch(live)
    train(live, data)
    opquant.freeze_ranges(live)
    update()
    assert same_graph(*(convert_pt2e(copy.deepcopy(each)) for each in (live, average)))
    twin = copy.deepcopy(live.eval()).train()
    assert not torch.equal(twin(*data[0]), twin(*data[0]))
    assert torch.equal(pt2e.move_exported_model_to_eval(twin)(*data[0]), twin(*data[0]))


def test_thawed_scales_go_on_from_where_they_were_frozen():
    prepared, data = prepared_for(network(), batches(IMAGE)[0], learn_scales=True), batches(IMAGE, count=10)
    optimizer = torch.optim.Adam(opquant.parameter_groups(prepared, scale_lr=0.05)[1:])
    train(prepared, data, optimizer)
    opquant.freeze_ranges(prepared)
    train(prepared, data, optimizer)
    frozen = scales(prepared)[0]
    opquant.freeze_ranges(prepared, False)
    torch.testing.assert_close(scales(prepared)[0], frozen)


@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.LSTM(8, 8, batch_first=True),
        lambda: nn.LSTM(8, 8, 2, dropout=0.3, proj_size=4),
        lambda: nn.GRU(8, 8, 2, dropout=0.3),
        lambda: nn.RNN(8, 8, batch_first=True, bidirectional=True),
    ],
)
def test_recurrent_layers_train_quantized_at_any_batch_size(layer):
    model = Recurrent(layer())
    x, other = (torch.randn((size, 2, 8) if model.layer.batch_first else (2, size, 8)) for size in (16, 5))
    prepared = prepared_for(model, x, "16a8w")
    assert prepared.meta["diagnostics"] == []
    prepared(x)
    assert (sqnr(prepared(x), prepared(x)) < 30) == bool(model.layer.dropout)
    for each in (model, prepared):
        each.eval()(x).square().sum().backward()
    for name, parameter in model.named_parameters():
        assert sqnr(parameter.grad, prepared.get_parameter(name).grad) > 15
    expected, converted = prepared(x), convert_pt2e(prepared)
    assert sqnr(expected, converted(x)) > 60
    assert decibels(model, converted, (other.clamp(-1, 1),)) > 25


def floored(x):
    return x.div(0.75) * (0.75 + torch.rand((x.shape[0], 1, 1), dtype=x.dtype, device=x.device)).floor_()


def compared(x):
    return x * (torch.rand(x.shape[0], 1, 1) > 0.25).float() / 0.75


def in_place(x):
    return x.mul_(x.new_empty(x.shape[0], 1, 1).bernoulli_(0.75).div_(0.75))


@pytest.mark.parametrize(
    "drop",
    [
        timm.layers.DropPath(0.25),
        torchvision.ops.StochasticDepth(0.25, "row"),
        *(Net(lambda _, x, body=body: body(x)) for body in (floored, compared, in_place)),
    ],
)
def test_stochastic_depth_follows_the_mode_and_is_gone_once_converted(drop):
    model, x = Residual(drop).train(), torch.randn(1, 3, 8).expand(400, 3, 8)
    prepared = prepared_for(model, x, "16a8w")
    assert prepared.meta["diagnostics"] == []
    prepared(x)
    skipped = (prepared(x) - model.first(x)).abs().amax((1, 2)) < 0.05
    assert 0.18 < skipped.float().mean() < 0.32
    model.drop = nn.Identity()
    assert sqnr(model(x)[0], prepared(x).mean(0)) > 25
    assert decibels(model, assert_converts_to_what_it_computes(prepared, x), (x,)) > 25


def test_a_mask_that_changes_the_mean_is_not_taken_for_stochastic_depth():
    model = Residual(Net(lambda _, x: x * (torch.rand_like(x) > 0.5).float() * 3)).train()
    with pytest.warns(opquant.QuantizationWarning, match="draws random numbers"):
        prepared_for(model, torch.randn(2, 3, 8))


@pytest.mark.parametrize("stock", [False, True])
def test_a_write_reaches_a_buffer_that_is_requantized(stock):
    def body(s, x):
        result = s.narrow(s.memory) + s.wide(s.memory) + x
        s.memory.copy_(s.update(x).tanh().detach())
        return result

    layers = {name: nn.Linear(8, 8) for name in ("narrow", "wide", "update")}
    model, data = Net(body, memory=torch.zeros(4, 8), **layers).train(), batches((4, 8), count=6)
    quantizer = opquant.OpQuantizer(TARGET, qat=True).set_module_name("wide", "16a8w")
    if stock:
        prepared = prepare_qat_pt2e(export(model, data[0]), quantizer)
    else:
        prepared = prepared_for(model, data[0], overrides={"wide": "16a8w"})
    for batch in data:
        model(*batch)
        prepared(*batch).sum().backward()
        assert sqnr(model.memory, prepared.memory) > 15
    converted = convert_pt2e(prepared)
    assert nodes(converted, aten.detach.default) == []
    assert min(decibels(model, converted, batch) for batch in data) > 20


def padded(rows):
    columns = {name: [row[name] for row in rows] for name in rows[0]}
    return {
        name: nn.utils.rnn.pad_sequence(column, batch_first=True) if column[0].dim() else torch.stack(column)
        for name, column in columns.items()
    }


def test_trainer_pads_each_batch_and_predicts_without_labels(tmp_path):
    rows = [{name: column[0] for name, column in sentences(1, 3 + index // 4).items()} for index in range(32)]
    prepared = prepared_for(classifier(), padded(rows[:8]))
    settings = transformers.TrainingArguments(
        tmp_path, num_train_epochs=2, per_device_train_batch_size=3, disable_tqdm=True, use_cpu=True, report_to=[]
    )
    trainer = transformers.Trainer(prepared, settings, padded, train_dataset=rows)
    trainer.train()
    unlabelled = [{name: row[name] for name in ("input_ids", "attention_mask")} for row in rows]
    logits = torch.tensor(trainer.predict(unlabelled).predictions)
    assert torch.equal(logits, torch.tensor(trainer.predict(rows).predictions))
    converted, example = convert_pt2e(prepared), padded(unlabelled[-1:])
    assert sqnr(logits[-8:], converted(**padded(unlabelled[-8:])).logits) > 30
    assert sqnr(logits[-1:], lowered_whole(converted, example).run(**example).logits) > 15


class Masked(nn.Module):
    """Its first input is the labels, and it makes tensors of its own."""

    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(8, 8), nn.Linear(8, 4)

    def forward(self, labels, x):
        ramp = torch.arange(x.shape[0], device=x.device).to(x.device, torch.float32)[:, None]
        logits = self.last(self.first(x) + torch.ones(x.shape[0], 8, device=x.device) * ramp)
        return functional.cross_entropy(logits, labels), logits


def test_labels_may_be_left_out_of_a_copy_too():
    labels, x = torch.randint(4, (6,)), torch.randn(6, 8)
    prepared = prepared_for(Masked(), (labels, x))
    prepared(labels, x)
    twin = copy.deepcopy(prepared).eval()
    assert list(inspect.signature(twin.forward).parameters) == ["labels", "x"]
    assert torch.equal(twin(x=x), twin(labels, x)[1])
    assert torch.equal(twin(None, x), convert_pt2e(prepared)(x))
    with pytest.raises(opquant.QuantizationError, match="arguments labels, x, and is called with y"):
        twin(y=x)


def trained_on(device):
    torch.manual_seed(0)
    labels, x = torch.randint(4, (6,)), torch.randn(6, 8)
    prepared = prepared_for(Masked(), (labels, x), "8a4w", learn_scales=True).to(device)
    optimizer = torch.optim.SGD(opquant.parameter_groups(prepared), 0.01)
    for _ in range(3):
        optimizer.zero_grad()
        prepared(labels.to(device), x.to(device))[0].backward()
        optimizer.step()
    return convert_pt2e(prepared)(x.to(device)).cpu()


def test_a_model_that_is_moved_after_prepare_trains_and_converts():
    with second_device.Operators(), second_device.Literals():
        moved = trained_on(second_device.DEVICE)
    assert sqnr(trained_on("cpu"), moved) > 40


def test_a_cast_to_16_bits_is_refused():
    x = torch.randn(4, 8)
    prepared = opquant.prepare(nn.Linear(8, 8), x, target="xnnpack", qat=True).bfloat16()
    with pytest.raises(opquant.QuantizationError, match=r"cast to torch\.bfloat16.*autocast"):
        prepared(x.bfloat16())


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_a_model_that_is_moved_to_cuda_trains_and_converts():
    assert sqnr(trained_on("cpu"), trained_on("cuda")) > 25
