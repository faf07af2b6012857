"""A saved file, opened with nothing else at hand, answers as the program that wrote it."""

import copy
import gc
import json
import os
import shutil

import onnx
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.export import Dim
from torch.utils._pytree import tree_leaves

import opquant
from opquant import QuantizationError
from opquant.api.program_files import open_program
from opquant.backend import Inputs
from opquant.runtimes import SimulatorError
from opquant.runtimes.child import Worker
from tests.helpers import TARGET, Net, batches, quantized, seq


def mixed(first=None):
    """A model with an index, a number, nested outputs, a layer to leave in float, and perhaps a written buffer."""

    def body(s, x, ids, factor):
        y = s.head(s.side(s.fc(x + s.table(ids)).view(4, 2)).view(2, 4))
        if first is not None:
            y = s.total.add_(y) * 0.5
        return {"y": y * factor, "rest": (y.sum(), ids + 1)}

    parts = {"table": nn.Embedding(10, 4), "fc": nn.Linear(4, 4), "side": nn.LayerNorm(2), "head": nn.Linear(4, 4)}
    return Net(body, **parts, **({} if first is None else {"total": torch.full((2, 4), first)}))


def mixed_calls():
    return [(torch.randn(2, 4), torch.randint(0, 10, (2,)), 3) for _ in range(4)]


def saved(folder, model, calls, target, scheme="8a8w", overrides=None, **options):
    module = quantized(model, calls, scheme, target, effort="low", overrides=overrides).module
    program = opquant.lower(module, calls[0], target=target, verify=False, **options)
    program.save(path := folder / ("model.onnx" if target == "onnxruntime" else "model.pte"))
    return program, path


def assert_same(got, expected):
    assert isinstance(got, list)
    torch.testing.assert_close(got, tree_leaves(expected), rtol=0, atol=0)


def assert_same_answers(path, run, calls):
    opened = open_program(path)
    answers = [opened.run(*call) for call in calls]  # a later call must not change an earlier answer
    for answer, call in zip(answers, calls, strict=True):
        assert_same(answer, run(*copy.deepcopy(call)))
    return opened


@pytest.fixture(scope="module")
def stateful(tmp_path_factory):
    torch.manual_seed(0)
    calls = mixed_calls()
    return *saved(tmp_path_factory.mktemp("pte"), mixed(1.0), calls, "xnnpack"), calls


@pytest.fixture(scope="module")
def split_onnx(tmp_path_factory):
    torch.manual_seed(0)
    model = Net(
        lambda s, x, factor, ids: (s.fc(x) * factor + s.table(ids), None, ids + 1),
        fc=nn.Linear(64, 64),
        table=nn.Embedding(10, 64),
    )
    calls = [(torch.randn(size, 64), 2, torch.randint(0, 10, (size,))) for size in (2, 5, 3)]
    return *saved(tmp_path_factory.mktemp("onnx"), model, calls, "onnxruntime", external_data=True), calls


def test_xnnpack_with_state(stateful):
    program, path, calls = stateful
    assert program.fallbacks
    opened = assert_same_answers(path, program.run, calls)
    assert (opened.backend, opened.input_shapes) == ("xnnpack", [(2, 4), (2,), None])
    assert not torch.equal(opened.run(*calls[0])[0], open_program(path).run(*calls[0])[0])


@pytest.mark.parametrize(
    ("target", "first"),
    [
        (TARGET, 1.0),
        pytest.param(TARGET, 0.0, marks=pytest.mark.long),
        pytest.param("tosa", 1.0, marks=pytest.mark.long),
    ],
    ids=["htp", "htp keeps the buffer", "tosa"],
)
def test_simulated_with_state_and_a_fallback(tmp_path, target, first):
    calls = mixed_calls()
    program, path = saved(tmp_path, mixed(first), calls, target, overrides={"side": None})
    assert program.fallbacks and program.delegates > 1
    opened = assert_same_answers(path, program.run, calls)
    assert (opened.backend, opened.input_shapes) == (target, [(2, 4), (2,), None])


