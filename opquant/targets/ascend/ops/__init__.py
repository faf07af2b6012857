"""`torch.ops.opquant.*`: reference versions, for the CPU, of Ascend's quantized operators.

They have the names and signatures of `torch_npu`'s, and refuse what those would.
"""

from opquant.targets.ascend.ops import conv, kronecker, matmul, packing, quantizing  # noqa: F401
