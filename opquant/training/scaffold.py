"""Putting the training modules into a planned graph."""

import operator
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn
from torch.fx import GraphModule, Node
from torchao.quantization.pt2e import ObserverBase

from opquant.core import graph as fx
from opquant.core.graph import DROPOUTS
from opquant.core.provenance import inherit, origin
from opquant.core.torch_private import EXPORTED_MODE, OpOverload
from opquant.observers.activation import ActivationObserver, FollowingObserver
from opquant.observers.base import EncodingObserver
from opquant.observers.shared_range import SharedRange
from opquant.observers.weight import BiasObserver, WeightObserver
from opquant.rewrites.norms import LAYERS
from opquant.rewrites.patterns import hand_over
from opquant.training import norms
from opquant.training.activations import ActivationStandin, Standin
from opquant.training.control import Control, EndOfStep
from opquant.training.dropout import Dropout, InnerDropout
from opquant.training.grids import ActivationGrid, Mode, WeightGrid
from opquant.training.layers import Constants, Folding, LiveNorm, Rounding

Slot = Node | tuple[Node, Node]

CONTROL = "quantization"  # the prefix of opquant's keys in a checkpoint


@dataclass
class Scaffold:
    """Made before annotation, which hands torchao the `standins`, and erected after it."""

    module: GraphModule
    observers: Mapping[Slot, EncodingObserver]
    lifted: Mapping[str, norms.Lifted]
    learn_scales: bool
    distributed: bool
    standins: dict[EncodingObserver, ObserverBase] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._mode = Mode()
        self._control = control = Control(self._mode, self.distributed)
        self._grids: dict[SharedRange, ActivationGrid] = {}
        self._weights: dict[WeightObserver, WeightGrid] = {}
        self._device = next((tensor.device for tensor in self.module.state_dict().values()), torch.device("cpu"))
        for slot, observer in self.observers.items():
            if observer in self.standins:
                continue
            name = f"{slot.name}_result" if isinstance(slot, Node) else f"{slot[1].name}_reads_{slot[0].name}"
            control.observers[name] = observer
            if not isinstance(observer, FollowingObserver):
                self.standins[observer] = Standin(observer, self._mode)
                continue
            if observer.shared not in self._grids:
                grid = ActivationGrid(observer.shared, self._mode, self.learn_scales, self._device)
                self._grids[observer.shared] = control.grids[name] = grid
            self.standins[observer] = standin = ActivationStandin(observer, self._grids[observer.shared], self._mode)
            control.sources += [(standin, observer)] if isinstance(observer, ActivationObserver) else []
        for shared, grid in self._grids.items():
            grid.steps_of = (self._grids[shared.steps_of],) if shared.steps_of else ()

    def erect(self, calibrated: bool) -> None:
        graph = self.module.graph
        weighted = {
            slot[1]: slot[0]
            for slot, observer in self.observers.items()
            if isinstance(observer, WeightObserver) and not isinstance(slot, Node)
        }
        statistics: list[Node | None] = []
        for node in list(graph.nodes):
            lifted = self.lifted.get(origin(node).name) if node.target in LAYERS else None
            if lifted or node in weighted:
                statistics += self._around(node, weighted.get(node), lifted)[2:]
        for node in [node for node in graph.nodes if node.target in DROPOUTS]:
            source, rate, _ = fx.arguments(node).values()
            self.module.add_module(f"_{node.name}", Dropout(node.target.overloadpacket.__name__, rate, self._mode))
            node.op, node.target, node.args, node.kwargs = "call_module", f"_{node.name}", (source,), {}
        for node in [node for node in graph.nodes if isinstance(node.target, OpOverload)]:
            named = fx.arguments(node)
            if name := "dropout_p" if named.get("dropout_p") else "train" if named.get("dropout") else None:
                with graph.inserting_before(node):
                    fx.set_argument(node, name, self._call(f"_{node.name}_mode", InnerDropout(named[name], self._mode)))
        with graph.inserting_before(graph.output_node()):
            self._call(
                "_end_of_step", EndOfStep(self._control), *{each.target: each for each in statistics if each}.values()
            )
        setattr(self.module, EXPORTED_MODE, True)
        with graph.inserting_before(next(iter(graph.nodes))):  # ahead of the inputs, which their observers follow
            self._call(CONTROL, self._control.to(self._device), graph.create_node("get_attr", EXPORTED_MODE))
        if calibrated:
            self._control.start_calibrated()

    def _around(self, node: Node, weight: Node | None, lifted: norms.Lifted | None) -> list[Node | None]:
        graph, named = self.module.graph, fx.arguments(node)
        operands = {slot[0]: each for slot, each in self._edges(node) if isinstance(each, BiasObserver)}
        weight, bias = weight or named["weight"], next(iter(operands), named.get("bias"))
        groups = named["groups"] if named.get("transposed", "output_padding" in named) else None
        folding = Folding(lifted.eps, lifted.momentum, groups, self._mode) if lifted else None
        bias = bias if fx.is_constant(bias) else None
        with graph.inserting_before(node):
            statistics = norms.read(self.module, lifted) if lifted else []
            given = [weight, bias, *statistics]
            constants = Constants(folding, self._rounding(node, given, folding, next(iter(operands.values()), None)))
            both = self._call(f"_{node.name}_constants", constants, *given)
            for index, old in enumerate((weight, bias)):
                if old is not None:
                    new = graph.create_node(
                        "call_function", operator.getitem, (both, index), name=f"{old.name}_rounded"
                    )
                    new.meta["val"] = fx.value(old)
                    fx.replace_operand(node, old, new)
        if folding:
            with graph.inserting_after(node):
                _follow(node, self._call(f"_{node.name}_norm", LiveNorm(folding), None, bias, *statistics))
        return statistics

    def _edges(self, node: Node) -> list[tuple[tuple[Node, Node], EncodingObserver | None]]:
        return [((tensor, node), self.observers.get((tensor, node))) for tensor in node.all_input_nodes]

    def _rounding(
        self, node: Node, given: list[Node | None], folding: Folding | None, bias: BiasObserver | None
    ) -> Rounding | None:
        observer = next((each for _, each in self._edges(node) if isinstance(each, WeightObserver)), None)
        if observer is None:
            return None
        if observer not in self._weights:
            with torch.no_grad():
                values: Any = torch.fx.map_arg(given, fx.stored)
                grid = WeightGrid(
                    observer, folding.folded(*values)[0] if folding else values[0], self._mode, self.learn_scales
                )
            self._weights[observer] = self._control.grids[f"{node.name}_weight"] = grid
        calls = sorted(observer.biases, key=lambda call: call is not bias)
        return Rounding(self._weights[observer], [self._grids[call.input.shared] for call in calls], observer, bias)

    def _call(self, name: str, module: nn.Module, *args: Node | None) -> Node:
        while hasattr(self.module, name):
            name += "_"
        self.module.add_module(name, module)
        return self.module.graph.call_module(name, args)


def _follow(layer: Node, norm: Node) -> None:
    """Make `norm` the layer's result, for its readers and for torchao."""
    inherit(norm, layer)
    norm.meta["val"] = fx.value(layer)
    hand_over(layer, norm)
    norm.update_arg(0, layer)
    if (annotation := layer.meta.get(fx.ANNOTATION)) is not None:
        norm.meta[fx.ANNOTATION] = replace(annotation, input_qspec_map={})
        annotation.output_qspec = None
