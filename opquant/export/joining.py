"""Joining the graphs of several methods into one, and cutting the converted graph apart again."""

import itertools
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim
from torch.fx import Graph, GraphModule, Node

from opquant.core import graph as fx
from opquant.core.calling import give_signature, positional_limit, takes_halves
from opquant.core.constants import copy_of
from opquant.core.devices import follow_inputs
from opquant.core.errors import QuantizationError, first_line
from opquant.core.inputs import Inputs, digest
from opquant.core.torch_private import Signature, pytree
from opquant.rewrites.inplace import copy_what_is_overwritten
from opquant.runtimes.methods import in_a_row, written_buffers
from opquant.runtimes.reference import Reference

aten = torch.ops.aten

PASSED = "opquant_passed"  # in a joined graph's meta: a list of `Passed`
_SHARED = "shared_"
_OVERWRITING = (aten.copy_, aten.zero_, aten.fill_, aten.index_put_, aten.index_copy_)
# Two tensors count as equal if they differ by less than this share of their spread. Another kernel or a 16-bit float
# would change less.
_ALIKE = 1 / 20


@dataclass(frozen=True)
class Passed:
    """The places among a joined graph's outputs and inputs that hold one tensor."""

    outputs: list[int]
    inputs: list[int]


@dataclass
class _Part:
    """One method's positions among the joined graph's inputs and outputs.

    The state buffers that it `has` are its last inputs, and those that it `writes` are its last outputs.
    """

    graph: GraphModule
    inputs: range
    outputs: range
    has: list[str]
    writes: list[str]


class Joined:
    """The methods of one program as one `graph`.

    The state, which is all buffers that some method writes, is taken out: each method takes it as inputs, and returns
    what it writes. So a batch of `graph` may hold calls from any moments of an app's run.
    """

    def __init__(self, graphs: Mapping[str, GraphModule], models: Mapping[str, nn.Module]) -> None:
        self._buffers: dict[str, Tensor] = {}
        self._parts: dict[str, _Part] = {}
        buffers, functions = self._state(graphs, models), {}
        inputs = outputs = 0
        for name, graph in graphs.items():
            paths, written = buffers[name], written_buffers(graph)
            functions[name] = function = _as_function(graph, list(paths), written)
            counts = len(function.graph.find_nodes(op="placeholder")), len(_results(function))
            places = range(inputs, inputs := inputs + counts[0]), range(outputs, outputs := outputs + counts[1])
            writes = [shared for path, shared in paths.items() if path in written]
            self._parts[name] = _Part(graph, *places, list(paths.values()), writes)
        self.graph = in_a_row(functions, _name_shared_constants(list(functions.values())))
        self._functions = functions

    @property
    def open_sizes(self) -> tuple[Any, ...]:
        """The dynamic axes of the joined graph's inputs, in the form that `dynamic_shapes` takes."""
        return tuple(
            {axis: Dim.AUTO for axis, size in enumerate(fx.value(node).shape) if not isinstance(size, int)} or None
            if fx.is_tensor(node)
            else None
            for node in self.graph.graph.find_nodes(op="placeholder")
        )

    @property
    def starters(self) -> set[str]:
        """The methods that set some state without reading it first, as a reset or an encoder does."""
        names = set()
        for name, part in self._parts.items():
            states = self._functions[name].graph.find_nodes(op="placeholder")[len(part.inputs) - len(part.has) :]
            if any(map(_is_overwritten, states)):
                names.add(name)
        return names

    def rounds(
        self, batches: Mapping[str, Sequence[list[Any]]], sequences: Sequence[Sequence[str]]
    ) -> tuple[list[tuple[Any, ...]], list[Passed]]:
        """Return the batches of `graph`, and the tensors that pass between the methods.

        The methods are called in float, as the `sequences` name them, each with its next flat batch. Every call stands
        in a batch of `graph` with the state that it met. The calls of a rarer method are repeated to fill them all.
        """
        references = {name: Reference(function) for name, function in self._functions.items()}
        calls: dict[str, list[list[Any]]] = {name: [] for name in self._parts}
        first_results: dict[str, list[Any]] = {}
        for sequence in sequences:
            contents = dict(self._buffers)
            for name in sequence:
                part, index = self._parts[name], len(calls[name]) % len(batches[name])
                calls[name].append(given := [*batches[name][index], *map(contents.get, part.has)])
                if part.writes or name not in first_results:
                    results = _called(name, len(calls[name]), references[name], given)
                    contents |= dict(zip(reversed(part.writes), reversed(results), strict=False))
                    first_results.setdefault(name, results)
        rounds = [
            tuple(leaf for method_calls in calls.values() for leaf in method_calls[index % len(method_calls)])
            for index in range(max(map(len, calls.values())))
        ]
        made = [leaf for name in self._parts for leaf in first_results[name]]
        return rounds, [*self._passed_in_buffers(), *self._passed_by_the_app(made, rounds[0])]

    def parts(self, converted: GraphModule) -> dict[str, GraphModule]:
        """Cut the converted graph into one graph per method, and return them by name.

        Each takes and returns what its method did. They hold the same tensors for the shared buffers.
        """
        buffers = {path: contents.clone() for path, contents in self._buffers.items()}
        return {name: _cut(converted, part, buffers) for name, part in self._parts.items()}

    def _state(self, graphs: Mapping[str, GraphModule], models: Mapping[str, nn.Module]) -> dict[str, dict[str, str]]:
        """Find the buffers that some method writes, and keep a copy of each.

        Return, for each method, a mapping from its own path of such a buffer to the path that all methods use for it.
        """
        places: dict[Hashable, list[tuple[str, Node]]] = {}
        for name, graph in graphs.items():
            buffers = dict(models[name].named_buffers(remove_duplicate=False))
            for node in (node for node in graph.graph.find_nodes(op="get_attr") if node.users):
                identity = id(buffers[node.target]) if node.target in buffers else (name, node.target)
                places.setdefault(identity, []).append((name, node))
        written = {name: written_buffers(graph) for name, graph in graphs.items()}
        paths: dict[str, dict[str, str]] = {name: {} for name in graphs}
        for holders in places.values():
            if any(node.target in written[name] for name, node in holders):
                (name, first), *others = holders
                private = f"method_{list(graphs).index(name)}.{first.target}"
                path = f"{_SHARED}state_{len(self._buffers)}" if others else private
                self._buffers[path] = fx.stored(first).detach().clone()
                for name, node in holders:
                    paths[name][str(node.target)] = path
        return paths

    def _passed_in_buffers(self) -> list[Passed]:
        parts = self._parts.values()
        return [
            Passed(
                [part.outputs[part.writes.index(path) - len(part.writes)] for part in parts if path in part.writes],
                [part.inputs[part.has.index(path) - len(part.has)] for part in parts if path in part.has],
            )
            for path in self._buffers
        ]

    def _passed_by_the_app(self, results: Sequence[Any], given: Sequence[Any]) -> list[Passed]:
        """Return the results of one method that reappear as inputs of another, judging by their values."""
        readers: dict[int, list[int]] = {}
        for writer, reader in itertools.permutations(self._parts.values(), 2):
            outputs = writer.outputs[: len(writer.outputs) - len(writer.writes)]
            for output, input in itertools.product(outputs, reader.inputs[: len(reader.inputs) - len(reader.has)]):
                if _are_alike(results[output], given[input]):
                    readers.setdefault(output, []).append(input)
        return [Passed([output], inputs) for output, inputs in readers.items()]


