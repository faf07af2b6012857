"""The conditions under which the partitioner takes an op, whether it is quantized or float."""

from torch.fx import Node

from opquant.backend import arguments, per_axis, value


def is_image_mean(node: Node) -> bool:
    """Tell whether a mean is over the last two of four axes, and keeps them."""
    source, axes, keep, _ = arguments(node).values()
    return value(source).dim() == 4 and keep and sorted(axis % 4 for axis in axes or ()) == [2, 3]


def has_no_gaps(node: Node) -> bool:
    """Tell whether a pool's stride is no larger than its kernel."""
    kernel, stride = (arguments(node)[name] for name in ("kernel_size", "stride"))
    return all(step <= size for step, size in zip(per_axis(stride or kernel, 2), per_axis(kernel, 2), strict=True))


def is_plain_elu(node: Node) -> bool:
    """Tell whether an ELU has a positive alpha and no other factor."""
    _, alpha, *factors = arguments(node).values()
    return alpha > 0 and factors == [1, 1]
