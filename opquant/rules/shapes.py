"""The annotation shapes. Each takes a node and describes its float tensors; scalars and integers are ignored."""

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
    """Describe an op whose operands and results each have their own encoding, such as an average pool or a sum."""
    return _demand(node, *map(Operand, node.all_input_nodes))


def binary(node: Node) -> Demand:
    """Describe an op of two operands, in which each operand and result has its own encoding, as in `unary`.

    Either operand may be a scalar, an integer tensor or the same tensor as the other.
    """
    return unary(node)


def input_only(node: Node) -> Demand:
    """Describe an op whose results are indices or flags that depend on the order of the values."""
    return replace(unary(node), outputs=(), ranks_values=True)


def shared(node: Node) -> Demand:
    """Describe an op that moves or picks values of its operands and keeps their encoding, such as a max pool."""
    return replace(unary(node), shared=True)


def concatenation(node: Node) -> Demand:
    """Describe an op that joins a list of tensors in one encoding. A tensor may stand in the list several times."""
    return shared(node)


def padding(node: Node) -> Demand:
    """Describe an op that keeps its operand's encoding, but whose result also holds a value of its own."""
    return replace(shared(node), adds_values=True)


def embedding(node: Node) -> Demand:
    """Describe a lookup of a table's rows. The table takes the activations' format and the result's encoding."""
    demand = shared(node)
    tables = (
        replace(operand, role=Role.TABLE) if holds_constant(operand.node) else operand for operand in demand.inputs
    )
    return replace(demand, inputs=tuple(tables))


def fixed_output(low: float, high: float) -> Callable[[Node], Demand]:
    """Return the shape of an operator whose result lies between `low` and `high`, whatever the data."""
    if not low < high:
        raise ValueError(f"A fixed output range needs low < high, not {low} and {high}.")
    return lambda node: replace(unary(node), output_range=(low, high))


def matmul(node: Node) -> Demand:
    """Describe a product of two activations. The second has the port "other", since backends ask more of it."""
    first, second = list(arguments(node).values())[:2]
    return _demand(node, Operand(first), Operand(second, "other"))


def weighted(node: Node) -> Demand:
    """Describe a linear layer or any convolution: an input, a weight and perhaps a bias, in that order."""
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
    """Describe a norm. Its elementwise gain and shift are not weights, and take the ports "gain" and "shift"."""
    named = arguments(node)
    ports = {"input": "input", "weight": "gain", "bias": "shift"}
    return _demand(node, *(Operand(named[name], port) for name, port in ports.items() if name in named))
