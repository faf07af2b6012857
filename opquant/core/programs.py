"""Turning an exported program into a graph that can be called."""

from torch.export import ExportedProgram
from torch.fx import GraphModule

from opquant.core import graph as fx
from opquant.core.torch_private import guard_for


def module_of(program: ExportedProgram) -> GraphModule:
    """Return `program.module()` with its size guards.

    torch leaves them out if the path of any calling file holds a word such as "executorch" or "torchao".
    """
    module = program.module()
    inputs = module.graph.find_nodes(op="placeholder")
    if inputs and program.example_inputs and not any(map(fx.is_guard, module.graph.nodes)):
        module.add_module(fx.GUARD, guard_for(program, module))
        with module.graph.inserting_after(inputs[-1]):
            module.graph.call_module(fx.GUARD, tuple(inputs))
        module.recompile()
    return module