def _called(name: str, number: int, method: Reference, given: Sequence[Any]) -> list[Any]:
    try:
        return pytree.tree_leaves(method(Inputs(tuple(given), {})))
    except (AssertionError, IndexError, RuntimeError) as error:
        raise QuantizationError(
            f"Call {number} of the method {name!r} fails in calibration: {first_line(error)}. Check its batches. If it "
            "has run past the end of its state, such as a cache, pass calls= with the order in which an app calls."
        ) from error


def _is_overwritten(state: Node) -> bool:
    """Tell whether the first op that uses `state`, or a view of it, writes it without reading its values."""
    first = min([*fx.readers(state), *filter(fx.is_state_write, state.users)], default=None)
    if first is None or first.args[0] is not state:
        return False
    if getattr(first.target, "is_view", False):
        return _is_overwritten(first)
    return getattr(first.target, "overloadpacket", None) in _OVERWRITING


def _are_alike(made: Any, given: Any) -> bool:
    """Tell whether two tensors hold the same values. Two that are filled with one number agree only by chance."""
    if not all(isinstance(tensor, Tensor) and tensor.is_floating_point() for tensor in (made, given)):
        return False
    if made.shape != given.shape or (made.numel() != 1 and _is_uniform(made)):
        return False
    usual = made.round() if made.numel() == 1 else made.mean()  # a lone whole number may agree by chance too
    return bool((made - given).norm() < _ALIKE * (made - usual).norm())


def _is_uniform(tensor: Tensor) -> bool:
    return not tensor.numel() or bool(tensor.amin() == tensor.amax())


def _results(module: GraphModule) -> list[Any]:
    return list(module.graph.output_node().args[0])  # type: ignore[arg-type]


