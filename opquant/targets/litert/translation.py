"""Translating one method's converted graph into a subgraph with a signature."""

import math
import operator
from collections.abc import Container, Sequence
from dataclasses import dataclass

import torch
from torch.fx import GraphModule, Node, map_arg

from opquant.backend import (
    Encoding,
    is_dequantize,
    is_quantize,
    is_state_write,
    is_tensor,
    makes_tensors,
    module_path,
    pytree,
    read_encoding,
    readers,
    result_index,
    results,
    stored,
    value,
    written_inputs,
)
from opquant.runtimes import Fallback, NamedPorts
from opquant.targets.litert.builder import Builder, kind_of
from opquant.targets.litert.graph import Subgraph, Tensor
from opquant.targets.litert.ops import WRITERS
from opquant.targets.litert.plain import is_dynamic
from opquant.targets.litert.site import Site, activation_encoding
from opquant.targets.litert.variables import Variables, fitted
from opquant.targets.litert.views import View, channels_last


@dataclass(frozen=True)
class PortOptions:
    """How the inputs and outputs of a `.tflite` file may differ from the model's.

    Attributes:
        integer_io: whether each float input and output with a static range holds its integer codes instead.
        channels_last: the names of the inputs and outputs whose channel axis comes last in the file.
    """

    integer_io: bool
    channels_last: Container[str]


class Translation:
    """The `subgraph` of a graph that `plain.reduced` has returned.

    `in_float` lists the quantized ops that have no integer kernel after all, as in a graph of another quantizer.
    """

    def __init__(
        self, module: GraphModule, ports: NamedPorts, signature: str, variables: Variables, options: PortOptions
    ) -> None:
        self._builder, self._variables, self._options = Builder(), variables, options
        self._views: dict[Node, View] = {}
        self.in_float: list[Fallback] = []
        variables.initialize(self._builder)
        placeholders, written = module.graph.find_nodes(op="placeholder"), written_inputs(module.graph).values()
        inputs = {
            name: self._input(placeholders[at], name, placeholders[at] in written) for at, name in ports.names.items()
        }
        for node in module.graph.nodes:
            self._builder.name, self._builder.module = node.name, module_path(node)
            self._write(node)
        self._builder.module = ""
        returned = [node for node in pytree.tree_leaves(module.graph.output_node().args[0]) if isinstance(node, Node)]
        outputs: dict[str, Tensor] = {}
        for place, (name, node) in enumerate(zip(ports.outputs, [*returned, *written], strict=True)):
            taken = [*inputs.values(), *outputs.values()]
            outputs[name] = self._output(node, name, taken, may_be_codes=place < len(returned))
        self.subgraph = Subgraph(self._builder.operators, inputs, outputs, signature)

    def _order(self, name: str, rank: int) -> Sequence[int]:
        return channels_last(rank) if name in self._options.channels_last else range(rank)

    def _input(self, node: Node, name: str, is_written: bool) -> Tensor:
        fake, users = value(node), readers(node)
        kind: torch.dtype | Encoding = fake.dtype
        if self._options.integer_io and users and all(map(is_quantize, users)) and not is_written:
            kind = activation_encoding(users[0])
        order, self._builder.name = self._order(name, fake.dim()), name
        tensor = self._builder.tensor_of([fake.shape[axis] for axis in order], kind)
        view = View.of(tensor, order)
        self._views[node] = self._builder.cast(view, torch.float32) if view.dtype.is_floating_point else view
        return tensor

    def _output(self, node: Node, name: str, taken: Container[Tensor], may_be_codes: bool) -> Tensor:
        """Return the tensor of an output. It is one of its own, even if it only repeats another or a constant."""
        builder, fake, view = self._builder, value(node), self._view(node)
        order, builder.name = self._order(name, fake.dim()), name
        shape = [fake.shape[axis] for axis in order]
        view = View.of(builder.stored(view, order, shape))
        if not (self._options.integer_io and may_be_codes and view.encoding):
            view = builder.cast(builder.encoded(view, None), fake.dtype)
        if view.tensor in taken or view.tensor.data is not None:
            return builder.add("RESHAPE", [view.tensor, shape], shape, kind_of(view))
        return view.tensor

    def _view(self, node: Node) -> View:
        """Return the view of a node. That of a constant is made on demand, since layers store their own."""
        if node not in self._views:
            source = node.all_input_nodes[0] if is_dequantize(node) else node
            data, encoding = stored(source).detach(), read_encoding(node) if is_dequantize(node) else None
            if encoding and encoding.scale.dim() == 0 and data.dtype in (torch.int8, torch.int16):
                self._views[node] = self._builder.constant(data, activation_encoding(node))
            else:
                data = encoding.dequantize(data) if encoding else data
                self._views[node] = self._builder.constant(data.float() if data.is_floating_point() else data)
        return self._views[node]

    def _write(self, node: Node) -> None:
        builder, sources = self._builder, node.all_input_nodes
        if node.op == "get_attr" and node.target in self._variables and readers(node):
            self._views[node] = self._variables.read(builder, str(node.target))
        elif is_state_write(node):
            self._store(node)
        elif is_quantize(node):
            self._views[node] = builder.encoded(self._view(sources[0]), activation_encoding(node))
        elif is_dequantize(node):
            if sources[0].op != "get_attr":
                self._views[node] = self._view(sources[0])
        elif node.target is not operator.getitem and makes_tensors(node):
            self._write_op(node)

    def _write_op(self, node: Node) -> None:
        builder = self._builder
        if is_tensor(node) and not math.prod(value(node).shape):
            self._views[node] = builder.constant(_empty_like(value(node)))
            return
        if is_tensor(node) and not any(math.prod(value(source).shape) for source in node.all_input_nodes):
            args, kwargs = map_arg((node.args, node.kwargs), lambda own: _empty_like(value(own)))
            self._views[node] = builder.constant(node.target(*args, **kwargs))  # type: ignore[operator]
            return
        site = Site(node, builder, self._view, is_dynamic(node))
        written = WRITERS[site.op](site)
        for result in results(node):
            view, dtype = written[result_index(result)] if isinstance(written, list) else written, value(result).dtype
            wanted = torch.float32 if dtype.is_floating_point else dtype
            self._views[result] = view if view.encoding else builder.cast(view, wanted)
        if site.is_quantized and site.bits is None:
            reason = "LiteRT has no integer kernel for these formats, and computes it in float"
            self.in_float.append(Fallback(node.name, str(node.target), module_path(node), reason))

    def _store(self, write: Node) -> None:
        holder, contents = write.all_input_nodes[0], self._view(write.all_input_nodes[-1])
        if holder.op == "get_attr":
            self._variables.assign(self._builder, str(holder.target), contents)
        dtype = torch.float32 if value(holder).is_floating_point() else value(holder).dtype
        kind = contents.encoding if contents.encoding and dtype == torch.float32 else dtype
        self._views[holder] = self._views[write] = fitted(self._builder, contents, tuple(value(holder).shape), kind)


def _empty_like(fake: torch.Tensor) -> torch.Tensor:
    return torch.empty(fake.shape, dtype=fake.dtype)
