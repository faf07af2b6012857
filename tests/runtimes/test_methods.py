"""Open sizes, several methods and constant methods, on ExecuTorch's runtime and on HTP's simulator."""

import pytest
import torch
import transformers
from executorch.backends.qualcomm.serialization.qc_schema_serialize import flatbuffer_to_option
from executorch.exir._serialize._program import deserialize_pte_binary
from torch import nn
from torch.export import Dim
from transformers.integrations.executorch import TorchExportableModuleWithStaticCache

import opquant
from opquant import QuantizationError
from opquant.analysis.metrics import sqnr
from opquant.targets.xnnpack.program import XnnpackProgram
from tests.helpers import TARGET, Net, batches, decibels, quantized, seq

OPEN = ({0: Dim("batch", max=8), 1: Dim("length", max=32)},)


def plans(program):
    return {plan.name: plan for plan in deserialize_pte_binary(program.buffer).program.execution_plan}


@pytest.fixture(scope="module")
def mlp():
    data = [(torch.randn(4, length, 64),) for length in (6, 9, 12)]
    model = seq(nn.Linear(64, 512), nn.RMSNorm(512), nn.Linear(512, 8))
    return quantized(model, data, "8a8w_dynamic", "xnnpack", effort="low").module, data[0]


def test_open_sizes_and_constant_methods(mlp):
    module, example = mlp
    constants = {"width": 384, "name": "mlp", "ends": [2, 7], "mean": torch.ones(3)}
    program = opquant.lower(module, example, target="xnnpack", dynamic_shapes=OPEN, constant_methods=constants)
    assert (program.diagnostics, program.delegates, program.fallbacks) == ([], 1, [])
    for shape in ((1, 1, 64), (8, 32, 64), (3, 5, 64)):
        assert decibels(module, program.methods["forward"].run, (torch.randn(shape),)) > 38
    assert [program.methods[name].run() for name in ("width", "name", "ends")] == [384, "mlp", [2, 7]]
    assert program.methods["mean"].run().equal(torch.ones(3))
    with pytest.raises(QuantizationError, match="size 33 on axis 1, and the program takes 1 to 32"):
        program.run(torch.randn(2, 33, 64))
    with pytest.raises(QuantizationError, match="compiled for the inputs"):
        program.run(torch.randn(2, 3, 65))


def test_a_size_without_a_bound_ends_at_the_examples(mlp):
    module, example = mlp
    program = opquant.lower(module, example, target="xnnpack", dynamic_shapes=({1: Dim.AUTO},))
    assert decibels(module, program.run, (example[0][:, :2],)) > 38
    with pytest.raises(QuantizationError, match="takes 1 to 6"):
        program.run(torch.randn(4, 7, 64))


def test_the_least_size_is_verified_too():
    model = Net(lambda s, x: s.fc(x) if x.shape[0] > 1 else -s.fc(x), fc=nn.Linear(8, 8))
    module = quantized(model, data := batches((4, 8)), target="xnnpack", effort="low").module
    with pytest.raises(QuantizationError, match="branches on the size"):
        opquant.lower(module, data[0], target="xnnpack", dynamic_shapes=({0: Dim.AUTO},), strict=True)


def test_methods_share_their_weights(mlp):
    module, example = mlp
    one = (example[0][:1, :1],)
    both = opquant.lower({"many": (module, example), "one": (module, one)}, target="xnnpack")
    assert len(both.buffer) < 1.2 * (64 * 512 + 512 * 8 + 4 * 3 * 512)
    assert decibels(module, both.methods["one"].run, one) > 38
    with pytest.raises(QuantizationError, match=r"no method 'forward'.*'many', 'one'"):
        both.run(*example)


def writer_and_reader():
    memory = torch.full((2, 16), 0.5)

    def write(s, x):
        s.memory.copy_(s.fc(x).tanh())
        return x * 2

    fc = nn.Linear(16, 16)
    return Net(write, fc=fc, memory=memory), Net(lambda s, x: s.fc(x + s.memory), fc=fc, memory=memory)


@pytest.mark.parametrize("target", ["xnnpack", TARGET])
def test_one_method_reads_what_another_has_written(target):
    (writer, reader), (x, y) = writer_and_reader(), batches((2, 16), count=2)
    program = opquant.lower({"write": (writer, x), "read": (reader, y)}, target=target, strict=True)
    assert decibels(reader, program.methods["read"].run, y) > 45
    assert decibels(writer, program.methods["write"].run, x) > 45
    assert decibels(reader, program.methods["read"].run, y) > 45
    assert [len(plan.non_const_buffer_sizes) for plan in plans(program).values()] == [3, 3]


