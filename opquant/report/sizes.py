"""The bytes that a plan's constants take."""

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from opquant.core.formats import Format, Granularity
from opquant.core.graph import held, is_tensor, owner, readers, value
from opquant.core.inputs import type_name
from opquant.planning.plan import Plan
from opquant.report.data import Constant

_BFLOAT16 = 8  # significant bits
_MODEL_BYTES = "opquant_model_bytes"  # in a graph's meta


def stored_bytes(tensor: Tensor, format: Format | None) -> int:
    """Return the bytes of `tensor` in `format`, with scales and zero points. `None` keeps its own type."""
    if format is None or format.stays_float:
        return tensor.numel() * tensor.element_size()
    per_channel = tensor.shape[format.axis] if format.granularity is Granularity.CHANNEL else 1
    scales = tensor.numel() // format.block_size if format.block_size else per_channel
    is_half = format.half_scales or (format.block_size and format.scale_bits == _BFLOAT16)
    per_scale = 1 if format.block_steps else 2 if is_half else 4
    return tensor.numel() * format.bits // 8 + scales * (per_scale + (scales > 1 and not format.symmetric))


def model_bytes(*exported: GraphModule) -> int:
    """Return the bytes of the tensors that these graphs read. A tensor counts once, however many read it."""
    read = (held(node) for graph in exported for node in graph.graph.find_nodes(op="get_attr") if node.users)
    tensors = [stored for stored in read if isinstance(stored, Tensor)]
    # Export wraps a parameter anew for each graph, over the same memory. A sparse or meta tensor has no address.
    places = {
        ((stored.layout == torch.strided and stored.data_ptr()) or id(stored), stored.numel()): stored
        for stored in tensors
    }
    return sum(stored_bytes(tensor, None) for tensor in places.values())


def note_model_bytes(exported: GraphModule) -> None:
    """Record the model's size for `float_bytes`, before rewrites and steps fold, copy or add any constant."""
    exported.meta.setdefault(_MODEL_BYTES, model_bytes(exported))


def float_bytes(plan: Plan) -> int:
    """Return the size of the user's model, or that of the planned graph if the model's was not recorded."""
    modules = {owner(node) for node in plan.requests}
    return sum(module.meta.get(_MODEL_BYTES) or model_bytes(module) for module in modules)


def constants(plan: Plan) -> list[Constant]:
    """Return each stored tensor that the graph reads, once for each format that its readers need, largest first."""
    entries = []
    for node in _stored(plan):
        names: dict[Format | None, str] = {}
        for point in (plan.points.get((node, reader)) for reader in readers(node) or node.users):
            is_rounded = point is not None and isinstance(point.format, Format) and not point.format.dynamic
            names.setdefault(*((point.format, point.name) if is_rounded else (None, str(node.target))))  # type: ignore[union-attr]
        tensor = value(node)
        for format, name in names.items():
            kind = type_name(tensor.dtype) if format is None or format.stays_float else str(format)
            entries.append(Constant(name, tuple(tensor.shape), kind, stored_bytes(tensor, format)))
    return sorted(entries, key=lambda entry: -entry.bytes)


def _stored(plan: Plan) -> list[Node]:
    graphs = {node.graph for node in plan.requests}
    return [node for graph in graphs for node in graph.find_nodes(op="get_attr") if is_tensor(node) and node.users]