@pytest.mark.long
def test_many_kinds_of_operators_outside_the_delegate(tmp_path):
    def side(s, x):
        y = s.norm(s.conv(x))
        z = torch.cat(y.split([1, 2], 1)[::-1], 1).permute(0, 2, 3, 1)[:, 1:].softmax(-1)
        picked = y[:, :, torch.tensor([0, 2])].clamp(-1, float("inf"))
        return torch.where(z > 0.3, z, 0.0), picked, *y.flatten(1).topk(3), y.argmax(1).int()

    outside = Net(side, conv=nn.Conv2d(2, 3, 1), norm=nn.GroupNorm(1, 3))
    model = Net(lambda s, x, unused: (s.side(s.conv(x)), unused), conv=nn.Conv2d(2, 2, 1), side=outside)
    calls = [(torch.randn(1, 2, 4, 4), None) for _ in range(3)]
    program, path = saved(tmp_path, model, calls, TARGET, overrides={"side": None})
    opened = open_program(path)
    for call in calls:  # ExecuTorch's dequantize kernel and torch's may differ in the last bit
        torch.testing.assert_close(opened.run(*call), tree_leaves(program.run(*call)), rtol=0, atol=1e-6)


@pytest.mark.long
@pytest.mark.parametrize(("scheme", "kind"), [("8a8w", True), ("16a8w", "java")])
def test_integer_io_takes_and_returns_floats(tmp_path, scheme, kind):
    model = Net(lambda s, x, ids: (s.conv(x), s.table(ids), ids + 1), conv=nn.Conv2d(2, 3, 1), table=nn.Embedding(9, 4))
    calls = [(torch.randn(1, 2, 4, 5), torch.randint(0, 9, (2,))) for _ in range(3)]
    program, path = saved(tmp_path, model, calls, TARGET, scheme, integer_io=kind, shared_buffer=True)
    assert program.input_encodings[0] and program.output_encodings[0]
    assert_same_answers(path, lambda *call: program.trial([Inputs(call, {})])[0], calls)


def test_open_sizes_a_written_input_and_a_method_of_another_name(tmp_path):
    model = Net(lambda s, x, total: s.fc(total.add_(x)), fc=nn.Linear(8, 4))
    calls = [(torch.randn(size, 8), torch.randn(size, 8)) for size in (3, 5, 2)]
    module, batch = quantized(model, calls, target="xnnpack", effort="low").module, {0: Dim("batch", max=6)}
    options = {"dynamic_shapes": {"step": (batch, batch)}, "constant_methods": {"width": 8}, "verify": False}
    program = opquant.lower({"step": (module, calls[0])}, target="xnnpack", **options)
    program.save(path := tmp_path / "model.pte")
    before = copy.deepcopy(calls)
    opened = assert_same_answers(path, program.methods["step"].run, calls)
    torch.testing.assert_close(calls, before, rtol=0, atol=0)
    assert [shape[0] for shape in opened.input_shapes] == [None, None]
    with pytest.raises(QuantizationError, match=r"at most \[6, 8\]"):
        opened.run(torch.randn(7, 8), torch.randn(7, 8))
    with pytest.raises(QuantizationError):
        opened.run(torch.randn(2, 7), torch.randn(2, 7))


def test_several_methods_without_forward_are_listed(tmp_path):
    method = (seq(nn.Linear(4, 4)), (torch.randn(2, 4),))
    program = opquant.lower({"encode": method, "decode": method}, target="xnnpack", verify=False)
    program.save(tmp_path / "model.pte")
    with pytest.raises(QuantizationError, match=r"no method 'forward'.*'decode', 'encode'"):
        open_program(tmp_path / "model.pte")


@pytest.mark.long
def test_files_that_only_a_device_runs(tmp_path):
    model, calls = seq(nn.Linear(4, 4)), batches((2, 4))
    _, path = saved(tmp_path, model, calls, "ethos-u:u55-128")
    with pytest.raises(SimulatorError, match=r"EthosU.*only a device.*program that lower returns"):
        open_program(path)
    methods = {"forward": (model, calls[0]), "one": (model, (calls[0][0][:1],))}
    opquant.lower(methods, target=TARGET, verify=False).save(path)
    with pytest.raises(SimulatorError, match="'forward', 'one'"):
        open_program(path)


def test_onnx_with_external_data_and_open_sizes(split_onnx):
    program, path, calls = split_onnx
    opened = assert_same_answers(path, program.run, calls)
    assert (opened.backend, opened.input_shapes) == ("onnxruntime", [(None, 64), None, (None,)])
    x, factor, ids = calls[0]
    with pytest.raises(QuantizationError, match="agree in this size"):
        opened.run(x, factor, ids[:1])
    with pytest.raises(QuantizationError, match="must be the value 2, and is the value 3"):
        opened.run(x, 3, ids)
    with pytest.raises(QuantizationError, match="cannot run the file on these inputs"):
        opened.run(x, factor, ids + 100)


