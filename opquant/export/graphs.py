"""Saving and loading a graph as JSON and tensors.

`torch.export.save` would pickle parts of it, and trace it again, which loses the names that the encodings go by.
"""

import contextlib
import keyword
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, StatelessSymbolicContext

from opquant.core import calling, constants, provenance
from opquant.core import graph as fx
from opquant.core.attributes import require_plain
from opquant.core.errors import QuantizationError
from opquant.core.torch_private import FakeTensorMode, Signature, enable_python_dispatcher
from opquant.export import guards, nestings, values
from opquant.rules import Pattern


def to_document(module: GraphModule, prefix: str, tensors: dict[str, Tensor]) -> dict[str, Any]:
    """Describe a graph as JSON. Its constants go into `tensors`, under names that start with `prefix`."""
    attributes: dict[str, Any] = {}
    transient = dict(module.named_buffers(remove_duplicate=False)).keys() - module.state_dict().keys()
    for node in module.graph.find_nodes(op="get_attr"):
        held, name = constants.held(node), f"{prefix}/{node.target}"
        if isinstance(held, GraphModule):
            attributes[str(node.target)] = {"graph": to_document(held, name, tensors)}
        elif isinstance(held, Tensor):
            tensors[name], is_parameter = held, isinstance(held, nn.Parameter)
            attributes[str(node.target)] = {"tensor": name, "trains": held.requires_grad if is_parameter else None}
        else:
            attributes[str(node.target)] = {"value": values.to_json(held)}
    document: dict[str, Any] = {"nodes": [_from_node(node) for node in module.graph.nodes if not fx.is_guard(node)]}
    document["transient"] = sorted(transient & attributes.keys())  # buffers that no state dict holds
    document["conditions"] = guards.conditions_of(module)
    return document | {"attributes": attributes, "custom": module.meta.get("custom"), "signature": _signature(module)}


def from_document(
    document: Mapping[str, Any], tensors: Mapping[str, Tensor], patterns: Mapping[str, Pattern], warns: bool = True
) -> GraphModule:
    """Build the graph that `to_document` described. A document that it cannot have written raises `ValueError`."""
    require_plain(document["attributes"])
    graph, nodes = Graph(), dict[str, Node]()
    root = {path: _attribute(entry, tensors, patterns) for path, entry in document["attributes"].items()}
    for entry in document["nodes"]:
        nodes[entry["name"]] = _to_node(graph, entry, nodes, patterns)
    inputs = [entry for entry in document["nodes"] if entry["op"] == "placeholder"]
    if signature := document["signature"]:
        takes, gives = [nestings.from_json(signature[side], warns) for side in ("inputs", "outputs")]
        _require_identifiers([*signature["names"], *takes.child(1).context])
        limit = None if signature["positional"] is None else int(signature["positional"])  # it is written as source
        calling.give_signature(graph, signature["names"], takes, gives, limit, bool(signature["widens"]))
        conditions = document.get("conditions", ())  # format 1 has none
        root[fx.GUARD] = guards.Guard({entry["name"]: entry.get("value") for entry in inputs}, conditions)
        with graph.inserting_after(graph.find_nodes(op="placeholder")[-1] if inputs else None):
            graph.create_node("call_module", fx.GUARD, tuple(nodes[entry["name"]] for entry in inputs))
    module = GraphModule(root, graph)
    for path, held in root.items():  # FX has made each tensor a plain buffer
        owner, _, name = path.rpartition(".")
        if isinstance(held, nn.Parameter):
            setattr(module.get_submodule(owner), name, held)
        elif path in document["transient"]:
            module.get_submodule(owner).register_buffer(name, held, persistent=False)
    module.meta |= {"custom": document["custom"]} if document["custom"] else {}
    if signature:
        _propagate(module, {nodes[entry["name"]]: entry["value"] for entry in document["nodes"] if "value" in entry})
    return module


def _signature(module: GraphModule) -> dict[str, Any] | None:
    if Signature.codegen(module) is None:
        return None
    signature = Signature.of(module)
    specs = {"inputs": signature.info.in_spec, "outputs": signature.info.out_spec}
    fields = {
        "names": signature.names,
        "positional": calling.positional_limit(module),
        "widens": calling.takes_halves(module),
    }
    return fields | {side: nestings.to_json(spec) for side, spec in specs.items()}


