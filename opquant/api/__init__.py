"""The calls that take a model from float to a compiled program."""

from opquant.api.lowering import for_lowering, lower
from opquant.api.quantizing import Result, check, prepare, quantize

__all__ = ["Result", "check", "for_lowering", "lower", "prepare", "quantize"]
