import torch
from torch import nn
from torch.fx import symbolic_trace

from opquant.core import graph as fx
from opquant.core.constants import copy_of, rebind

X = torch.ones(2, 4)


def exported(model):
    return torch.export.export(model, (X,)).module()


def test_a_copy_shares_the_tensors_and_no_edit():
    module = exported(nn.Sequential(nn.Sequential(nn.Linear(4, 4)), nn.Linear(4, 4)))
    before, tensors, twin = module(X), dict(module.named_parameters()), copy_of(module)
    assert all(tensor is tensors[name] for name, tensor in twin.named_parameters())
    assert twin(X).equal(before)

    for node in twin.graph.find_nodes(op="get_attr"):
        rebind(node, torch.zeros_like(fx.held(node)))
        node.meta["edited"] = twin.meta["edited"] = True
    del twin.get_submodule("0.0").bias
    assert module(X).equal(before)
    assert not any("edited" in part.meta for part in (module, *module.graph.nodes))


def test_a_copy_keeps_the_names_and_gives_new_nodes_the_same():
    module = exported(nn.Linear(4, 4))
    (layer,) = module.graph.output_node().all_input_nodes
    layer.name, module.graph.output_node().name = "first", "last"

    def add_relu(graph):
        with graph.inserting_before(graph.output_node()):
            return graph.call_function(torch.relu, (next(iter(graph.nodes)),))

    module.graph.erase_node(add_relu(module.graph))  # its name stays taken
    twin = copy_of(module)
    assert [node.name for node in twin.graph.nodes] == [node.name for node in module.graph.nodes]
    assert add_relu(twin.graph).name == add_relu(module.graph).name == "relu_1"


def test_a_copy_has_its_own_called_modules():
    module = symbolic_trace(nn.Sequential(nn.Linear(4, 4)))
    before, twin = module(X), copy_of(module)
    assert twin.get_parameter("0.weight") is module.get_parameter("0.weight")
    twin.get_submodule("0").weight = nn.Parameter(torch.zeros(4, 4))
    assert module(X).equal(before)
    assert not twin(X).equal(before)


def test_a_copy_has_its_own_branches():
    class Branching(nn.Module):
        def forward(self, x):
            return torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), (x,))

    module = exported(Branching())
    twin = copy_of(module)
    (sine,) = twin.true_graph_0.graph.find_nodes(op="call_function", target=torch.ops.aten.sin.default)
    sine.target = torch.ops.aten.neg.default
    twin.true_graph_0.recompile()
    assert (module(X).tolist(), twin(X).tolist()) == (X.sin().tolist(), (-X).tolist())
