"""The built-in accuracy steps, and what it takes to write another. `opquant.backend` has the functions on graphs."""

from opquant.algorithms.absorption import Absorb
from opquant.algorithms.allocator import Option, ranked, schemes_after
from opquant.algorithms.bit_allocation import AllocateBits, Promote
from opquant.algorithms.brecq import Brecq
from opquant.algorithms.channels import Site, sites
from opquant.algorithms.clipping import FisherClipping, Lapq
from opquant.algorithms.distillation import Distill
from opquant.algorithms.dominant import WidenDominant
from opquant.algorithms.dynamic_activations import DynamicActivations
from opquant.algorithms.equalization import Equalize, rescale
from opquant.algorithms.gptq import Gptq
from opquant.algorithms.heads import RotateHead, SplitHead
from opquant.algorithms.joins import JoinInFloat
from opquant.algorithms.keeping import KeepCodes
from opquant.algorithms.reparameterization import Reparameterize
from opquant.algorithms.rotation import QuaRot, spreading
from opquant.algorithms.scale_distillation import DistillScales
from opquant.algorithms.shortcuts import RotateShortcuts
from opquant.algorithms.weight_options import bits_left
from opquant.engine.executor import IN_FLOAT, Hook, has_fast_bfloat16
from opquant.engine.fisher import backward
from opquant.engine.layers import Layer
from opquant.engine.samples import Sample
from opquant.engine.simulation import Simulation
from opquant.engine.steps import Invalidates, Step, register
from opquant.engine.streams import Stream, cacheable
from opquant.engine.workbench import Workbench
from opquant.planning.plan import Slot
from opquant.planning.points import edge_name

__all__ = [  # noqa: RUF022  (by topic)
    # The steps, in the order in which they should run
    "KeepCodes",
    "JoinInFloat",
    "Absorb",
    "Reparameterize",
    "QuaRot",
    "RotateShortcuts",
    "RotateHead",
    "DynamicActivations",
    "Equalize",
    "SplitHead",
    "WidenDominant",
    "AllocateBits",
    "FisherClipping",
    "Lapq",
    "Promote",
    "Gptq",
    "Brecq",
    "DistillScales",
    "Distill",
    # Writing a step
    "Invalidates",
    "Layer",
    "Simulation",
    "Step",
    "Workbench",
    "edge_name",
    "register",
    # Running samples through the graph
    "IN_FLOAT",
    "Hook",
    "Sample",
    "Slot",
    "Stream",
    "backward",
    "cacheable",
    "has_fast_bfloat16",
    # Scaling and rotating channels
    "Site",
    "rescale",
    "sites",
    "spreading",
    # Spending bits
    "Option",
    "bits_left",
    "ranked",
    "schemes_after",
]
