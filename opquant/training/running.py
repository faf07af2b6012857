"""How the model from `opquant.prepare` is called: in either mode, with or without its labels, whole or sharded."""

import functools
import types
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.fx import GraphModule, Node

from opquant.core import execution
from opquant.core import graph as fx
from opquant.core.calling import in_float32
from opquant.core.constants import HALVES
from opquant.core.devices import follow_inputs
from opquant.core.errors import QuantizationError
from opquant.core.torch_private import EXPORTED_MODE, Signature, after_deepcopy, flat_arguments, pytree
from opquant.training import losses, sharding
from opquant.training.sharding import Block


def equip(prepared: GraphModule) -> None:
    """Give the prepared model, and each deep copy of it, its own `train` and `forward` methods."""
    follow_inputs(prepared)
    losses.read_shapes_elsewhere(prepared)
    prepared.recompile()
    after_deepcopy(prepared, bind_methods)
    bind_methods(prepared)


def bind_methods(prepared: GraphModule) -> None:
    """Set the model's `train` method, and a `forward` that also runs without labels or with sharded modules."""
    names, labels = Signature.of(prepared).names, losses.label_names(prepared)
    places = {name: names.index(name) for name in labels}
    schedules: dict[tuple[Any, ...], _Schedule] = {}

    @functools.wraps(type(prepared).forward)
    def forward(module: GraphModule, *args: Any, **kwargs: Any) -> Any:
        is_unlabelled = bool(places) and all(
            (args[at] if at < len(args) else kwargs.get(name)) is None for name, at in places.items()
        )
        blocks = tuple(sharding.sharded_modules(module))
        if not is_unlabelled and not blocks:
            return type(module).forward(module, *args, **kwargs)
        if (is_unlabelled, blocks) not in schedules:
            schedules[is_unlabelled, blocks] = _Schedule(module, labels if is_unlabelled else [])
        return schedules[is_unlabelled, blocks].run(dict(zip(names, args, strict=False)) | kwargs)

    prepared.forward = types.MethodType(forward, prepared)
    prepared.train = types.MethodType(_train, prepared)  # type: ignore[method-assign]


def _train(module: GraphModule, mode: bool = True) -> GraphModule:
    """Set the mode, and update torchao's record of it, since torchao skips a switch that it believes is done."""
    setattr(module, EXPORTED_MODE, mode)
    return nn.Module.train(module, mode)


class _Schedule:
    """An interpreter that runs a graph node by node. If labels are `absent` it skips the losses, as conversion will."""

    def __init__(self, module: GraphModule, absent: Sequence[str]) -> None:
        self._module, self._absent, self._signature = module, absent, Signature.of(module)
        output, skipped = module.graph.output_node(), losses.dependents(module) if absent else ()
        self._results = losses.predictions(module) if absent else self._signature.results(output.args[0])
        self._kept = {leaf for leaf in pytree.tree_leaves(self._results) if isinstance(leaf, Node)}
        nodes = [node for node in module.graph.nodes if node is not output and node not in skipped]
        self._steps = sharding.in_blocks(module, nodes, self._kept)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def run(self, given: Mapping[str, Any]) -> Any:
        names, inputs = self._signature.names, self._module.graph.find_nodes(op="placeholder")
        if {*given, *self._absent} != set(names):
            raise QuantizationError(
                f"The model was prepared with the arguments {', '.join(names)}, and is called with "
                f"{', '.join(given) or 'none'}. Only labels may be left out."
            )
        args, kwargs = self._signature.arguments(inputs)
        pairs = zip(names, (*args, *kwargs.values()), strict=True)
        flat = flat_arguments(self._module, [nodes if name in self._absent else given[name] for name, nodes in pairs])
        values = _as_exported(inputs, flat)
        self._run(self._steps, values, self._kept)
        return pytree.tree_map_only(Node, values.__getitem__, self._results)

    def _run(self, steps: Sequence[Node | Block], values: dict[Node, Any], kept: set[Node]) -> None:
        execution.walk(steps, values, self._compute, execution.last_uses(steps, kept))

    def _compute(self, step: Node | Block, values: dict[Node, Any]) -> Any:
        """Return a node's result. A block has none of its own, and puts those of its nodes into `values`."""
        if isinstance(step, Node):
            return execution.evaluate(step, values)  # a constant is in float32, though FSDP may gather it in fewer bits
        results = step.module(functools.partial(self._run_block, step), *map(values.__getitem__, step.all_input_nodes))
        values.update(zip(step.outputs, results, strict=True))
        return None

    def _run_block(self, block: Block, *inputs: Any) -> list[Any]:
        values = _as_exported(block.all_input_nodes, inputs)
        self._run(block.steps, values, set(block.outputs))
        return [values[node] for node in block.outputs]


def _as_exported(nodes: Sequence[Node], values: Sequence[Any]) -> dict[Node, Any]:
    """Map `nodes` to their `values`, cast back to float32 unless the node was exported in a 16-bit float type.

    Under mixed precision, FSDP casts a module's arguments. An observer's node has no recorded type.
    """
    return {
        node: value if getattr(fx.value(node), "dtype", None) in HALVES else in_float32(value)
        for node, value in zip(nodes, values, strict=True)
    }
