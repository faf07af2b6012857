import dataclasses
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from torch import nn

import opquant
from opquant.rules import Demand, Operand, OpQuantRule, Pattern, Role, shared, unary, weighted
from opquant.targets import get_target
from opquant.testing import check
from opquant.validators import Format, Granularity, Port, Row, Table
from tests.helpers import TARGET, Net, aten, batches, decibels, incoming, nodes, outgoing, quantized

ROOT = Path(__file__).parents[2]
INT8 = Port(Format(8, signed=True))

USE_TOY = """
import dataclasses, torch, opquant, opquant.testing
from opquant.validators import Table
from opquant.targets import get_target
model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.ReLU(), torch.nn.Linear(8, 4)).eval()
data = [torch.randn(32, 8) for _ in range(6)]
result = opquant.quantize(model, data, target="toy", effort="high", progress=False)
assert result.diagnostics == []
assert torch.equal(opquant.lower(result.module, data[0], target="toy").run(data[0]), result.module(data[0]))
assert opquant.testing.check("toy") == 5

def loosened(port):
    return dataclasses.replace(port, format=dataclasses.replace(port.format, scale_bits=None))

toy = get_target("toy")
rows = [dataclasses.replace(row, ports={name: loosened(port) for name, port in row.ports.items()}) for row in toy.table]
try:
    opquant.testing.check(dataclasses.replace(toy, table=Table(rows)))
except AssertionError as error:
    print(error)
"""


@pytest.mark.long
def test_the_example_backend_installs_and_conforms(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=ROOT / "examples/toy_backend", check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    path = os.pathsep.join(map(str, (tmp_path / "site", ROOT)))
    settings = {"env": os.environ | {"PYTHONPATH": path}, "cwd": tmp_path, "text": True}
    assert "the backend departs from 'toy Dense" in subprocess.check_output([sys.executable, "-c", USE_TOY], **settings)
    command = [sys.executable, "-m", "opquant.testing.conformance", "--target", "toy"]
    assert "5 matched, 0 wrong" in subprocess.check_output(command, **settings)


def swish(x):
    return x * torch.sigmoid(x)


@pytest.mark.parametrize("target", [TARGET, "xnnpack"])
def test_a_pattern_is_quantized_around_and_not_inside(target):
    rule = OpQuantRule([Pattern(swish, torch.randn(4, 8))], "Swish", unary)
    assert check(target, [rule], run=False) == 0
    model, data = Net(lambda s, x: s.b(swish(swish(s.a(x)))), a=nn.Linear(8, 8), b=nn.Linear(8, 4)), batches((16, 8))
    result = quantized(model, data, target=target, rules=[rule])
    assert result.diagnostics == []
    gates, products = nodes(result.module, aten.sigmoid.default), nodes(result.module, aten.mul.Tensor)
    assert [(bool(incoming(gate)), outgoing(gate)) for gate in gates] == [(True, None)] * 2
    assert all(incoming(product) and outgoing(product) for product in products)
    assert decibels(model, result.module, data[0]) > 30


def wrong_axis(node):
    demand = weighted(node)
    data, weight, bias = demand.inputs
    return dataclasses.replace(demand, inputs=(data, Operand(weight.node, "weight", Role.WEIGHT, axis=1), bias))


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (OpQuantRule([aten.linear.default], "FullyConnected", wrong_axis), "set the Operand's axis to 0"),
        (
            OpQuantRule([aten.gather.default], "Pick", lambda n: Demand(tuple(map(Operand, n.all_input_nodes)), (n,))),
            "no float tensor; leave integers out",
        ),
        (OpQuantRule([aten.linear.default], "Add", weighted), r"no row of the table has the rule's ports \['bias'"),
        (OpQuantRule([aten.exp.default], "Exp", shared), "need a range of their own"),
        (OpQuantRule([aten.exp.default], "Exp", unary, lambda op: ["never"]), "no scheme finds a row"),
        (OpQuantRule([aten.roll.default], "Roll", shared), "pass examples="),
    ],
)
def test_a_broken_rule_is_told_what_to_change(rule, message):
    with pytest.raises(AssertionError, match=message):
        check("xnnpack", [rule], run=False)


def test_an_example_makes_any_operator_checkable():
    rule = OpQuantRule([aten.roll.default], "Roll", shared)
    assert check("xnnpack", [rule], examples={aten.roll.default: (torch.randn(4, 8), [1], [0])}, run=False) == 0


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([Row("Add", {"input": INT8, "output": Port(INT8.format, fixed=(0.1, 200))}, "test")], "zero point 200"),
        ([Row("Add", {"output": Port(INT8.format, fixed=(0.1, 0), min_scale=1)}, "test")], "min_scale"),
        ([Row("Add", {"input": INT8, "output": INT8}, "test", equal=equal) for equal in (False, True)], "keep one"),
        ([Row("Add", {"input": Port(Format(8, granularity=Granularity.CHANNEL))}, "test")], "per tensor"),
        ([Row("Add", {"input": Port(None), "weight": INT8, "bias": INT8}, "test")], "static input"),
    ],
)
def test_a_table_that_contradicts_itself_is_refused(rows, message):
    with pytest.raises(opquant.QuantizationError, match=f"contradicts itself.*{message}"):
        dataclasses.replace(get_target("xnnpack"), table=Table(rows))
