"""Where a node comes from in the user's model, and what opquant decided about it."""

from typing import Any, NamedTuple

from torch.fx import Node

_CHANGED = "opquant_changed"
_MARKS = "opquant_marks"
_MERGED = "opquant_merged"
_ORIGIN = "opquant_origin"
# Export and lowering copy node.meta["custom"] to the nodes that they derive, and saving keeps it.
_CUSTOM = "custom"
_OFF_CHIP = "opquant_off_chip"


class Origin(NamedTuple):
    """A node as it stood in the exported graph, before any rewrite."""

    name: str
    target: Any


def origin(node: Node) -> Origin:
    """Return the name and operator that `node` had in the exported graph, before any rewrite."""
    return node.meta.get(_ORIGIN) or Origin(node.name, node.target)


def is_rewritten(node: Node) -> bool:
    return _ORIGIN in node.meta


def inherit(node: Node, source: Node) -> None:
    """Record that `node` computes a part of what `source` did."""
    for key in ("nn_module_stack", "stack_trace", _CUSTOM):
        if key in source.meta:
            node.meta[key] = source.meta[key]
    node.meta[_ORIGIN] = origin(source)


def mark_merged(layer: Node, op: Node) -> None:
    """Record that `layer` has taken over the work of `op`, which read its result."""
    layer.meta[_MERGED] = op.name


def result_name(node: Node) -> str:
    """Return the name of the tensor that `node` computes: its own, or that of the last op that was merged into it."""
    return node.meta.get(_MERGED, node.name)


def record_of(node: Node) -> dict[str, Any]:
    """Return the module stack, stack trace and origin of `node`, as entries for another node's meta."""
    return {key: node.meta[key] for key in ("nn_module_stack", "stack_trace") if key in node.meta} | {
        _ORIGIN: origin(node)
    }


def modules(node: Node) -> list[tuple[str, str]]:
    """Return the path and qualified class name of each module around `node`, outermost first."""
    return [(path, str(kind)) for path, kind in (node.meta.get("nn_module_stack") or {}).values()]


def module_path(node: Node) -> str:
    """Return the path of the innermost module around `node`; "" is the model itself."""
    around = modules(node)
    return around[-1][0] if around else ""


def to_json(node: Node) -> dict[str, Any]:
    """Return a node's provenance and marks as JSON. Of the operator that it came from, only the name is kept."""
    entries = {"modules": modules(node), "changed": is_changed(node), "off_chip": is_off_chip(node)}
    entries |= {"marks": node.meta.get(_MARKS)}
    entries |= {"origin": (origin(node).name, str(origin(node).target))} if _ORIGIN in node.meta else {}
    return {key: entry for key, entry in entries.items() if entry}


def from_json(node: Node, entry: dict[str, Any]) -> None:
    """Restore a node's saved provenance from `entry`."""
    if "modules" in entry:
        node.meta["nn_module_stack"] = {path: (path, kind) for path, kind in entry["modules"]}
    if "origin" in entry:
        node.meta[_ORIGIN] = Origin(*entry["origin"])
    if "changed" in entry:
        mark_changed(node)
    if "off_chip" in entry:
        keep_off_chip(node)
    for key, mark in entry.get("marks", {}).items():
        set_mark(node, key, mark)


def mark_changed(constant: Node) -> None:
    """Record that an algorithm has given `constant` other values than it has in the model."""
    constant.meta[_CHANGED] = True


def is_changed(constant: Node) -> bool:
    """Tell whether an algorithm has given a constant other values than it has in the model."""
    return _CHANGED in constant.meta


def set_mark(node: Node, key: str, mark: Any) -> None:
    """Put JSON data under `key` in `node.meta["custom"]`, where it lasts through saving, export and lowering."""
    node.meta[_CUSTOM] = {**node.meta.get(_CUSTOM, {}), key: mark}
    node.meta[_MARKS] = {**node.meta.get(_MARKS, {}), key: mark}


def keep_off_chip(node: Node) -> None:
    """Mark `node` as left in float on purpose. Lowering for an accelerator then leaves it to the CPU."""
    node.meta[_CUSTOM] = {**node.meta.get(_CUSTOM, {}), _OFF_CHIP: True}


def allow_on_chip(node: Node) -> None:
    """Remove the mark that `keep_off_chip` sets."""
    if is_off_chip(node):
        node.meta[_CUSTOM] = {key: entry for key, entry in node.meta[_CUSTOM].items() if key != _OFF_CHIP}


def is_off_chip(node: Node) -> bool:
    """Tell whether `node` is marked as left in float on purpose."""
    return _OFF_CHIP in node.meta.get(_CUSTOM, {})
