"""What a backend's own code needs beside its rules, table and rewrites: reading and writing graphs, and lowering.

The backends in `opquant.targets` may be read as examples of each name.
"""

from opquant.core import size_conditions
from opquant.core.constants import copy_of
from opquant.core.diagnostics import Diagnostic, Kind
from opquant.core.errors import QuantizationError, first_line, require_number, suggest
from opquant.core.files import write_atomically
from opquant.core.formats import Encoding
from opquant.core.graph import (
    add_constant,
    arguments,
    is_constant,
    is_float,
    is_guard,
    is_state_write,
    is_tensor,
    makes_tensors,
    per_axis,
    readers,
    results,
    scalar,
    stored,
    tidy,
    value,
)
from opquant.core.inputs import Inputs
from opquant.core.provenance import inherit, is_off_chip, module_path, set_mark
from opquant.core.qdq import holds_constant, is_dequantize, is_quantize, read_encoding
from opquant.core.scales import range_encoding
from opquant.core.schemes import Scheme
from opquant.core.torch_private import pytree
from opquant.core.traits import Trait, has
from opquant.planning.target import Target
from opquant.rewrites.portable import SUBSTITUTES
from opquant.rewrites.specialize import specialized
from opquant.rewrites.splice import splice
from opquant.runtimes import edge
from opquant.runtimes.child import Worker, in_child
from opquant.runtimes.instructions import Instructions, register_kernels
from opquant.runtimes.output import captured_output
from opquant.runtimes.program import OwnProgram
from opquant.runtimes.pte import PteFile
from opquant.runtimes.reference import placeholder_values
from opquant.runtimes.saved import checked_inputs, shapes_of
from opquant.runtimes.shapes import open_sizes, size_bounds
from opquant.runtimes.writes import write_back, written_buffers, written_inputs, written_positions

__all__ = [
    "SUBSTITUTES",
    "Diagnostic",
    "Encoding",
    "Inputs",
    "Instructions",
    "Kind",
    "OwnProgram",
    "PteFile",
    "QuantizationError",
    "Scheme",
    "Target",
    "Trait",
    "Worker",
    "add_constant",
    "arguments",
    "captured_output",
    "checked_inputs",
    "copy_of",
    "edge",
    "first_line",
    "has",
    "holds_constant",
    "in_child",
    "inherit",
    "is_constant",
    "is_dequantize",
    "is_float",
    "is_guard",
    "is_off_chip",
    "is_quantize",
    "is_state_write",
    "is_tensor",
    "makes_tensors",
    "module_path",
    "open_sizes",
    "per_axis",
    "placeholder_values",
    "pytree",
    "range_encoding",
    "read_encoding",
    "readers",
    "register_kernels",
    "require_number",
    "results",
    "scalar",
    "set_mark",
    "shapes_of",
    "size_bounds",
    "size_conditions",
    "specialized",
    "splice",
    "stored",
    "suggest",
    "tidy",
    "value",
    "write_atomically",
    "write_back",
    "written_buffers",
    "written_inputs",
    "written_positions",
]
