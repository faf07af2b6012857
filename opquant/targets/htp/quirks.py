"""What the quantizer must know about ExecuTorch's lowering, without importing it."""

import operator

import torch
from torch.fx import Node

from opquant.backend import OpOverload, lowered_ops


def _overloads(names: str) -> frozenset[object]:
    return frozenset(operator.attrgetter(name)(torch.ops.aten) for name in names.split())


# Lowering keeps these operators whole, and raises if one of them is then left on the CPU.
KEPT_WHOLE = _overloads("""
    adaptive_avg_pool2d.default channel_shuffle.default col2im.default elu.default floor_divide.default
    hardsigmoid.default hardswish.default im2col.default instance_norm.default leaky_relu.default linear.default
    matmul.default pixel_shuffle.default pixel_unshuffle.default prelu.default reflection_pad1d.default
    reflection_pad2d.default rms_norm.default _safe_softmax.default scatter.src scatter_add.default scatter_reduce.two
    stack.default stft.default upsample_bicubic2d.vec unbind.int
""")

# Lowering notes a requantization on the producer, under the reader's name. It drops the note after a sigmoid, cannot
# place it on an operator that has several results, and loses it when its passes replace or renumber the reader.
_LOSSY_PRODUCERS = _overloads("sigmoid.default layer_norm.default group_norm.default max_pool2d.default")
_STEADY_READERS = _overloads("""
    conv2d.default conv3d.default linear.default matmul.default cat.default add.Tensor sub.Tensor mul.Tensor div.Tensor
    relu.default sigmoid.default tanh.default gelu.default softmax.int adaptive_avg_pool2d.default
""")


_CONTROL_FLOW = ("cond", "scan", "while_loop", "map_impl")
NO_CONTROL_FLOW = "ExecuTorch 1.6 cannot lower a graph with control flow for HTP"


def is_control_flow(node: Node) -> bool:
    return getattr(node.target, "namespace", "") == "higher_order" and str(node.target) in _CONTROL_FLOW


def keeps_requantizing(tensor: Node, reader: Node) -> bool:
    """Tell whether lowering preserves a requantization between `tensor` and `reader`."""
    is_custom = isinstance(reader.target, OpOverload) and reader.target.namespace != "aten"
    steady = reader.target in _STEADY_READERS or is_custom
    return steady and tensor.target not in _LOSSY_PRODUCERS and tensor.target is not operator.getitem


def skip_advice(node: Node) -> str:
    """Return advice on how to keep the float op `node` off the chip.

    Between quantized neighbours, ExecuTorch would delegate a float op as if it were quantized.
    """
    if is_control_flow(node):
        return NO_CONTROL_FLOW
    exact = "opquant.lower keeps it off the chip; a script that lowers by itself passes"
    if node.target in KEPT_WHOLE or not isinstance(node.target, OpOverload):
        return f"{exact} the program and the skip_node_id_set from opquant.for_lowering"
    names = lowered_ops(node)
    names |= {"dim_order_ops._to_dim_order_copy.default"} if "aten._to_copy.default" in names else set()
    return (
        f"{exact} skip_node_op_set={{{', '.join(map(repr, sorted(names)))}}}, "
        "or the skip_node_id_set from opquant.for_lowering to spare other nodes of those ops"
    )
