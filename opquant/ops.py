"""The reference versions of Ascend's quantized operators. Importing this registers them as `torch.ops.opquant.*`."""

import opquant.targets.ascend.ops  # noqa: F401
