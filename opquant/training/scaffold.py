"""Putting the training modules into a planned graph."""

import operator
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn
from torch.fx import GraphModule, Node
from torchao.quantization.pt2e import ObserverBase

from opquant.calibration.blueprint import Activation, Bias, Point, Weight
from opquant.calibration.encodings import Rounded
from opquant.core import graph as fx
from opquant.core.graph import DROPOUTS
from opquant.core.provenance import inherit, origin
from opquant.core.scales import weight_encoding
from opquant.core.torch_private import EXPORTED_MODE
from opquant.observers.observer import Session
from opquant.planning.plan import Slot
from opquant.rewrites.norms import LAYERS
from opquant.rewrites.patterns import hand_over
from opquant.training import norms, state
from opquant.training.activations import ActivationStandin, Standin
from opquant.training.control import CONTROL, Control, EndOfStep
from opquant.training.dropout import Dropout, InnerDropout, inner_switch
from opquant.training.grids import ActivationGrid, Mode, WeightGrid
from opquant.training.layers import Constants, Folding, LiveNorm, Rounding
from opquant.training.migration import Migration, key_of
from opquant.training.statistics import AverageableStore
from opquant.training.stochastic_depth import shared_axes


@dataclass
class Scaffold:
    """The builder of a graph's training modules.

    It is created before annotation, which hands the `standins` to torchao. `erect` is called after annotation.
    """

    module: GraphModule
    points: Mapping[Slot, Point]
    session: Session
    lifted: Mapping[str, norms.Lifted]
    learn_scales: bool
    distributed: bool
    standins: dict[str, ObserverBase] = field(default_factory=dict)  # by point
    wholes: Mapping[Node, Node] = field(default_factory=dict)  # for a layer of a pattern, the node that was planned

    def __post_init__(self) -> None:
        AverageableStore().take_over(self.session)
        self._mode = Mode()
        self._control = control = Control(self._mode, self.session, self.distributed)
        self._grids: dict[str, ActivationGrid] = {}  # by tie
        self._weights: dict[str, WeightGrid] = {}
        self._device = next((tensor.device for tensor in self.module.state_dict().values()), torch.device("cpu"))
        blueprint, migration = self.session.blueprint, Migration.of(self.module, self.points)
        control.register_load_state_dict_pre_hook(migration.before)
        control.register_load_state_dict_post_hook(migration.after)
        for slot, point in self.points.items():
            if point.name in self.standins:
                continue
            name = key_of(slot)
            control.observers[name] = observer = self.session.observers[point.name]
            if not isinstance(point, Activation):
                self.standins[point.name] = Standin(observer, self._mode)
                continue
            if point.tie not in self._grids:
                grid = ActivationGrid(blueprint, blueprint.ties[point.tie], self._mode, self.learn_scales, self._device)
                self._grids[point.tie] = control.grids[name] = grid
            self.standins[point.name] = standin = ActivationStandin(observer, point, self._grids[point.tie], self._mode)
            control.sources += [standin] if point.is_source else []
        for grid in self._grids.values():
            grid.steps_of = (self._grids[grid.tie.steps_of],) if grid.tie.steps_of else ()

    def erect(self, calibrated: bool) -> None:
        """Insert the training modules: around the layers, for dropouts and state, and at the graph's start and end."""
        graph = self.module.graph
        weighted = {
            slot[1]: slot[0]
            for slot, point in self.points.items()
            if isinstance(point, Weight) and not isinstance(slot, Node)
        }
        statistics: list[Node | None] = []
        for node in list(graph.nodes):
            lifted = self.lifted.get(origin(node).name) if node.target in LAYERS else None
            if lifted or node in weighted:
                statistics += self._around(node, weighted.get(node), lifted)[2:]
        for node in [node for node in graph.nodes if node.target in DROPOUTS]:
            source, rate, _ = fx.arguments(node).values()
            dropout = Dropout(node.target.overloadpacket.__name__, rate, self._mode, shared_axes(node))
            self.module.add_module(f"_{node.name}", dropout)
            node.op, node.target, node.args, node.kwargs = "call_module", f"_{node.name}", (source,), {}
        for node in list(graph.nodes):
            if name := inner_switch(node):
                inner = InnerDropout(fx.arguments(node)[name], self._mode)
                with graph.inserting_before(node):
                    fx.set_argument(node, name, self._call(f"_{node.name}_mode", inner))
        for write in [node for node in graph.nodes if fx.is_state_write(node)]:
            holder = write.all_input_nodes[0]
            with graph.inserting_before(next(node for node in graph.nodes if holder in node.all_input_nodes)):
                _follow(holder, self._call(f"_{holder.name}_contents", state.OldContents(), None))
            state.detach_write(write, holder)
        with graph.inserting_before(graph.output_node()):
            self._call(
                "_end_of_step",
                EndOfStep(self._control),
                *{tensor.target: tensor for tensor in statistics if tensor}.values(),
            )
        setattr(self.module, EXPORTED_MODE, True)
        with graph.inserting_before(next(iter(graph.nodes))):  # ahead of the inputs, which their observers follow
            self._call(CONTROL, self._control.to(self._device), graph.create_node("get_attr", EXPORTED_MODE))
        if calibrated:
            self._control.start_calibrated()

    def _around(self, node: Node, weight: Node | None, lifted: norms.Lifted | None) -> list[Node | None]:
        """Insert `Constants` before a layer, and `LiveNorm` after it if it has a norm. Return the norm's tensors."""
        graph, named = self.module.graph, fx.arguments(node)
        operands = {slot[0]: point for slot, point in self._edges(node) if isinstance(point, Bias)}
        weight, bias = weight or named["weight"], next(iter(operands), named.get("bias"))
        groups = named["groups"] if named.get("transposed", "output_padding" in named) else None
        folding = Folding(lifted.eps, lifted.momentum, groups, self._mode) if lifted else None
        bias = bias if fx.is_constant(bias) else None
        with graph.inserting_before(node):
            statistics = norms.read(self.module, lifted) if lifted else []
            count = norms.read_count(self.module, lifted) if lifted else None
            given = [weight, bias, *statistics]
            rounding = self._rounding(node, given, folding, next(iter(operands.values()), None))
            constants = Constants(self.wholes.get(node, node).name, folding, rounding)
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
                _follow(node, self._call(f"_{node.name}_norm", LiveNorm(folding), None, bias, count, *statistics))
        return statistics

    def _edges(self, node: Node) -> list[tuple[tuple[Node, Node], Point | None]]:
        return [((tensor, node), self.points.get((tensor, node))) for tensor in node.all_input_nodes]

    def _rounding(
        self, node: Node, given: list[Node | None], folding: Folding | None, bias: Bias | None
    ) -> Rounding | None:
        """Return how the layer rounds its constants, or `None` if its weight is not quantized."""
        point = next((operand for _, operand in self._edges(node) if isinstance(operand, Weight)), None)
        if point is None:
            return None
        if point.name not in self._weights:
            with torch.no_grad():
                values: Any = torch.fx.map_arg(given, fx.stored)
                weight, tuned = (
                    folding.folded(*values)[0] if folding else values[0],
                    self.session.choices.get(point.name),
                )
                encoding = tuned.encoding if isinstance(tuned, Rounded) else weight_encoding(point.format, weight)
                grid = WeightGrid(encoding, weight, self._mode, self.learn_scales)
            self._weights[point.name] = self._control.grids[f"{node.name}_weight"] = grid
        blueprint = self.session.blueprint
        calls = sorted((blueprint.points[name] for name in point.biases), key=lambda call: call != bias)
        ties = [blueprint.activations[call.input].tie for call in calls if isinstance(call, Bias) and call.input]
        inputs = [self._grids[tie] for tie in ties]
        return Rounding(point.name, self._weights[point.name], inputs, bias.format if bias else None)

    def _call(self, name: str, module: nn.Module, *args: Node | None) -> Node:
        while hasattr(self.module, name):
            name += "_"
        self.module.add_module(name, module)
        return self.module.graph.call_module(name, args)


def _follow(node: Node, follower: Node) -> None:
    """Make `follower` the node's result, for its readers and for torchao."""
    inherit(follower, node)
    follower.meta["val"] = fx.value(node)
    hand_over(node, follower)
    follower.update_arg(0, node)
    if (annotation := node.meta.get(fx.ANNOTATION)) is not None:
        follower.meta[fx.ANNOTATION] = replace(annotation, input_qspec_map={})
        annotation.output_qspec = None
