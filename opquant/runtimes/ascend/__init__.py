"""From a converted graph to Ascend's operators, or to a checkpoint for vllm-ascend."""

from opquant.runtimes.ascend.lowering import AscendLowering

__all__ = ["AscendLowering"]
