"""The quantizer: selectors, the solver, and the one place that writes torchao's annotations."""

from opquant.quantizer.quantizer import OpQuantizer

__all__ = ["OpQuantizer"]
