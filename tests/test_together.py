"""Graphs that are quantized together."""

import copy

import pytest
import torch
from torch import nn

import opquant
from opquant import QuantizationError
from opquant.api.calls import spread
from opquant.core.graph import readers, stored
from opquant.core.qdq import read_encoding
from tests.helpers import TARGET, Net, aten, batches, decibels, nodes, only, randomized, seq


def together(methods, **settings):
    return opquant.quantize_together(methods, **{"target": TARGET, "progress": False, **settings})


def entering(node):
    return read_encoding(readers(node)[0])


def test_a_shared_weight_has_one_set_of_codes():
    shared = nn.Linear(64, 64)
    first, second = seq(shared, nn.ReLU(), nn.Linear(64, 4)), Net(lambda s, x: {"y": s.fc(x * 3).tanh()}, fc=shared)
    data = {"first": batches((16, 64), count=6), "second": batches((3, 5, 64), count=2)}
    result = together({"first": (first, data["first"]), "second": (second, data["second"])}, scheme="16a4w_block")
    codes = [stored(nodes(graph, aten.conv2d.default)[0].args[1].args[0]) for graph in result.modules.values()]
    assert torch.equal(*codes)
    assert [each.shape[:2] for each in result.report.constants].count((64, 64)) == 1
    assert "gptq" in [step.name for step in result.report.steps]
    assert decibels(first, result.modules["first"], (torch.randn(7, 64),)) > 15
    assert decibels(second, result.modules["second"], data["second"][0]) > 15


def test_an_output_that_another_method_takes_has_one_encoding():
    encode, decode, data = seq(nn.Linear(8, 8)), seq(nn.Linear(8, 4)), batches((16, 8), count=6)
    hidden = [encode(*batch).detach() for batch in data[:2]]
    modules = together({"encode": (encode, data), "decode": (decode, hidden)}, effort="low").modules
    (made,), (taken,) = (
        modules["encode"].graph.output_node().args[0],
        modules["decode"].graph.find_nodes(op="placeholder"),
    )
    assert read_encoding(made) == entering(taken)


def test_a_shared_buffer_has_one_encoding_and_works_in_the_program():
    def write(s, x):
        s.memory.copy_(s.fc(x) * 4)
        return x.sum(1)

    memory = torch.zeros(2, 16)
    writer = Net(write, fc=nn.Linear(16, 16), memory=memory)
    reader = Net(lambda s, y: s.fc(s.past + y), fc=nn.Linear(16, 4), past=memory)
    xs, ys = batches((2, 16), count=24), batches((2, 16), count=8)
    modules = together(
        {"write": (writer, xs), "read": (reader, ys)}, target="xnnpack", scheme="8a8w", effort="low"
    ).modules
    assert not memory.any()
    buffer, contents = only(modules["write"], aten.copy_.default).args
    (held,) = modules["read"].graph.find_nodes(op="get_attr", target=buffer.target)
    assert read_encoding(contents) == entering(held)
    program = opquant.lower(
        {"write": (modules["write"], xs[0]), "read": (modules["read"], ys[0])}, target="xnnpack", strict=True
    )
    for x, y in zip(xs[:2], ys, strict=False):
        writer(*x), program.methods["write"].run(*x)
        assert decibels(reader, program.methods["read"].run, y) > 28


def accumulator():
    """A reset and a step over one state, which grows with each step."""
    core = Net(None, state=torch.zeros(4, 16), fc=nn.Linear(16, 16), out=nn.Linear(16, 16))
    reset = Net(lambda s, x: s.core.state.zero_() + x, core=core)
    return reset, Net(lambda s, x: s.core.out(s.core.state.add_(s.core.fc(x))), core=core)


def levels(count):
    return [(torch.rand(4, 16) * 2,) for _ in range(count)]


@torch.no_grad()
def worst_of_steps(step, module, count):
    """Both keep their state from call to call."""
    reference = copy.deepcopy(step)
    return min(decibels(reference, module, batch) for batch in levels(count))


@pytest.mark.parametrize(
    ("order", "resets", "calls"),
    [
        (("reset", "step"), 1, None),
        (("step", "reset"), 1, None),
        (("reset", "step"), 10, ["reset"] + ["step"] * 10),
        (("reset", "step"), 1, [["reset", "step"], ["step"] * 10]),
    ],
)
def test_state_is_calibrated_over_many_steps(order, resets, calls):
    reset, step = accumulator()
    methods = {"reset": (reset, levels(resets)), "step": (step, levels(10))}
    result = together({name: methods[name] for name in order}, calls=calls, target="xnnpack", effort="low")
    modules = result.modules
    assert not [each for each in result.diagnostics if "range is a guess" in each.reason]
    assert worst_of_steps(step, modules["step"], 8) > 20  # the first step fills a tenth of the state's range
    modules["reset"](*levels(1)[0])
    assert worst_of_steps(step, modules["step"], 2) > 20


def test_the_default_calls_spread_the_rarer_methods():
    assert "".join(spread({"a": 2, "b": 2}, ())) == "abab"
    assert "".join(spread({"e": 2, "d": 6}, ())) == "edddeddd"
    assert "".join(spread({"d": 6, "e": 2}, {"e"})) == "edddeddd"
    assert "".join(spread({"r": 2, "s": 4, "f": 2}, {"r"})) == "rssfrssf"


