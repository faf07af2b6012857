import copy
import gzip
import io
from pathlib import Path

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional
from torchao.quantization import pt2e
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_qat_pt2e

import opquant
from opquant import QuantizationError
from opquant.core.qdq import is_dequantize, is_quantize, read_encoding
from tests.helpers import (
    TARGET,
    Net,
    aten,
    batches,
    decibels,
    export,
    incoming,
    lowered_whole,
    nodes,
    only,
    outgoing,
    quantized,
    randomized,
    requantizations,
    seq,
)

IMAGE = (16, 4, 4, 4)


def network():
    layers = (
        nn.Conv2d(4, 32, 3),
        nn.BatchNorm2d(32, eps=1e-2),
        nn.ReLU(),
        nn.Flatten(),
        nn.Dropout(0.1),
        nn.Linear(128, 4),
    )
    return randomized(nn.Sequential(*layers)).train()


def prepared_for(model, example, scheme="8a8w", **settings):
    return opquant.prepare(model, example, target=TARGET, scheme=scheme, qat=True, **settings)


def train(model, data, optimizer=None):
    optimizer = optimizer or torch.optim.Adam(model.parameters(), 3e-3)
    losses = []
    for (x,) in data:
        optimizer.zero_grad()
        (loss := (model(x) - x.flatten(1)[:, :4]).square().mean()).backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def scales(prepared):
    converted = convert_pt2e(copy.deepcopy(prepared))
    return torch.cat([read_encoding(node).scale.flatten() for node in converted.graph.nodes if is_dequantize(node)])


def assert_converts_to_what_it_computes(prepared, x):
    expected = prepared.eval()(x)
    converted = convert_pt2e(prepared)
    step = float(read_encoding([node for node in converted.graph.nodes if is_quantize(node)][-1]).scale)
    # At 16 bits, float32's own rounding shows.
    torch.testing.assert_close(converted(x), expected, rtol=0, atol=1.01 * step)
    assert requantizations(converted) == opquant.validate(converted, TARGET) == []
    assert nodes(converted, aten.batch_norm.default) == nodes(converted, aten.dropout.default) == []
    assert {node.target for node in converted.graph.find_nodes(op="call_module")} <= {"_guards_fn"}
    return converted


@pytest.mark.parametrize("learn", [False, True])
@pytest.mark.parametrize("scheme", ["8a8w", "8a4w", "16a16w", "16a4w_block", "16a2w"])
def test_training_lowers_the_loss_and_converts_to_what_it_saw(scheme, learn):
    model, (x,) = network(), batches(IMAGE)[0]
    before = copy.deepcopy(model.state_dict())
    prepared = prepared_for(model, x, scheme, learn_scales=learn)
    losses = train(prepared, [(x,)] * 30)
    assert losses[-1] < losses[0] / 3
    assert all(parameter.grad is not None for parameter in prepared.parameters())
    assert_converts_to_what_it_computes(prepared, x)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


NORM = {"eps": 1e-2, "momentum": 0.3}
FOLDED = {
    "1d": (lambda: [nn.Conv1d(4, 6, 3, bias=False), nn.BatchNorm1d(6, **NORM)], (8, 4, 9)),
    "same": (lambda: [nn.Conv2d(4, 6, 2, padding="same"), nn.BatchNorm2d(6, affine=False, **NORM)], IMAGE),
    "3d": (lambda: [nn.Conv3d(4, 6, 2), nn.BatchNorm3d(6, **NORM)], (4, 4, 3, 3, 3)),
    "transposed": (lambda: [nn.ConvTranspose2d(4, 6, 2, 2, groups=2), nn.BatchNorm2d(6, **NORM)], IMAGE),
    "linear": (lambda: [nn.Linear(32, 6), nn.BatchNorm1d(6, **NORM)], (16, 32)),
    "alone": (lambda: [nn.ReLU(), nn.BatchNorm1d(4, **NORM)], (8, 4, 9)),
}


@pytest.mark.parametrize("name", FOLDED)
def test_a_folded_norm_learns_as_the_float_one_does(name):
    build, shape = FOLDED[name]
    model, data = randomized(nn.Sequential(*build())).train(), batches(shape, count=6)
    prepared = prepared_for(model, data[0], "16a8w")
    for batch in data:
        assert decibels(model, prepared, batch) > 20
    for statistic in ("running_mean", "running_var"):
        torch.testing.assert_close(
            prepared.get_buffer(f"1.{statistic}"), getattr(model[1], statistic), atol=0.01, rtol=0.02
        )
    assert decibels(model.eval(), assert_converts_to_what_it_computes(prepared, *data[0]), data[0]) > 22


