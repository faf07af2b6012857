"""A tuned graph that can be prepared any number of times."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch.fx import GraphModule, Node

from opquant.core import graph as fx
from opquant.core.schemes import Scheme
from opquant.core.torch_private import pytree
from opquant.observers.base import EncodingObserver
from opquant.observers.weight import BiasObserver, WeightObserver
from opquant.quantizer import OpQuantizer
from opquant.quantizer.draft import Draft

FLOAT_GRAPH = "opquant_float_graph"  # in a converted module's meta


@dataclass(frozen=True)
class FloatGraph:
    """The float graph that was tuned, for `diagnose`. Copies of the module share it, and pickles leave it out."""

    graph: GraphModule | None

    def __deepcopy__(self, memo: dict[int, object]) -> "FloatGraph":
        return self

    def __reduce__(self) -> tuple[type, tuple[None]]:
        return FloatGraph, (None,)


@dataclass(frozen=True)
class Tuned:
    graph: GraphModule
    quantizer: OpQuantizer
    draft: Draft
    widened: Mapping[Node, Scheme]

    def copy(self) -> GraphModule:
        """A graph that is ready for `prepare_pt2e`. It shares the constants, which nothing writes."""
        graph, _ = self._copy()
        return graph

    def copy_to_train(self) -> GraphModule:
        """The same, with parameters of its own. Its weights and biases are those that the tuned codes stand for."""
        graph, draft = self._copy()
        replaced: dict[EncodingObserver, Node] = {}
        observers = {}
        for slot, observer in draft.observers.items():
            if isinstance(observer, WeightObserver | BiasObserver) and not isinstance(slot, Node):
                (old, reader), encoding = slot, observer.choose()
                if observer not in replaced:
                    values = encoding.dequantize(observer.codes(encoding, observer.values))
                    with graph.graph.inserting_after(old):
                        replaced[observer] = fx.add_constant(
                            graph, old.name, values.requires_grad_(fx.stored(old).requires_grad)
                        )
                slot = (replaced[observer], reader)
                reader.replace_input_with(old, slot[0])
            observers[slot] = observer
        for observer in replaced:
            if isinstance(observer, WeightObserver):
                observer.pin()
        fx.tidy(graph)
        fx.own_tensors(graph)
        self.quantizer._progress(graph).draft = Draft(draft.plan, observers)
        return graph

    def _copy(self) -> tuple[GraphModule, Draft]:
        constants = [fx.stored(node) for node in self.graph.graph.nodes if fx.is_constant(node)]
        constants += [
            getattr(each, name, None) for each in self.draft.observers.values() for name in ("values", "tuned")
        ]
        shared = {id(constant): constant for constant in constants if constant is not None}
        with torch.inference_mode(False):
            graph, observers = copy.deepcopy((self.graph, list(self.draft.observers.values())), shared)
        twins = dict(zip(self.graph.graph.nodes, graph.graph.nodes, strict=True))
        plan = self.quantizer._solve(graph, {twins[node]: scheme for node, scheme in self.widened.items()})
        slots = pytree.tree_map(twins.__getitem__, list(self.draft.observers))
        self.quantizer._progress(graph).draft = draft = Draft(plan, dict(zip(slots, observers, strict=True)))
        return graph, draft
