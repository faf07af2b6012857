"""Which ops should get a wider scheme, and which scheme, to mend one op's error."""

from collections.abc import Iterator

from torch.fx import Node

from opquant.core.graph import readers
from opquant.core.provenance import origin
from opquant.core.qdq import is_dequantize, read_encoding
from opquant.core.schemes import FLOAT, Scheme
from opquant.diagnosis.layers import Unit, rounded_as
from opquant.diagnosis.twin import is_op
from opquant.engine.thresholds import USUAL_BITS
from opquant.judging.remedies import wider_schemes
from opquant.targets import Target


def refinement(unit: Unit, target: Target) -> tuple[list[Node], dict[str, str]]:
    """Return the points that a wider scheme would refine, and that scheme for each node concerned."""
    if unit.weight_cost > unit.activation_cost:
        return unit.weights, {origin(unit.ops[0]).name: _scheme(unit.ops[0], True, target)}
    # A wide result is of use only if its readers are wide too, and those behind any op that passes it on.
    points, ops = list(unit.activations), unit.ops[:1]
    for reader in (pending := list(_readers(unit.ops[-1])) if unit.results else []):
        ops.append(reader)
        same = [point for point in rounded_as(reader) if read_encoding(point).matches(read_encoding(unit.results[-1]))]
        points += same
        pending += _readers(reader) if same else []
    schemes = {origin(op).name: _scheme(op, False, target) for op in ops}
    if schemes[origin(ops[0]).name] == FLOAT:  # a clamp that was fused into the op would go on rounding its result
        schemes |= {origin(op).name: FLOAT for op in unit.ops}
    return points, schemes


def _readers(node: Node) -> Iterator[Node]:
    for user in readers(node):
        yield from [user] if is_op(user) else _readers(user)


def _scheme(op: Node, wider_weights: bool, target: Target) -> str:
    """Return the cheapest integer scheme with wider weights or activations for `op`, or float if there is none.

    Weights get at least 8 bits, so that the change comes close to the gain that was measured without their rounding.
    """
    formats = [read_encoding(operand).format for operand in op.all_input_nodes if is_dequantize(operand)]
    is_layer = any(word in str(op.target) for word in ("conv", "linear", "addmm"))
    activations, is_dynamic = (formats[0].bits, formats[0].dynamic) if formats else (USUAL_BITS, False)
    weights = min(format.bits for format in formats[1:] or formats) if is_layer and formats else USUAL_BITS
    for scheme in wider_schemes(target, Scheme("present", activations, weights, dynamic=is_dynamic)):
        if scheme.weight_bits is None or scheme.activation_bits is None:
            continue
        has_wider_weights = scheme.weight_bits > weights and scheme.weight_bits >= USUAL_BITS
        if has_wider_weights if wider_weights and is_layer else scheme.activation_bits > activations:
            return scheme.name
    return FLOAT
