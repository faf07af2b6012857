import pytest
import torch
from torch import nn
from torch.fx import symbolic_trace

from opquant.core import execution


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.gain = nn.Linear(4, 4), nn.Parameter(torch.randn(4))

    def forward(self, x, shift=2.0):
        return torch.sin(self.layer(x).relu() * self.gain) + shift


@pytest.mark.parametrize("inputs", [[torch.ones(2, 4)], [torch.ones(2, 4), 3.0]], ids=["default", "given"])
def test_every_kind_of_node_computes_what_the_module_does(inputs):
    module = symbolic_trace(Model())
    assert execution.run(module, inputs).equal(module(*inputs))


def test_a_value_lives_until_its_last_reader():
    live = {}

    def compute(node, values):
        live[node.name] = {value.name for value in values}
        return execution.evaluate(node, values)

    execution.run(symbolic_trace(Model()), [torch.ones(2, 4), 3.0], compute)
    assert (live["mul"], live["output"]) == ({"shift", "relu", "gain"}, {"add"})


def test_new_tensors_are_made_on_the_given_device():
    node = torch.fx.Graph().call_function(torch.ops.aten.ones.default, ([2],), {"device": torch.device("cpu")})
    assert execution.evaluate(node, {}, torch.device("meta")).is_meta
