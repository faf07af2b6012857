"""Attention as two matrix products and a softmax, all of which XNNPACK takes.

ExecuTorch's own decomposition guards each softmax against fully masked rows, with five portable ops on all scores.
Here the mask alone is searched for such rows, once for all layers.
"""

import math
import operator

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from opquant.backend import Trait, add_constant, arguments, example_shape, has, is_constant, is_float, stored, value
from opquant.targets.xnnpack.shapes import reshaped

_MOST_STORED = 128 * 128  # 64 kB
_HIDDEN = torch.finfo(torch.float32).min / 2  # added to a masked score, which must not overflow


def can_write_out(node: Node) -> bool:
    """Tell whether `node` is an attention in float32 that `attend` can compute."""
    if not has(node, Trait.ATTENTION) or not is_float(node) or value(node).dtype != torch.float32:
        return False
    named = arguments(node)
    query, key, values = (example_shape(named[name])[:-2] for name in ("query", "key", "value"))
    is_plain = not named["enable_gqa"] or (key == values and query[:-1] == key[:-1])
    return is_plain and len(query) == len(key) == len(values) > 0 and not named["dropout_p"]


def write_out(module: GraphModule) -> None:
    """Replace each attention by a call of `attend`. The graph must be exported next."""
    parts: dict[Node | None, tuple[Node | None, Node | None]] = {None: (None, None)}
    for node in list(filter(can_write_out, module.graph.nodes)):
        query, key, values, mask, _, is_causal, scale, _ = arguments(node).values()
        if mask not in parts:
            with module.graph.inserting_before(node):
                parts[mask] = _nodes_for(module, mask)
        node.target, node.args, node.kwargs = attend, (query, key, values, *parts[mask], is_causal, scale), {}


def is_worth_storing(mask: Node) -> bool:
    """Tell whether the file should hold the bias of a constant mask, which has four times the bytes of its flags."""
    return is_float(mask) or math.prod(example_shape(mask)) <= _MOST_STORED


def _nodes_for(module: GraphModule, mask: Node) -> tuple[Node | None, Node | None]:
    """Add the nodes that give the `mask_parts` of a mask. A part of a constant mask is `None` if it changes nothing."""
    if not (is_constant(mask) and is_worth_storing(mask)):
        both = module.graph.call_function(mask_parts, (mask,))
        return tuple(module.graph.call_function(operator.getitem, (both, index)) for index in range(2))  # type: ignore[return-value]
    bias, live = mask_parts(stored(mask).detach())
    return (
        add_constant(module, f"{mask.name}_bias", bias) if bias.any() else None,
        None if live.all() else add_constant(module, f"{mask.name}_live", live),
    )


def mask_parts(mask: Tensor) -> tuple[Tensor, Tensor]:
    """Return a bias for the scores under which every softmax is finite, and 1 for each row that sees a key, else 0."""
    if mask.dtype == torch.bool:
        visible = mask.float()
        return (visible - 1.0) * -_HIDDEN, visible.sum(-1, keepdim=True).clamp(max=1.0)
    is_live = (mask != -torch.inf).any(-1, keepdim=True)
    return mask.maximum(torch.where(is_live, torch.tensor(-torch.inf), torch.tensor(0.0))), is_live.float()


def attend(
    query: Tensor,
    key: Tensor,
    values: Tensor,
    bias: Tensor | None,
    live: Tensor | None,
    is_causal: bool,
    scale: float | None,
) -> Tensor:
    """Compute `scaled_dot_product_attention` from the `mask_parts`. A fully masked row gives zeros, as in torch."""
    *_, rows, width = query.shape
    columns, shared = key.shape[-2], key.shape[:-2]
    query = query * (1 / math.sqrt(width) if scale is None else float(scale))
    if query.shape[:-3] != key.shape[:-3] or query.shape[-3] % key.shape[-3] or shared != values.shape[:-2]:
        shared = torch.broadcast_shapes(query.shape[:-2], shared, values.shape[:-2])
        query, key, values = (x.expand(*shared, *x.shape[-2:]) for x in (query, key, values))
    # The query heads that share a key stand as further rows, so that no key is copied.
    lead, count = query.shape[:-2], math.prod(shared)
    grouped = [count, query.shape[-3] // shared[-1] * rows]
    scores = reshaped(query, [*grouped, width]).bmm(reshaped(key.transpose(-1, -2), [count, width, columns]))
    if is_causal:
        bias = (_positions(columns) - reshaped(_positions(rows), [rows, 1])).clamp(0.0, 1.0) * _HIDDEN
    if bias is not None:
        if lead == shared and all(isinstance(size, int) and size == 1 for size in bias.shape[:-2]):
            scores = scores + reshaped(bias, bias.shape[-2:])
        else:
            scores = reshaped(reshaped(scores, [*lead, rows, columns]) + bias, [*grouped, columns])
    result = scores.softmax(-1).bmm(reshaped(values, [count, columns, values.shape[-1]]))
    result = reshaped(result, [*lead, rows, values.shape[-1]])
    return result if live is None else result * live


def _positions(count: int) -> Tensor:
    """Return the numbers below `count` as floats. A fixed count gives a constant, and no portable op."""
    return torch.tensor(list(map(float, range(count)))) if isinstance(count, int) else torch.arange(count).float()
