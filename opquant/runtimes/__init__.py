"""What a backend needs to compile and run: the interface of a lowering, and the parts for running a saved file.

A toolchain is imported only when a program is lowered or loaded.
"""

from opquant.core.errors import SimulatorError
from opquant.runtimes.child import Worker
from opquant.runtimes.instructions import Instructions, register_kernels
from opquant.runtimes.named_ports import FlatPorts, NamedPorts, Ports
from opquant.runtimes.packaging import (
    Contents,
    DeviceCheck,
    Library,
    Packaging,
    ReferenceCall,
    ReferenceText,
    Slot,
    Slots,
    Stored,
    compared,
    on_device,
    pushed,
)
from opquant.runtimes.profile import OpTime, Profile, cpu_name, in_turns
from opquant.runtimes.program import FORWARD, Fallback, Lowering, Method, Program
from opquant.runtimes.pte import LoadedFile, PteFile
from opquant.runtimes.pte_packaging import PtePackaging
from opquant.runtimes.saved import FileInput, FixedInput, ProgramFile, TensorInput, checked_inputs, shapes_of
from opquant.runtimes.segments import merged
from opquant.runtimes.tolerance import FLOAT32_CPU, Tolerance

__all__ = [
    "FLOAT32_CPU",
    "FORWARD",
    "Contents",
    "DeviceCheck",
    "Fallback",
    "FileInput",
    "FixedInput",
    "FlatPorts",
    "Instructions",
    "Library",
    "LoadedFile",
    "Lowering",
    "Method",
    "NamedPorts",
    "OpTime",
    "Packaging",
    "Ports",
    "Profile",
    "Program",
    "ProgramFile",
    "PteFile",
    "PtePackaging",
    "ReferenceCall",
    "ReferenceText",
    "SimulatorError",
    "Slot",
    "Slots",
    "Stored",
    "TensorInput",
    "Tolerance",
    "Worker",
    "checked_inputs",
    "compared",
    "cpu_name",
    "in_turns",
    "merged",
    "on_device",
    "pushed",
    "register_kernels",
    "shapes_of",
]
