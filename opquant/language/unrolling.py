"""Writing a converted decoder's recurrences out token by token, in products and sums that any backend has."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from opquant.core import graph as fx
from opquant.core.formats import Encoding
from opquant.core.qdq import DEQUANTIZE, QUANTIZE, is_dequantize, is_quantize, read_encoding
from opquant.core.scales import range_encoding
from opquant.language import mixing
from opquant.rewrites.splice import Call, emit

# The decoder scales each column of a state to reach 1 on the calibration texts. This leaves room for other texts.
_STATE_REACH = 2.0


def unroll(module: GraphModule, states: Sequence[Node]) -> list[Node]:
    """Make each recurrence start from its placeholder in `states`, and return the nodes of the last states.

    The graph must have fixed sizes. A state goes in and out with one encoding.
    """
    last_states = []
    nodes = [node for node in module.graph.nodes if node.target is mixing.recurrence]
    for node, state in zip(nodes, states, strict=True):
        rounding = next(iter(node.users))
        is_quantized = is_quantize(rounding) and all(map(is_dequantize, node.all_input_nodes))
        encodings = _encodings(node, read_encoding(rounding)) if is_quantized else {}
        with module.graph.inserting_before(node):
            emitted: Any = emit(module, Call(functools.partial(_unrolled, encodings), *node.args, state), node)
        fx.replace(node, emitted[0])
        module.graph.erase_node(node)
        last_states.append(emitted[1])
    return last_states


def _encodings(node: Node, result: Encoding) -> dict[str, Encoding]:
    """Return an encoding for each tensor of a step, from those of the operands and the bound on the state."""
    given = {name: read_encoding(operand) for name, operand in fx.arguments(node).items() if operand is not None}
    reach = {name: max(map(abs, encoding.bounds)) for name, encoding in given.items()}
    # A state holds a decayed mix of values, so what a key reads from it is no larger than those.
    bounds = {"state": _STATE_REACH, "change": 2 * _STATE_REACH, "held": reach["value"], "error": 2 * reach["value"]}
    bounds |= {f"{name} products": reach[name] * _STATE_REACH for name in ("query", "key")}
    inner = {name: range_encoding(result.format, -bound, bound) for name, bound in bounds.items()}
    return given | inner | {"result": result}


def _unrolled(
    encodings: dict[str, Encoding],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    decay: Tensor,
    beta: Tensor | None,
    state: Tensor,
) -> tuple[Tensor, Tensor]:
    """Compute `mixing.scan`, and round each tensor to its encoding, if there are any."""

    def rounded(name: str, tensor: Tensor) -> Tensor:
        if (encoding := encodings.get(name)) is None:
            return tensor
        format = encoding.format
        settings = float(encoding.scale), int(encoding.zero_point), format.qmin, format.qmax, format.dtype
        return DEQUANTIZE(QUANTIZE(tensor, *settings), *settings)

    def by_token(name: str, rows: Tensor, axis: int) -> list[Tensor]:
        rows = rows if axis == 2 else rounded(name, rows.transpose(2, 3))
        places = range(rows.shape[axis])
        return [rounded(name, torch.ops.aten.slice(rows, axis, at, at + 1)) for at in places] if places[1:] else [rows]

    queries, keys, decays = by_token("query", query, 3), by_token("key", key, 3), by_token("decay", decay, 3)
    betas = [] if beta is None else by_token("beta", beta, 2)
    state, results = rounded("state", state), []
    for place, written in enumerate(by_token("value", value, 2)):
        state = rounded("state", state * decays[place])
        if betas:
            held = rounded("held", rounded("key products", state * keys[place]).sum(2, keepdim=True))
            written = rounded("error", rounded("error", written - held) * betas[place])
        state = rounded("state", state + rounded("change", keys[place] * written))
        results.append(rounded("query products", state * queries[place]).sum(2, keepdim=True))
    return torch.cat([rounded("result", row) for row in results], 2) if results[1:] else results[0], state
