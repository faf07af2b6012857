"""The annotation shapes. Each takes a node and describes its float tensors; scalars and integers are passed over."""

from collections.abc import Callable
from dataclasses import replace

from torch.fx import Node

from opquant.core.demand import Demand, Operand, Role
from opquant.core.graph import arguments, is_float, results
from opquant.core.qdq import holds_constant


def _demand(node: Node, *operands: Operand) -> Demand:
    inputs = tuple(operand for operand in operands if is_float(operand.node))
    return Demand(inputs, tuple(filter(is_float, results(node))))


def unary(node: Node) -> Demand:
    """Each operand and each result has an encoding of its own. Average pools and reductions have this shape."""
    return _demand(node, *map(Operand, node.all_input_nodes))


def binary(node: Node) -> Demand:
    """As `unary`. Either operand may be a scalar, an integer tensor or the same tensor as the other."""
    return unary(node)


def input_only(node: Node) -> Demand:
    """The results are indices or flags that depend on the order of the values."""
    return replace(unary(node), outputs=(), ranks_values=True)


def shared(node: Node) -> Demand:
    """The results hold values of the operands, moved or picked, in the same encoding. Max pools have this shape."""
    return replace(unary(node), shared=True)


def concatenation(node: Node) -> Demand:
    """As `shared`, over a list of tensors in which one may stand several times."""
    return shared(node)


def padding(node: Node) -> Demand:
    """As `shared`, but the result also holds a value that the operand does not."""
    return replace(shared(node), adds_values=True)


def embedding(node: Node) -> Demand:
    """The result holds rows of the table, so the table takes the activations' format and shares their encoding."""
    demand = shared(node)
    tables = (replace(each, role=Role.TABLE) if holds_constant(each.node) else each for each in demand.inputs)
    return replace(demand, inputs=tuple(tables))


def fixed_output(low: float, high: float) -> Callable[[Node], Demand]:
    """The shape of an operator whose result lies between `low` and `high`, whatever the data."""
    if not low < high:
        raise ValueError(f"A fixed output range needs low < high, not {low} and {high}.")
    return lambda node: replace(unary(node), output_range=(low, high))


def matmul(node: Node) -> Demand:
    """Two activations. The second has the port "other", since backends ask more of it."""
    first, second = list(arguments(node).values())[:2]
    return _demand(node, Operand(first), Operand(second, "other"))


def weighted(node: Node) -> Demand:
    """An input, a weight and perhaps a bias, in that order: linear layers and all kinds of convolution."""
    named = arguments(node)
    data, weight = list(named.values())[:2]
    transposed = named.get("transposed", "output_padding" in named)
    return _demand(
        node,
        Operand(data),
        Operand(weight, "weight", Role.WEIGHT, axis=int(transposed)),
        Operand(named.get("bias"), "bias", Role.BIAS),  # type: ignore[arg-type]
    )


def norm(node: Node) -> Demand:
    """An input with an elementwise gain and shift, which are no weights: they take the ports "gain" and "shift"."""
    named = arguments(node)
    ports = {"input": "input", "weight": "gain", "bias": "shift"}
    return _demand(node, *(Operand(named[name], port) for name, port in ports.items() if name in named))
