"""Importing this registers `torch.ops.opquant.*`, the reference versions of Ascend's quantized operators."""

import opquant.targets.ascend.ops  # noqa: F401
