"""What the tests share: tiny models, the stock flow, and ways to look at a converted graph."""

import copy
import dataclasses

import torch
from torch import nn
from torch.utils._pytree import tree_leaves
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

import opquant
from opquant.analysis.metrics import sqnr
from opquant.calibration.batches import Batches
from opquant.core.graph import stored
from opquant.core.qdq import is_dequantize, is_quantize, read_encoding
from opquant.engine.context import Setup
from opquant.engine.edits import settled
from opquant.engine.starting import start
from opquant.engine.workbench import Workbench
from opquant.quantizer.quantizer import planner_of
from opquant.targets import get_target

TARGET = "htp:SM8650"
V68 = "htp:SA8295"
aten = torch.ops.aten


class Net(nn.Module):
    """forward is body(self, *inputs). Keywords become children, parameters or buffers."""

    def __init__(self, body, **parts):
        super().__init__()
        self.body = body
        for name, part in parts.items():
            if isinstance(part, nn.Module | nn.Parameter):
                setattr(self, name, part)
            else:
                self.register_buffer(name, part)
        self.eval()

    def forward(self, *inputs):
        return self.body(self, *inputs)


def fn(function):
    return Net(lambda _, *inputs: function(*inputs))


def seq(*layers):
    return nn.Sequential(*layers).eval()


def randomized(module):
    """Give norms a real gain, shift and statistics."""
    with torch.no_grad():
        for name, tensor in module.state_dict().items():
            if tensor.is_floating_point() and tensor.dim() == 1:
                tensor.uniform_(0.5, 1.5) if name.endswith(("weight", "var")) else tensor.uniform_(-0.5, 0.5)
    return module.eval()


def batches(*shapes, count=4):
    return [tuple(torch.randn(shape) for shape in shapes) for _ in range(count)]


def export(model, example, **settings):
    return torch.export.export(model, example, **settings).module()


def stock(model, data, quantizer="8a8w", **settings):
    """Stock prepare, calibrate and convert. `quantizer` may be a scheme."""
    if isinstance(quantizer, str):
        quantizer = opquant.OpQuantizer(TARGET, quantizer)
    prepared = prepare_pt2e(opquant.fold_norms(export(model, data[0], **settings)), quantizer)
    with torch.no_grad():
        for batch in data:
            prepared(*copy.deepcopy(batch))
    return convert_pt2e(prepared)


def quantized(model, data, scheme="8a8w", target=TARGET, **settings):
    return opquant.quantize(model, data, target=target, scheme=scheme, progress=False, **settings)


def simulation_for(model, data, scheme="8a8w", target=TARGET, **setup):
    """`scheme` may be a quantizer."""
    quantizer = opquant.OpQuantizer(target, scheme) if isinstance(scheme, str) else scheme
    graph = quantizer.transform_for_annotation(export(model, data[0]))
    with torch.no_grad():
        return start(graph, planner_of(quantizer), Batches(data, None, graph, False), Setup(**setup))


@torch.no_grad()
def proposed(step, sim):
    """What a step says that it did, and the simulation with its edit, whatever that gains."""
    detail = step.apply(bench := Workbench(sim))
    return detail, settled(bench.preview())


@torch.no_grad()
def decibels(reference, other, inputs):
    """The SQNR of the worst output of one callable against another's."""
    expected, got = (tree_leaves(run(*copy.deepcopy(inputs))) for run in (reference, other))
    assert [tensor.shape for tensor in got] == [tensor.shape for tensor in expected]
    return min(map(sqnr, expected, got))


def lowered_whole(converted, example, target=TARGET, **options):
    """Unverified, since each caller compares the program's results itself."""
    program = opquant.lower(converted, example, target=target, **{"verify": False, **options})
    assert (program.delegates, program.fallbacks) == (1, [])
    return program


def nodes(graph, op):
    return [node for node in graph.graph.nodes if node.target is op]


def only(graph, op):
    (node,) = nodes(graph, op)
    return node


def incoming(node, index=0):
    """The encoding of an operand, or None if it is float."""
    operand = node.args[index]
    return read_encoding(operand) if is_dequantize(operand) else None


def outgoing(node):
    return next((read_encoding(user) for user in node.users if is_quantize(user)), None)


def constants(graph):
    """All that quantizing has chosen."""
    scales = [read_encoding(node).scale for node in graph.graph.nodes if is_quantize(node)]
    return {"scales": scales, "stored": [stored(node) for node in graph.graph.find_nodes(op="get_attr")]}


def same_graph(first, second):
    leaves = [tree_leaves(constants(graph)) for graph in (first, second)]
    return len(leaves[0]) == len(leaves[1]) and all(map(torch.equal, *leaves))


def requantizations(graph):
    return [
        node
        for node in graph.graph.nodes
        if is_quantize(node) and (is_dequantize(node.args[0]) or node.args[0].target is aten.to.dtype)
    ]


@dataclasses.dataclass(frozen=True, slots=True)
class StandIn:
    """The program of another team's backend."""

    module: nn.Module
    spoil: object
    fallbacks = ()
    delegates = 1

    def run(self, *args):
        return self.spoil(self.module(*args))


def backend(spoil=lambda outputs: outputs, edit=None):
    """XNNPACK with a lowering that may `edit` each node, and whose program may `spoil` its outputs."""

    class Lowering:
        def compile(self, module, example, options):
            if edit:
                module = torch.fx.GraphModule(module, module.graph.__deepcopy__())
                for node in module.graph.nodes:
                    edit(node)
                module.recompile()
            return StandIn(module, spoil)

    return dataclasses.replace(get_target("xnnpack"), lowering=Lowering())


class SideBySide(nn.Module):
    """Several models in one graph, since most of a compile is fixed cost. Each takes a tuple."""

    def __init__(self, models):
        super().__init__()
        self.models = nn.ModuleList(models)
        self.eval()

    def forward(self, *inputs):
        return [model(*own) for model, own in zip(self.models, inputs, strict=True)]


@torch.no_grad()
def on_simulator(cases, quantizer, target=TARGET):
    """For named (model, inputs) pairs that must lower whole: the SQNR of each, on the simulator, against float."""
    model = SideBySide(model for model, _ in cases.values())
    inputs = copy.deepcopy(tuple(own for _, own in cases.values()))
    converted = stock(model, [inputs], quantizer)
    assert opquant.validate(converted, target) == []
    reference = model(*copy.deepcopy(inputs))  # some models write to their input
    results = zip(cases, reference, lowered_whole(converted, inputs, target).run(*inputs), strict=True)
    return {name: min(map(sqnr, tree_leaves(expected), tree_leaves(got))) for name, expected, got in results}


def below(scores, floor):
    return {name: round(score, 1) for name, score in scores.items() if not score >= floor}
