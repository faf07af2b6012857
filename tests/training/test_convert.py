import copy

import pytest
import timm
import torch
from torch import nn
from torch.nn import functional
from torchao.quantization import pt2e
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e, prepare_qat_pt2e
from torchao.quantization.pt2e.quantizer.composable_quantizer import ComposableQuantizer

import opquant
from opquant import QuantizationError
from opquant.api.result import state_of
from opquant.core.inputs import Inputs
from opquant.core.qdq import is_dequantize, read_encoding
from opquant.core.torch_private import pytree
from opquant.report.data import Source
from tests.helpers import TARGET, Net, randomized
from tests.training.models import Recurrent, Residual, classifier, sentences

pytestmark = pytest.mark.filterwarnings("ignore::opquant.QuantizationWarning")


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.memory = nn.Linear(8, 8), nn.Buffer(torch.zeros(8))

    def forward(self, x):
        y = self.layer(x + self.memory)
        self.memory.copy_(y.mean(0).tanh())
        return y


class WithLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 16), nn.Dropout(0.2), nn.ReLU(), nn.Linear(16, 8))

    def forward(self, x, wanted):
        return functional.mse_loss(self.layers(x), wanted)


def convolutional():
    layers = nn.Conv2d(4, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Dropout(0.1), nn.Linear(32, 4)
    return randomized(nn.Sequential(*layers))


def two_norms():
    parts = {"conv": nn.Conv2d(4, 4, 1), "a": nn.BatchNorm2d(4), "b": nn.BatchNorm2d(4), "c": nn.BatchNorm2d(4)}
    return randomized(Net(lambda s, x: s.c(s.a(s.conv(x)) + s.b(s.conv(x * 3))), **parts))


def images():
    return (torch.randn(8, 4, 4, 4),)


def rows():
    return (torch.randn(8, 8),)


def call(model, batch):
    args, kwargs = Inputs.of(batch)
    return pytree.tree_leaves(model(*args, **kwargs))


def trained(prepared, draw, steps=10):
    optimizer = torch.optim.Adam(prepared.parameters(), 3e-3)
    for _ in range(steps):
        optimizer.zero_grad()
        call(prepared, draw())[0].square().mean().backward()
        optimizer.step()
    return prepared


def converted(prepared, draw, **settings):
    return opquant.convert(prepared, [draw() for _ in range(4)], progress=False, **settings)


def roundings(graph):
    """The scales and zero points of each dequantize node, with the codes of those that read a constant."""

    def described(node):
        encoding, source = read_encoding(node), node.args[0]
        codes = graph.get_buffer(source.target).tolist() if source.op == "get_attr" else None
        return str((encoding.scale.tolist(), encoding.zero_points.tolist(), codes))

    return {described(node) for node in graph.graph.nodes if is_dequantize(node)}


def assert_same(graph, expected, batch):
    assert roundings(graph) == roundings(expected) != set()
    torch.testing.assert_close(call(graph, batch), call(expected, batch), rtol=0, atol=0)


def unlabelled(batch):
    return {key: value for key, value in batch.items() if key != "labels"} if isinstance(batch, dict) else batch[:1]


CASES = {
    "norm and dropout": (convolutional, images, {}),
    "learned": (convolutional, images, {"scheme": "8a4w", "learn_scales": True}),
    "overrides": (convolutional, images, {"overrides": {nn.Linear: "16a8w", "0": None}}),
    "torchao's observer": (convolutional, images, {"observer": pt2e.MovingAverageMinMaxObserver}),
    "xnnpack": (convolutional, images, {"target": "xnnpack"}),
    "two norms": (two_norms, images, {}),
    "buffer": (Remembering, rows, {}),
    "only a loss": (WithLoss, lambda: (*rows(), *rows()), {"learn_scales": True}),
    "stochastic depth": (lambda: Residual(timm.layers.DropPath(0.25)), rows, {}),
    "gru": (lambda: Recurrent(nn.GRU(8, 8, batch_first=True)), lambda: (torch.randn(8, 2, 8),), {}),
    "labels": (classifier, lambda: sentences(8, 6), {"learn_scales": True}),
    "labels on xnnpack": (classifier, lambda: sentences(8, 6), {"target": "xnnpack"}),
}


@pytest.mark.parametrize("name", CASES)
def test_the_result_is_what_torchao_converts_and_it_can_be_saved(name, tmp_path):
    build, draw, settings = CASES[name]
    model = build().train()
    prepared = trained(opquant.prepare(model, draw(), **{"target": TARGET, "qat": True} | settings), draw)
    result = converted(prepared, draw, reference=model.eval())
    result.save(tmp_path)
    loaded = opquant.load(tmp_path, **{key: settings[key] for key in settings.keys() & {"observer"}})
    expected, batch = convert_pt2e(prepared), unlabelled(draw())
    assert_same(loaded.module, copy.deepcopy(expected), batch)
    assert_same(result.module, expected, batch)
    assert (result.report.evidence.source, loaded.report) == (Source.GIVEN, result.report)
    again = opquant.prepare(loaded, batch, target=loaded.recipe.target, qat=True)  # which checks the loaded plan
    assert converted(again, lambda: batch).encodings.keys() == result.encodings.keys()


def test_training_goes_on_as_if_nothing_had_happened():
    model, data = convolutional().train(), [images() for _ in range(4)]
    prepared = trained(opquant.prepare(model, images(), target=TARGET, qat=True, learn_scales=True), images)
    twin, random_state = copy.deepcopy(prepared), torch.get_rng_state()
    result = opquant.convert(prepared, data, progress=False)
    before = roundings(result.module), copy.deepcopy(state_of(result).graph.state_dict())
    assert prepared.training and torch.is_grad_enabled() and torch.equal(torch.get_rng_state(), random_state)
    for each in (prepared, twin):
        torch.set_rng_state(random_state)
        trained(each, images)
    torch.testing.assert_close(prepared.state_dict(), twin.state_dict(), rtol=0, atol=0)
    assert roundings(result.module) == before[0]
    torch.testing.assert_close(state_of(result).graph.state_dict(), before[1], rtol=0, atol=0)
    outliers = [(100 * x,) for (x,) in data]
    assert_same(opquant.convert(twin, outliers, progress=False).module, convert_pt2e(prepared), data[0])


def test_training_from_a_result_keeps_its_steps():
    model = classifier().eval()

    def draw():
        return unlabelled(sentences(8, 6))

    data = [draw() for _ in range(6)]
    steps = [{"name": "promote", "parameters": {"share": 0.3}}, {"name": "rotate_shortcuts"}]
    recipe = opquant.Recipe(format_version=3, target=TARGET, scheme="8a4w", spare_bits=8.0, steps=steps[::-1])
    start = opquant.quantize(model, data, recipe=recipe, progress=False)
    prepared = trained(opquant.prepare(start, data[0], target=TARGET, qat=True, learn_scales=True), draw, 3)
    result = opquant.convert(prepared, data, progress=False)
    state = state_of(result)
    assert state.widened and state.added and result.recipe == start.recipe
    assert result.report.evidence.source is Source.CALIBRATION
    assert_same(result.module, convert_pt2e(prepared), data[0])


@pytest.mark.parametrize("qat", [False, True])
def test_stock_preparation_and_its_recipe(qat):
    class Head(nn.Linear): ...

    model, batch = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), Head(8, 4)).train(qat), rows()
    quantizer = opquant.OpQuantizer(TARGET, "16a8w", qat=qat, observer="minmax").set_module_type(nn.Linear, "8a8w")
    prepared = (prepare_qat_pt2e if qat else prepare_pt2e)(torch.export.export(model, batch).module(), quantizer)
    with pytest.raises(QuantizationError, match="calibrat"):
        converted(prepared, rows)
    prepared(*batch)
    quantizer.set_global("8a4w")
    result = converted(prepared, rows)
    assert_same(result.module, convert_pt2e(prepared), batch)
    repeated = opquant.quantize(model.eval(), [batch], recipe=result.recipe, progress=False)
    assert (result.recipe.scheme, result.recipe.observer) == ("16a8w", "minmax")
    assert [op.formats for op in repeated.report.ops] == [op.formats for op in result.report.ops]


