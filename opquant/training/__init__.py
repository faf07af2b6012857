"""Quantization-aware training: the modules in a prepared graph, and the functions that control them."""

from opquant.training.steering import freeze_norms, freeze_ranges, parameter_groups

__all__ = ["freeze_norms", "freeze_ranges", "parameter_groups"]
