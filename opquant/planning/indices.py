"""Finding the floats that become indices, and keeping quantization away from them.

A 7 that is quantized to 6.999 becomes a 6 when it is cast, so no number of bits is enough for such a value.
"""

import torch
from torch.fx import Graph, GraphModule, Node

from opquant.core import graph as fx
from opquant.core.provenance import inherit, origin, set_mark
from opquant.core.traits import Trait, has, is_pointwise, passes_values

aten = torch.ops.aten

_BRANCH = "opquant_branch"  # a node's mark, which lasts through saving
# Beside the casts, these ops give integers or Python numbers that depend on their operand's exact values.
_EXACT_READERS = (aten.bucketize, aten.searchsorted, aten.item, aten._local_scalar_dense)


def exact_tensors(graph: Graph) -> dict[Node, Node]:
    """Return the float tensors that must stay unrounded, each with a node that turns it into integers.

    All arithmetic on the model's inputs can be exact, such as the sum of a mask. The result of a layer cannot, so the
    search stops there, and takes in only what follows a rounding op such as `floor`.
    """
    casts = [node for node in graph.nodes if _makes_integers(node)]
    if not casts:
        return {}
    layers = _inexact_ops(graph)
    mixing = {node for node in graph.nodes if not _is_elementwise(node)}
    pixels = [cast for cast in casts if _returns_bytes(cast)]
    others = [cast for cast in casts if cast not in pixels]
    # An image that is returned as bytes is no index, so the filters and resizes before it are quantized.
    return _feeding(graph, pixels, layers | mixing) | _feeding(graph, others, layers)


def not_to_rewrite(graph: Graph) -> set[str]:
    """Return the original names of the ops that compute exact tensors, which a target's rewrites must leave alone.

    A rewrite may move a float's last bit, as a product with 1/41 does in place of a division, and so shift an index.
    The rewrites of sums and products only align the operands, and so are allowed.
    """
    return {
        origin(node).name
        for node in exact_tensors(graph)
        if getattr(node.target, "overloadpacket", None) not in (aten.add, aten.sub, aten.mul)
    }


def branch_off_other_readers(module: GraphModule) -> None:
    """Give the readers of an exact tensor that make no indices a copy of it, which can then be quantized.

    An encoding on the tensor itself would round it for all of its readers.
    """
    exact = exact_tensors(module.graph)
    for tensor in [node for node in exact if fx.is_float(node) and not fx.is_constant(node)]:
        others = [
            reader
            for reader in fx.readers(tensor)
            if fx.makes_tensors(reader) and reader not in exact and not _makes_integers(reader)
        ]
        if not others or any(map(fx.is_mutable, others)):
            continue
        first = min(others)
        with module.graph.inserting_before(first):
            branch = module.graph.create_node(
                "call_function", aten.clone.default, (tensor,), name=f"{origin(tensor).name}_branch"
            )
        inherit(branch, first)
        with fx.faking(module):
            branch.meta["val"] = fx.value(tensor).clone()
        set_mark(branch, _BRANCH, True)
        for reader in others:
            fx.replace_operand(reader, tensor, branch)
    if exact:
        module.recompile()


def is_shielding_copy(node: Node) -> bool:
    """Return whether `node` is a copy from `branch_off_other_readers`, which is quantized in place of its source."""
    return _BRANCH in node.meta.get("custom", {})


def _feeding(graph: Graph, casts: list[Node], inexact: set[Node]) -> dict[Node, Node]:
    """Return the tensors from which `casts` are computed, as far back as they can be exact."""
    unrounded, whole = set[Node](), set[Node]()
    for node in graph.nodes:
        sources = fx.float_sources(node)
        if not sources or (node not in inexact and unrounded.issuperset(sources)):
            unrounded.add(node)
        if has(node, Trait.ROUNDING) or (node not in inexact and not whole.isdisjoint(sources)):
            whole.add(node)
    cast_of: dict[Node, Node] = {}
    pending = [(cast, cast) for cast in casts]
    while pending:
        node, cast = pending.pop()
        # A position that the model keeps in a buffer is only as exact as what the last call wrote there.
        writes = [user for user in node.users if fx.is_state_write(user) and user.args[0] is node]
        for source in (*fx.float_sources(node), *(write.all_input_nodes[-1] for write in writes)):
            if source not in cast_of and (source in unrounded or (source in whole and not has(node, Trait.ROUNDING))):
                cast_of[source] = cast
                pending.append((source, cast))
    return cast_of


def _inexact_ops(graph: Graph) -> set[Node]:
    """Return the layers of the network. A product with whole numbers only counts or selects, and is no such layer."""
    layers: set[Node] = set()
    after_layers: set[Node] = set()  # the floats that are computed from a layer's result
    constants: dict[Node, set[Node]] = {}  # for each node that depends on no input, the stored tensors that it reads
    for node in graph.nodes:
        operands = node.all_input_nodes
        if fx.is_constant(node):
            constants[node] = {node}
        elif operands and all(operand in constants for operand in operands):
            constants[node] = set().union(*(constants[operand] for operand in operands))
        elif has(node, Trait.LAYER | Trait.PRODUCT):
            weights = (weight for operand in operands for weight in constants.get(operand, ()))
            if not after_layers.isdisjoint(operands) or any(map(_has_fractions, weights)):
                layers.add(node)
        elif has(node, Trait.ATTENTION | Trait.NORM | Trait.SOFTMAX | Trait.LOG_SOFTMAX) or _is_foreign(node):
            layers.add(node)
        if node in layers or not after_layers.isdisjoint(fx.float_sources(node)):
            after_layers.add(node)
    return layers


def _has_fractions(constant: Node) -> bool:
    return fx.is_float(constant) and bool(fx.stored(constant).detach().frac().any())


def _is_foreign(node: Node) -> bool:
    """Return whether `node` is a custom op or control flow, either of which may hold layers."""
    return getattr(node.target, "namespace", "aten") != "aten"


def _is_elementwise(node: Node) -> bool:
    is_view = getattr(node.target, "is_view", False)
    return is_view or passes_values(node) or is_pointwise(node) or has(node, Trait.CAST | Trait.ROUNDING)


def _makes_integers(node: Node) -> bool:
    if getattr(node.target, "overloadpacket", None) in _EXACT_READERS:
        return bool(fx.float_sources(node))
    is_integer = fx.is_tensor(node) and not fx.is_float(node) and fx.value(node).dtype != torch.bool
    if node.target in (aten.copy_.default, aten.copy.default):
        return is_integer and fx.is_float(node.args[1])
    return has(node, Trait.CAST) and is_integer and fx.is_float(node.args[0])


def _returns_bytes(node: Node) -> bool:
    """Return whether `node` holds 8-bit integers that are only rearranged and returned."""
    if not fx.is_tensor(node) or fx.value(node).element_size() > 1:
        return False
    return all(
        reader.op == "output" or (_is_elementwise(reader) and _returns_bytes(reader)) for reader in fx.readers(node)
    )
