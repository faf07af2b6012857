"""What a model's graph says about its outputs, before any of their values are seen."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from opquant.core import graph as fx
from opquant.core.torch_private import Signature, pytree
from opquant.core.traits import Trait, has, is_pointwise, passes_values

aten = torch.ops.aten

_ORDERINGS = (aten.topk.default, aten.sort.default, aten.sort.stable, aten.argsort.default)
_EXPANSIONS = (aten.expand.default, aten.expand_as.default)
_COUNTS = (aten.sum.default, aten.sum.dim_IntList, aten.count_nonzero.default, aten.count_nonzero.dim_IntList)
_SOURCES = (Trait.LAYER, Trait.PRODUCT, Trait.NORM, Trait.SOFTMAX, Trait.LOG_SOFTMAX)


@dataclass(frozen=True)
class OutputSpec:
    """The facts about one output that decide how it is compared."""

    name: str
    source: Trait = Trait(0)  # noqa: RUF009  # the kind of op that makes its values
    axis: int = -1  # of its classes or features
    is_state: bool = False  # the model goes on with it, as with a KV cache
    is_ranking: bool = False  # it comes straight from a sort or a top-k
    is_reordered: bool = False  # a sort or a top-k somewhere before it may decide the order of its rows
    is_selection: bool = False  # its size depends on the values
    is_amount: bool = False  # its integers say how much, as counts and an image's pixels do
    is_decision: bool = False  # a layer's results decide it, so rounding can change it even if it holds integers
    join: tuple[int, tuple[int, ...]] | None = None  # the axis and the pieces' sizes, if a `cat` makes it
    limits: tuple[float, float] | None = None  # beyond which calibration took its values for masks


@dataclass(frozen=True)
class Outline:
    """A model's outputs, and how its inputs divide into samples.

    If it `is_batched`, the first axis of its first input counts samples. The shapes only allow that, and a trial in
    `engine.batching` settles it. `vocabularies` maps the length of each embedding table to the position of the flat
    input that is looked up in it.
    """

    outputs: tuple[OutputSpec, ...]
    is_batched: bool
    vocabularies: dict[int, int]
    token_input: int | None = None  # the flat input of a language model, whose every token an output scores

    @classmethod
    def of(cls, graph: GraphModule) -> "Outline":
        """Read a float graph."""
        nodes, vocabularies = nodes_of(graph.graph.output_node()), _vocabularies(graph.graph)
        state = [carries_state(node) for node in nodes]
        if all(state):
            state = [False] * len(nodes)
        reordered = _behind(graph.graph, lambda node: node.target in _ORDERINGS)
        from_floats = _behind(graph.graph, lambda node: has(node, Trait.LAYER))
        outputs = tuple(
            _described(node, name, is_state, node in reordered, node in from_floats)
            for node, name, is_state in zip(nodes, names(graph), state, strict=True)
        )
        inputs = [fx.value(node) for node in graph.graph.find_nodes(op="placeholder")]
        results = [fx.value(node) for node in nodes]
        return cls(outputs, _is_batched(inputs, results), vocabularies, _token_input(inputs, results, vocabularies))

    def with_limits(self, limits: Iterable[tuple[float, float]]) -> "Outline":
        """Return the outline with the limits beyond which each output's values are masks."""
        specs = zip(self.outputs, limits, strict=True)
        return replace(self, outputs=tuple(replace(spec, limits=own) for spec, own in specs))


def nodes_of(output: Node) -> list[Node]:
    """Return the tensors that a graph's output node returns."""
    return [leaf for leaf in pytree.tree_leaves(output.args) if fx.is_tensor(leaf)]


def as_returned(graph: GraphModule, tensors: Sequence[Any]) -> Any:
    """Return `tensors`, which stand for the graph's outputs, nested as the model nests its results."""
    left = iter(tensors)
    flat = torch.fx.map_arg(graph.graph.output_node().args[0], lambda node: next(left) if fx.is_tensor(node) else None)
    return Signature.of(graph).results(flat) if Signature.codegen(graph) else flat


def names(graph: GraphModule) -> list[str]:
    """Return a name for each output, such as "logits", "hidden_states[2]", "output[0]" or just "output"."""
    return names_in(as_returned(graph, nodes_of(graph.graph.output_node())))


def names_in(returned: Any) -> list[str]:
    """Return the name of each tensor or node in what a model has `returned`."""
    names = []
    for path, leaf in pytree.tree_leaves_with_path(returned):
        if isinstance(leaf, Node | torch.Tensor):
            head = getattr(path[0], "key", getattr(path[0], "name", None)) if path else None
            names.append(head + pytree.keystr(path[1:]) if isinstance(head, str) else "output" + pytree.keystr(path))
    return names


def source_of(output: Node) -> Node:
    """Return the op that makes an output's values, before they are moved, pooled, scaled or capped."""
    node = output
    while len(sources := _varying_sources(node)) == 1:
        is_capped = node.target is aten.tanh.default and node is not output
        is_scaled = is_pointwise(node) and len(node.args) > 1
        if not (_passes(node) or has(node, Trait.SPATIAL | Trait.REDUCTION) or is_scaled or is_capped):
            break
        node = sources[0]
    return node


