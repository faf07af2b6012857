"""The names that `opquant` offers."""

from opquant.api import Result, check, for_lowering, load, lower, prepare, quantize, quantize_together
from opquant.api.converting import convert
from opquant.api.distilling import distill
from opquant.api.onnx import export_onnx
from opquant.api.recipe import Recipe
from opquant.api.tuner import Tuner
from opquant.calibration.methods import Percentile
from opquant.core.diagnostics import Diagnostic
from opquant.core.errors import QuantizationError, QuantizationWarning
from opquant.core.schemes import Scheme
from opquant.diagnosis import Diagnosis, diagnose
from opquant.evaluation import evaluate
from opquant.quantizer import OpQuantizer
from opquant.quantizer.calibration import calibrate
from opquant.quantizer.validation import validate
from opquant.report import Report
from opquant.rewrites.norms import fold_norms
from opquant.targets import Target
from opquant.targets.ascend.checkpoint import save_for_vllm
from opquant.training import freeze_norms, freeze_ranges, parameter_groups

__all__ = [
    "Diagnosis",
    "Diagnostic",
    "OpQuantizer",
    "Percentile",
    "QuantizationError",
    "QuantizationWarning",
    "Recipe",
    "Report",
    "Result",
    "Scheme",
    "Target",
    "Tuner",
    "calibrate",
    "check",
    "convert",
    "diagnose",
    "distill",
    "evaluate",
    "export_onnx",
    "fold_norms",
    "for_lowering",
    "freeze_norms",
    "freeze_ranges",
    "load",
    "lower",
    "parameter_groups",
    "prepare",
    "quantize",
    "quantize_together",
    "save_for_vllm",
    "validate",
]