def _as_function(method: GraphModule, paths: Sequence[str], written: set[str]) -> GraphModule:
    """Return a copy of `method` that takes the buffers at `paths` as inputs, and returns the `written` ones."""
    module = copy_of(method)
    graph, holders = module.graph, {node.target: node for node in module.graph.find_nodes(op="get_attr") if node.users}
    for guard in list(filter(fx.is_guard, graph.nodes)):
        graph.erase_node(guard)
    results, states = Signature.of(module).results(flat := _results(module)), []
    for path in paths:
        with graph.inserting_before(_behind_the_inputs(graph)):
            given = graph.placeholder("state")
        given.meta["val"] = fx.value(holders[path])
        holders[path].replace_all_uses_with(given)
        graph.erase_node(holders[path])
        if path in written:
            states.append(given)
    graph.output_node().args = ((*flat, *states),)
    names = [node.name for node in graph.find_nodes(op="placeholder")]
    taken, returned = map(pytree.tree_structure, ((tuple(names), {}), (results, states) if states else results))
    give_signature(graph, names, taken, returned, None, False)
    module.recompile()
    return module


def _behind_the_inputs(graph: Graph) -> Node:
    inputs = graph.find_nodes(op="placeholder")
    return inputs[-1].next if inputs else next(iter(graph.nodes))


def _name_shared_constants(functions: Sequence[GraphModule]) -> set[str]:
    """Give one path to the equal constants of different methods, and return those paths.

    Vectors count too, so that a shared layer's norm folds into it once. Two weights that are filled with one number,
    such as zero, are the same weight only if they lie in the same memory.
    """
    readers: dict[Hashable, list[Node]] = {}
    for function in functions:
        for node in function.graph.find_nodes(op="get_attr"):
            if node.users and fx.is_float(node) and fx.value(node).dim():
                values = fx.stored(node).detach()
                contents = values.data_ptr() if values.dim() > 1 and _is_uniform(values) else digest(values, "")
                readers.setdefault((values.shape, values.dtype, contents), []).append(node)
    paths: set[str] = set()
    for nodes in (nodes for nodes in readers.values() if len({node.graph for node in nodes}) > 1):
        paths.add(path := f"{_SHARED}weight_{len(paths)}")
        for node in nodes:
            setattr(fx.owner(node), path, fx.held(node))
            node.target = path
    return paths


def _cut(converted: GraphModule, part: _Part, buffers: Mapping[str, Tensor]) -> GraphModule:
    """Return one method's graph from the converted joined graph, with its state back in `buffers`."""
    inputs, outputs = converted.graph.find_nodes(op="placeholder"), _results(converted)
    taken, results = [inputs[index] for index in part.inputs], [outputs[index] for index in part.outputs]
    states = dict(zip(reversed(taken), reversed(part.has), strict=False))
    contents = dict(zip(reversed(part.writes), reversed(results), strict=False))

    def is_own_write(node: Node) -> bool:
        holder = node.all_input_nodes[0] if fx.is_state_write(node) else None
        return holder in taken and holder not in states

    needed = {
        *taken,
        *(result for result in results if isinstance(result, Node)),
        *filter(is_own_write, converted.graph.nodes),
    }
    for node in reversed(converted.graph.nodes):
        needed.update(node.all_input_nodes if node in needed and node.target is not fx.DEVICE_OF else ())
    graph, copies, attributes, signature = Graph(), dict[Node, Any](), dict[str, Any](), Signature.of(part.graph)
    for node, original in zip(taken, part.graph.graph.find_nodes(op="placeholder"), strict=False):
        copies[node] = graph.placeholder(original.name)
        copies[node].meta = dict(node.meta)
    for node in (node for node in converted.graph.nodes if node in needed and node not in copies):
        if node in states:
            copies[node], attributes[states[node]] = graph.get_attr(states[node]), buffers[states[node]]
            copies[node].meta["val"] = fx.value(node)
        elif node.target is fx.DEVICE_OF:  # of an input that may be another method's
            copies[node] = fx.value(node.args[0]).device
        else:
            copies[node] = graph.node_copy(node, copies.__getitem__)
            attributes |= {str(node.target): fx.held(node)} if node.op == "get_attr" else {}
    for node, path in states.items():
        if path in contents:
            graph.call_function(aten.copy_.default, (copies[node], copies[contents[path]])).meta["val"] = fx.value(node)
    graph.output(torch.fx.map_arg(tuple(results[: len(results) - len(part.writes)]), copies.__getitem__))
    nestings, limit = (signature.info.in_spec, signature.info.out_spec), positional_limit(part.graph)
    give_signature(graph, signature.names, *nestings, limit, takes_halves(part.graph))
    module = GraphModule(attributes, graph)
    module.meta["custom"] = part.graph.meta.get("custom", {})
    copy_what_is_overwritten(module)
    follow_inputs(module)
    module.recompile()
    return module
