"""Which float ops XNNPACK takes, and other spellings of some that would split a delegate.

Each split costs time, and far more to lower.
"""

import operator
from collections.abc import Callable

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from opquant.backend import (
    add_constant,
    arguments,
    is_constant,
    is_dequantize,
    is_float,
    read_encoding,
    round_trip,
    set_argument,
    stored,
    tidy,
    value,
)
from opquant.rewrites.pooling import windows

aten = torch.ops.aten

# ExecuTorch's partitioner takes these in float32, or all that they decompose into.
_DELEGATED = """
    abs adaptive_avg_pool2d add addmm amax avg_pool2d batch_norm bmm cat ceil clamp clone constant_pad_nd conv1d conv2d
    conv_transpose1d conv_transpose2d cos div elu exp flatten floor gelu hardswish hardtanh leaky_relu linear log matmul
    max max_pool2d maximum minimum mm mul neg permute prelu relu reshape rms_norm rsqrt sigmoid silu sin slice softmax
    sqrt sub tanh transpose unflatten unsqueeze upsample_bilinear2d view
"""
_DELEGATED_OPS = {getattr(aten, name) for name in _DELEGATED.split()}


def is_portable(node: Node) -> bool:
    """Predict, from its operator and type, whether `node` runs on a portable kernel and not in XNNPACK.

    The partitioner also looks at shapes, so a program may differ.
    """
    is_delegated = getattr(node.target, "overloadpacket", None) in _DELEGATED_OPS and is_float(node)
    return not is_delegated and node.target is not operator.getitem


def keep_together(module: GraphModule) -> None:
    """Respell the float ops that would split a delegate.

    The graph must be exported next, since the new nodes may call plain functions.
    """
    spellings: dict[object, Callable[[GraphModule, Node], None]]
    spellings = {aten.rms_norm.default: _norm, aten.reshape.default: _reshape, aten.cat.default: _swapped_halves}
    for node in [node for node in module.graph.nodes if node.target in spellings and is_float(node)]:
        if value(node).dtype == torch.float32:
            with module.graph.inserting_before(node):
                spellings[node.target](module, node)
    tidy(module)


def pad_for_ceil_mode(module: GraphModule) -> None:
    """Write each quantized max pool with `ceil_mode` as a pad and a plain pool, which XNNPACK takes at any size.

    XNNPACK pads with zeros, so this needs a grid without negative values, as a ReLU's result has.
    """
    for pool in module.graph.find_nodes(op="call_function", target=aten.max_pool2d.default):
        source = pool.all_input_nodes[0]
        if not arguments(pool)["ceil_mode"] or not is_dequantize(source) or read_encoding(source).bounds[0] < 0:
            continue
        kernel, stride, padding, dilation = windows(pool, 2).values()
        if max(dilation) > 1 or any(size - pad < step for size, pad, step in zip(kernel, padding, stride, strict=True)):
            continue  # the last window could start in the padding, and torch leaves that one out
        with module.graph.inserting_before(pool):
            padded = module.graph.call_function(
                aten.constant_pad_nd.default, (source, [0, stride[1] - 1, 0, stride[0] - 1], 0.0)
            )
            padded.meta["val"] = value(source)  # only its type counts, since the graph is exported next
            pool.replace_input_with(source, round_trip(module, padded, read_encoding(source)))
        set_argument(pool, "ceil_mode", False)
    module.recompile()


def _norm(module: GraphModule, norm: Node) -> None:
    """Rewrite an RMS norm so that its mean is a matrix product, since XNNPACK has no mean over one axis."""
    x, shape, gain, eps = arguments(norm).values()
    if len(shape) == 1 < value(norm).dim():
        shares = add_constant(module, f"{norm.name}_shares", torch.full((1, *shape), 1 / shape[0]))
        least = add_constant(module, f"{norm.name}_eps", torch.tensor([torch.finfo().eps if eps is None else eps]))
        is_idle = is_constant(gain) and bool((stored(gain) == 1).all())
        norm.target, norm.args, norm.kwargs = _rms_norm, (x, shares, least, None if is_idle else gain), {}


def _rms_norm(x: Tensor, shares: Tensor, eps: Tensor, gain: Tensor | None) -> Tensor:
    normalized = x * torch.nn.functional.linear(x.square(), shares, eps).rsqrt()
    return normalized if gain is None else normalized * gain


def _reshape(module: GraphModule, node: Node) -> None:
    """Write a reshape's only dynamic size as -1, which is the form that XNNPACK takes."""
    sizes = [size if isinstance(size, int) else -1 for size in value(node).shape]
    if sizes.count(-1) == 1 and 0 not in sizes:
        set_argument(node, "shape", sizes)


def _swapped_halves(module: GraphModule, node: Node) -> None:
    """Rewrite a rotary embedding's `cat([-x[..., half:], x[..., :half]], -1)` as a linear layer.

    XNNPACK slices no tensor that has a dynamic size.
    """
    parts, axis = arguments(node).values()
    *lead, width = value(node).shape or (0,)
    is_open = not all(isinstance(size, int) for size in lead)
    if not is_open or not isinstance(width, int) or axis not in (-1, len(lead)) or len(parts) != 2:
        return
    back = _half(parts[0].args[0], width, width // 2) if parts[0].target is aten.neg.default else None
    if back is not None and back is _half(parts[1], width, 0) and not is_dequantize(back):
        front_rows, back_rows = torch.eye(width).chunk(2)
        matrix = add_constant(module, f"{node.name}_swap", torch.cat([-back_rows, front_rows]))
        node.target, node.args, node.kwargs = aten.linear.default, (back, matrix), {}


def _half(part: Node, width: int, start: int) -> Node | None:
    """Return the tensor that `part` is sliced from, or `None` if `part` is not the expected half of it.

    The tensor's last axis must have the size `width`, and `part` must be the half of that axis from `start` on.
    """
    if part.target is not aten.slice.Tensor:
        return None
    whole, axis, first, _, step = arguments(part).values()
    widths = (value(whole).shape[-1], 2 * value(part).shape[-1])
    is_half = axis in (-1, value(part).dim() - 1) and (first or 0, step) == (start, 1) and widths == (width, width)
    return whole if is_half else None