def test_the_verdict_says_what_it_compares_with():
    model = convolutional().train()
    prepared = trained(opquant.prepare(model, images(), target=TARGET, scheme="16a8w", qat=True), images, 40)
    data = [images() for _ in range(8)]
    own = opquant.convert(prepared, data, progress=False)
    named = opquant.convert(prepared, data, reference=model.eval(), progress=False)
    assert own.report.evidence.samples == 64
    assert own.report.outputs[0].sqnr > 20 and "without rounding" in str(own.report)
    assert named.report.verdict.standing == "poor" and "the reference Sequential" in str(named.report)
    assert "training may be the cause" in str(named.report) and "overrides=" not in str(named.report)
    evaluated = opquant.evaluate(model, own, data, progress=False)
    assert evaluated.outputs[0].sqnr == pytest.approx(named.report.outputs[0].sqnr, abs=1e-3)


def test_poor_rounding_is_blamed():
    prepared = opquant.prepare(convolutional().train(), images(), target=TARGET, scheme="16a2w", qat=True)
    with pytest.warns(opquant.QuantizationWarning, match="Rounding the constant"):
        assert converted(trained(prepared, images, 2), images).report.verdict.standing == "poor"


def test_the_result_serves_the_other_calls():
    model, data = convolutional().train(), [images() for _ in range(6)]
    result = converted(trained(opquant.prepare(model, images(), target="xnnpack", qat=True), images, 2), images)
    program = result.lower()
    assert not program.fallbacks and program.report.evidence.of_program
    assert opquant.diagnose(model.eval(), result.module, data).layers
    distilled = opquant.distill(result, data, updates=4, progress=False)
    assert distilled.encodings.keys() == result.encodings.keys()


def test_anything_else_is_refused():
    model = convolutional().train()
    prepared = trained(opquant.prepare(model, images(), target=TARGET, qat=True), images, 1)
    halves = [opquant.OpQuantizer(TARGET, None).set_module_name(name, "8a8w") for name in "01"]
    graph = torch.export.export(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), images()).module()
    for wrong, settings, message in [
        ("model.pt", {}, "not str"),
        (model, {}, "no observers"),
        (convert_pt2e(copy.deepcopy(prepared)), {}, "converted already"),
        (nn.DataParallel(prepared), {}, "attribute 'module'"),
        (prepare_pt2e(graph, ComposableQuantizer(halves)), {}, "one OpQuantizer"),
        (prepared, {"reference": model}, "train mode"),
        (prepared, {"reference": prepared}, "takes a float model"),
        (prepared, {"reference": nn.Flatten().eval()}, r"\[\*, 64\], and the prepared model .*\[\*, 4\]"),
        (prepared, {"inputs": lambda batch: (*batch, torch.zeros(8))}, "also holds labels"),
    ]:
        with pytest.raises(QuantizationError, match=message):
            converted(wrong, images, **settings)