def carries_state(output: Node) -> bool:
    """Tell whether the graph goes on with an output: as an attention's keys or values, or joined to old state."""
    held = {output}
    for node in (pending := [output]):
        for source in fx.float_sources(node) if _passes(node) else ():
            pending += [] if source in held else [source]
            held.add(source)
    inputs = {node for node in held if node.op != "call_function" and not fx.is_constant(node)}
    seen = held - inputs
    for node in (pending := list(seen)):
        for reader in set(fx.readers(node)) - seen:
            is_key = reader.args[0] is not node and has(reader, Trait.ATTENTION | Trait.PRODUCT)
            if _passes(reader):
                pending.append(reader)
                seen.add(reader)
            elif (
                reader.op != "output"
                and not fx.is_state_write(reader)
                and (inputs or (is_key and fx.value(output).dim() > 3))
            ):
                return True
    return False


def _described(output: Node, name: str, is_state: bool, is_reordered: bool, is_decision: bool) -> OutputSpec:
    source, value = source_of(output), fx.value(output)
    traits = Trait(0)
    for trait in _SOURCES:
        if has(source, trait):
            traits |= trait
    if _is_pooled_norm(source):
        traits |= Trait.NORM
    is_cast = has(output, Trait.CAST) and fx.is_float(output.args[0])
    return OutputSpec(
        name,
        traits,
        _class_axis(output),
        is_state,
        is_ranking=any(node.target in _ORDERINGS for node in (output, *output.all_input_nodes)),
        is_reordered=is_reordered,
        is_selection=bool(free_unbacked_symbols(value.shape)),
        is_amount=value.dtype != torch.bool and (is_cast or output.target in _COUNTS),
        is_decision=is_decision,
        join=_join(output),
    )


def _class_axis(output: Node) -> int:
    """Return the axis of an output's classes or features: a softmax's own, a conv's channels, or else the last."""
    source, sizes = source_of(output), list(map(str, fx.value(output).shape))
    while is_pointwise(source) and (operands := _varying_sources(source)):
        source = source_of(operands[0])
    if has(source, Trait.SOFTMAX | Trait.LOG_SOFTMAX) and fx.value(source).dim():
        axis = fx.arguments(source)["dim"] % fx.value(source).dim()
    elif has(source, Trait.CONV | Trait.TRANSPOSED_CONV):
        axis = 1
    else:
        return -1
    is_in_place = axis < len(sizes) - 1 and sizes[axis] == str(fx.value(source).shape[axis])
    return axis if is_in_place else -1


def _is_pooled_norm(node: Node) -> bool:
    """Tell whether `node` weighs a norm's vectors by one number each, as a mean over the unmasked tokens does."""
    while node.target in (aten.mul.Tensor, aten.div.Tensor):
        vectors = [operand for operand in _varying_sources(node) if _has_features(operand)]
        if len(vectors) != 1:
            return False
        node = source_of(vectors[0])
    return has(node, Trait.NORM)


def _has_features(node: Node) -> bool:
    """Tell whether a tensor has its own values along the last axis, as opposed to one that is broadcast."""
    while has(node, Trait.CAST | Trait.REDUCTION | Trait.CLAMP) or node.target in _EXPANSIONS:
        node = node.all_input_nodes[0]
    return fx.value(node).dim() > 0 and str(fx.value(node).shape[-1]) != "1"


def _varying_sources(node: Node) -> list[Node]:
    return [source for source in fx.float_sources(node) if not fx.is_constant(source)]


def _join(output: Node) -> tuple[int, tuple[int, ...]] | None:
    if output.target is not aten.cat.default:
        return None
    named = fx.arguments(output)
    axis = named["dim"] % fx.value(output).dim()
    sizes = tuple(fx.value(piece).shape[axis] for piece in named["tensors"] if fx.value(piece).dim() > axis)
    return (axis, sizes) if all(isinstance(size, int) for size in sizes) else None


def _behind(graph: Graph, is_start: Callable[[Node], bool]) -> set[Node]:
    """Return the nodes that are a start, and all that depend on one."""
    reached: set[Node] = set()
    for node in graph.nodes:
        if is_start(node) or not reached.isdisjoint(node.all_input_nodes):
            reached.add(node)
    return reached


def _vocabularies(graph: Graph) -> dict[int, int]:
    vocabularies, inputs = {}, list(graph.find_nodes(op="placeholder"))
    for lookup in graph.find_nodes(op="call_function", target=aten.embedding.default):
        table, ids = lookup.all_input_nodes
        while _passes(ids):
            ids = ids.all_input_nodes[0]
        count, width = fx.value(table).shape
        if ids.op == "placeholder" and fx.is_constant(table) and count > width:
            vocabularies[count] = inputs.index(ids)  # in an encoder-decoder, the decoder's lookup comes last
    return vocabularies


def _is_batched(inputs: Sequence[Any], results: Sequence[torch.Tensor]) -> bool:
    """Tell whether the shapes allow a batch. A vector that gives vectors is one sample."""
    first = next((leaf for leaf in inputs if isinstance(leaf, torch.Tensor) and leaf.dim()), None)
    return first is not None and max([first.dim(), *(result.dim() for result in results)]) > 1


def _token_input(inputs: Sequence[Any], results: Sequence[torch.Tensor], vocabularies: dict[int, int]) -> int | None:
    for result in results:
        if result.dim() == 3 and isinstance(result.shape[2], int) and result.shape[2] in vocabularies:
            position = vocabularies[result.shape[2]]
            if str(inputs[position].shape) == str(result.shape[:2]):
                return position
    return None


def _passes(node: Node) -> bool:
    return passes_values(node) or has(node, Trait.CAST)
