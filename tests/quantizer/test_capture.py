"""Exporting a model that keeps constants in tensors, and the error of an export that fails."""

import re

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.export import Dim

import opquant
import opquant.llm
from opquant import QuantizationError
from opquant.core.inputs import Inputs
from opquant.core.ownership import tensors_by_path
from opquant.quantizer import capture
from tests.helpers import batches, decibels
from tests.llm.models import CONTEXT, FLOOR, cached_logits, prompt, texts, tiny, worst_row

LOW = {"target": "xnnpack", "scheme": "8a8w", "effort": "low", "progress": False}
OPEN = ({0: Dim.AUTO, 1: Dim.AUTO},)


class Holder(nn.Module):
    """A model with a constant of each kind, which computes `function(self, x)`."""

    def __init__(self, function):
        super().__init__()
        self.function = function
        self.n, self.flag, self.gain = (nn.Buffer(torch.tensor(number)) for number in (3, True, 0.5))
        self.mask = nn.Buffer(torch.ones(40, 40).tril().bool(), persistent=False)
        self.fixed = nn.Parameter(torch.tensor(2.0), requires_grad=False)
        self.learned = nn.Parameter(torch.tensor(1.0))
        self.pair, self.listed = torch.tensor([1, 2]), [torch.tensor(2)]
        self.eval()

    def forward(self, x):
        return self.function(self, x)


def graph_of(model, shapes=OPEN):
    return capture.export(model, Inputs.of(torch.randn(2, 13)), shapes)


def counted_up(self, x):
    size = self.n + 1
    size += 2
    return x[:, :size]


def to_whole_frames(self, x):
    frames = torch.ceil((x.shape[1] - self.n + 1) / self.n + 1).to(torch.int64)
    return F.pad(x, (self.n // 2, frames * self.n - x.shape[1]))


READS = {
    "item": lambda self, x: x * self.gain.item() + int(self.n) + float(self.fixed),
    "if": lambda self, x: x + 1 if self.flag and self.n > 2 and not self.mask.all() else x,
    "slices": lambda self, x: x[:, self.pair[0] : self.n + self.listed[0]],
    "pad": lambda self, x: F.pad(x, (self.n, max(self.fixed.long(), self.n)), "reflect"),
    "lists": lambda self, x: F.pad(x, self.pair.tolist()) * sum(range(self.n)),
    "equal": lambda self, x: x + torch.equal(self.pair, self.pair + 0),
    "a written copy": counted_up,
    "frames": to_whole_frames,
    "a limit": lambda self, x: x[:, : x.shape[1] - self.n] if x.shape[1] < self.n * 10 else x,
    "truncation": lambda self, x: x[:, : ((x.shape[1] - self.n) / self.n).long() + x.shape[1] % self.n],
    "beside cond": lambda self, x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)) if self.flag else x,
}


@pytest.mark.parametrize("name", READS)
def test_constants_are_read_and_sizes_stay_open(name, capfd):
    model = Holder(READS[name])
    before = tensors_by_path(model)
    graph = graph_of(model)
    for length in (12, 13, 14, 22):
        assert torch.equal(graph(x := torch.randn(3, length)), model(x))
    assert not any(
        node.users for node in graph.graph.find_nodes(op="call_function", target=torch.ops.aten.item.default)
    )
    assert all(before[path] is tensor for path, tensor in tensors_by_path(model).items()) and model.n == 3
    assert not model._forward_hooks and not model._forward_pre_hooks
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize(
    "function", [lambda self, x: x + 1 if (x.shape[1] * self.gain).sqrt() < 3 else x, READS["a limit"]]
)
def test_a_size_that_would_change_the_answer_is_refused(function):
    graph = graph_of(model := Holder(function))
    assert torch.equal(graph(x := torch.randn(5, 13)), model(x))
    with pytest.raises(AssertionError, match="Guard failed"):
        graph(torch.randn(2, 40))


def assigns(self):
    self.n = self.n + 1


def assigns_data(self):
    self.n.data = self.n + 1


WRITES = {
    "in place": lambda self: self.n.add_(1),
    "through a view": lambda self: self.n.view(1)[0:1].add_(1),
    "through data": lambda self: self.n.data.add_(1),
    "as out": lambda self: torch.add(self.n, 1, out=self.n),
    "assignment": assigns,
    "assignment to data": assigns_data,
    "an attribute": lambda self: self.pair[0].add_(1),
}


@pytest.mark.parametrize("name", WRITES)
def test_a_tensor_that_is_written_later_is_no_constant(name):
    def function(self, x):
        y = x if self.n + self.pair[0] > 4 else -x
        WRITES[name](self)
        return y

    with pytest.raises(QuantizationError, match="neither written nor trained"):
        graph_of(model := Holder(function))
    assert model.n == 3 and model.pair[0] == 1


