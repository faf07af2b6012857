"""Writing a lowered graph as Python source and safetensors.

The files are for a machine that has `torch_npu` and another version of torch, but no opquant.
"""

import os
import re
import textwrap
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor
from torch.fx import CodeGen, GraphModule, Node

from opquant.backend import (
    QuantizationError,
    Signature,
    copy_of,
    follow_inputs,
    held,
    is_guard,
    module_path,
    positional_limit,
    pytree,
    stored,
    takes_halves,
    value,
    write_atomically,
)

_TEMPLATE = '''"""A quantized model for Ascend NPUs, written by opquant (format 1). Keep its tensors beside it.

    model = Model().to("npu")

`npu_quant_conv2d` runs in graph mode only, so a model with convs must be compiled:

    model = torch.compile(model, backend=torchair.get_npu_backend(), dynamic=False)
"""

from math import inf, nan
from pathlib import Path

import safetensors.torch
import torch
import torch_npu  # registers torch.ops.npu
{imports}

def checked(name, tensor, sizes):
    if tensor.dim() != len(sizes) or any(size not in (None, given) for size, given in zip(sizes, tensor.shape)):
        raise ValueError(f"{{name}} must have the sizes {{sizes}}, where None is any, and has {{list(tensor.shape)}}.")
    return tensor


def fixed(name, given, value):
    if given != value:
        raise ValueError(f"The model was exported with {{name}}={{value!r}}, not {{given!r}}.")
    return given


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        for name, tensor in safetensors.torch.load_file(Path(__file__).with_suffix(".safetensors")).items():
            self.register_buffer(name, tensor)

    @torch.no_grad()
    def forward(self, {parameters}):
        results = self.graph({arguments})
        return {results}

{methods}
'''


def write(module: GraphModule, folder: str | os.PathLike[str]) -> None:
    """Write `module` into `folder` as `model.py` and `model.safetensors`."""
    tensors: dict[str, Tensor] = {}
    imports: set[str] = set()
    methods = "\n\n".join(_methods(module, "graph", tensors, imports))
    signature, limit = Signature.of(module), positional_limit(module)
    source = _TEMPLATE.format(
        imports="".join(f"{line}\n" for line in sorted(imports)),
        parameters=", ".join(
            signature.names if limit is None else [*signature.names[:limit], "*", *signature.names[limit:]]
        ),
        arguments=", ".join(_arguments(module)),
        results=_nested(
            signature.info.out_spec, (f"results[{index}]" for index in range(signature.info.out_spec.num_leaves))
        ),
        methods=textwrap.indent(methods, "    "),
    )
    write_atomically(Path(folder, "model.safetensors"), safetensors.torch.save(tensors))
    write_atomically(Path(folder, "model.py"), source.encode())


def _methods(module: GraphModule, name: str, tensors: dict[str, Tensor], imports: set[str]) -> Iterator[str]:
    """Yield the source of one method for the graph, and of one for each of its branches and loop bodies.

    Whatever those methods need is added to `tensors` and `imports`.
    """
    module = copy_of(module)
    follow_inputs(module)
    graph, attributes = module.graph, dict[str, str]()
    for node in list(graph.nodes):
        if is_guard(node) or node.target is torch.ops.aten._assert_tensor_metadata.default:
            graph.erase_node(node)
            continue
        _require_portable(node)
        node.type = None
        if node.op == "get_attr":
            is_new, member = node.target not in attributes, held(node)
            attribute = attributes.setdefault(str(node.target), f"{name}_{node.name}")
            if is_new and isinstance(member, GraphModule):
                yield from _methods(member, attribute, tensors, imports)
            elif is_new:
                tensors[attribute] = stored(node).detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
            node.target = attribute
    graph.set_codegen(CodeGen())  # the method takes and returns flat values
    code = graph.python_code("self")
    for alias, member in code.globals.items():
        if callable(member) and re.search(rf"(?<![\w.]){alias}\(", code.src):
            imports.add(f"from {member.__module__} import {member.__name__} as {alias}")
    yield code.src.strip().replace("def forward(", f"def {name}(", 1).replace("torch.ops.opquant.", "torch.ops.npu.")


def _require_portable(node: Node) -> None:
    if str(node.target).startswith(("quantized_decomposed.", "torchao.")) and node.op == "call_function":
        raise QuantizationError(
            f"The module '{module_path(node)}' is quantized in a way that no Ascend operator takes, and torch_npu has "
            f"no {node.target}. Leave the layers of program.fallbacks in float with overrides=."
        )


def _arguments(module: GraphModule) -> Iterator[str]:
    """Yield an expression for each placeholder, which takes its value from the model's arguments and checks it."""
    signature = Signature.of(module)
    args, kwargs = signature.arguments(module.graph.find_nodes(op="placeholder"))
    for name, argument in zip(signature.names, (*args, *kwargs.values()), strict=True):
        for path, node in pytree.tree_flatten_with_path(argument)[0]:
            leaf, example = name + pytree.keystr(path), value(node)
            if isinstance(example, Tensor):
                sizes = [size if isinstance(size, int) else None for size in example.shape]
                widening = ".float()" if takes_halves(module) and example.dtype is torch.float32 else ""
                yield f"checked({leaf!r}, {leaf}, {sizes}){widening}"
            else:
                yield f"fixed({leaf!r}, {leaf}, {example!r})" if isinstance(example, int | float | str) else leaf


def _nested(spec: Any, leaves: Iterator[str]) -> str:
    """Return an expression that nests `leaves` as `spec` says.

    A mapping becomes a dict, a list stays one, and any other class becomes a tuple.
    """
    if spec.is_leaf():
        return next(leaves)
    parts = [_nested(child, leaves) for child in spec.children()]
    if issubclass(spec.type, Mapping) if isinstance(spec.type, type) else False:
        return "{" + ", ".join(f"{key!r}: {part}" for key, part in zip(spec.context, parts, strict=True)) + "}"
    return f"[{', '.join(parts)}]" if spec.type is list else f"({''.join(f'{part}, ' for part in parts)})"
