"""A PT2E quantizer built from per-op rules and backend constraint tables."""

from opquant.api import Result, for_lowering, lower, prepare, quantize
from opquant.core.diagnostics import Diagnostic
from opquant.core.errors import QuantizationError, QuantizationWarning
from opquant.observers.methods import Percentile
from opquant.quantizer import OpQuantizer
from opquant.quantizer.validation import validate
from opquant.rewrites.norms import fold_norms
from opquant.targets import Target

__all__ = [
    "Diagnostic",
    "OpQuantizer",
    "Percentile",
    "QuantizationError",
    "QuantizationWarning",
    "Result",
    "Target",
    "fold_norms",
    "for_lowering",
    "lower",
    "prepare",
    "quantize",
    "validate",
]
