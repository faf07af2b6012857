"""An ONNX file means what its graph does in a plain session: the same sizes fail, and float ops stay float."""

import itertools

import onnx
import onnxruntime
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import opquant
from opquant.analysis.metrics import sqnr
from tests.helpers import Net, batches, quantized


def plain_run(path, *inputs):
    session = onnxruntime.InferenceSession(path)
    feed = {port.name: tensor.numpy() for port, tensor in zip(session.get_inputs(), inputs, strict=True)}
    return list(map(torch.from_numpy, session.run(None, feed)))


BRANCHES = {
    "window": (lambda x, y: x[:, -9:] if x.shape[1] > 9 else x, [(4, 3), (6, 5)]),
    "long": (lambda x, y: x * 2 if x.shape[1] > 5 else x, [(8, 3), (7, 5)]),
    "parity": (lambda x, y: x if x.shape[1] % 2 else x * 2, [(4, 3), (6, 5)]),
    "two inputs": (lambda x, y: x if x.shape[1] + y.shape[1] < 12 else x * 2, [(4, 3), (6, 5)]),
    "equal": (lambda x, y: x if x.shape[1] == y.shape[1] else x * 2, [(4, 4), (6, 6)]),
    "single": (lambda x, y: x if x.shape[1] > 1 else x * 2, [(4, 3), (6, 5)]),
}


@pytest.mark.parametrize(
    "name", [name if name in ("window", "equal") else pytest.param(name, marks=pytest.mark.long) for name in BRANCHES]
)
def test_a_file_refuses_the_sizes_of_another_branch(tmp_path, name):
    (branch, lengths), path = BRANCHES[name], tmp_path / "model.onnx"
    model = Net(lambda s, x, y: s.fc(branch(x, y)).mean(1) + y.mean(1), fc=nn.Linear(8, 8))
    data = [(torch.randn(2, a, 8), torch.randn(2, b, 8)) for a, b in lengths]
    module = quantized(model, data, "8a8w_dynamic", "onnxruntime", effort="low").module
    opquant.export_onnx(module, data[0], path, strict=True)
    taken = []
    for a, b in itertools.product((1, 4, 7, 8, 12), (4, 7)):
        x, y = torch.randn(2, a, 8), torch.randn(2, b, 8)
        try:
            (got,) = plain_run(path, x, y)
        except Exception as error:
            assert "the model needs" in str(error) and ".shape[1]" in str(error)
        else:
            taken.append((a, b))
            assert sqnr(model(x, y), got) > 30
    assert len(taken) == {"window": 8, "long": 6, "parity": 6, "two inputs": 5, "equal": 2, "single": 8}[name]


def test_fixed_sizes_of_another_branch_are_refused(tmp_path):
    model = Net(lambda s, x: s.fc(x[:, -9:] if x.shape[1] > 9 else x), fc=nn.Linear(8, 8))
    module = quantized(model, [torch.randn(2, n, 8) for n in (4, 6)], target="onnxruntime", effort="low").module
    with pytest.raises(opquant.QuantizationError, match="does not hold for the example"):
        opquant.export_onnx(module, torch.randn(2, 20, 8), tmp_path / "model.onnx", fixed_shapes=True)


def test_float_ops_between_quantized_ones_stay_in_float(tmp_path):
    ops = {
        "pool": nn.AvgPool2d(3, 2, 1, ceil_mode=True),  # the table leaves this one, and overrides= the others
        "conv": nn.Conv2d(8, 8, 3),
        "linear": nn.Linear(8, 8),
        "sigmoid": nn.Sigmoid(),
        "softmax": nn.Softmax(-1),
        "leaky": nn.LeakyReLU(),
        "average": nn.AdaptiveAvgPool2d(1),
        "pairs": Net(lambda s, x: torch.cat([x @ x, x * x, x + x], 2)),
        "moved": nn.Sequential(Net(lambda s, x: x.transpose(2, 3)), nn.AvgPool2d(2)),
    }
    parts = {"first": nn.Conv2d(3, 8, 1), "last": nn.ModuleList(nn.Conv2d(8, 8, 1) for _ in ops), **ops}

    def body(s, x):
        x = s.first(x)
        return [last(getattr(s, name)(x)) for name, last in zip(ops, s.last, strict=True)]

    data, path, overrides = batches((2, 3, 8, 8)), tmp_path / "model.onnx", dict.fromkeys(list(ops)[1:])
    module = quantized(Net(body, **parts), data, target="onnxruntime", overrides=overrides, effort="low").module
    assert opquant.export_onnx(module, data[0], path, strict=True).fallbacks == []
    assert min(map(sqnr, module(*data[1]), plain_run(path, *data[1]))) > 45
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "optimized.onnx")
    onnxruntime.InferenceSession(path, options)
    kernels = [node.op_type for node in onnx.load(options.optimized_model_filepath).graph.node]
    on_integers = [op for op in kernels if (op.startswith("Q") and op != "QuantizeLinear") or "Integer" in op]
    assert on_integers == ["QLinearConv"] * (1 + len(ops))


def test_clamps_within_a_wider_grid_run_on_integers(tmp_path):
    def body(s, x):
        return s.last(torch.cat([s.a(x).relu(), F.hardtanh(s.b(x), -0.2, 0.6), x], 1))

    model = Net(body, a=nn.Conv2d(4, 4, 1), b=nn.Conv2d(4, 4, 1), last=nn.Conv2d(12, 4, 1))
    data, path = batches((2, 4, 6, 6)), tmp_path / "model.onnx"
    module = quantized(model, data, target="onnxruntime", effort="low").module
    assert opquant.export_onnx(module, data[0], path, strict=True).fallbacks == []
    assert sqnr(module(*data[1]), *plain_run(path, *data[1])) > 45


def test_a_lookup_before_a_layer_dequantizes_only_its_rows():
    model, data = nn.Sequential(nn.Embedding(50, 16), nn.Linear(16, 8)).eval(), [torch.randint(50, (3, 5))]
    module = quantized(model, data, target="onnxruntime", effort="low").module
    assert opquant.lower(module, data[0], target="onnxruntime", strict=True).fallbacks == []
