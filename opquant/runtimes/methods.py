"""Several methods in one program, and the buffers that they share."""

import os
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from opquant.core import graph as fx
from opquant.core.calling import give_signature
from opquant.core.diagnostics import Diagnostic
from opquant.core.errors import QuantizationError, suggest
from opquant.core.inputs import Inputs
from opquant.core.torch_private import Signature, pytree
from opquant.runtimes.program import FORWARD, Fallback, Method, OwnProgram, Program, Reporting, costs_of
from opquant.runtimes.reference import placeholder_values
from opquant.runtimes.writes import written_buffers

aten = torch.ops.aten


class Methods(Reporting):
    """What `opquant.lower` returns for several methods. Each of `methods` is a program that can `run`."""

    def __init__(self, programs: Mapping[str, Any], constants: Mapping[str, Any]) -> None:
        self._programs = list(programs.values())
        self.methods: dict[str, Any] = {**programs, **constants}
        self.diagnostics: list[Diagnostic] = [finding for program in self._programs for finding in program.diagnostics]

    @property
    def fallbacks(self) -> list[Fallback]:
        return [fallback for program in self._programs for fallback in program.fallbacks]

    @property
    def delegates(self) -> int:
        return sum(program.delegates for program in self._programs)

    @property
    def costs(self) -> Mapping[str, int]:
        """The backend's estimates for one call of each method, summed."""
        each = [costs_of(program) for program in self._programs]
        return {unit: sum(costs.get(unit, 0) for costs in each) for own in each for unit in own}

    @property
    def buffer(self) -> bytes:
        """The contents of the file."""
        return self._programs[0].buffer

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the one file that holds all methods, atomically."""
        self._programs[0].save(path)

    def run(self, *args: Any, **kwargs: Any) -> Any:
        """Run the method "forward"."""
        if FORWARD not in self.methods:
            raise QuantizationError(
                f"The program has no method 'forward'. Call program.methods[name].run. {suggest('', self.methods)}"
            )
        return self.methods[FORWARD].run(*args, **kwargs)


def shared_buffers(modules: Mapping[str, GraphModule]) -> set[str]:
    """Return the paths of the buffers that one method writes and another uses. Their contents must be equal."""
    shared = set()
    for path in set().union(*map(written_buffers, modules.values())):
        held = {
            name: fx.stored(node)
            for name, module in modules.items()
            for node in module.graph.find_nodes(op="get_attr")
            if node.target == path and node.users
        }
        (first, contents), *others = held.items()
        for name, own in others:
            if own.dtype != contents.dtype or not own.equal(contents):
                raise QuantizationError(
                    f"The methods {first!r} and {name!r} share the buffer {path!r}, by its name, but differ in its "
                    "shape, type or contents. Reset it before quantizing each, or rename it in one of them."
                )
            shared.add(path)
    return shared


def keep_as_state(module: GraphModule, paths: set[str]) -> None:
    """Add a write to each buffer in `paths` that the graph only reads, so that it is not taken for a constant."""
    only_read = paths - written_buffers(module)
    for node in [node for node in module.graph.find_nodes(op="get_attr") if node.target in only_read and node.users]:
        with module.graph.inserting_before(module.graph.output_node()):
            copy = module.graph.call_function(aten.clone.default, (node,))
            for added in (copy, module.graph.call_function(aten.copy_.default, (node, copy))):
                added.meta["val"] = fx.value(node)
    module.recompile()


def in_a_row(modules: Mapping[str, GraphModule], shared: Container[str]) -> GraphModule:
    """Return one graph that calls `modules` in order, takes all their flat inputs and returns their results by name.

    An attribute whose path is `shared` is stored once, and the others under "method_0" and so on.
    """
    graph, copies = Graph(), dict[Node, Node]()
    for node in (node for module in modules.values() for node in module.graph.find_nodes(op="placeholder")):
        copies[node] = graph.placeholder(node.name)
        copies[node].target, copies[node].meta = copies[node].name, dict(node.meta)
    names = [node.name for node in copies.values()]
    attributes, readers, results = dict[str, Any](), dict[str, Node](), {}
    for index, (name, module) in enumerate(modules.items()):
        for node in (node for node in module.graph.nodes if node not in copies and not fx.is_guard(node)):
            path = str(node.target) if node.target in shared else f"method_{index}.{node.target}"
            if node.op == "output":
                results[name] = Signature.of(module).results(torch.fx.map_arg(node.args[0], copies.__getitem__))
            elif node.op == "get_attr" and path in readers:
                copies[node] = readers[path]
            else:
                copies[node] = graph.node_copy(node, copies.__getitem__)
                if node.op in ("get_attr", "call_module"):
                    copies[node].target, attributes[path], readers[path] = path, fx.held(node), copies[node]
    flat, nesting = pytree.tree_flatten(results)
    graph.output(flat)
    give_signature(graph, names, pytree.tree_structure((tuple(names), {})), nesting, None, False)
    return GraphModule(attributes, graph)


@dataclass
class InARow(OwnProgram):
    """A program that runs several methods in order on their examples, to compare with the graph of `in_a_row`."""

    programs: Mapping[str, Program]
    sources: Mapping[str, Method]

    @property
    def example(self) -> Inputs:
        leaves = (
            leaf for method in self.sources.values() for leaf in placeholder_values(method.module, method.example)
        )
        return Inputs(tuple(leaves), {})

    def trial(self, calls: Sequence[Inputs]) -> list[Any]:
        first: Any = next(iter(self.programs.values()))
        turn = [(self.programs[name], method.example) for name, method in self.sources.items()]
        results = iter(first.trial_of(turn * len(calls)))
        return [{name: next(results) for name in self.sources} for _ in calls]