def test_state_that_is_lost_between_methods_is_a_departure(monkeypatch):
    trial_of = XnnpackProgram.trial_of

    def forgetful(self, calls):
        return trial_of(self, calls) if len({id(m) for m, _ in calls}) == 1 else [trial_of(self, [c])[0] for c in calls]

    monkeypatch.setattr(XnnpackProgram, "trial_of", forgetful)
    (writer, reader), (x, y) = writer_and_reader(), batches((2, 16), count=2)
    with pytest.raises(QuantizationError, match=r"output\['read'\] departs"):
        opquant.lower({"write": (writer, x), "read": (reader, y)}, target="xnnpack", strict=True)


def test_mistakes_are_named(mlp):
    (writer, reader), (x,) = writer_and_reader(), batches((2, 16), count=1)
    folded = quantized(reader, [x], target="xnnpack", effort="low").module
    other = Net(writer.body, fc=writer.fc, memory=torch.zeros(2, 16))
    fixed = quantized(seq(nn.Linear(4, 4)), batches((1, 4)), target="xnnpack", effort="low").module
    for message, given, settings in (
        ("quantize_together", [{"a": (writer, x), "b": (folded, x)}], {}),
        ("differ in its shape, type or contents", [{"a": (writer, x), "b": (other, x)}], {}),
        (r"\(module, example\)", [{"a": writer}], {}),
        ("maps their names", [{"a": (writer, x)}], {"dynamic_shapes": OPEN}),
        ("a name of its own", mlp, {"constant_methods": {"forward": 1}}),
        ("Pass a number", mlp, {"constant_methods": {"odd": object()}}),
        ("when quantizing", [fixed, torch.randn(3, 4)], {"dynamic_shapes": ({0: Dim("n", max=4)},)}),
        ("HTP compiles fixed shapes", [reader.fc, x], {"dynamic_shapes": ({0: Dim.AUTO},), "target": TARGET}),
    ):
        with pytest.raises(QuantizationError, match=message):
            opquant.lower(*given, **{"target": "xnnpack", **settings})


@pytest.mark.long
def test_the_static_cache_wrapper_of_transformers_lowers_as_it_is():
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "num_hidden_layers": 1}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=50, **sizes)).eval()
    model.generation_config.cache_implementation = "static"
    wrapper, ids = TorchExportableModuleWithStaticCache(model, 1, 8).eval(), torch.randint(50, (1, 8))
    steps = [{"input_ids": ids[:, n : n + 1], "cache_position": torch.tensor([n])} for n in range(8)]
    result = quantized(wrapper, steps, "8a8w_dynamic", "xnnpack", effort="low")
    program = opquant.lower(result.module, steps[0], target="xnnpack", strict=True)
    assert sqnr(model(ids).logits, torch.cat([program.run(**step) for step in steps], 1)) > 30


def test_htp_for_an_app():
    model, data = seq(nn.Linear(256, 512), nn.Tanh(), nn.Linear(512, 8)), batches((4, 256))
    module = quantized(model, data, "16a8w", effort="low").module
    settings = {"integer_io": "java", "shared_buffer": True, "use_multi_contexts": True, "constant_methods": {"n": 3}}
    program = opquant.lower({"four": (module, data[0]), "two": (module, data[0][0][:2])}, target=TARGET, **settings)
    assert (program.diagnostics, program.methods["n"].run()) == ([], 3)
    assert len(program.buffer) < 2 * 256 * 512
    two = program.methods["two"]
    codes = two.input_encodings[0].quantize(x := data[1][0][:2]).to(torch.uint16)
    result = two.run(codes.view(torch.float16)).view(torch.uint16)
    assert sqnr(module(x), two.output_encodings[0].dequantize(result)) > 45
    plan = plans(program)["two"]
    ports = [plan.values[index].val for index in (*plan.inputs, *plan.outputs)]
    assert [(port.scalar_type.name, port.allocation_info) for port in ports] == [("HALF", None)] * 2
    assert flatbuffer_to_option(plan.delegates[0].compile_specs[0].value).backend_options.htp_options.use_multi_contexts
