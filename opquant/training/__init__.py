"""Quantization-aware training: what stands in a prepared graph, and the calls that steer it."""

from opquant.training.steering import freeze_norms, freeze_ranges, parameter_groups

__all__ = ["freeze_norms", "freeze_ranges", "parameter_groups"]