def test_a_norm_without_momentum_keeps_the_cumulative_average():
    parts = {"conv": nn.Conv2d(4, 6, 3), "a": nn.BatchNorm2d(6, momentum=None), "b": nn.BatchNorm2d(6, momentum=None)}
    model = Net(lambda s, x: s.b(s.a(s.conv(x)).relu()), **parts).train()
    data = [(torch.randn(IMAGE) + shift,) for shift in (1.0, 0.0, -1.0, 0.5, 0.0)]
    with torch.no_grad():
        model(*data[0])  # training goes on from the model's own count
    prepared = prepared_for(model, data[0], "16a8w")
    assert model.a.momentum is None and model.a.num_batches_tracked == 1
    for batch in data:
        model(*batch)
        prepared(*batch).square().sum().backward()
    prepared.eval()(*data[0])
    for name, expected in model.named_buffers():
        torch.testing.assert_close(prepared.state_dict()[name], expected, atol=0.01, rtol=0.02)
    assert decibels(model.eval(), assert_converts_to_what_it_computes(prepared, *data[0]), data[0]) > 22


def test_one_conv_with_two_norms_and_a_gain_of_zero():
    parts = {"conv": nn.Conv2d(4, 4, 1), "a": nn.BatchNorm2d(4), "b": nn.BatchNorm2d(4)}
    model, data = randomized(Net(lambda s, x: s.a(s.conv(x)) + s.b(s.conv(x * 3)), **parts)).train(), batches(IMAGE)
    model.b.weight.data[:2] = 0
    prepared = prepared_for(model, data[0])
    for batch in data:
        model(*batch).square().sum().backward()
        prepared(*batch).square().sum().backward()
    torch.testing.assert_close(prepared.get_parameter("b.weight").grad, model.b.weight.grad, atol=0, rtol=0.1)
    assert decibels(model.eval(), assert_converts_to_what_it_computes(prepared, *data[0]), data[0]) > 25


@pytest.mark.parametrize("stock", [False, True])
def test_torchao_switches_norms_and_dropout(stock):
    model, (x,) = network(), batches(IMAGE)[0]
    quantizer = opquant.OpQuantizer(TARGET, qat=True)
    prepared = prepare_qat_pt2e(export(model, (x,)), quantizer) if stock else prepared_for(model, x)

    def trains():
        before = prepared.get_buffer("1.running_mean").clone()
        varies = not torch.equal(prepared(x), prepared(x))
        assert varies == (not torch.equal(before, prepared.get_buffer("1.running_mean")))
        return varies

    assert trains()
    pt2e.move_exported_model_to_eval(prepared)
    assert not trains()
    pt2e.move_exported_model_to_train(prepared)
    assert trains()
    assert [module.p for module in prepared.modules() if hasattr(module, "p")] == [0.1]
    if not stock:
        prepared.eval()
        assert not trains()
    pt2e.move_exported_model_to_train(prepared)
    assert trains()


@pytest.mark.parametrize("learn", [False, True])
def test_frozen_ranges_and_norms_stay_while_the_weights_train(learn):
    prepared, data = prepared_for(network(), batches(IMAGE)[0], learn_scales=learn), batches(IMAGE, count=12)
    optimizer = torch.optim.AdamW(opquant.parameter_groups(prepared), 3e-3, weight_decay=0.1)
    assert [group["weight_decay"] for group in optimizer.param_groups] == [0.1, 0.0][: 1 + learn]
    train(prepared, data, optimizer)
    early = scales(prepared)
    train(prepared, data, optimizer)
    opquant.freeze_ranges(prepared)
    opquant.freeze_norms(prepared)
    frozen, state = scales(prepared), copy.deepcopy(prepared.state_dict())
    train(prepared, [(3 * x,) for (x,) in data], optimizer)
    assert not torch.equal(early, frozen)
    assert torch.equal(scales(prepared), frozen)
    assert [torch.equal(state[key], prepared.state_dict()[key]) for key in ("1.running_var", "1.weight")] == [
        True,
        False,
    ]


def test_tracked_ranges_forget():
    prepared, data = prepared_for(nn.Linear(8, 8), torch.randn(64, 8)), batches((64, 8), count=50)
    for (x,) in data:
        prepared(x * (10 if x is data[0][0] else 1))
    assert scales(prepared).max() < 10 / 255


@pytest.mark.parametrize("learn", [False, True])
def test_training_resumes_identically_from_a_checkpoint(learn):
    model, data = network(), batches(IMAGE, count=20)
    first, second = (prepared_for(model, data[0], "8a4w", learn_scales=learn) for _ in range(2))
    optimizers = [torch.optim.Adam(each.parameters(), 3e-3) for each in (first, second)]
    train(first, data[:5], optimizers[0])
    torch.save([first.state_dict(), optimizers[0].state_dict()], file := io.BytesIO())
    for loader, state in zip((second, optimizers[1]), torch.load(io.BytesIO(file.getvalue())), strict=True):
        loader.load_state_dict(state)
    losses = []
    for each, optimizer in zip((first, second), optimizers, strict=True):
        torch.manual_seed(1)
        losses.append(train(each, data[5:], optimizer))
    assert losses[0] == losses[1]
    assert torch.equal(scales(first), scales(second))