@pytest.mark.parametrize("target", [None, pytest.param(TARGET, marks=pytest.mark.long)])
def test_onnx_of_another_target_runs_as_its_program_does(tmp_path, target):
    calls = batches((4, 64))
    module = quantized(seq(nn.Linear(64, 32), nn.Sigmoid(), nn.Linear(32, 8)), calls, effort="low").module
    program = opquant.export_onnx(module, calls[0], tmp_path / "model.onnx", target=target, verify=False)
    assert assert_same_answers(tmp_path / "model.onnx", program.run, calls).backend == (target or "onnxruntime")


def test_the_description_in_an_onnx_file(tmp_path):
    """`stored` is a sample of version 1 of the description."""
    stored = (
        '{"version": 1, "soc": null, "optimizes": false, "result_count": 2, '
        '"fixed_inputs": [[0, "2"]], "fixed_outputs": [[1, null]]}'
    )
    model = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["": 21]> g (float[N] x) => (float[N] y) {y = Neg(x)}'
    )
    path, x = tmp_path / "model.onnx", torch.ones(3)
    onnx.save(model, path)
    assert_same(open_program(path).run(x), -x)
    onnx.helper.set_model_props(model, {"opquant": stored})
    onnx.save(model, path)
    assert_same(open_program(path).run(2, x), [-x, None])
    onnx.helper.set_model_props(model, {"opquant": json.dumps({"version": 2})})
    onnx.save(model, path)
    with pytest.raises(QuantizationError, match="newer release"):
        open_program(path)


def test_onnx_without_all_of_its_data(split_onnx, tmp_path):
    _, path, _ = split_onnx
    shutil.copy(path, tmp_path)
    with pytest.raises(QuantizationError, match=r"not a whole ONNX file.*\.data"):
        open_program(tmp_path / path.name)
    (tmp_path / "model.onnx.data").write_bytes(path.with_name("model.onnx.data").read_bytes()[:-100])
    with pytest.raises(QuantizationError, match="not a whole ONNX file"):
        open_program(tmp_path / path.name)


def test_wrong_inputs(stateful, capfd):
    _, path, [(x, ids, factor), *_] = stateful
    opened = open_program(path)
    first = opened.run(x, ids, factor)
    for inputs, message in [
        ((x, ids), "takes 3 flat input"),
        ((x[:1], ids, factor), r"Input 0 .* shape \[2, 4\], and is .* \[1, 4\]"),
        ((x.double(), ids, factor), "and is a torch.float64"),
        ((x.numpy(), ids, factor), "of the type ndarray"),
        ((x.to_sparse(), ids, factor), "without dense data"),
        ((x, ids.int(), factor), "Input 1 .* torch.int64"),
        ((x, ids, 4), "must be the value 3"),
        ((x, ids + 10**6, factor), "does not run.*log"),
    ]:
        with pytest.raises(QuantizationError, match=message):
            opened.run(*inputs)
    assert_same(opened.run(x.t().contiguous().t(), ids, factor), first)  # a failure inside the runtime resets the state
    assert capfd.readouterr() == ("", "")


def test_files_of_other_kinds(tmp_path):
    (tmp_path / "empty.pte").touch()
    (tmp_path / "notes.onnx").write_text("some notes")
    torch.save({}, tmp_path / "weights.pte")
    cases = {
        "none.pte": "no file",
        "": "no file",
        "empty.pte": "empty",
        "notes.onnx": "neither",
        "weights.pte": "neither",
    }
    for name, message in cases.items():
        with pytest.raises(QuantizationError, match=message):
            open_program(tmp_path / name)
    with pytest.raises(QuantizationError, match="named by a path"):
        open_program(None)


@settings(max_examples=25)
@given(share=st.floats(0, 0.999))
def test_a_file_that_is_cut_short(stateful, split_onnx, share):
    for _, path, _ in (stateful, split_onnx):
        whole, cut = path.read_bytes(), path.with_stem("cut")
        cut.write_bytes(whole[: int(share * len(whole))])
        with pytest.raises(QuantizationError, match=r"not a whole|neither|empty"):
            open_program(cut)


def test_a_worker_outlives_a_crash_and_ends_with_its_owner():
    worker = Worker(lambda: os, "The program")
    first = worker.call("getpid")
    assert worker.call("getpid") == first != os.getpid()
    with pytest.raises(QuantizationError, match="crashed"):
        worker.call("_exit", 1)
    second = worker.call("getpid")
    del worker
    gc.collect()
    for child in (first, second):
        with pytest.raises(ChildProcessError):
            os.waitpid(child, os.WNOHANG)
