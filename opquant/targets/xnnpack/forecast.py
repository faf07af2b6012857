"""How many portable ops a float op becomes, foretold from the conditions of ExecuTorch's partitioner.

Asking the partitioner itself would take most of the time of lowering. A test holds the two equal.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.proxy_tensor import make_fx

from opquant.backend import (
    OpOverload,
    Trait,
    arguments,
    example_shape,
    example_size,
    has,
    is_constant,
    is_tensor,
    lowered_parts,
    per_axis,
    pytree,
    value,
)
from opquant.rewrites import Call
from opquant.targets.xnnpack import attention, conditions, spellings

aten = torch.ops.aten

_MOST_AXES = 6
_ALWAYS = """
    abs.default add.Tensor bmm.default ceil.default clamp.default clone.default cos.default div.Tensor
    exp.default floor.default gelu.default hardswish.default hardtanh.default leaky_relu.default linear.default
    log.default maximum.default minimum.default mul.Tensor neg.default permute.default prelu.default relu.default
    rsqrt.default sigmoid.default sin.default sqrt.default sub.Tensor tanh.default upsample_bilinear2d.vec
    view.default reshape.default silu.default _native_batch_norm_legit_no_training.default
"""
_REMOVED = (aten.alias.default, aten.detach.default, aten.detach_.default, aten.lift_fresh_copy.default)


class _Fake(NamedTuple):
    """What the count depends on in a tensor."""

    shape: tuple[int, ...]
    dtype: torch.dtype


def portable_ops(node: Node) -> int:
    """Return the number of portable ops that `node` becomes in a program for the example's shapes."""
    if not isinstance(node.target, OpOverload):
        return 1  # control flow
    if not _depends_on_data(node):
        return 0
    if attention.can_write_out(node):
        query, key, values, mask, _, is_causal, scale, _ = arguments(node).values()
        count = _count(Call(attention.attend, query, key, values, None, None, is_causal, scale))
        is_first = mask is not None and node is min(filter(attention.can_write_out, mask.users))
        is_converted = is_first and (_depends_on_data(mask) or not attention.is_worth_storing(mask))
        return count + (_count(Call(attention.mask_parts, mask)) if is_converted else 0)
    if has(node, Trait.LINEAR | Trait.CONV | Trait.TRANSPOSED_CONV) and not _depends_on_data(arguments(node)["weight"]):
        return int(value(node).dtype != torch.float32 or (not has(node, Trait.LINEAR) and value(node).dim() > 4))
    return _count(spellings.spelling(node) or Call(node.target, *node.args, **node.kwargs))


def _depends_on_data(node: Node) -> bool:
    """Tell whether `node` reads the values of an input or a buffer. Otherwise lowering folds it into a constant."""
    seen, pending = {node}, [node]
    while pending:
        if (tensor := pending.pop()).op != "call_function" and not is_constant(tensor):
            return True
        sources = [x for x in tensor.all_input_nodes if x not in seen and not isinstance(value(x), torch.SymInt | int)]
        seen.update(sources)
        pending += sources
    return False


def _count(call: Call) -> int:
    def described(leaf: Any) -> Any:
        if is_tensor(leaf):
            return _Fake(tuple(example_shape(leaf)), value(leaf).dtype)
        if isinstance(leaf, Tensor):
            return _Fake(tuple(leaf.shape), leaf.dtype)
        return example_size(value(leaf)) if isinstance(leaf, Node) else leaf

    leaves, structure = pytree.tree_flatten((call.args, call.kwargs))
    return _traced_count(call.function, structure, *map(described, leaves))


@functools.lru_cache(maxsize=4096, typed=True)
def _traced_count(function: Callable[..., Any], structure: Any, *leaves: Any) -> int:
    def run(*tensors: Tensor) -> Any:
        given = iter(tensors)
        args, kwargs = structure.unflatten([next(given) if isinstance(leaf, _Fake) else leaf for leaf in leaves])
        return function(*args, **kwargs)

    tensors = [torch.empty(leaf.shape, dtype=leaf.dtype) for leaf in leaves if isinstance(leaf, _Fake)]
    try:
        parts = lowered_parts(make_fx(run, tracing_mode="fake", pre_dispatch=True)(*tensors), _stays_whole)
    except Exception:  # an op whose shapes depend on the data, or any library's own; XNNPACK takes neither
        return 1
    return sum((not _is_taken(part)) + _casts_a_number(part) for part in parts)


def _stays_whole(part: Node) -> bool:
    return part.target is aten.upsample_nearest2d.vec or _is_taken(part)


def _casts_a_number(part: Node) -> bool:
    """Tell whether an op has an integer as an operand, which lowering stores as int64 and then has to cast."""
    is_arithmetic = part.target in (aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor)
    return is_arithmetic and value(part).dtype != torch.int64 and isinstance(part.args[1], int)


def _is_taken(part: Node) -> bool:
    """Tell whether the partitioner takes an op as it stands, or lowering removes it."""
    op: Any = part.target
    tensors = [x for x in pytree.tree_leaves([value(x) for x in part.all_input_nodes]) if isinstance(x, Tensor)]
    if op in _REMOVED or (op is aten.expand.default and value(part).shape == tensors[0].shape):
        return True
    tensors.append(pytree.tree_leaves(value(part))[0])
    if any(x.dtype != torch.float32 or x.dim() > _MOST_AXES or not x.numel() for x in tensors):
        return False
    if op in _CONDITIONS:
        return _CONDITIONS[op](part)
    return op.__name__ in _ALWAYS.split() and arguments(part).get("alpha", 1) == 1


def _is_plain_average(pool: Node) -> bool:
    *_, padding, ceil_mode, counts_padding, divisor = arguments(pool).values()
    return not ceil_mode and not (counts_padding and any(per_axis(padding, 2))) and divisor is None


def _is_on_last_axis(part: Node) -> bool:
    return arguments(part)["dim"] in (-1, value(part).dim() - 1)


_CONDITIONS: dict[object, Callable[[Node], bool]] = {
    aten.avg_pool2d.default: _is_plain_average,
    aten.max_pool2d.default: conditions.has_no_gaps,
    aten.cat.default: lambda part: len(part.all_input_nodes) > 1,
    aten.constant_pad_nd.default: lambda part: min(arguments(part)["pad"], default=0) >= 0,
    aten.elu.default: conditions.is_plain_elu,
    aten.mean.dim: conditions.is_image_mean,
    aten.pow.Tensor_Scalar: lambda part: isinstance(part.args[1], int) and part.args[1] == 2,
    aten.slice.Tensor: lambda part: arguments(part)["step"] == 1,
    aten._softmax.default: _is_on_last_axis,
    aten.unsqueeze.default: _is_on_last_axis,
}