def _from_node(node: Node) -> dict[str, Any]:
    if node.op in ("call_module", "call_method"):
        raise QuantizationError(f"The node '{node.name}' calls Python code, which cannot be saved. Save the recipe.")
    entry = {
        "name": node.name,
        "op": node.op,
        "target": node.target if isinstance(node.target, str) else values.name_of(node.target),
        "args": values.to_json(list(node.args)),
        "kwargs": {name: values.to_json(argument) for name, argument in node.kwargs.items()},
        "provenance": provenance.to_json(node),
    }
    if "val" in node.meta:
        entry["value"] = None if node.op == "call_function" else _from_value(fx.value(node))
    return entry


def _to_node(
    graph: Graph, entry: Mapping[str, Any], nodes: Mapping[str, Node], patterns: Mapping[str, Pattern]
) -> Node:
    op, target = entry["op"], entry["target"]
    _require_identifiers([entry["name"], *entry["kwargs"], *([target] if op == "placeholder" else [])])
    if op not in ("placeholder", "get_attr", "call_function", "output") or not isinstance(target, str):
        raise ValueError(f"{op} of {target!r} is no node")
    if op == "get_attr":
        require_plain([target])
    args = tuple(values.from_json(entry["args"], nodes))
    kwargs = {name: values.from_json(argument, nodes) for name, argument in entry["kwargs"].items()}
    target = values.target_of(target, patterns) if op == "call_function" else target
    node = graph.create_node(op, target, args, kwargs, entry["name"])
    node.name = entry["name"]  # FX would rename an argument such as `input`
    provenance.from_json(node, entry["provenance"])
    return node


def _require_identifiers(names: Sequence[str]) -> None:
    for name in names:
        if not name.isidentifier() or keyword.iskeyword(name):
            raise ValueError(f"{name!r} is no name")


def _attribute(entry: Mapping[str, Any], tensors: Mapping[str, Tensor], patterns: Mapping[str, Pattern]) -> Any:
    if "tensor" in entry:
        tensor = tensors[entry["tensor"]]
        return tensor if entry["trains"] is None else nn.Parameter(tensor, entry["trains"])
    return (
        from_document(entry["graph"], tensors, patterns) if "graph" in entry else values.from_json(entry["value"], {})
    )


def _from_value(value: Any) -> dict[str, Any]:
    """Describe a fake value as JSON. A dynamic size is saved as its name and the size that it had in the example."""

    def size(length: int | torch.SymInt) -> Any:
        return (
            length
            if isinstance(length, int)
            else int(length)
            if str(length).isdigit()
            else [str(length), length.node.hint or 2]
        )

    if isinstance(value, Tensor):
        return {"shape": list(map(size, value.shape)), "dtype": values.to_json(value.dtype)}
    if isinstance(value, torch.SymInt):
        return {"size": size(value)}
    return {"fixed": values.to_json(value)} if isinstance(value, int | float | str) else {}


def _propagate(module: GraphModule, described: Mapping[Node, Any]) -> None:
    """Give the `described` nodes their fake values again."""
    mode, symbols = FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv()), dict[str, Any]()
    fakes: dict[Node, Any] = {}

    def size(entry: Any) -> Any:
        if isinstance(entry, list) and entry[0] not in symbols:
            context: Any = StatelessSymbolicContext([DimDynamic.DYNAMIC])
            symbols[entry[0]] = mode.from_tensor(torch.empty(entry[1]), symbolic_context=context).shape[0]
        return symbols[entry[0]] if isinstance(entry, list) else entry

    for node in module.graph.nodes:
        match described.get(node):
            case {"shape": shape, "dtype": dtype}:
                sizes = list(map(size, shape))
                with mode:
                    fakes[node] = torch.empty(sizes, dtype=values.from_json(dtype, {}))
            case {"size": entry}:
                fakes[node] = size(entry)
            case {"fixed": entry}:
                fakes[node] = values.from_json(entry, {})
            case _ if node.op == "get_attr":
                held = constants.held(node)
                fakes[node] = mode.from_tensor(held, static_shapes=True) if isinstance(held, Tensor) else held
            case _ if fx.is_guard(node):
                # Checking symbolic sizes tells their environment the bounds and equalities, which lowering reads.
                with contextlib.suppress(AssertionError):  # a size whose example is unknown may fail
                    constants.held(node)(*map(fakes.get, node.args))
            case _ if callable(node.target):
                args, kwargs = torch.fx.map_arg((node.args, node.kwargs), fakes.get)
                with mode, enable_python_dispatcher(), torch.no_grad():
                    fakes[node] = node.target(*args, **kwargs)
        if node in described and not isinstance(fakes.get(node), GraphModule):
            node.meta["val"] = fakes.get(node)
