"""The accuracy steps, and what it takes to write another."""

from opquant.algorithms.bias_correction import CorrectBiases
from opquant.algorithms.byte_budget import FitBytes
from opquant.algorithms.clipping import SearchRanges, WeighRanges
from opquant.algorithms.distillation import Distill
from opquant.algorithms.equalization import Equalize
from opquant.algorithms.gates import EqualizeGates
from opquant.algorithms.gptq import RefitWeights, RoundWeights
from opquant.algorithms.heads import RotateHead
from opquant.algorithms.joins import JoinInFloat
from opquant.algorithms.keys import CenterKeys
from opquant.algorithms.layer_scale import FoldScales
from opquant.algorithms.mixed_precision import Promote
from opquant.algorithms.reconstruction import LearnRanges, LearnRounding, RefineRanges
from opquant.algorithms.rotation import Rotate
from opquant.algorithms.shortcuts import RotateShortcuts
from opquant.algorithms.widening import WidenWeights
from opquant.engine.steps import Invalidates, Step, register
from opquant.engine.workbench import Workbench
from opquant.targets.ascend.flatquant import Flatten

__all__ = [
    "CenterKeys",
    "CorrectBiases",
    "Distill",
    "Equalize",
    "EqualizeGates",
    "FitBytes",
    "Flatten",
    "FoldScales",
    "Invalidates",
    "JoinInFloat",
    "LearnRanges",
    "LearnRounding",
    "Promote",
    "RefineRanges",
    "RefitWeights",
    "Rotate",
    "RotateHead",
    "RotateShortcuts",
    "RoundWeights",
    "SearchRanges",
    "Step",
    "WeighRanges",
    "WidenWeights",
    "Workbench",
    "register",
]