def test_a_decoder_listed_first_still_sees_what_was_encoded():
    def encode(s, x):
        s.memory[:, :16].copy_(s.fc(x) * 20)
        return x.sum(1)

    memory, xs, ys = torch.zeros(2, 16), batches((2, 16), count=1), batches((2, 16), count=8)
    encoder = Net(encode, fc=nn.Linear(16, 16), memory=memory)
    decoder = Net(lambda s, y: s.fc(s.memory + y), fc=nn.Linear(16, 4), memory=memory)
    modules = together({"decode": (decoder, ys), "encode": (encoder, xs)}, effort="low").modules
    with torch.no_grad():
        encoder(*xs[0]), modules["encode"](*xs[0])
    assert decibels(decoder, modules["decode"], ys[0]) > 25


def test_a_methods_own_cache_starts_anew_with_each_sequence():
    def step(s, x):
        s.cache.index_copy_(0, s.position, s.fc(x))
        s.position.add_(1)
        return s.cache.sum(0)

    cached = Net(step, fc=nn.Linear(16, 16), cache=torch.zeros(4, 16), position=torch.zeros(1, dtype=torch.long))
    data = batches((1, 16), count=12)
    methods = {"step": (cached, data), "other": (seq(nn.Linear(4, 4)), batches((2, 4), count=3))}
    with pytest.raises(QuantizationError, match=r"Call 5 of the method 'step'.*calls="):
        together(methods)
    module = together(methods, calls=["other"] + ["step"] * 4, target="xnnpack", effort="low").modules["step"]
    assert min(decibels(cached, module, batch) for batch in data[:4]) > 25


def twice(model, data, **settings):
    return together({"a": (model, data), "b": (model, data)}, **settings)


def test_methods_that_share_weights_heed_the_settings():
    model, data = seq(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 16)), batches((32, 16), count=5)

    def level(**settings):
        result = twice(model, data, **settings)
        assert [each.shape for each in result.report.constants].count((32, 16)) == 1
        assert result.report.float_bytes == sum(each.nbytes for each in model.parameters())
        return min(decibels(model, module, data[0]) for module in result.modules.values())

    assert level(scheme="8a4w", spare_bits=4) > 28 > level(scheme="8a4w", effort="low")
    assert level(promote=1.0, effort="low") > 42 > level(effort="low")
    assert level(scheme="8a4w", overrides={"0": "8a8w", "2": "8a8w"}, effort="low") > 28
    assert level(scheme="8a4w", overrides={nn.Linear: "8a8w"}, effort="low") > 28
    report = twice(model, data, max_bytes=1300, effort="low", seed=3, objective="cosine").report
    assert report.quantized_bytes <= 1300 and report.run.seed == 3 and "cosine" in report.objective


def test_a_promoted_tensor_keeps_one_encoding_between_methods():
    encode, decode, data = seq(nn.Linear(8, 8)), seq(nn.Linear(8, 4)), batches((16, 8), count=6)
    hidden = [encode(*batch).detach() for batch in data]
    for share, bits in ((0.5, 8), (1.0, 16)):
        modules = together({"encode": (encode, data), "decode": (decode, hidden)}, promote=share, effort="low").modules
        (made,) = modules["encode"].graph.output_node().args[0]
        (taken,) = modules["decode"].graph.find_nodes(op="placeholder")
        assert read_encoding(made) == entering(taken) and entering(taken).format.bits == bits


def test_a_shared_layer_with_a_norm_is_stored_once():
    model = randomized(seq(nn.Conv2d(4, 6, 3), nn.BatchNorm2d(6)))
    report = twice(model, batches((2, 4, 5, 5)), effort="low").report
    assert [each.shape for each in report.constants].count((6, 4, 3, 3)) == 1


def test_tensors_that_are_equal_by_chance_are_not_shared():
    first = Net(lambda s, x: (s.fc(x) + x, x.sigmoid() * 0 + 1), fc=nn.Linear(8, 8))
    second = Net(lambda s, x, mask: s.fc(x) + x * mask, fc=nn.Linear(8, 8))
    for model in (first, second):
        model.fc.weight.data.zero_()
    masked = [(torch.randn(4, 8), torch.full((4, 8), level)) for level in (1.0, 9.0, 9.0, 9.0)]
    result = together({"first": (first, batches((4, 8))), "second": (second, masked)}, effort="low")
    assert [each.shape for each in result.report.constants].count((8, 8)) == 2
    assert read_encoding(result.modules["first"].graph.output_node().args[0][1]).bounds[1] < 2


def test_mistakes_are_named():
    methods = {"only": (seq(nn.Linear(4, 4)), batches((2, 4)))}
    for message, given, settings in (
        (r"\(module, batches\)", {"only": seq()}, {}),
        ("maps the methods' names", methods, {"dynamic_shapes": ({},)}),
        ("takes no metric=", methods, {"metric": len}),
        ("Did you mean 'only'", methods, {"calls": ["onyl"]}),
        ("never names 'only'", methods, {"calls": []}),
        ("list of method names", methods, {"calls": "only"}),
        ("list of method names", methods, {"calls": [["only"], "only"]}),
    ):
        with pytest.raises(QuantizationError, match=message):
            together(given, **settings)
