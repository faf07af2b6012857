"""What a backend needs to compile and run: the interface of a lowering, and the parts for running a saved file.

A toolchain is imported only when a program is lowered or loaded.
"""

from opquant.core.errors import SimulatorError
from opquant.runtimes.child import Worker
from opquant.runtimes.instructions import Instructions, register_kernels
from opquant.runtimes.profile import OpTime, Profile, cpu_name, in_turns
from opquant.runtimes.program import FORWARD, Fallback, Lowering, Method, Program
from opquant.runtimes.pte import LoadedFile, PteFile
from opquant.runtimes.saved import FileInput, FixedInput, TensorInput, checked_inputs, shapes_of
from opquant.runtimes.segments import merged
from opquant.runtimes.tolerance import FLOAT32_CPU, Tolerance

__all__ = [
    "FLOAT32_CPU",
    "FORWARD",
    "Fallback",
    "FileInput",
    "FixedInput",
    "Instructions",
    "LoadedFile",
    "Lowering",
    "Method",
    "OpTime",
    "Profile",
    "Program",
    "PteFile",
    "SimulatorError",
    "TensorInput",
    "Tolerance",
    "Worker",
    "checked_inputs",
    "cpu_name",
    "in_turns",
    "merged",
    "register_kernels",
    "shapes_of",
]
