"""What a backend's own code needs beside its rules, table and rewrites: reading and writing graphs, and lowering.

The backends in `opquant.targets` may be read as examples of each name.
"""

from opquant.core import size_conditions
from opquant.core.calling import positional_limit, takes_halves
from opquant.core.constants import copy_of, held, rebind
from opquant.core.devices import follow_inputs
from opquant.core.diagnostics import Diagnostic, Kind, refuse_ops
from opquant.core.diagnostics import at as diagnostic_at
from opquant.core.documents import validated
from opquant.core.dynamic import clip_of
from opquant.core.dynamic import rounded as fake_quantize_dynamic
from opquant.core.errors import QuantizationError, QuantizationWarning, first_line, require_number, suggest
from opquant.core.extras import imported
from opquant.core.files import drafting, expanded, replacing, write_atomically
from opquant.core.formats import Encoding
from opquant.core.graph import (
    CLAMPS,
    DROPOUTS,
    add_constant,
    arguments,
    clamp_bounds,
    example_shape,
    example_size,
    faking,
    is_constant,
    is_float,
    is_guard,
    is_state_write,
    is_tensor,
    makes_tensors,
    own_tensors,
    per_axis,
    readers,
    replace,
    result_index,
    results,
    scalar,
    set_argument,
    stored,
    tidy,
    value,
    weight_count,
)
from opquant.core.inputs import Inputs
from opquant.core.provenance import (
    inherit,
    is_changed,
    is_off_chip,
    keep_off_chip,
    module_path,
    modules,
    origin,
    set_mark,
)
from opquant.core.qdq import holds_constant, is_dequantize, is_quantize, quantized_constant, read_encoding, round_trip
from opquant.core.scales import range_encoding
from opquant.core.schemes import AUTO, Scheme
from opquant.core.torch_private import OpOverload, Signature, pytree
from opquant.core.traits import Trait, has, is_pointwise
from opquant.core.turns import taking_turns
from opquant.export.pt2 import save as save_pt2
from opquant.planning.floats import guards_a_pole
from opquant.planning.quirks import Amendment
from opquant.planning.target import Target
from opquant.rewrites.divisors import lost_guards
from opquant.rewrites.portable import SUBSTITUTES
from opquant.rewrites.specialize import Specialized, lowered_ops, lowered_parts, reduced_to, specialized
from opquant.rewrites.splice import splice
from opquant.runtimes import edge
from opquant.runtimes.child import in_child
from opquant.runtimes.formats import activation_types
from opquant.runtimes.output import captured_output
from opquant.runtimes.program import OwnProgram
from opquant.runtimes.reference import placeholder_values
from opquant.runtimes.shapes import open_sizes, size_bounds
from opquant.runtimes.writes import write_back, written, written_buffers, written_inputs, written_positions

__all__ = [  # noqa: RUF022  (by topic)
    # Describing a backend
    "AUTO",
    "Amendment",
    "Scheme",
    "Target",
    # Errors and findings
    "Diagnostic",
    "Kind",
    "QuantizationError",
    "QuantizationWarning",
    "diagnostic_at",
    "first_line",
    "refuse_ops",
    "require_number",
    "suggest",
    # Reading a node
    "CLAMPS",
    "DROPOUTS",
    "OpOverload",
    "Trait",
    "arguments",
    "clamp_bounds",
    "example_shape",
    "example_size",
    "guards_a_pole",
    "has",
    "held",
    "is_constant",
    "is_float",
    "is_pointwise",
    "is_tensor",
    "makes_tensors",
    "per_axis",
    "readers",
    "result_index",
    "results",
    "scalar",
    "stored",
    "value",
    "weight_count",
    # Finding where a node came from
    "is_changed",
    "module_path",
    "modules",
    "origin",
    # Reading a converted graph
    "Encoding",
    "activation_types",
    "clip_of",
    "holds_constant",
    "is_dequantize",
    "is_off_chip",
    "is_quantize",
    "lost_guards",
    "range_encoding",
    "read_encoding",
    # Editing a graph
    "add_constant",
    "copy_of",
    "faking",
    "follow_inputs",
    "inherit",
    "keep_off_chip",
    "own_tensors",
    "quantized_constant",
    "rebind",
    "replace",
    "round_trip",
    "set_argument",
    "set_mark",
    "splice",
    "tidy",
    # Rounding in a backend's own steps
    "fake_quantize_dynamic",
    # How a graph is called
    "Inputs",
    "Signature",
    "is_guard",
    "open_sizes",
    "placeholder_values",
    "positional_limit",
    "pytree",
    "size_bounds",
    "size_conditions",
    "takes_halves",
    # What a graph writes in place
    "is_state_write",
    "write_back",
    "written",
    "written_buffers",
    "written_inputs",
    "written_positions",
    # Exporting and compiling
    "SUBSTITUTES",
    "OwnProgram",
    "Specialized",
    "edge",
    "lowered_ops",
    "lowered_parts",
    "reduced_to",
    "specialized",
    # Calling a toolchain, and saving
    "captured_output",
    "drafting",
    "expanded",
    "imported",
    "in_child",
    "replacing",
    "save_pt2",
    "taking_turns",
    "validated",
    "write_atomically",
]