@pytest.mark.parametrize("path", sorted(Path(__file__).parent.glob("checkpoint_*.pt.gz")), ids=lambda path: path.name)
def test_a_checkpoint_of_each_format_version_loads(path):
    stored = torch.load(io.BytesIO(gzip.decompress(path.read_bytes())))
    prepared = prepared_for(network(), stored["input"], "8a4w", learn_scales=True)
    prepared.load_state_dict(stored["state"])
    assert decibels(lambda _: stored["output"], convert_pt2e(prepared), (stored["input"],)) > 45


def test_a_newer_checkpoint_is_refused():
    prepared = prepared_for(network(), batches(IMAGE)[0])
    with pytest.raises(QuantizationError, match=r"format version 99.*Upgrade"):
        prepared.load_state_dict(prepared.state_dict() | {"quantization.format_version": torch.tensor(99)})


@pytest.mark.parametrize("learn", [False, True])
def test_training_starts_from_the_result_of_quantize(learn):
    model, data = network().eval(), batches(IMAGE, count=10)
    result = quantized(model, data, "8a4w", promote=0.4, spare_bits=2)
    before = result.module(*data[0])
    assert decibels(result.module, prepared_for(result, data[0], learn_scales=learn).eval(), data[0]) > 50
    prepared = prepared_for(result, data[0], learn_scales=learn)
    losses = train(prepared, data[:1] * 30)
    assert losses[-1] < losses[0] / 3
    formats = [
        sorted(str(read_encoding(node).format) for node in graph.graph.nodes if is_dequantize(node))
        for graph in (result.module, convert_pt2e(prepared))
    ]
    assert formats[0] == formats[1]
    assert torch.equal(result.module(*data[0]), before)


class WithLoss(nn.Module):
    def __init__(self, finish):
        super().__init__()
        self.net, self.finish = network(), finish

    def forward(self, labels, x):
        return self.finish(self.net(x.reshape(x.shape[0], 4, 4, 4)), labels)


@pytest.mark.parametrize(
    "finish",
    [
        functional.cross_entropy,
        lambda logits, labels: functional.l1_loss(labels.float()[:, None].expand(-1, 4), logits),
        lambda logits, labels: (functional.mse_loss(logits, labels.float()[:, None].expand(-1, 4)), logits),
        lambda logits, labels: {"logits": logits, "error": (logits[:, 0] - labels).square().mean()},
    ],
)
def test_any_batch_size_trains_and_the_loss_is_gone_at_batch_1(finish):
    x, labels = torch.randn(7, 64), torch.randint(4, (7,))
    prepared = prepared_for(WithLoss(finish), (labels[:1], x[:1]))
    for size in (7, 3, 5):
        (loss,) = [
            leaf for leaf in torch.utils._pytree.tree_leaves(prepared(labels[:size], x[:size])) if not leaf.dim()
        ]
        loss.backward()
    assert prepared.get_parameter("net.0.weight").grad.any()
    converted = convert_pt2e(prepared)
    assert decibels(converted, lowered_whole(converted, (x[:1],)).run, (x[:1],)) > 25


def test_autocast_compile_and_accumulation():
    prepared, data = prepared_for(network(), batches(IMAGE)[0], learn_scales=True), batches(IMAGE, count=2)
    compiled, optimizer = torch.compile(prepared, backend="aot_eager"), torch.optim.Adam(prepared.parameters(), 3e-3)
    losses = []
    for _ in range(15):
        optimizer.zero_grad()
        for (x,) in data:
            with torch.autocast("cpu", torch.bfloat16):
                loss = (compiled(x) - x.flatten(1)[:, :4]).square().mean()
            loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0] / 2
    assert_converts_to_what_it_computes(prepared, *data[0])


def test_all_state_follows_the_model_to_another_device():
    prepared, (x,) = prepared_for(network(), batches(IMAGE)[0], "16a4w_block"), batches(IMAGE)[0]
    prepared(x)
    opquant.freeze_ranges(prepared)
    opquant.freeze_norms(prepared)
    prepared.to("meta")(x.to("meta")).sum().backward()
    assert all(parameter.grad.is_meta for parameter in prepared.parameters())


