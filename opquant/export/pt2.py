"""Writing a `.pt2` file that holds neither a sample nor a path of this machine."""

import io
import os

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule

from opquant.core.files import write_atomically
from opquant.core.inputs import Inputs


def save(program: ExportedProgram, path: str | os.PathLike[str]) -> None:
    """Strip `program` of its example's values and its stack traces, in place, and write it atomically."""
    # The example becomes zeros and is not dropped, since torch checks a loaded graph's sizes only if it has one.
    program.example_inputs = tuple(Inputs(*program.example_inputs).map(torch.zeros_like))
    for module in program.graph_module.modules():
        if isinstance(module, GraphModule):
            for node in module.graph.nodes:
                node.meta.pop("stack_trace", None)
    torch.export.save(program, file := io.BytesIO())
    write_atomically(path, file.getvalue())