def test_state_stays_state_beside_a_constant():
    def function(self, x):
        y = x * self.n.item() if self.flag else x
        self.n += 1
        return y

    graph, model, x = graph_of(Holder(function)), Holder(function), torch.randn(2, 13)
    assert all(torch.equal(graph(x), model(x)) for _ in range(3))


@pytest.mark.parametrize("value", [lambda self: self.learned, lambda self: torch.rand(()) + self.gain])
def test_trained_and_random_values_are_no_constants(value):
    with pytest.raises(QuantizationError, match="depends on the values in a tensor"):
        graph_of(Holder(lambda self, x: x if value(self) > 0.7 else -x))


def test_a_buffer_that_another_method_writes_is_no_constant():
    reader, writer = Holder(lambda self, x: x * self.n if self.n > 3 else x), Holder(lambda self, x: x + self.n.add_(1))
    writer.n, data = reader.n, batches((1, 4))
    with pytest.raises(QuantizationError, match="neither written nor trained"):
        opquant.quantize_together({"read": (reader, data), "write": (writer, data)}, **LOW)
    with pytest.raises(QuantizationError, match="neither written nor trained"):
        opquant.lower({"read": (reader, data[0]), "write": (writer, data[0])}, target="xnnpack")

    reader.function = lambda self, x: x * self.n * int(self.n)
    alone = opquant.quantize(reader, data, **LOW).module
    with pytest.raises(QuantizationError, match="was quantized with it as a constant"):
        opquant.lower({"read": (alone, data[0]), "write": (writer, data[0])}, target="xnnpack")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_each_way_in_takes_constants(dtype):
    model = nn.Sequential(Holder(to_whole_frames), nn.Linear(16, 4)).eval().to(dtype)
    data = [(torch.randn(8, 13, dtype=dtype),) for _ in range(4)]
    assert not opquant.check(model, data[0], target="htp:SM8650").fallbacks
    for qat in (False, True):
        assert opquant.prepare(model, data[0], target="xnnpack", qat=qat)(data[0][0].float()).shape == (8, 4)
    module = opquant.quantize(model, data, **LOW).module
    assert decibels(model.float(), lambda x: module(x).float(), (data[0][0].float(),)) > 25


@pytest.mark.long
@pytest.mark.parametrize("causal", [True, False])
def test_an_audio_codec_is_exported(causal):
    sizes = {"hidden_size": 16, "num_filters": 4, "upsampling_ratios": [3], "num_lstm_layers": 1}
    codec = transformers.EncodecModel(transformers.EncodecConfig(**sizes, codebook_size=16, use_causal_conv=causal))
    model, wave = nn.Sequential(codec.encoder, codec.decoder).eval(), torch.randn(2, 1, 10)
    assert torch.equal(capture.export_open(model, [Inputs.of(wave)], None)(wave[:1]), model(wave[:1]))


class Gate(nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x


def test_a_failure_names_the_module_and_the_line(capfd):
    model, data = nn.Sequential(Holder(READS["if"]), nn.Sequential(nn.ReLU(), Gate())).eval(), batches((2, 4))
    line = Gate.forward.__code__.co_firstlineno + 1
    place = re.escape(f"module '1.1' (Gate), at {__file__}:{line}, `return x if x.sum() > 0 else -x`") + ".*torch.where"
    for call in (
        lambda: opquant.quantize(model, data, **LOW),
        lambda: opquant.check(model, data[0], target="xnnpack"),
        lambda: opquant.prepare(model, data[0], target="xnnpack"),
        lambda: opquant.prepare(model, data[0], target="xnnpack", qat=True),
    ):
        with pytest.raises(QuantizationError, match=place):
            call()
    assert capfd.readouterr().err == ""
    with pytest.raises(QuantizationError, match=r"module '1' \(Linear\).*float model runs"):
        graph_of(nn.Sequential(nn.ReLU(), nn.Linear(5, 2)), None)
    with pytest.raises(QuantizationError, match=r"own code \(Holder\).*x\.numpy\(\).*NumPy"):
        graph_of(Holder(lambda self, x: torch.from_numpy(x.numpy() + 1)))


@pytest.mark.long
def test_a_language_model_takes_constants_and_names_a_failure():
    model, ids = tiny("llama", layers=1), prompt()
    mlp, settings = model.model.layers[0].mlp, {**LOW, "scheme": "8a8w_dynamic", "context": CONTEXT}
    mlp.act_fn = Holder(lambda self, x: F.silu(x) * self.gain.item() if self.flag else x)
    result = opquant.llm.quantize(model, texts(), **settings)
    assert worst_row(cached_logits(model, ids, 5), result.logits(ids, 5)) > FLOOR
    mlp.act_fn = Holder(lambda self, x: x if x.isfinite().all() else -x)
    with pytest.raises(QuantizationError, match=r"module 'model\.layers\.0\.mlp\.act_fn'.*isfinite"):
        opquant.llm.quantize(model, texts(), **settings)