@pytest.mark.long
def test_hugging_face_trainer(tmp_path):
    config = transformers.DistilBertConfig(vocab_size=16, dim=16, n_layers=1, n_heads=2, hidden_dim=32)
    ids, mask = torch.randint(16, (32, 6)), (torch.arange(6) < torch.randint(3, 7, (32, 1))).long()
    columns = {"input_ids": ids, "attention_mask": mask, "labels": ids[:, 0] % 2}
    rows = [{name: column[index] for name, column in columns.items()} for index in range(32)]
    prepared = prepared_for(transformers.DistilBertForSequenceClassification(config), columns, learn_scales=True)
    assert [found.kind for found in prepared.meta["diagnostics"]] == ["note"]
    settings = transformers.TrainingArguments(
        tmp_path,
        num_train_epochs=12,
        learning_rate=1e-2,
        lr_scheduler_type="constant",
        disable_tqdm=True,
        per_device_train_batch_size=12,
        use_cpu=True,
        report_to=[],
    )
    trainer = transformers.Trainer(prepared, settings, train_dataset=rows, eval_dataset=rows)
    trainer.train()
    assert trainer.evaluate()["eval_loss"] < 0.4
    example = {"input_ids": ids[:1], "attention_mask": mask[:1]}
    converted = convert_pt2e(prepared)
    assert torch.equal(converted(input_ids=ids, attention_mask=mask).logits.argmax(1), columns["labels"])
    assert lowered_whole(converted, example).run(**example).logits.argmax() == columns["labels"][0]


def test_stock_flow_lowers():
    model, data = network(), batches(IMAGE, count=8)
    prepared = prepare_qat_pt2e(export(model, data[0]), opquant.OpQuantizer(TARGET, qat=True))
    for batch in data:
        model(*batch)
        prepared(*batch)
    converted = convert_pt2e(prepared)
    assert nodes(converted, aten.batch_norm.default) == nodes(converted, aten.dropout.default) == []
    assert decibels(model.eval(), lowered_whole(converted, data[0]).run, data[0]) > 24


def test_randomness_that_cannot_be_switched_off_is_reported():
    model = Net(lambda s, x: s.fc(x) * x.new_empty(x.shape[0], 1).bernoulli_(0.5), fc=nn.Linear(4, 4))
    assert any("random" in found.reason for found in prepared_for(model, torch.randn(2, 4)).meta["diagnostics"])


def test_converting_before_any_step_leaves_the_model_usable():
    prepared = prepared_for(network(), x := torch.randn(IMAGE))
    with pytest.raises(QuantizationError, match="not calibrated"):
        convert_pt2e(prepared)
    prepared(x)
    assert_converts_to_what_it_computes(prepared, x)


@pytest.mark.parametrize("target", [TARGET, "xnnpack"])
def test_dropout_inside_attention_follows_the_mode(target):
    model = Net(lambda s, x: functional.scaled_dot_product_attention(s.fc(x), x, x, dropout_p=0.3), fc=nn.Linear(8, 8))
    prepared = opquant.prepare(model.train(), x := torch.randn(2, 2, 6, 8), target=target, qat=True)
    prepared(x)
    assert not torch.equal(prepared(x), prepared(x))
    expected = prepared.eval()(x)
    assert decibels(lambda _: expected, convert_pt2e(prepared), (x,)) > 45


def test_an_eval_mode_model_warns_and_frozen_layers_stay_frozen():
    model, data = network().eval(), batches(IMAGE)
    with pytest.warns(opquant.QuantizationWarning, match=r"model\.train\(\)"):
        prepared_for(model, data[0])
    model[5].requires_grad_(False)
    trained = [
        tuple(each.shape) for each in prepared_for(quantized(model, data), data[0]).parameters() if each.requires_grad
    ]
    assert sorted(trained) == [(32,), (32, 4, 3, 3)]


def test_a_norms_shift_follows_the_learned_step_of_its_result():
    model, data = seq(nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 4)), batches((16, 8), count=16)
    nn.init.normal_(model[1].bias)
    prepared = prepared_for(model.train(), data[0], learn_scales=True)
    train(prepared, data)
    expected, converted = prepared.eval()(*data[0]), convert_pt2e(prepared)
    norm = only(converted, aten.layer_norm.default)
    assert incoming(norm, 3).scale == outgoing(norm).scale
    torch.testing.assert_close(converted(*data[0]), expected)


def test_a_learned_scale_does_not_outgrow_a_clamp():
    model, x = nn.Sequential(nn.Linear(8, 8), nn.ReLU6()), torch.randn(64, 8) * 20
    prepared = opquant.prepare(model, x, target=TARGET, qat=True, learn_scales=True)
    prepared(x)
    for stretch in opquant.parameter_groups(prepared)[1]["params"][:-1]:
        stretch.data.fill_(1)
    last = [node for node in convert_pt2e(prepared).graph.nodes if is_quantize(node)][-1]
    assert read_encoding(last).bounds == pytest.approx((0, 6))
