"""A PT2E quantizer built from per-op rules and backend constraint tables."""

from opquant.accuracy import Tuner
from opquant.api import Result, for_lowering, lower, prepare, quantize
from opquant.core.diagnostics import Diagnostic
from opquant.core.errors import QuantizationError, QuantizationWarning
from opquant.core.schemes import Scheme
from opquant.observers.methods import Percentile
from opquant.quantizer import OpQuantizer
from opquant.quantizer.calibration import calibrate
from opquant.quantizer.validation import validate
from opquant.rewrites.norms import fold_norms
from opquant.runtimes.ascend.checkpoint import save_for_vllm
from opquant.targets import Target
from opquant.training import freeze_norms, freeze_ranges, parameter_groups

__all__ = [
    "Diagnostic",
    "OpQuantizer",
    "Percentile",
    "QuantizationError",
    "QuantizationWarning",
    "Result",
    "Scheme",
    "Target",
    "Tuner",
    "calibrate",
    "fold_norms",
    "for_lowering",
    "freeze_norms",
    "freeze_ranges",
    "lower",
    "parameter_groups",
    "prepare",
    "quantize",
    "save_for_vllm",
    "validate",
]
