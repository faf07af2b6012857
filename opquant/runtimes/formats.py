"""Refusing a graph that was quantized for another backend."""

from collections.abc import Iterable

import torch
from torch.fx import GraphModule, Node

from opquant.core.diagnostics import place
from opquant.core.errors import QuantizationError
from opquant.core.provenance import module_path
from opquant.core.qdq import is_quantize
from opquant.core.torch_private import schema
from opquant.validators import Row


def require_known_formats(module: GraphModule, target: str, rows: Iterable[Row]) -> None:
    """Refuse a graph with an activation whose storage type occurs in none of the target's `rows`.

    Nothing more is checked, since backends run more than their rows list.
    """
    formats = (port.format for row in rows for port in row.ports.values() if port.format)
    known = {_storage(format.qmin, format.qmax, format.dynamic) for format in formats}
    for source, storage in activation_types(module):
        if known and storage not in known:
            likely = ", as HTP's are" if storage.startswith("uint") else ""
            raise QuantizationError(
                f"The graph was quantized for another backend: its activations are {storage}{likely}, first at "
                f"{place(source.name, module_path(source))}, and {target} has no op for that. Quantize the float model "
                f"with target={target!r}, or lower this graph for its own target."
            )


def activation_types(module: GraphModule) -> list[tuple[Node, str]]:
    """Return each tensor that is quantized at run time, with its type, such as "uint16" or "dynamic int8"."""
    pairs = ((node.all_input_nodes[0], node) for node in module.graph.nodes if is_quantize(node))
    return [(source, _storage_of(quantize)) for source, quantize in pairs if source.op != "get_attr"]


def _storage_of(quantize: Node) -> str:
    names = [spec.name for spec in schema(getattr(quantize.target, "default", quantize.target)).arguments]  # type: ignore[arg-type]
    given = dict(zip(names, quantize.args, strict=False)) | dict(quantize.kwargs)
    limits = torch.iinfo(given.get("dtype") or given["output_dtype"])  # type: ignore[arg-type]
    low, high, scale = given.get("quant_min"), given.get("quant_max"), given.get("scale", given.get("scales"))
    is_dynamic = isinstance(scale, Node) and scale.op != "get_attr"
    return _storage(
        low if isinstance(low, int) else limits.min, high if isinstance(high, int) else limits.max, is_dynamic
    )


def _storage(low: int, high: int, is_dynamic: bool) -> str:
    bits = next(width for width in (8, 16, 32, 64) if high - low < 2**width)
    return f"{'dynamic ' if is_dynamic else ''}{'' if low < 0 else 'u'}int{bits}"
