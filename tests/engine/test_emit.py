"""The simulation, `emit` and stock torchao must all give one and the same function."""

import copy

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

import opquant
from opquant import QuantizationError
from opquant.analysis.metrics import sqnr
from opquant.core.graph import stored
from opquant.core.inputs import digest
from opquant.core.qdq import is_dequantize
from opquant.engine import finishing
from opquant.rules import OpQuantRule, Registry, weighted
from opquant.steps import Brecq, Equalize, FisherClipping, Gptq, QuaRot
from opquant.targets.ascend.flatquant import FlatQuant
from opquant.validators import Format, Granularity, Port, Row, Table
from tests.helpers import TARGET, Net, aten, batches, decibels, export, incoming, only, quantized, randomized, seq


def cnn():
    def body(s, x):
        h = functional.relu6(s.norm(s.a(x)))
        return s.fc(torch.cat([h, s.b(h).sigmoid() * h], 1).mean((2, 3))), h.amax(1)

    parts = {"a": nn.Conv2d(3, 8, 3), "norm": nn.BatchNorm2d(8), "b": nn.Conv2d(8, 8, 1), "fc": nn.Linear(16, 4)}
    return randomized(Net(body, **parts)), batches((4, 3, 8, 8), count=5)


def decoder():
    sizes = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    inner = transformers.AutoModelForCausalLM.from_config(transformers.LlamaConfig(intermediate_size=64, **sizes))
    model = Net(lambda s, ids: s.model(ids, use_cache=False).logits, model=randomized(inner))
    return model, [(torch.randint(64, (1, 16)),) for _ in range(5)]


def streaming():
    def body(s, x):
        h = torch.cat([s.state, x], -1)
        s.state.copy_(h[..., -4:])
        return s.conv(h)

    return Net(body, state=torch.zeros(1, 8, 4), conv=nn.Conv1d(8, 8, 5)), batches((1, 8, 4), count=5)


def structure(graph):
    """Each output as a hash of all that computes it, whatever the nodes' names and order."""
    known = {}
    for node in graph.graph.nodes:
        own = digest(stored(node), "") if node.op == "get_attr" else node.target
        known[node] = hash(
            (
                str(own),
                str(torch.fx.map_arg((node.args, node.kwargs), known.get)),
                len(node.users) > 1 and is_dequantize(node),
            )
        )
    return known[node]


@pytest.mark.parametrize(
    ("case", "target", "scheme"),
    [
        (cnn, TARGET, "8a4w"),
        (cnn, "xnnpack", "8a8w"),
        (streaming, TARGET, "16a8w"),
        (decoder, TARGET, "16a4w_block"),
        (decoder, "xnnpack", "8a4w_dynamic"),
        (decoder, "ascend:910B", "4a4w"),
    ],
)
@torch.no_grad()
def test_the_three_agree_after_tuning(case, target, scheme):
    model, data = case()
    graph, quantizer = opquant.fold_norms(export(model, data[0])), opquant.OpQuantizer(target, scheme)
    tuner = opquant.Tuner(graph, quantizer, data, progress=False)
    for step in (QuaRot(), Equalize(), FlatQuant(2), FisherClipping(), Gptq(), Brecq(3, whole_updates=0)):
        tuner.run(step)
    sim = tuner._runner.simulation
    sample, emitted = sim.context.fit[0], finishing.converted(sim)
    simulated = sim.executor.outputs(sim.executor.run(sample, sim.quantized))
    inputs = [value for node, value in sample.items() if node.op == "placeholder"]
    converted = convert_pt2e(prepare_pt2e(copy.deepcopy(graph), quantizer))
    assert structure(emitted) == structure(converted)
    if case is streaming:
        emitted.state.copy_(next(value for node, value in sample.items() if node.op == "get_attr"))
    # A quantized table's rows lie on a grid, so a dynamic scale meets exact ties, which the last bit decides.
    floor = 40 if (case, target) == (decoder, "xnnpack") else 60
    assert min(map(sqnr, simulated, torch.utils._pytree.tree_leaves(emitted(*inputs)))) > floor


def test_low_effort_gives_the_graph_of_a_stock_script():
    model, data = cnn()
    prepared = opquant.prepare(model, data[0], target=TARGET, dynamic_shapes=(({0: torch.export.Dim.AUTO},),))
    opquant.calibrate(prepared, data, progress=False)
    assert decibels(convert_pt2e(prepared), quantized(model, data, effort="low").module, data[0]) == float("inf")


def test_encodings_are_read_only_and_are_those_of_the_graph():
    result = quantized(seq(nn.Linear(8, 8)), batches((8, 8)), "16a4w")
    assert set(result.encodings) == {"input_1", "0.weight", "0.bias", "linear"}
    layer = only(result.module, aten.linear.default)
    assert result.encodings["0.weight"].matches(incoming(layer, 1))
    assert result.encodings["input_1"].matches(incoming(layer))
    with pytest.raises(TypeError):
        result.encodings["linear"] = None


def test_two_graphs_share_the_encoding_of_a_cache():
    model, data = streaming()
    first = quantized(model, data)
    quiet = [(x[..., :2] / 4,) for (x,) in data]
    assert quantized(model, quiet).encodings["state"] != first.encodings["state"]
    second = quantized(model, quiet, encodings={"state": first.encodings["state"]})
    assert second.encodings["state"] == second.encodings["cat"] == first.encodings["state"]
    with pytest.raises(QuantizationError, match="Did you mean 'state'"):
        quantized(model, quiet, encodings={"stat": first.encodings["state"]})
    with pytest.raises(QuantizationError, match="same scheme"):
        quantized(model, quiet, "16a8w", encodings={"state": first.encodings["state"]})


@pytest.mark.parametrize(
    "layout", [{"granularity": Granularity.CHANNEL}, {"granularity": Granularity.BLOCK, "block_size": 16}]
)
def test_weights_with_a_zero_point_for_each_scale(layout):
    def target(symmetric):
        ports = {
            "input": Port(None),
            "output": Port(None),
            "bias": Port(None),
            "weight": Port(Format(4, symmetric, symmetric, **layout)),
        }
        rules = Registry([OpQuantRule([aten.linear.default], "Dense", weighted)])
        scheme = opquant.Scheme("4w", None, 4, layout["granularity"])
        return opquant.Target(name="dsp", schemes=[scheme], rules=rules, table=Table([Row("Dense", ports, "a sheet")]))

    model, data = seq(nn.Linear(32, 16)), batches((64, 32), count=5)
    model[0].weight.data = torch.rand(16, 32) - torch.linspace(0, 1, 16)[:, None].round()
    plain, shifted = (quantized(model, data, "4w", target(each)) for each in (True, False))
    assert shifted.encodings["0.weight"].zero_point.unique().numel() > 1
    assert decibels(model, shifted.module, data[0]) > decibels(model, plain.module, data[0]) + 3
    training = opquant.prepare(shifted, data[0], target=target(False), qat=True).eval()
    assert decibels(shifted.module, training, data[0]) > 60
    assert decibels(shifted.module, convert_pt2e(training), data[0]) > 60
